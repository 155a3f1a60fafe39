// Package fetcher holds each partition's position, the gate that keeps a partition
// from being fetched, and the fetches and fetch sessions of each broker. How much
// to fetch is decided by internal/flow. It is a state machine with no goroutine,
// lock, clock or socket; testdata has its scripts.
//
// It is not API: it may change in any release.
package fetcher

import (
	"slices"
	"time"

	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/batch"
	"github.com/kloop/kloop/internal/buffer"
	"github.com/kloop/kloop/internal/flow"
	"github.com/kloop/kloop/internal/metadata"
	"github.com/kloop/kloop/internal/wire"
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

	Budget int
	// PartitionBytes and MaxBytes are the user's caps on one fetch. Zero is none.
	PartitionBytes, MaxBytes int
	MinBytes                 int
	MaxWait                  time.Duration
}

// Output is what the caller must act on, in the order of the fields.
type Output struct {
	Placed     []Placed
	Deliveries []Delivery
	// Gaps wait for AcceptGap, Delay or Seek.
	Gaps     []*Partition
	Failures []Failure
	// Unconfirmed lists the partitions whose finished ranges must not be skipped.
	Unconfirmed []*Partition
	// Unknown lists topics that a broker did not know.
	Unknown []string
	// Throttles names the brokers that have asked for a pause.
	Throttles []error
	// Unused lists the connections to close.
	Unused  []wire.Endpoint
	Dials   []*Dial
	Lookups []*Lookup
	Fetches []*Fetch
}

// Placed says that a partition's starting offset has been found.
type Placed struct {
	Partition *Partition
	Offset    int64
	ByPolicy  bool // the reset policy chose it
}

// Delivery is a chunk of data for the reader. It counts against the budget until Release.
type Delivery struct {
	Partition *Partition
	ID        uint64
	From, End int64
	Data      []byte      // nil when the position only moves
	Buf       *buffer.Buf // holds Data; the receiver gets one reference
	Aborted   []batch.Aborted
}

// Failure is a partition's error. It is retried in any case.
type Failure struct {
	Partition *Partition
	Err       error
	// Decision is set when a retry alone will not cure it.
	Decision bool
}

// agenda is where the fetcher's parts leave work for each other and for the caller.
type agenda struct {
	out Output
	// cluster is told when its metadata seems to be wrong.
	cluster *metadata.Cluster
	// changed lists the partitions whose need must be assessed again. The others
	// cost nothing in a turn.
	changed []*Partition
	// searching lists the partitions that are finding or checking their position.
	searching []*Partition
	// replan is set when something has changed, in a partition or elsewhere.
	replan bool
}

// Fetcher is driven by one goroutine, which calls Tick and TakeOutput on each turn.
type Fetcher struct {
	agenda  *agenda
	flow    *flow.Controller
	locator *locator
	brokers *brokers
	ends    *endWatch

	parts   []*Partition // with removed ones, until they are half of it
	removed int
	// recheckAt is the first time at which a backoff or the use of a follower ends.
	recheckAt time.Time
	wakeAt    time.Time
}

// New returns a fetcher with no partitions.
func New(cfg Config, cluster *metadata.Cluster) *Fetcher {
	a := &agenda{cluster: cluster}
	control := flow.New(flow.Config{Budget: cfg.Budget, PartitionBytes: cfg.PartitionBytes, FetchBytes: cfg.MaxBytes})
	return &Fetcher{
		agenda: a, flow: control,
		locator: &locator{cfg: cfg, cluster: cluster, agenda: a},
		brokers: newBrokers(cfg, cluster, control, a),
		ends:    &endWatch{cluster: cluster, agenda: a, readCommitted: cfg.ReadCommitted, asking: map[int32]bool{}},
	}
}

// AddQuota makes room in the budget for one more subscription.
func (f *Fetcher) AddQuota() *flow.Quota {
	f.agenda.replan = true
	return f.flow.AddQuota()
}

// RemoveQuota gives a subscription's part of the budget to the others.
func (f *Fetcher) RemoveQuota(q *flow.Quota) {
	f.agenda.replan = true
	f.flow.RemoveQuota(q)
}

// Used is the memory that deliveries hold.
func (f *Fetcher) Used() int { return f.flow.Used() }

// Add begins to track a partition. Its gate stays shut until Start.
func (f *Fetcher) Add(spec Spec) *Partition {
	p := newPartition(spec, f.agenda)
	f.parts = append(f.parts, p)
	f.brokers.add(p)
	return p
}

// Remove ends the tracking of a partition.
func (f *Fetcher) Remove(p *Partition) {
	p.Halt()
	p.stage = stageRemoved
	f.brokers.remove(p)
	f.removed++
	if f.removed*2 > len(f.parts) {
		f.parts = slices.DeleteFunc(f.parts, func(p *Partition) bool { return p.stage == stageRemoved })
		f.removed = 0
		f.brokers.keepTopicsOf(f.parts)
	}
}

// Reroute follows new metadata.
func (f *Fetcher) Reroute() {
	for _, p := range f.parts {
		if p.stage != stageRemoved {
			p.state &^= awaitsMetadata
			f.brokers.route(p)
		}
	}
	f.brokers.closeMoved()
	f.agenda.replan = true
}

// Tick adds the requests that are due to the output.
func (f *Fetcher) Tick(now time.Time) {
	if !f.agenda.replan && (f.wakeAt.IsZero() || now.Before(f.wakeAt)) {
		return
	}
	alarm := backoff.Alarm{Now: now}
	f.assess(now)
	f.locator.plan(&alarm)
	f.brokers.plan(&alarm)
	f.ends.plan(&alarm, f.parts)
	alarm.Add(f.recheckAt)
	f.agenda.replan, f.wakeAt = false, alarm.At
}

// assess works out what each partition that has changed needs next.
func (f *Fetcher) assess(now time.Time) {
	quotasChanged := f.flow.Review()
	recheck := backoff.Alarm{Now: now, At: f.recheckAt}
	timeHasCome := !f.recheckAt.IsZero() && !now.Before(f.recheckAt)
	if timeHasCome {
		recheck.At = time.Time{}
	}
	if quotasChanged || timeHasCome {
		for _, p := range f.parts {
			if quotasChanged || p.need == needRetry || p.route.follower >= 0 || p.route.broker == nil {
				p.touch()
			}
		}
	}
	for _, p := range f.agenda.changed {
		f.brokers.assess(&recheck, p)
		p.state &^= changed
		f.ends.notice(now, p)
	}
	clear(f.agenda.changed)
	f.agenda.changed, f.recheckAt = f.agenda.changed[:0], recheck.At
}

// TakeOutput returns what has happened since it was last called.
func (f *Fetcher) TakeOutput() Output {
	out := f.agenda.out
	f.agenda.out = Output{}
	return out
}

// Wake adds the time at which Tick will have work.
func (f *Fetcher) Wake(alarm *backoff.Alarm) { alarm.Add(f.wakeAt) }

// WaitsForReader reports whether a Release could lead to a request or to a gap.
func (f *Fetcher) WaitsForReader() bool { return f.locator.gapWaits || f.brokers.waitForReader() }

// HandleLookup takes the reply to a lookup.
func (f *Fetcher) HandleLookup(now time.Time, l *Lookup, reply wire.Reply) {
	if b := f.brokers.find(l.kind.node); b != nil && reply.Err == nil {
		b.link.MeasureRoundTrip(now, now.Sub(l.sent))
	}
	if l.kind.question == askEndForLag {
		f.ends.handle(now, l, reply)
	} else {
		f.locator.handle(now, l, reply)
	}
}

// HandleFetch takes the reply to a fetch.
func (f *Fetcher) HandleFetch(now time.Time, req *Fetch, reply FetchReply) {
	f.brokers.handle(now, req, reply)
	switch {
	case reply.Err != nil:
	case reply.ThrottleMillis > 0:
		f.ends.schedule(now)
	case req.full && len(reply.Partitions) > 0 && slices.ContainsFunc(req.named, func(e entry) bool { return e.partition.End < 0 }):
		// The reply filled up before it had given every end. Those left out may be behind.
		f.ends.at = now
	}
}

// CloseSessions returns the requests that end the fetch sessions, which would
// otherwise take up places in the brokers' caches. Their replies are not needed.
func (f *Fetcher) CloseSessions(now time.Time) []Request { return f.brokers.closeSessions(now) }
