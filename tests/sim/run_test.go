package sim

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/IBM/sarama"
	"golang.org/x/time/rate"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/history"
)

// errAfterLoss is a handler's own error for a partition that has gone. It must not end Run.
var errAfterLoss = errors.New("the database has closed the connection")

// job is one Run or RunBatches with options that the seed chose. It checks that each
// option does what it says.
type job struct {
	s    *subscription
	in   scope
	like history.Event

	began          time.Time
	attempts       int
	timeout, delay time.Duration
	limiter        *rate.Limiter // of every key but unlimitedKey

	mu     sync.Mutex
	tokens int
	failed map[attemptAt]failedAttempt
}

const unlimitedKey = "z"

type attemptAt struct {
	history.Partition
	lease, offset int64
}

type failedAttempt struct {
	number    int
	permanent bool
	retryAt   time.Time
}

// runJob is run for a seed with RunOptions.
func (s *subscription) runJob(ctx context.Context, own *enclosure, kind string) error {
	d := s.dice
	j := &job{s: s, in: scope{inHandler, s, own}, began: time.Now(), attempts: 1, failed: map[attemptAt]failedAttempt{}}
	opts := j.chooseOptions()
	if kind == "RunBatches" {
		size := 1 + d.n(6)
		return s.sub.Load().RunBatches(ctx, size, d.upTo(500*time.Millisecond), func(ctx context.Context, recs []kloop.Record) error {
			elsewhere := func(r kloop.Record) bool { return r.TopicPartition() != recs[0].TopicPartition() }
			if len(recs) > size || slices.ContainsFunc(recs, elsewhere) {
				s.m.surprise("a batch of up to %d records of one partition is %v", size, recs)
			}
			return j.attempt(ctx, s.deliver(j.like, false, recs...))
		}, opts...)
	}
	order, promised := orderOf(kind)
	j.like.Order = promised
	return s.sub.Load().Run(ctx, j.handle, slices.Concat(opts, j.chooseWaits(), []kloop.RunOption{kloop.WithOrder(order)})...)
}

func (j *job) chooseOptions() []kloop.RunOption {
	d := j.s.dice
	opts := []kloop.RunOption{kloop.WithWorkers(1 + d.n(4))}
	if d.chance(0.6) {
		j.attempts = 2 + d.n(2)
		opts = append(opts, kloop.WithRetry(j.attempts, 20*time.Millisecond, time.Second))
	}
	if d.chance(0.4) {
		j.timeout = 100*time.Millisecond + d.upTo(time.Second)
		opts = append(opts, kloop.WithHandlerTimeout(j.timeout))
	}
	// A dead letter is in no transaction.
	if j.s.m.w.plan.Theme != transactions && d.chance(0.6) {
		opts = append(opts, kloop.WithOnFailure(j.onFailure))
	}
	return opts
}

func (j *job) chooseWaits() (opts []kloop.RunOption) {
	d := j.s.dice
	if d.chance(0.4) {
		j.delay, j.like.Waits = 1500*time.Millisecond, true
		opts = append(opts, kloop.WithNotBefore(j.due))
	}
	if d.chance(0.4) {
		j.limiter, j.like.Waits = rate.NewLimiter(pick[rate.Limit](d, 8, 30), 1+d.n(2)), true
		opts = append(opts, kloop.WithLimiter(j.limiterOf))
	}
	if d.chance(0.5) {
		opts = append(opts, kloop.WithMaxInFlight(1+d.n(8)))
	}
	return opts
}

// due is not in the order of offsets.
func (j *job) due(rec kloop.Record) time.Time {
	return rec.Timestamp.Add(j.delay * time.Duration(rec.Offset%3) / 2)
}

func (j *job) limiterOf(rec kloop.Record) *rate.Limiter {
	if string(rec.Key) == unlimitedKey {
		return nil
	}
	return j.limiter
}

func (j *job) handle(ctx context.Context, rec kloop.Record) error {
	held := j.s.deliver(j.like, true, rec)
	at, number := attemptAt{held[0].event.Partition, held[0].event.Lease, rec.Offset}, kloop.Attempt(ctx)
	j.checkWaits(rec)
	j.checkRetry(at, number)
	err := j.attempt(ctx, held)
	if err == nil {
		return nil
	}
	f := failedAttempt{number: number}
	switch d := j.s.dice; {
	case d.chance(0.3):
		j.s.m.w.reach("option Permanent")
		f.permanent, err = true, kloop.Permanent(err)
	case d.chance(0.4):
		wait := d.upTo(2 * time.Second)
		f.retryAt, err = time.Now().Add(wait), kloop.RetryAfter(err, wait)
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.failed[at] = f
	return err
}

func (j *job) checkWaits(rec kloop.Record) {
	m := j.s.m
	if early := time.Until(j.due(rec)); early > 0 {
		m.surprise("record %d came %v before it was due", rec.Offset, early)
	} else if early == 0 && j.due(rec).After(rec.Timestamp) {
		m.w.reach("option WithNotBefore")
	}
	limiter := j.limiterOf(rec)
	if limiter == nil {
		return
	}
	m.w.reach("option WithLimiter")
	j.mu.Lock()
	defer j.mu.Unlock()
	j.tokens++
	if most := limiter.Burst() + int(float64(limiter.Limit())*(time.Since(j.began)+time.Millisecond).Seconds()); j.tokens > most {
		m.surprise("%d attempts began where the limiter allows %d", j.tokens, most)
	}
}

// checkRetry holds an attempt to what the error of the one before it asked for.
func (j *job) checkRetry(at attemptAt, number int) {
	j.mu.Lock()
	last, found := j.failed[at]
	j.mu.Unlock()
	switch m := j.s.m; {
	case !found || at.lease == history.EndedLease || number == 1: // a Pause starts the count again
	case last.permanent || number != last.number+1 || time.Now().Before(last.retryAt):
		m.surprise("attempt %d at record %d follows %+v", number, at.offset, last)
	case !last.retryAt.IsZero():
		m.w.reach("option RetryAfter")
	}
}

// attempt handles a record or a batch.
func (j *job) attempt(ctx context.Context, held []delivery) error {
	s, m := j.s, j.s.m
	if number := kloop.Attempt(ctx); number < 1 || number > j.attempts {
		m.surprise("this is attempt %d of %d", number, j.attempts)
	}
	if deadline, has := ctx.Deadline(); has != (j.timeout > 0) || has && time.Until(deadline) != j.timeout {
		m.surprise("an attempt with a timeout of %v has the deadline %v", j.timeout, deadline)
	}
	if m.w.plan.Theme == transactions || m.w.calm.Load() {
		return s.handle(j.in, errPlanned, held)
	}
	var err error
	switch {
	case m.w.plan.LongStalls && s.dice.chance(0.06):
		err = j.hang(ctx)
	case s.dice.chance(0.1):
		err = j.await(ctx, s.dice.upTo(2*time.Second))
	case s.fails(0.15):
		err = errPlanned
	}
	if err != nil {
		s.letGo(false, held...)
		return err
	}
	return s.handle(j.in, errPlanned, held)
}

// await is a call to a service that heeds its context, but has errors of its own.
func (j *job) await(ctx context.Context, takes time.Duration) error {
	switch w := j.s.m.w; {
	case sleep(ctx, takes):
		return nil
	case errors.Is(context.Cause(ctx), kloop.ErrNotAssigned):
		w.reach("state handler failed after a loss")
		return errAfterLoss
	case errors.Is(ctx.Err(), context.DeadlineExceeded):
		w.reach("option WithHandlerTimeout")
	}
	return errPlanned
}

// hang ignores its context for longer than the max poll interval.
func (j *job) hang(ctx context.Context) error {
	m := j.s.m
	defer m.away()()
	// A handler may be timed from the first look at its worker.
	time.Sleep(maxPoll + 2*time.Second)
	m.w.reach("state handler hung")
	// Stop and Unsubscribe suspend the interval.
	if status, err := m.c.Status(context.Background()); err == nil && status.Ready && !j.s.ending.Load() && !j.s.toEnd {
		m.surprise("a handler hangs, and the consumer is ready")
	}
	return j.await(ctx, time.Millisecond+j.s.dice.upTo(3*time.Second))
}

// onFailure writes a dead letter. To the checker that is one more delivery.
func (j *job) onFailure(ctx context.Context, rec kloop.Record, cause error) error {
	s := j.s
	held := s.deliver(j.like, true, rec)
	if errors.Is(cause, errAfterLoss) {
		s.m.surprise("record %d is a dead letter because its partition was lost", rec.Offset)
	}
	err := kloop.DeadLetter(deadLetters{s, rec.Offset}, "dead")(ctx, rec, cause)
	if err != nil {
		s.letGo(false, held...)
		return err
	}
	s.m.w.reach("option DeadLetter")
	done := held[0].event
	done.At, done.Kind = 0, history.Done // also under manual marks
	s.m.record(done)
	return nil
}

// deadLetters is a producer that expects the dead letter of one record.
type deadLetters struct {
	s      *subscription
	offset int64
}

func (p deadLetters) SendMessage(msg *sarama.ProducerMessage) (int32, int64, error) {
	time.Sleep(p.s.dice.upTo(50 * time.Millisecond))
	value, err := msg.Value.Encode()
	must(err)
	p.s.m.checkValue(p.offset, value)
	named := func(h sarama.RecordHeader) bool {
		return string(h.Key) == "__dlq.errors.offset" && string(h.Value) == strconv.FormatInt(p.offset, 10)
	}
	if !slices.ContainsFunc(msg.Headers, named) {
		p.s.m.surprise("the dead letter of record %d has the headers %q", p.offset, msg.Headers)
	}
	if p.s.fails(0.2) {
		return 0, 0, fmt.Errorf("no leader: %w", errPlanned)
	}
	return 0, 0, nil
}

// skip does what an operator would: it skips a record that holds a partition up, or
// one shortly after it.
func (m *member) skip() {
	status, err := m.c.Status(context.Background())
	blocked := slices.DeleteFunc(status.Partitions, func(p kloop.PartitionStatus) bool { return p.Blocker == nil })
	if err != nil || len(blocked) == 0 {
		return
	}
	p := pick(m.dice, blocked...)
	e := history.Event{Op: history.Skip, Partition: partitions(p.TopicPartition)[0], Offset: p.Blocker.Offset + pick[int64](m.dice, 0, 0, 1, 2)}
	if m.call(e, func() error { return m.c.Skip(context.Background(), p.TopicPartition, e.Offset) }) == nil {
		m.w.reach("call Skip")
	}
}
