// Package link lists the cases in which a client reads a backlog over slow links.
// They run on kfake in virtual time, and on Kafka through a proxy.
package link

import (
	"fmt"
	"time"

	"github.com/kloop/kloop/tests/cluster/slowlink"
)

// RecordBytes is the size of a backlog's values.
const RecordBytes = 10_000

// The links. Each broker is behind one of its own.
var (
	Near = slowlink.Shape{RoundTrip: 2 * time.Millisecond, Rate: 10 * slowlink.Gbit}
	Far  = slowlink.Shape{RoundTrip: 60 * time.Millisecond, Rate: slowlink.Gbit}
)

// Case is a topic whose first partitions share a backlog.
type Case struct {
	Link                        slowlink.Shape
	Behind, Partitions, Brokers int
	Megabytes                   int
	// Handler is the time that each record takes. One is handled at a time.
	Handler time.Duration
	// Quiet measures the delay of records that are written to the last partition
	// during the read, instead of the speed.
	Quiet bool
	// Target is the part of the limit that kloop should reach.
	Target float64
	// VirtualOnly marks a case that real brokers on one small machine cannot run.
	VirtualOnly bool
}

// The cases that the chart shows.
var (
	OnePartition   = Case{Link: Far, Behind: 1, Partitions: 1, Brokers: 1, Megabytes: 600, Target: 0.7}
	ManyPartitions = Case{Link: Far, Behind: 48, Partitions: 48, Brokers: 1, Megabytes: 600, Target: 0.85}
	QuietPartition = Case{Link: Near, Behind: 24, Partitions: 25, Brokers: 3, Megabytes: 240, Handler: time.Millisecond, Quiet: true}
)

// Cases is all of them.
var Cases = []Case{
	{Link: Near, Behind: 1, Partitions: 1, Brokers: 1, Megabytes: 600, Target: 0.7},
	{Link: Near, Behind: 48, Partitions: 48, Brokers: 3, Megabytes: 600, Target: 0.85, VirtualOnly: true},
	OnePartition,
	{Link: Far, Behind: 1, Partitions: 24, Brokers: 24, Megabytes: 600, Target: 0.7, VirtualOnly: true},
	{Link: Far, Behind: 3, Partitions: 3, Brokers: 1, Megabytes: 600, Target: 0.7, VirtualOnly: true},
	{Link: Far, Behind: 6, Partitions: 6, Brokers: 3, Megabytes: 600, Target: 0.7},
	{Link: Far, Behind: 24, Partitions: 24, Brokers: 3, Megabytes: 600, Target: 0.7, VirtualOnly: true},
	ManyPartitions,
	{Link: Far, Behind: 96, Partitions: 96, Brokers: 3, Megabytes: 600, Target: 0.85},
	{Link: Far, Behind: 1, Partitions: 12, Brokers: 3, Megabytes: 600, Handler: 300 * time.Microsecond, Target: 0.9},
	{Link: Far, Behind: 48, Partitions: 48, Brokers: 3, Megabytes: 600, Handler: 100 * time.Microsecond, Target: 0.9},
	{Link: Near, Behind: 24, Partitions: 24, Brokers: 3, Megabytes: 150, Handler: 5 * time.Millisecond, Target: 0.9, VirtualOnly: true},
	{Link: Near, Behind: 1, Partitions: 2, Brokers: 1, Megabytes: 240, Handler: time.Millisecond, Quiet: true, VirtualOnly: true},
	QuietPartition,
}

func (c Case) String() string {
	name := fmt.Sprintf("%v, %d Gbit, %d of %d on %d", c.Link.RoundTrip, c.Link.Rate/slowlink.Gbit, c.Behind, c.Partitions, c.Brokers)
	if c.Handler > 0 {
		name += fmt.Sprintf(", %v handler", c.Handler)
	}
	return name
}

// Limit is the MB/s that the links and the handler allow.
func (c Case) Limit() float64 {
	limit := float64(c.Link.Rate) * float64(min(c.Behind, c.Brokers))
	if c.Handler > 0 {
		limit = min(limit, RecordBytes/c.Handler.Seconds())
	}
	return limit / 1e6
}

// A quiet partition gets Probes records, ProbeInterval apart, from the client's first record on.
const (
	Probes        = 5
	ProbeInterval = 130 * time.Millisecond
)

// Outcome is one client's read in one case.
type Outcome struct {
	Case, Client string
	Records      int64
	// Whole is set if they are all of the backlog.
	Whole bool
	// Received is the bytes that the brokers sent.
	Received int

	FirstFetch, FirstRecord, LastRecord time.Time
	// QuietDelay is the longest that a probe waited, until it came or the read ended.
	QuietDelay time.Duration
	// Missing counts the probes that had not come by then.
	Missing int
}
