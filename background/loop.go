// Package background is the loop: the one goroutine that owns a consumer's
// subscriptions, assignment, positions and commits, and runs its revocations and
// its close. It never blocks, decodes records or runs the application's code.
//
// It is not API: it may change in any release.
package background

import (
	"errors"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/fetcher"
	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/feed"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/metadata"
	"github.com/kloop/kloop/internal/notify"
	"github.com/kloop/kloop/internal/offsets"
	"github.com/kloop/kloop/internal/wire"
	"github.com/kloop/kloop/membership"
)

// IO does the loop's waiting. None of its methods blocks.
type IO interface {
	// Send and Drop are those of wire.Pool.
	Send(wire.Endpoint, wire.Call, func(wire.Reply))
	Drop(wire.Endpoint)
	// Go runs a job elsewhere.
	Go(func())
}

// Loop is a consumer's state. It has no goroutine or clock of its own, so a test
// can drive it through any order of events.
type Loop struct {
	cfg  Config
	port *events.Port
	io   IO
	log  *notify.Notifier
	now  time.Time
	// again asks for another pass in this turn, because one step has made work
	// for an earlier one.
	again bool
	inbox []events.Event

	cluster *metadata.Cluster
	fetcher *fetcher.Fetcher
	commits offsets.Queue
	coord   coordinator
	member  membership.Member // nil until the first Subscribe
	classic bool
	assigns bool  // Assign has been used
	fatal   error // has ended the membership for good

	subs    []*subscription // oldest first
	parts   map[kafka.TopicPartition]*partition
	ordered []*partition // parts in order; nil when out of date
	moving  []*partition // those that are on their way in or out
	calls   map[*feed.Callback]*call
	former  map[kafka.TopicPartition]former
	doubts  map[string]doubt

	// Set when the subscriptions, or what should be owned, may have changed.
	resubscribe, reassign bool
	watched               []string
	unresolved            bool // the target has topics that the metadata lacks
	changedAt             time.Time
	change                change

	queries    []*query
	nextCommit time.Time
	reports    reports
	closing    *closing
}

// NewLoop returns a loop that takes its events from port.
func NewLoop(cfg Config, port *events.Port, io IO) *Loop {
	cluster := metadata.New(cfg.Seeds)
	return &Loop{
		cfg: cfg, port: port, io: io, log: port.Notifier,
		cluster: cluster, fetcher: fetcher.New(cfg.Fetch, cluster), classic: cfg.Classic,
		parts: map[kafka.TopicPartition]*partition{}, calls: map[*feed.Callback]*call{},
		former: map[kafka.TopicPartition]former{}, doubts: map[string]doubt{},
		reports: reports{told: map[string]time.Time{}},
	}
}

// Turn handles the queued events and all that is due at now. It returns when the
// next turn is due if no event comes, or zero.
func (l *Loop) Turn(now time.Time) time.Time {
	l.now = now
	// A lapsed session ends the leases before any event can use them.
	l.hearMember()
	l.inbox = l.port.Take(l.inbox)
	for _, e := range l.inbox {
		l.dispatch(e)
		l.hearFetcher()
	}
	clear(l.inbox)
	for l.again = true; l.again; {
		l.again = false
		l.pass()
	}
	return l.wakeAt()
}

// pass does what the state calls for.
func (l *Loop) pass() {
	l.hearMember()
	l.watchReaders()
	l.reconcile()
	l.expireDoubts()
	l.autoCommit()
	l.movePartitions()
	l.endSubscriptions()
	l.announce()
	l.advanceClose()
	if l.Finished() {
		l.again = false
		return
	}
	l.expireQueries()
	l.fetch()
	l.findEnds()
	l.talkToCoordinator()
	l.refreshMetadata()
}

// wakeAt computes the one timer from the state.
func (l *Loop) wakeAt() time.Time {
	alarm := backoff.Alarm{Now: l.now}
	l.cluster.Wake(&alarm)
	l.fetcher.Wake(&alarm)
	l.commits.Wake(&alarm)
	if l.member != nil {
		l.member.Wake(&alarm)
	}
	alarm.Add(l.nextCommit)
	l.wakeCoordinator(&alarm)
	l.wakeSubscriptions(&alarm)
	l.wakePartitions(&alarm)
	l.wakeClose(&alarm)
	for _, q := range l.queries {
		alarm.Add(q.deadline)
		alarm.Add(q.retry.At())
	}
	for _, d := range l.doubts {
		alarm.Add(d.until)
	}
	return alarm.At
}

// completion is the outcome of I/O, to be applied on the loop.
type completion struct {
	events.Message
	apply func()
}

func (l *Loop) complete(apply func()) { l.port.Post(completion{apply: apply}) }

// send makes a request whose reply comes back to the loop.
func (l *Loop) send(to wire.Endpoint, call wire.Call, handle func(wire.Reply)) {
	l.io.Send(to, call, func(reply wire.Reply) {
		l.complete(func() {
			l.noteConnection(to.Addr, reply.Err)
			handle(reply)
		})
	})
}

// noteConnection reports a connection's failure once, for all that it has failed.
// A missing version is left to the request's owner, which may do without.
func (l *Loop) noteConnection(addr string, err error) {
	switch {
	case err == nil || errors.Is(err, wire.ErrDropped) || errors.Is(err, sarama.ErrUnsupportedVersion):
	case wire.Permanent(err):
		l.reportAll("broker "+addr, err)
	default:
		l.warn("broker "+addr, "a request failed; retrying", err)
	}
}

func (l *Loop) dispatch(e events.Event) {
	switch e := e.(type) {
	case completion:
		e.apply()
		l.hearMember()
	case events.ChunkRead:
		l.onChunkRead(e.Chunk)
	case events.CapacityAvailable:
		l.onUnclogged(e)
	case events.Unreadable:
		l.onUnreadable(e)
	case events.CallbackDone:
		l.onCallbackDone(e)
	case events.ReaderAlive:
		l.onPresent(e)
	case events.Subscribe:
		l.onSubscribe(e)
	case events.Stop:
		l.onStop(e)
	case events.Unsubscribe:
		l.onUnsubscribe(e)
	case events.LeaveOnClose:
		l.onLeaveOnClose(e)
	case events.Hurry:
		l.onHurry()
	case events.Commit:
		l.onCommit(e)
	case events.CommitOffsets:
		l.onCommitOffsets(e)
	case events.Committed:
		l.onCommitted(e)
	case events.Seek:
		e.Done(l.onSeek(e))
	case events.Pause:
		e.Done(l.onPause(e))
	case events.Leases:
		e.Send(l.onLeases(e))
	case events.Partitions:
		l.onPartitions(e)
	case events.Offsets:
		l.onOffsets(e)
	case events.GetStatus:
		e.Send(l.status(), nil)
	case events.GroupMetadata:
		e.Send(l.onGroupMetadata(e))
	case events.BeginTxn:
		e.Done(l.onBeginTxn(e))
	case events.EndTxn:
		l.onEndTxn(e)
	}
}
