package reading

import (
	"context"
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

// offsets lists, for each partition, offsets in the order of delivery.
type offsets map[int32][]int64

// span returns the offsets from first up to, but without, end.
func span(first, end int64) (list []int64) {
	for offset := first; offset < end; offset++ {
		list = append(list, offset)
	}
	return list
}

func offsetsOf(recs []kloop.Record) offsets {
	got := offsets{}
	for _, rec := range recs {
		got[rec.Partition] = append(got[rec.Partition], rec.Offset)
	}
	return got
}

// reader is a Records loop on a goroutine of its own.
type reader struct {
	e     *env
	recs  journal[kloop.Record]
	errs  journal[error]
	ended chan struct{}
	taken map[string]int // by topic
}

// read starts a reader for which any error fails the test.
func (e *env) read(sub *kloop.Subscription) *reader {
	r := e.readPastErrors(sub)
	e.T.Cleanup(func() { assert.Empty(e.T, r.errs.all(), "errors that reached the reader") })
	return r
}

// readPastErrors starts a reader that notes errors and goes on.
func (e *env) readPastErrors(sub *kloop.Subscription) *reader {
	r := &reader{e: e, ended: make(chan struct{}), taken: map[string]int{}}
	ctx, cancel := context.WithCancel(e.Context())
	go func() {
		defer close(r.ended)
		for rec, err := range sub.Records(ctx) {
			if err == nil {
				r.recs.add(rec)
			} else if ctx.Err() == nil {
				r.errs.add(err)
			}
		}
	}()
	e.T.Cleanup(func() {
		cancel()
		<-r.ended
		if e.T.Failed() {
			e.T.Logf("the reader got %.1000s and the errors %.1000s", fmt.Sprint(offsetsOf(r.recs.all())), fmt.Sprint(r.errs.all()))
		}
	})
	return r
}

// fresh returns a topic's records that have not been taken.
func (r *reader) fresh(topic string) []kloop.Record {
	return slices.DeleteFunc(r.recs.all(), func(rec kloop.Record) bool { return rec.Topic != topic })[r.taken[topic]:]
}

// take waits for n fresh records of a topic, and returns all that are fresh.
func (r *reader) take(topic string, n int) (recs []kloop.Record) {
	r.e.T.Helper()
	r.e.Await("records of "+topic, func() bool {
		recs = r.fresh(topic)
		return len(recs) >= n
	})
	r.taken[topic] += len(recs)
	return recs
}

// expect requires the next records of a filled topic to be just these.
func (r *reader) expect(topic string, want offsets) []kloop.Record {
	r.e.T.Helper()
	n := 0
	for _, list := range want {
		n += len(list)
	}
	recs := r.take(topic, n)
	requireFilled(r.e.T, want, recs)
	return recs
}

func requireFilled(t *testing.T, want offsets, recs []kloop.Record) {
	t.Helper()
	require.Equal(t, want, offsetsOf(recs))
	for _, rec := range recs {
		require.Equal(t, string(cluster.Value(rec.Partition, rec.Offset)), string(rec.Value))
	}
}

// firstError waits for the reader's first error.
func (r *reader) firstError() error {
	r.e.T.Helper()
	r.e.Await("an error at the reader", func() bool { return len(r.errs.all()) > 0 })
	return r.errs.all()[0]
}

func (r *reader) running() bool {
	select {
	case <-r.ended:
		return false
	default:
		return true
	}
}

// requirePartitionError returns the offset that the error names.
func requirePartitionError(t *testing.T, err error, tp kloop.TopicPartition, cause error) int64 {
	t.Helper()
	require.ErrorIs(t, err, cause)
	var typed *kloop.PartitionError
	require.ErrorAs(t, err, &typed)
	require.Equal(t, tp, typed.TopicPartition)
	require.ErrorContains(t, err, tp.String())
	return typed.Offset
}

// witness notes what a listener hears.
type witness struct {
	assigned, revoked, lost journal[kloop.TopicPartition]
	gaps                    journal[kloop.Gap]
}

func (w *witness) listen() kloop.SubscribeOption {
	note := func(j *journal[kloop.TopicPartition]) func(context.Context, []kloop.TopicPartition) error {
		return func(_ context.Context, tps []kloop.TopicPartition) error {
			j.add(tps...)
			return nil
		}
	}
	return kloop.WithListener(kloop.Listener{
		OnAssigned: note(&w.assigned), OnRevoked: note(&w.revoked), OnLost: note(&w.lost),
		OnGap: func(_ context.Context, gap kloop.Gap) error {
			w.gaps.add(gap)
			return nil
		},
	})
}

// requireGaps compares the gaps in any order, and their causes with errors.Is.
func (w *witness) requireGaps(t *testing.T, want ...kloop.Gap) {
	t.Helper()
	got := w.gaps.all()
	for i := range got {
		for _, gap := range want {
			if gap.TopicPartition == got[i].TopicPartition && assert.ErrorIs(t, got[i].Cause, gap.Cause) {
				got[i].Cause = gap.Cause
			}
		}
	}
	require.ElementsMatch(t, want, got)
}

// requireUndisturbed requires that no partition went and no position jumped.
func (w *witness) requireUndisturbed(t *testing.T) {
	t.Helper()
	require.Empty(t, w.revoked.all(), "revoked")
	require.Empty(t, w.lost.all(), "lost")
	require.Empty(t, w.gaps.all(), "gaps")
}

func gap(topic string, partition int32, from, to int64, cause error) kloop.Gap {
	return kloop.Gap{TopicPartition: part(topic, partition), From: from, To: to, Cause: cause}
}
