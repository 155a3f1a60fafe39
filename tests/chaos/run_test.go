//go:build unix

package chaos

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/IBM/sarama"
	"golang.org/x/time/rate"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/history"
)

// reader is how a member reads. Members take them in turn.
type reader string

const (
	plainRun    reader = "Run"
	keyedRun    reader = "Run by key" // with every option
	recordsLoop reader = "Records"
	runBatches  reader = "RunBatches"
)

var readers = []reader{plainRun, keyedRun, recordsLoop, runBatches}

// What befalls a record depends on its offset, so that every owner meets the same.
var (
	errBusy    = errors.New("busy")    // the first attempt asks for a retry
	errSlow    = errors.New("slow")    // the first attempt times out
	errInvalid = errors.New("invalid") // it becomes a dead letter
	errStuck   = errors.New("stuck")   // it waits until it is skipped
)

const deadLetter = "dead letter"

func mishapOf(offset int64) error {
	return map[int64]error{7: errBusy, 13: errSlow, 23: errInvalid, 37: errStuck}[offset%50]
}

func (m *member) sharedOptions(like history.Event) []kloop.RunOption {
	return []kloop.RunOption{
		kloop.WithWorkers(4), kloop.WithRetry(3, 20*time.Millisecond, time.Second), kloop.WithHandlerTimeout(200 * time.Millisecond),
		kloop.WithOnFailure(func(ctx context.Context, rec kloop.Record, err error) error {
			return kloop.DeadLetter(deadLetters{m, like, rec}, "dead")(ctx, rec, err)
		}),
	}
}

func (m *member) runByKey(ctx context.Context, sub *kloop.Subscription) error {
	like := history.Event{Order: history.ByKey, Waits: true}
	limiter := rate.NewLimiter(500, 5)
	handle := func(ctx context.Context, rec kloop.Record) error {
		return m.attempt(like, []kloop.Record{rec}, func() error { return outcome(ctx, mishapOf(rec.Offset)) })
	}
	return sub.Run(ctx, handle, append(m.sharedOptions(like), kloop.WithOrder(kloop.OrderByKey),
		kloop.WithNotBefore(func(rec kloop.Record) time.Time {
			return rec.Timestamp.Add(time.Duration(rec.Offset%3) * 200 * time.Millisecond)
		}),
		kloop.WithLimiter(func(kloop.Record) *rate.Limiter { return limiter }))...)
}

func (m *member) runBatches(ctx context.Context, sub *kloop.Subscription) error {
	return sub.RunBatches(ctx, 8, 100*time.Millisecond, func(ctx context.Context, recs []kloop.Record) error {
		return m.attempt(history.Event{}, recs, func() error {
			if slices.ContainsFunc(recs, func(r kloop.Record) bool { return errors.Is(mishapOf(r.Offset), errInvalid) }) {
				return kloop.Permanent(errInvalid)
			}
			return outcome(ctx, mishapOf(recs[0].Offset))
		})
	}, m.sharedOptions(history.Event{})...)
}

func outcome(ctx context.Context, mishap error) error {
	switch {
	case errors.Is(mishap, errInvalid):
		return kloop.Permanent(mishap)
	case errors.Is(mishap, errStuck):
		return kloop.RetryAfter(mishap, time.Hour)
	case kloop.Attempt(ctx) > 1:
		return nil
	case errors.Is(mishap, errSlow):
		<-ctx.Done()
		return mishap
	default:
		return kloop.RetryAfter(mishap, 100*time.Millisecond)
	}
}

// attempt records the delivery of records, and what work made of them.
func (m *member) attempt(like history.Event, recs []kloop.Record, work func() error) error {
	tell := func(kind history.Kind) {
		for _, rec := range recs {
			like.Kind, like.Offset = kind, rec.Offset
			like.Partition = history.Partition{Topic: rec.Topic, Index: rec.Partition}
			if like.Order == history.ByKey {
				like.Key = string(rec.Key)
			}
			m.record(like)
		}
	}
	tell(history.Deliver)
	err := work()
	if err != nil {
		like.Text = err.Error()
		tell(history.Undone)
	} else {
		tell(history.Done)
	}
	return err
}

// deadLetters is a producer whose topic is the history.
type deadLetters struct {
	m    *member
	like history.Event
	rec  kloop.Record
}

func (p deadLetters) SendMessage(*sarama.ProducerMessage) (int32, int64, error) {
	p.like.Text = deadLetter
	return 0, 0, p.m.attempt(p.like, []kloop.Record{p.rec}, func() error { return nil })
}

// skipStuck is an operator who skips each record that is stuck.
func (m *member) skipStuck(ctx context.Context, c *kloop.Consumer) {
	every(ctx, 200*time.Millisecond, func() {
		status, _ := c.Status(ctx) // empty after Close
		for _, p := range status.Partitions {
			if p.Blocker != nil && errors.Is(p.Blocker.Err, errStuck) {
				e := history.Event{Op: history.Skip, Partition: history.Partition{Topic: p.Topic, Index: p.Partition}, Offset: p.Blocker.Offset}
				_ = m.call(ctx, e, func() error { return c.Skip(ctx, p.TopicPartition, e.Offset) }) // the partition may have gone
			}
		}
	})
}
