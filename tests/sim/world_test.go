package sim

import (
	"context"
	"fmt"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kversion"

	"github.com/kloop/kloop/tests/history"
)

const (
	group         = "g"
	maxMembers    = 3
	maxPartitions = 4
)

// world is one seed's cluster and members. The bubble's main goroutine is its
// director, which alone uses dice and members.
type world struct {
	seed    uint64
	plan    plan
	dice    *dice
	log     history.Log
	reached *tally

	fake    *kfake.Cluster
	brokers []string
	ports   map[string]*port
	topics  topics
	members []*member

	adminMu sync.Mutex
	admin   map[int32]*socket

	// assigned holds the last subscription to have assigned each topic to itself.
	assignMu sync.Mutex
	assigned map[string]*subscription

	// calm is set once faults and calls have stopped.
	calm  atomic.Bool
	tasks sync.WaitGroup

	mu sync.Mutex
	// surprises are broken promises that the checker has no event for.
	surprises []history.Violation
	// sought are the partitions that a Seek has named.
	sought map[history.Partition]bool
}

func newWorld(seed uint64, reached *tally) *world {
	d := newDice(seed, 0)
	p := newPlan(d, themeOf(seed))
	p.extras = newExtras(seed, p)
	return &world{
		seed: seed, plan: p, dice: d, reached: reached, assigned: map[string]*subscription{},
		ports: map[string]*port{}, admin: map[int32]*socket{}, sought: map[history.Partition]bool{},
		topics: topics{byName: map[string]*topic{}, byID: map[[16]byte]*topic{}},
	}
}

func (w *world) run(*testing.T) {
	w.startCluster()
	defer w.fake.Close()
	w.reach("protocol " + w.plan.Protocol)
	for _, name := range topicNames {
		w.createTopic(name)
	}
	for _, p := range w.topics.all() {
		w.produce(p, 1+w.dice.n(6))
	}
	if w.plan.Backlog {
		w.produceBacklog()
	}
	for range w.plan.Steps {
		w.step()
		time.Sleep(w.dice.upTo(1200 * time.Millisecond))
	}
	w.settle()
	w.finish()
}

func (w *world) startCluster() {
	opts := []kfake.Opt{
		kfake.NumBrokers(w.plan.Brokers),
		kfake.BrokerConfigs(map[string]string{
			"group.consumer.heartbeat.interval.ms": fmt.Sprint(heartbeat.Milliseconds()),
			"group.consumer.session.timeout.ms":    fmt.Sprint(session.Milliseconds()),
		}),
		kfake.ListenFn(func(string, string) (net.Listener, error) {
			p := &port{addr: address(fmt.Sprint("127.0.0.1:", 9000+len(w.brokers))), sockets: make(chan net.Conn)}
			p.closed, p.close = context.WithCancel(context.Background())
			w.ports[string(p.addr)], w.brokers = p, append(w.brokers, string(p.addr))
			return p, nil
		}),
	}
	if w.plan.Release != "" {
		opts = append(opts, kfake.MaxVersions(kversion.FromString(w.plan.Release)))
	}
	w.fake = kfake.MustCluster(opts...)
}

func (w *world) step() {
	d, live := w.dice, len(w.live())
	if live == 0 {
		w.join()
		return
	}
	d.choose(
		option{8, func() { w.produce(pick(d, w.topics.all()...), 1+d.n(6)) }},
		option{when(live < maxMembers, 3), w.join},
		option{6, func() {
			m := w.anyMember()
			w.spawn(func() { m.act(newScope(outside, nil)) })
		}},
		option{when(w.plan.Weather != fair, 4), w.strike},
		option{when(w.plan.Theme == truncations, 3), w.truncate},
		option{when(w.plan.Backlog, 1), w.produceBacklog},
		option{when(w.plan.SlowLinks, 1), func() { w.anyMember().link.reshape() }},
		option{when(w.plan.Assign, 3), w.assignFreeTopics},
		option{when(w.plan.RunOptions && w.plan.Theme != transactions, 2), func() {
			if m := w.anyMember(); m.dropIn == nil {
				w.spawn(m.skip)
			}
		}},
	)
}

// live returns the members that have not begun to close.
func (w *world) live() []*member {
	return slices.DeleteFunc(slices.Clone(w.members), func(m *member) bool { return m.closing.Load() })
}

func (w *world) anyMember() *member {
	if live := w.live(); len(live) > 0 && w.dice.chance(0.9) {
		return pick(w.dice, live...)
	}
	return pick(w.dice, w.members...)
}

// settle stops the faults, and waits until all that was written is committed.
func (w *world) settle() {
	w.calm.Store(true)
	for _, m := range w.members {
		m.link.change(func() { m.link.traps = nil })
	}
	for _, name := range topicNames {
		if w.topics.byName[name].deleted {
			w.createTopic(name)
		}
	}
	deadline := time.Now().Add(settleWithin)
	w.log.Record(history.Event{Kind: history.Calm})
	var preparing rebalance
	for round := 0; time.Now().Before(deadline); round++ {
		// Calls that began before the calm may still close, stop or pause something.
		if w.plan.Assign {
			w.assignFreeTopics()
		} else if !slices.ContainsFunc(w.live(), (*member).readsAll) || w.awaitsRestart() {
			w.join()
		}
		// Under KIP-848, kfake leaves an absent static member out of its plans, and
		// makes no new plan when it returns. A newcomer brings one.
		if round == 15 && w.plan.Static && w.plan.Protocol == "consumer" {
			w.join()
		}
		for _, p := range w.topics.all() {
			// A Seek to the end commits nothing until a later record is done.
			if round == 0 || round%10 == 0 && w.wasSought(p) {
				w.produce(p, 1)
			}
		}
		for _, m := range w.live() {
			w.spawn(m.tidy)
		}
		time.Sleep(time.Second)
		w.endLongRebalance(&preparing)
		if w.caughtUp() {
			break
		}
	}
	w.log.Record(history.Event{Kind: history.Settled})
}

// rebalance is the generation that a classic group is preparing to leave.
type rebalance struct {
	generation int32
	since      time.Time
}

// endLongRebalance ends a rebalance that Kafka would have ended long ago. kfake
// starts its timer again at every JoinGroup, so two members that retry in turn
// keep it from firing unless they are held back.
func (w *world) endLongRebalance(r *rebalance) {
	switch info := w.fake.GroupInfo(group); {
	case info == nil || info.State != "PreparingRebalance":
		*r = rebalance{}
	case r.since.IsZero() || r.generation != info.Epoch:
		*r = rebalance{info.Epoch, time.Now()}
	case time.Since(r.since) > 2*maxPoll:
		*r = rebalance{}
		for _, m := range w.live() {
			w.silence(m, maxPoll+time.Second)
		}
	}
}

// caughtUp reports whether each partition is committed to its end, and has one
// reader that is not about to go.
func (w *world) caughtUp() bool {
	synctest.Wait() // so that the history has all that the broker has done
	if slices.ContainsFunc(w.members, func(m *member) bool { return m.stalled.Load() > 0 }) {
		return false // it may have partitions only in name
	}
	info := w.fake.GroupInfo(group)
	for _, p := range w.topics.all() {
		owners := 0
		for _, m := range w.members {
			owners += m.owns(p)
		}
		if info == nil || owners != 1 || info.Commits[p.Topic][p.Index].Offset < w.topics.bounds(p).end {
			return false
		}
	}
	return true
}

// finish closes every member, and waits for all calls to return.
func (w *world) finish() {
	for _, m := range w.live() {
		w.spawn(func() { m.close(newScope(outside, nil)) })
		time.Sleep(w.dice.upTo(20 * time.Millisecond))
	}
	done := make(chan struct{})
	go func() {
		w.tasks.Wait()
		close(done)
	}()
	select {
	case <-done:
	case <-time.After(3 * time.Minute):
	}
}

func (w *world) spawn(f func()) { w.tasks.Go(f) }

func (w *world) later(d time.Duration, f func()) {
	w.spawn(func() {
		time.Sleep(d)
		f()
	})
}

// impair excuses a member, or all of them, for a fault and its aftermath.
func (w *world) impair(member string, lasts time.Duration) {
	w.log.Record(history.Event{Kind: history.Impaired, Member: member})
	w.recoverAfter(member, lasts)
}

func (w *world) recoverAfter(member string, d time.Duration) {
	time.AfterFunc(d+aftermath, func() { w.log.Record(history.Event{Kind: history.Recovered, Member: member}) })
}

func (w *world) reach(what string) { w.reached.add(what, 1) }

func (w *world) fault(name, format string, args ...any) {
	w.reach("fault " + name)
	w.note("FAULT "+name+": "+format, args...)
}

func (w *world) note(format string, args ...any) {
	w.log.Record(history.Event{Kind: history.Note, Text: fmt.Sprintf(format, args...)})
}

func (w *world) wasSought(p history.Partition) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.sought[p]
}
