package sched_test

import (
	"errors"
	"flag"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/time/rate"
	"pgregory.net/rapid"

	"github.com/kloop/kloop/internal/sched"
)

func TestMain(m *testing.M) {
	if err := flag.Set("rapid.seed", "1"); err != nil { // the command line may choose another
		panic(err)
	}
	m.Run()
}

// record is a task, with what a plain model knows about it.
type record struct {
	partition, key int
	offset         int64
	due            time.Duration
	// dropped is set once it must not start again, and left once the scheduler has let go of it.
	running, dropped, left bool
}

// model drives a scheduler at random, and checks every claim.
type model struct {
	*sched.Scheduler[*record]
	cfg        sched.Config[*record]
	now        time.Duration
	partitions [3]*sched.Partition[*record]
	states     [3]sched.State
	full       [3]bool
	limiters   []*rate.Limiter
	records    []*record
	claims     []*sched.Claim[*record]
}

func newModel(t *rapid.T) *model {
	m := &model{limiters: []*rate.Limiter{nil, nil, rate.NewLimiter(1, 1), rate.NewLimiter(5, 2)}}
	m.cfg = sched.Config[*record]{
		Start: start, Order: sched.Order(rapid.IntRange(0, 2).Draw(t, "order")), Workers: 3, MaxInFlight: 12, Budget: 300, QueueBytes: 3,
		Copy: func(r **record) { require.False(t, (*r).running, "a handler may be reading it") },
		Release: func(r **record) {
			require.False(t, (*r).left || (*r).running)
			(*r).left = true
		},
	}
	if m.cfg.Order == sched.ByPartition {
		m.cfg.BatchSize = rapid.SampledFrom([]int{0, 5}).Draw(t, "batch")
	}
	m.Scheduler = sched.New(m.cfg)
	for i := range m.partitions {
		m.partitions[i] = sched.NewPartition[*record](func() { m.full[i] = false })
	}
	return m
}

func (m *model) add(t *rapid.T, p int) {
	room, _ := m.Room(m.partitions[p], m.now)
	m.full[p] = m.full[p] || room == 0
	entries := make([]sched.Entry[*record], min(room, rapid.IntRange(1, 6).Draw(t, "count")))
	for i := range entries {
		r := &record{partition: p, key: rapid.IntRange(0, 9).Draw(t, "key"), offset: int64(len(m.records))}
		m.records = append(m.records, r)
		entries[i] = sched.Entry[*record]{
			Task: r, Offset: r.offset, Key: uint64(r.key), Bytes: 10,
			Due: m.now + rapid.SampledFrom([]time.Duration{0, 0, time.Second}).Draw(t, "delay"),
		}
		if m.cfg.BatchSize == 0 {
			r.due, entries[i].Limiter = entries[i].Due, rapid.SampledFrom(m.limiters).Draw(t, "limiter")
		}
	}
	m.Add(m.partitions[p], entries, m.now)
	if rapid.Bool().Draw(t, "caught up") {
		m.CaughtUp(m.partitions[p], m.now)
	}
}

func (m *model) next(t *rapid.T) bool {
	c := new(sched.Claim[*record])
	if !m.Next(c, m.now) {
		require.Zero(t, m.Ready(m.now), "a worker would be woken for nothing")
		return false
	}
	first := c.Entries[0].Task
	require.NotEqual(t, sched.Held, m.states[first.partition])
	for _, r := range m.records[:first.offset] {
		ordered := m.cfg.Order == sched.ByPartition || m.cfg.Order == sched.ByKey && r.key == first.key
		if r.partition == first.partition && ordered && !r.left {
			t.Fatalf("%d starts before %d is over", first.offset, r.offset)
		}
	}
	for _, e := range c.Entries {
		require.False(t, e.Task.running || e.Task.dropped || e.Task.left)
		require.LessOrEqual(t, e.Task.due, m.now)
		e.Task.running = true
	}
	m.claims = append(m.claims, c)
	return true
}

func (m *model) done(i int, r sched.Result) {
	c := m.claims[i]
	m.claims = slices.Delete(m.claims, i, i+1)
	for j, e := range c.Entries {
		e.Task.running, e.Task.dropped = false, e.Task.dropped || j < r.Finished
	}
	if r.Failures > 0 && m.cfg.BatchSize == 0 {
		c.Entries[r.Finished].Task.due = m.now + r.Wait
	}
	m.Done(c, r, m.now)
}

func (m *model) endAClaim(t *rapid.T) {
	if len(m.claims) == 0 {
		return
	}
	i := rapid.IntRange(0, len(m.claims)-1).Draw(t, "claim")
	n := len(m.claims[i].Entries)
	partly := rapid.IntRange(0, n-1).Draw(t, "finished")
	results := []sched.Result{{Finished: n}, {Finished: n}, {Split: true}}
	if m.cfg.BatchSize > 0 {
		partly = 0
	} else {
		results = results[:2]
	}
	results = append(results, sched.Result{Finished: partly}, sched.Result{Finished: partly, Failures: 1, Err: errors.ErrUnsupported, Wait: time.Second})
	m.done(i, rapid.SampledFrom(results).Draw(t, "result"))
}

func (m *model) dropAll(p int) {
	for _, r := range m.records {
		r.dropped = r.dropped || r.partition == p
	}
}

// finishAll does the work that is left, waiting only for the scheduler's deadline.
func (m *model) finishAll(t *rapid.T) {
	for p := range m.partitions {
		m.states[p] = sched.Open
		m.SetState(m.partitions[p], sched.Open, m.now)
	}
	for !m.Empty() {
		if len(m.claims) > 0 || m.next(t) {
			m.done(0, sched.Result{Finished: len(m.claims[0].Entries)})
			continue
		}
		deadline, ok := m.Deadline(m.now)
		require.True(t, ok && deadline > m.now, "records are left that nothing will start")
		m.now = deadline
	}
}

func TestEveryRecordIsHandledOnceInOrderAndNotBeforeItIsDue(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		m := newModel(t)
		for range 150 {
			p := rapid.IntRange(0, 2).Draw(t, "partition")
			switch rapid.SampledFrom([]string{"add", "next", "done", "next", "done", "sleep", "skip", "state", "reset", "remove"}).Draw(t, "step") {
			case "add":
				m.add(t, p)
			case "next":
				m.next(t)
			case "done":
				m.endAClaim(t)
			case "sleep":
				m.now += 400 * time.Millisecond
			case "skip":
				offset := int64(len(m.records) - 1 - rapid.IntRange(0, 10).Draw(t, "back"))
				_, found := m.Skip(m.partitions[p], offset, m.now)
				require.Equal(t, offset >= 0 && m.records[offset].partition == p && !m.records[offset].dropped, found)
				if found {
					m.records[offset].dropped = true
				}
			case "state":
				m.states[p] = sched.State(rapid.IntRange(0, 2).Draw(t, "state"))
				m.SetState(m.partitions[p], m.states[p], m.now)
			case "reset":
				m.Reset(m.partitions[p], m.now)
				m.dropAll(p)
			case "remove":
				if !m.partitions[p].Running() {
					for _, r := range m.Remove(m.partitions[p], m.now) {
						require.False(t, r.dropped)
						r.dropped = true
					}
				}
			}
			for _, r := range m.records {
				if r.left != (r.dropped && !r.running) {
					t.Fatalf("the scheduler and the model disagree about %+v", *r)
				}
			}
		}
		m.finishAll(t)
		require.True(t, m.Idle())
		require.Equal(t, [3]bool{}, m.full)
		for _, p := range m.partitions {
			require.False(t, p.Retrying() || p.Waiting() || p.Running())
			records, bytes := m.Room(p, m.now)
			require.Equal(t, []int{m.cfg.MaxInFlight, m.cfg.Budget}, []int{records, bytes})
		}
	})
}
