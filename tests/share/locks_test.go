package share_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

func TestAHandlerOrARetryThatOutlastsThreeLocksRunsOnce(t *testing.T) {
	run(t, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 2)
		var seen outcomes
		var calls atomic.Int32
		c := e.member(seen.option())
		// The idle workers would take a record again as soon as its lock ran out.
		e.start(c, func(ctx context.Context, r kloop.Record) error {
			calls.Add(1)
			assert.Equal(t, 1, r.Deliveries())
			if r.Offset == 0 {
				return pause(ctx, 3*lockTime())
			}
			if kloop.Attempt(ctx) == 1 {
				return kloop.RetryAfter(errDown, 3*lockTime())
			}
			return nil
		}, kloop.WithWorkers(4), kloop.WithRetry(2, 0, 0))
		e.awaitOutcome(&seen, kloop.ShareAccepted, 2)
		require.EqualValues(t, 3, calls.Load())
		require.Zero(t, seen.get(kloop.ShareLost))
	}, shortLocks()...)
}

// A connection that has been idle for minutes is replaced, and its session ends with it.
func TestALongLockIsNotLostToAnIdleConnection(t *testing.T) {
	t.Parallel()
	cluster.RunFake(t, func(t *testing.T, c *cluster.Cluster) {
		e := &env{c, t, c.ShareGroup(), c.Topic(1)}
		e.Fill(e.topic, 1)
		member := e.member()
		recs := e.poll(member, 1)
		require.NoError(t, pause(e.Context(), 4*time.Minute))
		require.NoError(t, member.Accept(recs...))
		require.NoError(t, member.Flush(e.Context()))
	}, cluster.Kfake(kfake.BrokerConfigs(map[string]string{"group.share.record.lock.duration.ms": "600000"})))
}

func TestAPolledRecordIsRenewedUpToTheMaxPollInterval(t *testing.T) {
	run(t, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 2)
		var seen outcomes
		c := e.member(seen.option(), kloop.WithMaxPollInterval(5*lockTime()/2))
		recs := e.poll(c, 2)
		require.NoError(t, pause(e.Context(), 3*lockTime()/2))
		require.NoError(t, c.Accept(recs[0]))
		require.NoError(t, c.Flush(e.Context()))

		e.awaitOutcome(&seen, kloop.ShareLost, 1)
		again := e.poll(c, 1)
		require.Equal(t, map[int64]int{1: 2}, deliveries(again))

		// The lost record fails alone.
		err := c.Accept(recs[1], again[0])
		var where *kloop.PartitionError
		require.ErrorAs(t, err, &where)
		require.ErrorIs(t, err, kloop.ErrLockLost)
		require.EqualValues(t, 1, where.Offset)
		require.NoError(t, c.Flush(e.Context()))
		require.NoError(t, c.Close())
		require.Equal(t, 2, seen.get(kloop.ShareAccepted))
	}, shortLocks()...)
}

func TestALostLockEndsOnlyItsOwnHandlersContext(t *testing.T) {
	runFake(t, 2, func(t *testing.T, e *env) {
		e.Fill(e.topic, 1)
		var seen outcomes
		link := e.Link()
		c := e.member(seen.option(), kloop.WithDialer(link.Dial))
		started, ended := make(chan struct{}, 4), make(chan error, 4)
		e.start(c, func(ctx context.Context, r kloop.Record) error {
			if r.Deliveries() == 1 {
				started <- struct{}{}
				ended <- pause(ctx, time.Minute)
			}
			return nil // which must not accept the record whose lock is lost
		}, kloop.WithWorkers(2))
		receive(e, started)
		receive(e, started)

		link.BlackHole(e.Leader(e.topic, 0))
		require.ErrorIs(t, receive(e, ended), kloop.ErrLockLost)
		link.Heal()
		require.NoError(t, receive(e, ended))
		e.awaitOutcome(&seen, kloop.ShareAccepted, 2)
		require.Equal(t, 1, seen.get(kloop.ShareLost))
	})
}

// A broker refuses all of a partition's acknowledgements if one is stale.
func TestAStaleAcknowledgementDoesNotSpoilItsNeighbours(t *testing.T) {
	runFake(t, 1, func(t *testing.T, e *env) {
		const stale = 5
		e.Kfake().ControlKey(kmsg.ShareAcknowledge.Int16(), func(request kmsg.Request) (kmsg.Response, error, bool) {
			e.Kfake().KeepControl()
			for _, topic := range request.(*kmsg.ShareAcknowledgeRequest).Topics {
				for i, b := range topic.Partitions[0].AcknowledgementBatches {
					if b.FirstOffset <= stale && stale <= b.LastOffset {
						topic.Partitions[0].AcknowledgementBatches[i].LastOffset = 1000 // which kfake refuses in that way
					}
				}
			}
			return nil, nil, false
		})
		e.Fill(e.topic, 20)
		var seen outcomes
		c := e.member(seen.option())
		require.NoError(t, c.Accept(e.poll(c, 20)...))
		err := c.Flush(e.Context())
		require.ErrorIs(t, err, kloop.ErrLockLost)
		require.ErrorContains(t, err, "at offset 5: the record was not accepted")
		require.NoError(t, c.Flush(e.Context()), "a failure is reported once")
		require.NoError(t, c.Close())
		require.Equal(t, map[kloop.ShareOutcome]int{kloop.ShareAccepted: 19, kloop.ShareLost: 1}, seen.counts)
	})
}

func TestWhereTheGroupForbidsRenewalALockLastsItsLength(t *testing.T) {
	if !cluster.IsReal() {
		t.Skip("kfake has no such setting")
	}
	t.Parallel()
	c := cluster.New(t)
	c.NeedVersion("4.3")
	e := &env{c, t, c.ShareGroup(append(shortLocks(), "share.renew.acknowledge.enable", "false")...), c.Topic(1)}
	e.Fill(e.topic, 2)
	var seen outcomes
	member := e.member(seen.option())
	recs := e.poll(member, 2)
	e.Await("a refused renewal", func() bool { return e.status(member).LastError != nil })
	require.ErrorContains(t, e.status(member).LastError, "renew the lock")
	require.NoError(t, member.Accept(recs[0]))
	require.NoError(t, member.Flush(e.Context()))
	e.awaitOutcome(&seen, kloop.ShareLost, 1)
	require.ErrorIs(t, member.Accept(recs[1]), kloop.ErrLockLost)
}

func TestALostConnectionCausesRedeliveryAndNothingWorse(t *testing.T) {
	run(t, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 2)
		link := e.Link()
		c := e.member(kloop.WithDialer(link.Dial))
		recs := e.poll(c, 2)
		link.HoldRequest(kmsg.ShareAcknowledge)
		require.NoError(t, c.Accept(recs[0]))
		e.Await("the acknowledgement", func() bool { return len(cluster.Sent[*kmsg.ShareAcknowledgeRequest](link.Requests())) > 0 })
		link.Cut()
		require.ErrorIs(t, c.Flush(e.Context()), kloop.ErrLockLost)
		require.ErrorIs(t, c.Accept(recs[1]), kloop.ErrLockLost)

		recs = e.poll(c, 2)
		require.Equal(t, map[int64]int{0: 2, 1: 2}, deliveries(recs))
		require.NoError(t, c.Accept(recs...))
		require.NoError(t, c.Close())
		require.Empty(t, e.remaining())
	})
}

func TestALostSessionCausesRedeliveryAndNothingWorse(t *testing.T) {
	for _, code := range []*kerr.Error{kerr.ShareSessionNotFound, kerr.InvalidShareSessionEpoch} {
		t.Run(code.Message, func(t *testing.T) {
			runFake(t, 1, func(t *testing.T, e *env) {
				e.Fill(e.topic, 2)
				c := e.member()
				recs := e.poll(c, 2)
				e.Kfake().ControlKey(kmsg.ShareAcknowledge.Int16(), func(req kmsg.Request) (kmsg.Response, error, bool) {
					resp := req.ResponseKind().(*kmsg.ShareAcknowledgeResponse)
					resp.ErrorCode = code.Code
					return resp, nil, true
				})
				begun := time.Now()
				require.NoError(t, c.Accept(recs[0]))
				require.ErrorIs(t, c.Flush(e.Context()), kloop.ErrLockLost)
				require.Equal(t, map[int64]int{0: 2, 1: 2}, deliveries(e.poll(c, 2)))
				require.Less(t, time.Since(begun), time.Second, "the locks were waited out")
			})
		})
	}
}

// During each job the connection to the other leader stands idle until it is replaced.
func TestASessionThatEndedWhileIdleLeavesTheConsumerReady(t *testing.T) {
	runFake(t, 2, func(t *testing.T, e *env) {
		e.Fill(e.topic, 2)
		c, jobs := e.member(), 0
		require.NoError(t, c.Run(e.Context(), func(ctx context.Context, _ kloop.Record) error {
			assert.NoError(t, pause(ctx, 200*time.Second))
			assert.Empty(t, e.status(c).Reason)
			if jobs++; jobs == 4 {
				return c.Close()
			}
			return nil
		}))

		// The old session could outlive its connection just long enough to take on locks.
		lastUsed, reopened := map[string]time.Time{}, 0
		for _, req := range e.Requests() {
			fetch, isFetch := req.Body.(*kmsg.ShareFetchRequest)
			if last, used := lastUsed[req.Broker]; isFetch && used && req.At.Sub(last) > 3*time.Minute {
				require.Zero(t, fetch.ShareSessionEpoch, "a new connection opens a new session")
				reopened++
			}
			if isFetch || req.Key() == kmsg.ShareAcknowledge {
				lastUsed[req.Broker] = req.At
			}
		}
		require.Positive(t, reopened)
	})
}

func TestAnAcknowledgementNeverGoesToANewLeader(t *testing.T) {
	runFake(t, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 2)
		c := e.member()
		recs := e.poll(c, 2)
		require.NoError(t, e.Kfake().MoveTopicPartition(e.topic, 0, 1))
		require.NoError(t, c.Accept(recs[0]))
		require.ErrorIs(t, c.Flush(e.Context()), kloop.ErrLockLost)
		require.ErrorIs(t, c.Accept(recs[1]), kloop.ErrLockLost)
		recs = e.poll(c, 2)
		require.NoError(t, c.Accept(recs...))
		require.NoError(t, c.Close())
		require.Empty(t, e.remaining())
	})
}

// No worker is free to fetch again, so nothing shows that the failure has passed.
func TestOneFailureDuringALongJobLeavesTheConsumerReady(t *testing.T) {
	runFake(t, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 1)
		link := e.Link()
		c := e.member(kloop.WithDialer(link.Dial))
		require.NoError(t, c.Run(e.Context(), func(context.Context, kloop.Record) error {
			link.DropReply(kmsg.ShareAcknowledge)
			assert.NoError(t, pause(e.Context(), time.Minute))
			assert.Empty(t, e.status(c).Reason)
			_ = c.Close() // the record's lock was lost
			return nil
		}))
	})
}
