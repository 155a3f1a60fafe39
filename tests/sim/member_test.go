package sim

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/history"
)

// member is one consumer and the application around it.
type member struct {
	w        *world
	name     string
	instance string
	dice     *dice
	link     *link
	// One of c and dropIn is set.
	c      *kloop.Consumer
	dropIn *dropIn
	// noListener says that no callback tells the history of its partitions.
	noListener bool

	// closing is set before the first Close, and gone after one has waited.
	closing, gone        atomic.Bool
	subscribing, stalled atomic.Int32

	// mu also makes a look at a lease and the event that tells of it one step.
	mu      sync.Mutex
	killed  bool
	remains bool
	subs    []*subscription
	leases  map[history.Partition]delivery // a record of the latest lease
	leaseID int64
	// owners follows the callbacks. The latest OnAssigned wins over a reader that has
	// yet to come back for its OnLost.
	owners map[history.Partition]*subscription
	// finished are records that were done, to be marked again much later.
	finished []delivery
	paused   []kloop.TopicPartition
	verdict  *string // of the first Close that waited
}

func (w *world) join() {
	d := w.dice.fork()
	m := &member{w: w, name: fmt.Sprint("m", len(w.members)+1), dice: d, leases: map[history.Partition]delivery{}, owners: map[history.Partition]*subscription{}}
	m.link = &link{m: m, dice: d.fork(), tap: tap{m: m, sessions: map[string][]history.Event{}}}
	m.link.paths, m.link.odd = map[string]*path{}, w.chooseOddities(d)
	for _, broker := range w.brokers {
		m.link.paths[broker] = &path{}
	}
	if w.plan.SlowLinks {
		m.link.reshape()
	}
	autoCommit := pick(d, 300*time.Millisecond, 2*time.Second, 5*time.Second)
	if w.plan.NoAutoCommit {
		autoCommit = 0
	}
	opts := []kloop.Option{
		kloop.WithGroup(group), kloop.WithClientID(m.name), kloop.WithDialer(m.link.dial),
		kloop.WithLogger(slog.New(notes{m})), kloop.WithAutoCommit(autoCommit),
		kloop.WithSessionTimeout(session), kloop.WithHeartbeatInterval(heartbeat),
		kloop.WithTimeouts(requestTimeout, requestTimeout), kloop.WithCloseTimeout(closeTimeout),
		kloop.WithMaxPollInterval(maxPoll), kloop.WithMaxPollRecords(1 + d.n(8)),
		kloop.WithFetchWait(pick(d, 2*time.Second, 3*time.Second), 1),
	}
	if w.plan.Backlog {
		opts = append(opts, kloop.WithBufferBytes(pick(d, 24<<10, 48<<10, 96<<10)))
		if d.chance(0.5) {
			opts = append(opts, kloop.WithFetchBytes(3*backlogValueBytes, 4*backlogValueBytes))
		}
	} else if d.chance(0.25) {
		opts = append(opts, kloop.WithBufferBytes(pick(d, 100, 1000)), kloop.WithFetchBytes(150, 400))
	}
	if w.plan.Refresh {
		opts = append(opts, kloop.WithOffsetRefresh(true))
	}
	switch {
	case w.plan.Protocol == "consumer":
		opts = append(opts, kloop.WithProtocol(pick(d, kloop.ProtocolConsumer, kloop.ProtocolAuto)))
	case w.plan.Release != "":
		opts = append(opts, kloop.WithProtocol(pick(d, kloop.ProtocolClassic, kloop.ProtocolAuto)))
	default:
		opts = append(opts, kloop.WithProtocol(kloop.ProtocolClassic))
	}
	if w.plan.Protocol == "classic eager" {
		opts = append(opts, kloop.WithStrategies(sarama.NewBalanceStrategyRange()))
	}
	isDropIn := w.plan.DropIn && !w.plan.Static && d.chance(0.6)
	if m.noListener = isDropIn || w.plan.NoListeners && d.chance(0.6); m.noListener {
		m.record(history.Event{Kind: history.NoListener})
	}
	if isDropIn {
		m.startDropIn(opts)
		w.members = append(w.members, m)
		return
	}
	if w.plan.Static && (w.calm.Load() || d.chance(0.7)) {
		w.reach("state static member")
		m.instance, m.remains = w.freeInstance(), true
		opts = append(opts, kloop.WithInstanceID(m.instance))
	}
	var err error
	m.c, err = kloop.NewConsumer(w.brokers, opts...)
	must(err)
	w.members = append(w.members, m)
	m.note("starts, with auto-commit %v and instance id %q", autoCommit, m.instance)

	selections := pick(d, []string{"a,b"}, []string{"a,b"}, []string{"a", "b"}, []string{"a", "b"}, []string{"a"}, []string{"[ab]"}, []string{"[ab]", "b"})
	if w.calm.Load() {
		selections = []string{"a,b"}
	} else if w.plan.LongStalls && d.chance(0.5) {
		selections = []string{"b", "[ab]"}
	}
	m.subscribing.Add(1)
	w.spawn(func() {
		defer m.subscribing.Add(-1)
		for _, selection := range selections {
			m.subscribe(selection)
		}
		m.status(context.Background())
	})
}

// freeInstance returns the lowest instance id that no running member has.
func (w *world) freeInstance() string {
	for i := 1; ; i++ {
		id := fmt.Sprint("i", i)
		taken := func(m *member) bool {
			// A join that is still on its way would fence the newcomer.
			return m.instance == id && (!m.gone.Load() || m.link.delayed())
		}
		if !slices.ContainsFunc(w.members, taken) {
			return id
		}
	}
}

// awaitsRestart reports whether a static member has gone and nobody has its id.
// Under KIP-848, kfake reserves its partitions for ever, where Kafka ends its session.
func (w *world) awaitsRestart() bool {
	inUse := map[string]bool{}
	for _, m := range w.members {
		if m.instance != "" {
			inUse[m.instance] = !m.gone.Load() || m.link.delayed()
		}
	}
	return w.plan.Protocol == "consumer" && slices.Contains(slices.Collect(maps.Values(inUse)), false)
}

// subscribe takes a pattern, or topics separated by commas.
func (m *member) subscribe(selection string) {
	s := &subscription{m: m, dice: m.dice.fork(), selection: selection, manual: m.dice.chance(0.3)}
	var assigned []string
	if m.w.plan.Assign {
		if assigned = m.w.reserve(s, selection); len(assigned) == 0 {
			return
		}
		s.selection = strings.Join(assigned, ",")
	}
	opts := []kloop.SubscribeOption{kloop.WithListener(s.listener())}
	if s.toEnd = m.w.plan.Theme == readsToEnd && !m.w.calm.Load() && m.dice.chance(0.6); s.toEnd {
		opts = append(opts, kloop.WithReadToEnd())
	}
	if s.manual {
		opts = append(opts, kloop.WithManualMarks())
	} else if m.dice.chance(0.3) {
		opts = append(opts, kloop.WithBufferReuse())
	}
	m.mu.Lock()
	s.name = fmt.Sprint("s", len(m.subs)+1)
	m.subs = append(m.subs, s)
	m.mu.Unlock()
	opts = append(opts, s.chooseRanges()...)

	var sub *kloop.Subscription
	err := m.call(history.Event{Op: "Subscribe", Sub: s.name, Text: fmt.Sprint(s.selection, " manual=", s.manual, " toEnd=", s.toEnd)}, func() (err error) {
		if len(assigned) > 0 {
			sub, err = s.assign(assigned, opts)
		} else if s.isPattern() {
			m.w.reach("state pattern")
			sub, err = m.c.SubscribePattern(context.Background(), selection, opts...)
		} else {
			sub, err = m.c.Subscribe(context.Background(), strings.Split(selection, ","), opts...)
		}
		return err
	})
	if err != nil {
		s.ending.Store(true)
		s.noteEnd()
		return
	}
	s.began = time.Now()
	s.sub.Store(sub)
	m.w.spawn(s.readUntilEnd)
}

// running returns the subscriptions that nothing has begun to end.
func (m *member) running() []*subscription {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(m.subs), func(s *subscription) bool { return s.ending.Load() || s.sub.Load() == nil })
}

// readsAll reports whether the member reads both topics, or may be about to.
func (m *member) readsAll() bool {
	var all string
	for _, s := range m.running() {
		if !s.toEnd {
			all += s.selection
		}
	}
	return m.dropIn != nil || m.subscribing.Load() > 0 || strings.Contains(all, "a") && strings.Contains(all, "b")
}

// owns is 1 if the member holds a partition. It is 2 if the subscription is ending,
// or will, since the group has yet to settle.
func (m *member) owns(p history.Partition) int {
	if m.noListener {
		return m.isGranted(p)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	s := m.owners[p]
	if s == nil || m.killed {
		return 0
	}
	return 1 + when(s.toEnd || s.ending.Load() || m.closing.Load(), 1)
}

// isGranted is owns for a member with no listener.
func (m *member) isGranted(p history.Partition) int {
	var granted bool
	m.link.change(func() { granted = slices.Contains(m.link.tap.granted, p) && !m.link.dead })
	m.mu.Lock()
	defer m.mu.Unlock()
	unsettled := slices.ContainsFunc(m.subs, func(s *subscription) bool { return (s.toEnd || s.ending.Load()) && !s.ended.Load() })
	return when(granted && !m.gone.Load(), 1+when(unsettled || m.closing.Load(), 1))
}

// noteEnd follows the end of a subscription. After the last one a member has no
// partition, even if its leave could not be sent, and with no listener nothing else says so.
func (s *subscription) noteEnd() {
	m := s.m
	s.ended.Store(true)
	m.link.change(func() {
		m.mu.Lock()
		idle := !slices.ContainsFunc(m.subs, func(s *subscription) bool { return !s.ended.Load() })
		m.mu.Unlock()
		if idle && m.noListener && !m.closing.Load() {
			m.link.tap.keepOnly(nil)
		}
	})
}

// checkValue notices a record whose memory was given to another.
func (m *member) checkValue(offset int64, value []byte) {
	if len(value) == 0 || !bytes.Equal(value, m.w.valueAt(int(value[0]), offset)) {
		m.surprise("record %d has the value %.16x", offset, value)
	}
}

func (m *member) record(e history.Event) int64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.recordLocked(e)
}

func (m *member) recordLocked(e history.Event) int64 {
	if m.killed {
		return 0
	}
	e.Member = m.name
	return m.w.log.Record(e)
}

func (m *member) note(format string, args ...any) {
	m.record(history.Event{Kind: history.Note, Text: fmt.Sprintf(format, args...)})
}

// surprise reports a broken promise that the checker has no event for.
func (m *member) surprise(format string, args ...any) {
	e := history.Event{Kind: history.Note, Member: m.name, Text: fmt.Sprintf(format, args...)}
	if e.At = m.record(e); e.At != 0 {
		m.w.mu.Lock()
		defer m.w.mu.Unlock()
		m.w.surprises = append(m.w.surprises, history.Violation{Rule: "calls do what they say", Event: e, Detail: e.Text})
	}
}

var (
	errPlanned  = errors.New("planned failure")
	errPanicked = errors.New("planned panic")
)

// call records f as a call. A planned panic that unwinds it becomes its error.
func (m *member) call(e history.Event, f func() error) (err error) {
	e.Kind, e.G = history.Call, goroutine()
	m.record(e)
	defer func() {
		if p := recover(); p == errPanicked { //nolint:errorlint // The very value must come back.
			err = errPanicked
		} else if p != nil {
			panic(p)
		}
		end := history.Event{Kind: history.Return, Op: e.Op, G: e.G}
		if err != nil {
			// A CommitOffsets can fail after it has replaced what is done.
			end.Err, end.Refused = err.Error(), e.Op == history.Seek
		}
		m.record(end)
	}()
	return f()
}

// away watches a reader that is busy with something else, until back is called.
// If that takes long, the member may lose its partitions.
func (m *member) away() (back func()) {
	timer := time.AfterFunc(stallLimit, func() {
		m.stalled.Add(1)
		m.w.reach("state reader stalled")
		m.w.log.Record(history.Event{Kind: history.Impaired, Member: m.name, Text: "a reader is stalled"})
	})
	return func() {
		if !timer.Stop() {
			m.stalled.Add(-1)
			m.w.recoverAfter(m.name, 0)
		}
	}
}

func goroutine() int64 {
	var buf [32]byte
	fields := bytes.Fields(buf[:runtime.Stack(buf[:], false)])
	id, err := strconv.ParseInt(string(fields[1]), 10, 64)
	must(err)
	return id
}

// notes puts a member's warnings in the history.
type notes struct{ m *member }

func (n notes) Enabled(_ context.Context, level slog.Level) bool { return level >= slog.LevelInfo }
func (n notes) WithAttrs([]slog.Attr) slog.Handler               { return n }
func (n notes) WithGroup(string) slog.Handler                    { return n }

func (n notes) Handle(_ context.Context, r slog.Record) error {
	text := "log: " + r.Message
	r.Attrs(func(a slog.Attr) bool {
		if a.Key != "stack" {
			text += " " + a.String()
		}
		return true
	})
	n.m.note("%s", text)
	return nil
}
