// Package fetcher holds each partition's position, the gate that keeps one
// without a valid position from being fetched, fetch sessions and the buffer
// budget. It is a state machine with no goroutine, lock, clock or socket.
//
// It is not API: it may change in any release.
package fetcher

import (
	"slices"
	"time"

	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/batch"
	"github.com/kloop/kloop/internal/metadata"
)

// ResetPolicy says where to start with nothing committed.
type ResetPolicy uint8

// The policies.
const (
	ResetEarliest ResetPolicy = iota
	ResetLatest
	ResetNone
	ResetByAge
)

// Config is fixed for the life of a fetcher.
type Config struct {
	Reset         ResetPolicy
	ResetAge      time.Duration
	ReadCommitted bool
	Rack          string

	Budget                             int
	MinBytes, PartitionBytes, MaxBytes int
	MaxWait                            time.Duration
}

// Fetcher is driven by one goroutine, which calls Next and TakeNews on each turn.
type Fetcher struct {
	cfg     Config
	cluster *metadata.Cluster

	parts   []*Partition // with removed ones, until the next sweep
	removed int
	pending []*Partition // those that wait for something other than records
	brokers []*broker
	shares  []*Share
	used    int

	// serial numbers generations and tickets. None is used twice, so a late reply
	// or release cannot be mistaken for a current one.
	serial uint64
	// Nothing is planned again until something has changed or wakeAt has come.
	changed bool
	wakeAt  time.Time
	starved bool
	// noRackUntil keeps fetches on the leaders after a follower has failed.
	noRackUntil time.Time

	news News
}

// News is what the driver must act on, in the order of the fields.
type News struct {
	Placed     []Placed
	Deliveries []Delivery
	// Gaps wait for AcceptGap, RefuseGap or Seek.
	Gaps     []*Partition
	Failures []Failure
	// Unknown lists topics that a broker did not know.
	Unknown []string
}

// Placed says that a partition's starting offset has been found.
type Placed struct {
	Partition *Partition
	Offset    int64
	ByPolicy  bool // the reset policy chose it
}

// Delivery is data for the reader. It counts against the budget until Release.
type Delivery struct {
	Partition *Partition
	From, End int64
	Data      []byte // nil when the position only moves
	Aborted   []batch.Aborted
	Ticket    uint64
}

// Failure is a partition's error. It is retried in any case.
type Failure struct {
	Partition *Partition
	Err       error
	// Decision is set when a retry alone will not cure it.
	Decision bool
}

// New returns a fetcher with no partitions.
func New(cfg Config, cluster *metadata.Cluster) *Fetcher {
	return &Fetcher{cfg: cfg, cluster: cluster}
}

// TakeNews returns what has happened since it was last called.
func (f *Fetcher) TakeNews() News {
	news := f.news
	f.news = News{}
	return news
}

// Next returns the requests that are due.
func (f *Fetcher) Next(now time.Time) (lookups []*Lookup, fetches []*Fetch) {
	if !f.changed && (f.wakeAt.IsZero() || now.Before(f.wakeAt)) {
		return nil, nil
	}
	f.changed, f.starved = false, false
	for _, share := range f.shares {
		share.Starved = false
	}
	alarm := backoff.Alarm{Now: now}
	lookups = f.planLookups(&alarm)
	for _, b := range f.brokers {
		if fetch := f.planFetch(&alarm, b); fetch != nil {
			fetches = append(fetches, fetch)
		}
	}
	// One with a session is kept, so that its next fetch ends that session. Otherwise
	// each eager rebalance would leave one more in the broker's small cache.
	f.brokers = slices.DeleteFunc(f.brokers, func(b *broker) bool { return len(b.slots) == 0 && !b.busy && b.sessionID == 0 })
	f.wakeAt = alarm.At
	return lookups, fetches
}

// Wake adds the time at which Next will have work.
func (f *Fetcher) Wake(alarm *backoff.Alarm) { alarm.Add(f.wakeAt) }

// Starved reports whether something waits for a Release.
func (f *Fetcher) Starved() bool { return f.starved }

// Reroute follows new metadata.
func (f *Fetcher) Reroute() {
	for _, p := range f.parts {
		if p.stage != stageRemoved {
			p.awaitsMetadata = false
			f.route(p)
		}
	}
	f.changed = true
}

func (f *Fetcher) nextSerial() uint64 {
	f.serial++
	return f.serial
}
