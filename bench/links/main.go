// Command links runs the link cases on kfake in virtual time, so that the machine's
// speed plays no part. The benchmark starts it, and reads its outcomes as JSON.
package main

import (
	"context"
	"encoding/json"
	"flag"
	"os"
	"regexp"
	"runtime/debug"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/bench/internal/job"
	"github.com/kloop/kloop/bench/internal/link"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/cluster/slowlink"
)

const batchRecords = 10

var (
	out    = flag.String("out", "links.json", "the `file` for the outcomes")
	only   = flag.String("cases", "", "a `regexp` for the names of the cases")
	shrink = flag.Int("shrink", 1, "divides the backlogs")
)

func main() {
	// kfake holds the whole backlog, so the collector's default would double it.
	debug.SetMemoryLimit(1500 << 20)
	// Virtual time needs a *testing.T.
	matchAll := func(string, string) (bool, error) { return true, nil }
	testing.Main(matchAll, []testing.InternalTest{{Name: "Links", F: measureAll}}, nil, nil)
}

// measureAll takes the clients' names from the arguments, and ignores those that it lacks.
func measureAll(t *testing.T) {
	chosen, err := regexp.Compile(*only)
	require.NoError(t, err)
	var outcomes []link.Outcome
	for _, c := range link.Cases {
		if !chosen.MatchString(c.String()) {
			continue
		}
		cluster.RunFake(t, func(t *testing.T, brokers *cluster.Cluster) {
			b := newBacklog(t, brokers, c)
			for _, client := range flag.Args() {
				if readers[client] != nil {
					outcomes = append(outcomes, b.read(client))
				}
			}
		}, cluster.Nodes(c.Brokers), cluster.Patience(time.Hour))
	}
	data, err := json.Marshal(outcomes)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(*out, data, 0o644))
}

// backlog is a case's topic.
type backlog struct {
	link.Case
	t       *testing.T
	cluster *cluster.Cluster
	topic   string
	records int64
}

func newBacklog(t *testing.T, brokers *cluster.Cluster, c link.Case) backlog {
	batches := c.Megabytes * 1e6 / *shrink / link.RecordBytes / batchRecords / c.Behind
	each := cluster.Backlog{Batches: max(batches, 1), BatchRecords: batchRecords, ValueBytes: link.RecordBytes}
	topic := brokers.SpreadTopic(int32(c.Partitions))
	for partition := range int32(c.Behind) {
		brokers.Append(topic, partition, each)
	}
	return backlog{c, t, brokers, topic, int64(each.Records() * c.Behind)}
}

// read has a client read the whole backlog, or in a quiet case until it has all the probes.
func (b backlog) read(client string) link.Outcome {
	network := slowlink.New(b.cluster.Dial, b.Link)
	defer network.Close()
	ctx, stop := context.WithCancel(b.cluster.Context())
	defer stop()
	var prober sync.WaitGroup
	defer prober.Wait()

	o := link.Outcome{Case: b.String(), Client: client}
	quiet := int32(b.Partitions - 1)
	firstProbe := b.cluster.EndOffsets(b.topic)[quiet]
	if b.Quiet {
		b.cluster.DeleteRecords(b.topic, quiet, firstProbe) // the probes of the last client
	}
	written := make(chan time.Time, link.Probes)
	before := len(b.cluster.Requests())
	err := readers[client](ctx, source{b.cluster.Brokers(), network.Dial, b.topic, b.Partitions}, func(partition int32, offset int64) {
		if o.FirstRecord.IsZero() {
			o.FirstRecord = time.Now()
			prober.Go(func() { b.probe(written) })
		}
		if b.Quiet && partition == quiet {
			o.QuietDelay = max(o.QuietDelay, time.Since(<-written))
		}
		time.Sleep(b.Handler)
		o.Records, o.LastRecord = o.Records+1, time.Now()
		o.Whole = !b.Quiet && o.Records == b.records
		if o.Whole || b.Quiet && partition == quiet && offset == firstProbe+link.Probes-1 {
			stop()
		}
	})
	assert.NoError(b.t, job.Unless(ctx, err), client)
	assert.NoError(b.t, b.cluster.Context().Err(), "%s did not finish", client)

	requests := b.cluster.Requests()[before:]
	first := slices.IndexFunc(requests, func(r cluster.Request) bool { return r.Key() == kmsg.Fetch })
	require.GreaterOrEqual(b.t, first, 0, "%s sent no fetch", client)
	o.FirstFetch, o.Received = requests[first].At.Add(-b.Link.RoundTrip/2), network.Received()
	return o
}

// probe writes to the quiet partition, if the case has one.
func (b backlog) probe(written chan<- time.Time) {
	if !b.Quiet {
		return
	}
	for range link.Probes {
		time.Sleep(link.ProbeInterval)
		written <- time.Now()
		b.cluster.Append(b.topic, int32(b.Partitions-1), cluster.Backlog{Batches: 1, BatchRecords: 1, ValueBytes: link.RecordBytes})
	}
}
