package share_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"
	"golang.org/x/time/rate"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/history"
)

// What a job's value tells its handler to do.
const (
	jobQuick  = "quick"
	jobSlow   = "slow"
	jobLong   = "long"   // outlasts a lock
	jobFlaky  = "flaky"  // fails once
	jobBad    = "bad"    // is rejected
	jobPoison = "poison" // always fails
)

// world is a share group whose members come and go, with a checker that watches
// their applications and their connections. The simulation and the run on real
// nodes differ only in their faults.
type world struct {
	*env
	checker *history.ShareChecker
	// hurried lets members close with a deadline, or end their Run's context.
	hurried bool
	// running ends when the members are to close for good.
	running context.Context
	stop    context.CancelFunc
	wg      sync.WaitGroup

	mu    sync.Mutex
	links map[string]*cluster.Link // of every member so far
	live  []*cluster.Link          // by slot
}

const closeTimeout = 45 * time.Second

// newWorld starts so many slots, in each of which one member follows another.
func newWorld(e *env, seed uint64, slots int, hurried bool) *world {
	w := &world{
		env: e, checker: &history.ShareChecker{Limit: 5}, hurried: hurried,
		links: map[string]*cluster.Link{}, live: make([]*cluster.Link, slots),
	}
	w.running, w.stop = context.WithCancel(e.Context())
	for slot := range slots {
		random := rand.New(rand.NewPCG(seed, uint64(slot)))
		w.wg.Go(func() {
			for life := 0; w.running.Err() == nil; life++ {
				w.runMember(slot, fmt.Sprintf("%d.%d", slot, life), random)
			}
		})
	}
	e.t.Cleanup(func() {
		w.stop()
		w.wg.Wait()
	})
	return w
}

// produce writes a burst of jobs. Most bursts are all quick, so that members
// acquire ahead.
func (w *world) produce(p *cluster.Producer, random *rand.Rand, partitions int32) {
	mixed, jobs := random.IntN(3) == 0, make([]cluster.Record, 1+random.IntN(60))
	for i := range jobs {
		kind := jobQuick
		if n := random.IntN(100); mixed && n < 14 {
			kind = [14]string{jobPoison, jobLong, jobBad, jobBad, jobFlaky, jobFlaky, jobFlaky,
				jobSlow, jobSlow, jobSlow, jobSlow, jobSlow, jobSlow, jobSlow}[n]
		}
		jobs[i] = cluster.Record{Partition: random.Int32N(partitions), Key: []byte(kind), Value: fmt.Append(nil, random.Uint64())}
	}
	for i, offset := range p.Produce(w.topic, jobs...) {
		w.checker.Produced(history.ShareRecord{Partition: jobs[i].Partition, Offset: offset}, string(jobs[i].Value))
	}
}

func recordOf(r kloop.Record) history.ShareRecord {
	return history.ShareRecord{Partition: r.Partition, Offset: r.Offset}
}

// work does a job, and tells the checker what it wants to become of the record.
func (w *world) work(ctx context.Context, member string, r kloop.Record) error {
	kind := string(r.Key)
	length := map[string]time.Duration{jobSlow: lockTime() / 10, jobLong: lockTime() * 6 / 5}[kind]
	if err := pause(ctx, max(length, time.Millisecond)); err != nil {
		return err
	}
	switch {
	case kind == jobPoison, kind == jobFlaky && r.Deliveries() == 1 && kloop.Attempt(ctx) <= 1:
		return errDown
	case kind == jobBad:
		w.checker.Finished(time.Now(), member, recordOf(r), history.AckReject)
		return kloop.Permanent(errDown)
	}
	w.checker.Finished(time.Now(), member, recordOf(r), history.AckAccept)
	return nil
}

// runMember is the life of one member, from NewShareConsumer to Close.
func (w *world) runMember(slot int, name string, random *rand.Rand) {
	link := w.Link()
	w.mu.Lock()
	w.links[name], w.live[slot] = link, link
	w.mu.Unlock()
	c, err := kloop.NewShareConsumer(w.Brokers(), kloop.WithGroup(w.group), kloop.WithDialer(link.Dial),
		kloop.WithLogger(slog.New(slog.DiscardHandler)), kloop.WithMaxPollRecords(1+random.IntN(8)),
		kloop.WithCloseTimeout(closeTimeout), kloop.WithPollGrace(closeTimeout))
	if !assert.NoError(w.t, err) {
		return
	}
	ctx, cancel := context.WithCancel(w.Context())
	defer cancel()
	var reader sync.WaitGroup
	defer reader.Wait()
	if c.Subscribe(w.running, []string{w.topic}) == nil { // a fault may make it fail
		read := w.reader(c, name, random)
		reader.Go(func() {
			if err := read(ctx); !errors.Is(err, kloop.ErrClosed) && ctx.Err() == nil {
				assert.NoError(w.t, err, "member %s", name)
			}
		})
	}
	life := 5*time.Second + time.Duration(random.Int64N(int64(time.Minute)))
	if w.hurried && random.IntN(2) == 0 {
		life /= 10 // so that it is likely to end in the middle of a burst
	}
	_ = pause(w.running, life)

	patience := closeTimeout
	if w.hurried && random.IntN(2) == 0 {
		patience = time.Duration(1+random.IntN(4)) * time.Second
	}
	if w.hurried && random.IntN(3) == 0 {
		cancel()
	}
	deadline, stop := context.WithTimeout(context.Background(), patience)
	defer stop()
	begun := time.Now()
	_ = c.CloseContext(deadline) // what it reports is delivered again
	if !cluster.IsReal() {
		assert.LessOrEqual(w.t, time.Since(begun), patience, "the Close of member %s", name)
	}
}

// reader chooses how a member reads.
func (w *world) reader(c *kloop.ShareConsumer, name string, random *rand.Rand) func(context.Context) error {
	if random.IntN(4) == 0 {
		return func(ctx context.Context) error { return w.pollLoop(ctx, c, name) }
	}
	opts := []kloop.RunOption{kloop.WithWorkers(1 + random.IntN(8)), kloop.WithRetry(1+random.IntN(2), time.Second, time.Second)}
	if random.IntN(4) == 0 {
		limiter := rate.NewLimiter(50, 5)
		opts = append(opts, kloop.WithLimiter(func(kloop.Record) *rate.Limiter { return limiter }))
	}
	return func(ctx context.Context) error {
		return c.Run(ctx, func(ctx context.Context, r kloop.Record) error {
			if kloop.Attempt(ctx) == 1 {
				w.checker.Delivered(name, recordOf(r), string(r.Value), r.Deliveries())
			}
			return w.work(ctx, name, r)
		}, opts...)
	}
}

// pollLoop works on each polled batch at once, and flushes after it.
func (w *world) pollLoop(ctx context.Context, c *kloop.ShareConsumer, name string) error {
	for {
		recs, err := c.Poll(ctx)
		if err != nil {
			return err
		}
		var jobs sync.WaitGroup
		settled := make([]bool, len(recs))
		for i, r := range recs {
			w.checker.Delivered(name, recordOf(r), string(r.Value), r.Deliveries())
			jobs.Go(func() {
				switch err := w.work(ctx, name, r); {
				case err == nil:
					settled[i] = c.Accept(r) == nil
				case string(r.Key) == jobBad && ctx.Err() == nil:
					settled[i] = c.Reject(r) == nil
				default:
					_ = c.Release(r) // a lost lock releases it too
				}
			})
		}
		jobs.Wait()
		if c.Flush(w.Context()) != nil {
			continue
		}
		for i, r := range recs {
			if settled[i] {
				w.checker.Confirmed(recordOf(r), r.Deliveries())
			}
		}
	}
}

// breakLink puts a fault into the connections of one member.
func (w *world) breakLink(random *rand.Rand) (heal func()) {
	w.mu.Lock()
	link := w.live[random.IntN(len(w.live))]
	w.mu.Unlock()
	if link == nil {
		return func() {}
	}
	brokers := w.Brokers()
	brokers = brokers[random.IntN(len(brokers)):]
	key := []kmsg.Key{kmsg.ShareFetch, kmsg.ShareAcknowledge, kmsg.ShareGroupHeartbeat}[random.IntN(3)]
	switch random.IntN(6) {
	case 0:
		link.Cut(brokers...)
	case 1:
		link.Refuse(brokers...)
	case 2:
		link.BlackHole(brokers...)
	case 3:
		link.DropReply(key)
	case 4:
		return link.HoldReply(key).Release
	case 5:
		return link.HoldRequest(key).Release
	}
	return link.Heal
}

// finish waits until the group has nothing left to deliver, and checks the history.
func (w *world) finish(faults bool) history.ShareTally {
	for w.ShareLag(w.group, w.topic) != 0 {
		require.NoError(w.t, pause(w.Context(), 2*time.Second), "the queue was not drained")
	}
	w.stop()
	w.wg.Wait()
	for name, link := range w.links {
		for _, req := range link.Requests() {
			eachAck(req.Body, func(r history.ShareRecord, ack history.Ack) { w.checker.Sent(req.At, name, r, ack) })
		}
	}
	tally, violations := w.checker.Finish(faults)
	require.Empty(w.t, violations)
	return tally
}

func eachAck(request kmsg.Request, visit func(history.ShareRecord, history.Ack)) {
	batch := func(partition int32, first, last int64, types []int8) {
		for offset := first; offset <= last; offset++ {
			visit(history.ShareRecord{Partition: partition, Offset: offset}, history.Ack(types[int(offset-first)%len(types)]))
		}
	}
	switch req := request.(type) {
	case *kmsg.ShareFetchRequest:
		for _, topic := range req.Topics {
			for _, p := range topic.Partitions {
				for _, b := range p.AcknowledgementBatches {
					batch(p.Partition, b.FirstOffset, b.LastOffset, b.AcknowledgeTypes)
				}
			}
		}
	case *kmsg.ShareAcknowledgeRequest:
		for _, topic := range req.Topics {
			for _, p := range topic.Partitions {
				for _, b := range p.AcknowledgementBatches {
					batch(p.Partition, b.FirstOffset, b.LastOffset, b.AcknowledgeTypes)
				}
			}
		}
	}
}
