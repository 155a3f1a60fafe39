// Command links measures how fast kloop and franz-go catch up over links with a round
// trip and a bandwidth, each with its default settings. It runs on kfake in virtual
// time, so the machine's speed plays no part:
//
//	go run ./links
//	go run ./links -only '60ms' -batch 1
//
// It prints MB/s, timed from the first record and from the first fetch. It fails if a
// client fails, but not for a missed target.
package main

import (
	"flag"
	"fmt"
	"regexp"
	"runtime/debug"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/cluster/slowlink"
)

const recordBytes = 10_000

var (
	only         = flag.String("only", "", "measure only the cases whose names match this `regexp`")
	megabytes    = flag.Int("mb", 600, "the size of the backlog, in MB")
	batchRecords = flag.Int("batch", 10, "records of 10 KB in each batch")

	near = slowlink.Shape{RoundTrip: 2 * time.Millisecond, Rate: 10 * slowlink.Gbit}
	far  = slowlink.Shape{RoundTrip: 60 * time.Millisecond, Rate: slowlink.Gbit}
)

// scenario is a topic whose first partitions share the backlog.
type scenario struct {
	link                        slowlink.Shape
	behind, partitions, brokers int32
	handler                     time.Duration
	target                      float64 // as a part of the limit
}

var scenarios = []scenario{
	{near, 1, 1, 1, 0, 0.7},
	{near, 48, 48, 3, 0, 0.85},
	{far, 1, 1, 1, 0, 0.7},
	{far, 1, 24, 24, 0, 0.7},
	{far, 3, 3, 1, 0, 0.7},
	{far, 6, 6, 3, 0, 0.7},
	{far, 24, 24, 3, 0, 0.7},
	{far, 48, 48, 1, 0, 0.85},
	{far, 96, 96, 3, 0, 0.85},
	{far, 1, 12, 3, 300 * time.Microsecond, 0.9},
	{far, 48, 48, 3, 100 * time.Microsecond, 0.9},
}

func (s scenario) String() string {
	name := fmt.Sprintf("%v, %d Gbit, %d of %d on %d", s.link.RoundTrip, s.link.Rate/slowlink.Gbit, s.behind, s.partitions, s.brokers)
	if s.handler > 0 {
		name += fmt.Sprintf(", %v handler", s.handler)
	}
	return name
}

// limit is the MB/s that the links and the handler allow.
func (s scenario) limit() float64 {
	limit := float64(s.link.Rate) * float64(min(s.behind, s.brokers))
	if s.handler > 0 {
		limit = min(limit, recordBytes/s.handler.Seconds())
	}
	return limit / 1e6
}

func main() {
	// kfake holds the whole backlog, so the collector's default would double it.
	debug.SetMemoryLimit(1500 << 20)
	// Virtual time needs a *testing.T.
	matchAll := func(string, string) (bool, error) { return true, nil }
	testing.Main(matchAll, []testing.InternalTest{{Name: "Links", F: printTable}}, nil, nil)
}

func printTable(t *testing.T) {
	chosen, err := regexp.Compile(*only)
	require.NoError(t, err, "-only")
	require.Positive(t, *batchRecords, "-batch")
	fmt.Println("| Round trip, link, partitions behind, brokers | Limit | kloop | franz-go | kloop's part of the limit (target) | From the first fetch: kloop | franz-go |")
	fmt.Println("|---|---|---|---|---|---|---|")
	for _, s := range scenarios {
		if chosen.MatchString(s.String()) {
			cluster.RunFake(t, s.printRow, cluster.Nodes(int(s.brokers)))
		}
	}
}

func (s scenario) printRow(t *testing.T, c *cluster.Cluster) {
	batches := *megabytes * 1e6 / recordBytes / *batchRecords / int(s.behind)
	backlog := cluster.Backlog{Batches: max(batches, 1), BatchRecords: *batchRecords, ValueBytes: recordBytes}
	topic := c.SpreadTopic(s.partitions)
	for partition := range s.behind {
		c.Append(topic, partition, backlog)
	}
	j := job{t: t, cluster: c, scenario: s, topic: topic, records: backlog.Records() * int(s.behind)}
	ours, theirs := j.measure(readKloop), j.measure(readFranz)
	fmt.Printf("| %v | %.0f | %.0f | %.0f | %.2f (%.2f) | %.0f | %.0f |\n", s, s.limit(),
		ours.fromRecord, theirs.fromRecord, ours.fromRecord/s.limit(), s.target, ours.fromFetch, theirs.fromFetch)
}
