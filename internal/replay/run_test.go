package replay

import (
	"log/slog"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/background"
	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/feed"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/lease"
	"github.com/kloop/kloop/internal/notify"
	"github.com/kloop/kloop/tests/history"
)

const settleWithin = 2 * time.Minute

// run is one seed's consumer, replies and reader.
type run struct {
	facts
	reader
	t       *testing.T
	rand    *rand.Rand
	log     history.Log
	reached map[string]int
	classic bool
	faulty  bool

	port        *events.Port
	loop        *background.Loop
	now, wakeAt time.Time
	exchanges   []*exchange
}

func newRun(t *testing.T, seed uint64, reached map[string]int) *run {
	r := &run{t: t, rand: rand.New(rand.NewPCG(seed, 0)), reached: reached, now: time.Unix(1e9, 0), classic: seed%2 == 1}
	r.faulty = r.rand.IntN(3) > 0
	for i := range partitions {
		r.committed[i], r.target[i] = -1, true
	}
	cfg := background.DefaultConfig()
	cfg.Seeds, cfg.Logger, cfg.Classic = []string{brokerAddr}, slog.New(slog.DiscardHandler), r.classic
	cfg.Member.Group, cfg.Member.MemberID, cfg.Member.HeartbeatInterval = "g", "id", 500*time.Millisecond
	cfg.AutoCommit, cfg.MaxPollInterval, cfg.Member.RebalanceTimeout = time.Second, time.Minute, time.Minute
	if r.rand.IntN(2) == 0 {
		cfg.Member.Strategies = []sarama.BalanceStrategy{sarama.NewBalanceStrategyCooperativeSticky()}
	}
	if r.rand.IntN(2) == 0 {
		cfg.Fetch.Budget = 4 << 10
	}
	r.port = events.NewPort(notify.New(cfg.Logger, nil))
	r.loop = background.NewLoop(cfg, r.port, r)
	r.writer, r.feed = feed.New(lease.Owner{}, &r.port.Changed)
	r.leases = map[*lease.Progress]int64{}
	return r
}

func (r *run) record(e history.Event) {
	e.At, e.Member, e.Sub = r.now.UnixNano(), "m", "sub"
	r.log.Record(e)
}

func (r *run) reach(what string) { r.reached[what]++ }

// turn runs the loop only if it would have woken, so a missed wake-up shows as a stall.
func (r *run) turn() bool {
	if r.port.Result.IsSet() {
		return false
	}
	select {
	case <-r.loop.Wait():
	default:
		if r.wakeAt.IsZero() || r.now.Before(r.wakeAt) {
			return false
		}
	}
	r.wakeAt = r.loop.Turn(r.now)
	if r.wakeAt.Equal(r.now) {
		r.t.Fatal("the turn reached its bound")
	}
	if r.loop.Finished() {
		r.exchanges = nil
		r.loop.Exit()
	}
	return true
}

// step makes one move that needs no fault. With none, it lets time pass.
func (r *run) step() {
	moves := r.networkMoves()
	for _, i := range r.rand.Perm(len(moves) + 2) {
		switch {
		case i < len(moves):
			moves[i]()
			return
		case i == len(moves) && r.turn(), i > len(moves) && r.read():
			return
		}
	}
	next := r.now.Add(time.Second)
	for _, x := range r.exchanges {
		if x.due.Before(next) {
			next = x.due
		}
	}
	if !r.wakeAt.IsZero() && r.wakeAt.Before(next) {
		next = r.wakeAt
	}
	r.now = next
}

// until steps until done, or until limit has passed. Too many steps are a hot loop.
func (r *run) until(limit time.Duration, done func() bool) bool {
	deadline := r.now.Add(limit)
	for steps := 0; !done(); steps++ {
		if r.now.After(deadline) || steps > 100_000 {
			return false
		}
		r.step()
	}
	return true
}

// call posts an event that the loop answers at once.
func (r *run) call(e history.Event, event func(events.Reply[events.None]) events.Event) {
	e.Kind, e.G = history.Call, 2
	r.record(e)
	reply := events.NewReply[events.None](nil)
	r.port.Post(event(reply))
	r.turn()
	end := history.Event{Kind: history.Return, G: 2}
	if err := (<-reply.C).Err; err != nil {
		end.Err, end.Refused = err.Error(), true
	} else {
		r.reach(string(e.Op))
	}
	r.record(end)
}

func (r *run) setPaused(index int32, paused bool) {
	op := map[bool]history.Op{true: history.Pause, false: history.Resume}[paused]
	r.call(history.Event{Op: op, Partitions: []history.Partition{name(index)}}, func(reply events.Reply[events.None]) events.Event {
		return events.Pause{Reply: reply, Partitions: []kafka.TopicPartition{{Topic: topic, Partition: index}}, Paused: paused}
	})
}

func (r *run) rebalance() {
	if r.rebalancing = r.classic; !r.classic {
		r.epoch++
	}
}

// disturb does something that a healthy cluster or an application may do.
func (r *run) disturb() {
	i := r.rand.Int32N(partitions)
	switch r.rand.IntN(12) {
	case 0, 1:
		r.target[i] = !r.target[i]
		r.rebalance()
	case 2:
		r.rebalance()
	case 3:
		r.setPaused(i, r.rand.IntN(2) == 0)
	case 4:
		to := kafka.Position{Kind: kafka.AtOffset, Offset: r.rand.Int64N(r.end[i] + 1), Epoch: -1}
		r.call(history.Event{Op: history.Seek, Partition: name(i), Offset: to.Offset}, func(reply events.Reply[events.None]) events.Event {
			return events.Seek{Reply: reply, Partition: kafka.TopicPartition{Topic: topic, Partition: i}, To: to}
		})
	case 5:
		r.port.Post(events.Commit{Reply: events.NewReply[events.None](nil)})
	case 6:
		r.start[i] = max(r.start[i], r.end[i]-r.rand.Int64N(3))
		r.record(history.Event{Kind: history.Trimmed, Partition: name(i), Offset: r.start[i]})
	case 7:
		r.leaderEpoch++
	default:
		r.produce(i)
	}
}

func (r *run) produce(i int32) {
	n := 1 + r.rand.Int64N(6)
	r.record(history.Event{Kind: history.Produced, Partition: name(i), Offset: r.end[i], End: r.end[i] + n})
	r.end[i] += n
}

func (r *run) fault() {
	switch r.rand.IntN(8) {
	case 0:
		r.reach("eviction")
		r.member = false
	case 1: // nothing moves but the loop
		r.now = r.now.Add(time.Duration(r.rand.Int64N(int64(70 * time.Second))))
		r.turn()
	default:
		r.cutConnection()
	}
}

func (r *run) churn(steps int) {
	for ; steps > 0 && !r.port.Result.IsSet(); steps-- {
		switch n := r.rand.IntN(100); {
		case n < 10:
			r.disturb()
		case n < 13 && r.faulty:
			r.fault()
		case n < 20:
			r.now = r.now.Add(50 * time.Millisecond)
		default:
			r.step()
		}
	}
}

// play runs the seed to the end of Close.
func (r *run) play() {
	faulty := r.faulty
	r.faulty = false
	subscribed := events.NewReply[events.None](nil)
	r.port.Post(events.Subscribe{Reply: subscribed, Selection: events.Selection{Topics: []string{topic}}, Feed: r.writer, HasRevoked: true, HasOnLost: true, CaughtUp: make(chan struct{})})
	r.until(time.Minute, func() bool { return len(subscribed.C) > 0 })
	r.record(history.Event{Kind: history.Call, G: 1, Op: history.Read})
	if r.faulty = faulty; faulty {
		r.record(history.Event{Kind: history.Impaired})
	}
	r.churn(300 + r.rand.IntN(500))

	switch r.rand.IntN(4) {
	case 0:
		r.call(history.Event{Op: history.Stop}, func(reply events.Reply[events.None]) events.Event {
			return events.Stop{Reply: reply, Feed: &r.feed.Feed}
		})
		r.churn(100)
	case 1:
		r.reach("Unsubscribe")
		r.port.Post(events.Unsubscribe{Reply: events.NewReply[time.Time](nil), Feed: &r.feed.Feed})
		r.churn(r.rand.IntN(40))
	case 2:
		r.settle()
	}
	r.close()
}

func (r *run) settle() {
	r.faulty = false
	r.record(history.Event{Kind: history.Calm})
	for i := range int32(partitions) {
		r.target[i] = true
		r.setPaused(i, false)
		r.produce(i) // a Seek commits nothing until a record follows it
	}
	r.rebalance()
	r.until(settleWithin, func() bool {
		return r.committed == r.end && !slices.Contains(r.announced[:], false) && r.calling == nil
	})
	r.reach("settled")
	r.record(history.Event{Kind: history.Settled})
}

func (r *run) close() {
	r.record(history.Event{Kind: history.Call, G: 3, Op: history.Close})
	r.port.Post(events.LeaveOnClose{Reply: events.NewReply[time.Time](nil)})
	r.churn(r.rand.IntN(40))
	r.faulty = false
	if r.until(26*time.Second, r.port.Result.IsSet) { // else the checker finds the call open
		r.record(history.Event{Kind: history.Return, G: 3})
	}
	for r.read() {
	}
	r.record(history.Event{Kind: history.Return, G: 1})
	r.record(history.Event{Kind: history.Closed})
}
