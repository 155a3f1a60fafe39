// Package background is the loop: the one goroutine that owns a consumer's
// subscriptions, assignment, positions and commits. It never blocks, decodes
// records or runs the application's code.
//
// Loop only routes events, closes, and keeps the timer. The work is done by the
// parts that NewLoop builds. A part uses only parts that are built before it.
//
// It is not API: it may change in any release.
package background

import (
	"time"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/fetcher"
	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/coordinator"
	"github.com/kloop/kloop/internal/metadata"
	"github.com/kloop/kloop/internal/offsets"
)

// maxPasses bounds a turn, so that new events never wait for long.
const maxPasses = 64

// turn is the time and the pending work, which all parts share.
type turn struct {
	now time.Time
	// again asks for another pass, because one part has made work for an earlier one.
	again bool
	// resubscribe is set when the wanted topics may have changed, and reassign when
	// the partitions that should be owned may have.
	resubscribe, reassign bool
	// changedAt is when a subscription or a partition last came or went.
	changedAt time.Time
}

func (t *turn) subscriptionsChanged() {
	t.resubscribe, t.reassign, t.again, t.changedAt = true, true, true, t.now
}

// reached reports whether a time has come. The zero time never does.
func (t *turn) reached(at time.Time) bool { return !at.IsZero() && !t.now.Before(at) }

// state is the data that the parts work on. It calls none of them.
type state struct {
	turn
	cfg        Config
	subs       subscriptions
	parts      partitionTable
	assignment assignment
	// fatal has ended the membership for good.
	fatal   error
	closing closing
	cluster *metadata.Cluster
	fetcher *fetcher.Fetcher
}

// Loop is a consumer. It has no goroutine or clock of its own, so a test can
// drive it through any order of events.
type Loop struct {
	*state
	port  *events.Port
	inbox []events.Event

	report     *reporter
	commits    *committer
	positions  *positions
	lifecycle  *lifecycle
	lookups    *lookups
	topics     *topicWatch
	fetching   *fetching
	subscriber *subscriber
	readers    *readerWatch
	catchUp    *catchUp
	group      *groupDriver
}

// NewLoop returns a loop that takes its events from port.
func NewLoop(cfg Config, port *events.Port, io IO) *Loop {
	s := &state{cfg: cfg, cluster: metadata.New(cfg.Seeds), subs: newSubscriptions(), parts: newPartitionTable()}
	s.fetcher, s.assignment = fetcher.New(cfg.Fetch, s.cluster), &unchosen{manual{state: s}}
	l := &Loop{state: s, port: port, report: newReporter(s, port.Notifier)}
	net := &network{IO: io, turn: &s.turn, port: port, report: l.report}
	coord := coordinator.New(coordinator.Config{
		Group: cfg.Member.Group, Network: net, Cluster: s.cluster,
		Refused: func(err error) { l.lookups.coordinatorRefused(err) },
		Warn:    l.report.warn,
	})
	l.commits = &committer{state: s, report: l.report, coord: coord, refresh: newOffsetRefresh(s)}
	l.lookups = &lookups{state: s, report: l.report, coord: coord, refresh: l.commits.refresh, omissions: offsets.Omissions{}}
	l.positions = &positions{state: s, report: l.report, commits: l.commits}
	l.lifecycle = newLifecycle(s, l.report, l.commits)
	l.topics = newTopicWatch(s, l.report, net, l.lifecycle, l.lookups)
	l.fetching = &fetching{state: s, report: l.report, net: net, positions: l.positions, lookups: l.lookups, topics: l.topics}
	l.subscriber = &subscriber{
		state: s, coord: coord, commits: l.commits, lifecycle: l.lifecycle, lookups: l.lookups, topics: l.topics, fetching: l.fetching,
	}
	l.group = &groupDriver{
		state: s, report: l.report, net: net, coord: coord, commits: l.commits, lifecycle: l.lifecycle, lookups: l.lookups, topics: l.topics,
	}
	l.readers = &readerWatch{state: s, report: l.report, lifecycle: l.lifecycle}
	l.catchUp = &catchUp{state: s}
	return l
}

// Turn handles the queued events and all that is due at now. It returns when the
// next turn is due if no event comes, or zero.
func (l *Loop) Turn(now time.Time) time.Time {
	l.now = now
	// A lapsed session ends the leases before any event can use them.
	l.group.applyMemberOutput()
	l.inbox = l.port.Take(l.inbox)
	defer clear(l.inbox)
	for _, e := range l.inbox {
		l.dispatch(e)
		l.fetching.applyFetcherOutput()
	}
	l.again = true
	for passes := 0; l.again && passes < maxPasses && !l.Finished(); passes++ {
		l.again = false
		l.pass()
	}
	l.report.flush()
	// Status is answered last, so that it shows what the events before it did.
	for _, e := range l.inbox {
		if ask, ok := e.(events.GetStatus); ok {
			ask.Send(status{l.state, l.report, l.group.coord}.snapshot(), nil)
		}
	}
	if l.again && !l.Finished() {
		return now
	}
	return l.wakeAt()
}

// pass lets each part do what the state calls for. Those that change what is
// owned come first, and those that send requests last.
func (l *Loop) pass() {
	l.group.applyMemberOutput()
	l.readers.tick()
	l.group.reconcile()
	l.topics.expireCommitHolds()
	l.commits.tick()
	l.lifecycle.tick()
	l.subscriber.tick()
	l.advanceClose()
	if l.Finished() {
		return
	}
	l.lookups.expire()
	l.catchUp.tick()
	l.fetching.tick()
	l.readers.findEnds()
	l.group.sendRequests()
	l.topics.refresh()
}

// wakeAt computes the one timer from the state.
func (l *Loop) wakeAt() time.Time {
	alarm := &backoff.Alarm{Now: l.now}
	l.commits.wake(alarm)
	l.lifecycle.wake(alarm)
	l.lookups.wake(alarm)
	l.topics.wake(alarm)
	l.fetching.wake(alarm)
	l.subscriber.wake(alarm)
	l.readers.wake(alarm)
	l.catchUp.wake(alarm)
	l.group.wake(alarm)
	if l.closing.stage == closeLeaving {
		alarm.Add(l.closeDeadline())
	}
	return alarm.At
}
