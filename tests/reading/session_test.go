package reading

import (
	"math"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

// declineSessions makes brokers act as they do when their session cache is full.
func (e *env) declineSessions() {
	rewrite(e.tap, func(resp *kmsg.FetchResponse) { resp.SessionID = 0 })
}

func TestAnIdleFetchInASessionNamesNoPartition(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		topic := e.filled(3, 2)
		r := e.read(e.assignAll(e.loner(), topic))
		r.expect(topic, offsets{0: {0, 1}, 1: {0, 1}, 2: {0, 1}})
		e.awaitFetches(12)
		fetches := e.tap.fetches()
		idle := fetches[len(fetches)-1]
		require.NotZero(t, idle.req.SessionID)
		require.Empty(t, idle.req.Topics)
		require.Empty(t, idle.req.ForgottenTopics)

		e.Fill(topic, 1)
		r.expect(topic, offsets{0: {2}, 1: {2}, 2: {2}})
		for _, f := range e.tap.fetches()[len(fetches):] {
			require.Positive(t, f.req.SessionEpoch, "the session was given up")
		}
	}, cluster.Nodes(1))
}

func TestAConsumerThatComesBackToABrokerEndsItsOldSession(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		topic, c := e.filled(1, 1), e.loner()
		sub := e.assignAll(c, topic)
		e.Poll(sub, 1)
		e.awaitFetches(2)
		require.NoError(t, sub.Unsubscribe(e.Context()))
		e.Await("the last fetch to be answered", func() bool {
			return !slices.ContainsFunc(e.tap.fetches(), func(f fetch) bool { return f.answered.IsZero() })
		})
		before := e.tap.fetches()

		e.Poll(e.assignAll(c, topic), 1)
		last, next := before[len(before)-1], e.tap.fetches()[len(before)]
		require.NotZero(t, last.req.SessionID)
		require.Equal(t, last.req.SessionID, next.req.SessionID)
		require.Zero(t, next.req.SessionEpoch)
	}, cluster.Nodes(1))
}

func TestASessionErrorStartsANewSessionWithAFullRequest(t *testing.T) {
	for _, cause := range []*kerr.Error{kerr.FetchSessionIDNotFound, kerr.InvalidFetchSessionEpoch, kerr.FetchSessionTopicIDError} {
		t.Run(cause.Message, func(t *testing.T) {
			aloneOnFake(t, func(t *testing.T, e *env) {
				topic := e.filled(2, 2)
				r := e.read(e.assignAll(e.loner(), topic))
				r.expect(topic, offsets{0: {0, 1}, 1: {0, 1}})
				e.awaitFetches(3)

				since := len(e.tap.fetches())
				var once sync.Once
				rewrite(e.tap, func(resp *kmsg.FetchResponse) {
					once.Do(func() { resp.ErrorCode, resp.SessionID, resp.Topics = cause.Code, 0, nil })
				})
				e.Fill(topic, 2)
				r.expect(topic, offsets{0: {2, 3}, 1: {2, 3}})
				next := e.tap.fetches()[since]
				require.Zero(t, next.req.SessionEpoch)
				require.Equal(t, map[kloop.TopicPartition]int64{part(topic, 0): 2, part(topic, 1): 2}, next.from)
				require.Empty(t, e.logs.all(), "an evicted session is routine")
			}, cluster.Nodes(1))
		})
	}
}

func TestABrokerThatFailsEveryFetchIsNoHotLoop(t *testing.T) {
	for _, cause := range []*kerr.Error{kerr.FetchSessionIDNotFound, kerr.UnknownServerError} {
		t.Run(cause.Message, func(t *testing.T) {
			aloneOnFake(t, func(t *testing.T, e *env) {
				topic := e.filled(1, 2)
				heal := rewrite(e.tap, func(resp *kmsg.FetchResponse) { resp.ErrorCode, resp.SessionID, resp.Topics = cause.Code, 0, nil })
				c := e.loner()
				r := e.readPastErrors(e.assignAll(c, topic))
				e.requireCalm()
				e.AwaitStatus(c, "the failure to show", func(s kloop.Status) bool { return !s.Ready })
				heal()
				r.expect(topic, offsets{0: {0, 1}})
			})
		})
	}
}

func TestABrokerThatGrantsNoSessionGetsFullRequests(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		topic := e.filled(2, 2)
		e.declineSessions()
		r := e.read(e.assignAll(e.loner(), topic))
		r.expect(topic, offsets{0: {0, 1}, 1: {0, 1}})
		e.Fill(topic, 1)
		r.expect(topic, offsets{0: {2}, 1: {2}})
		for _, f := range e.tap.fetches() {
			require.LessOrEqual(t, f.req.SessionEpoch, int32(0))
		}
	})
}

func TestALostFetchReplyLosesNoRecord(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(2, 2)
		r := e.read(e.Subscribe(e.member(), topic))
		r.expect(topic, offsets{0: {0, 1}, 1: {0, 1}})
		for offset := int64(2); offset < 5; offset++ {
			lost := e.link.DropReply(kmsg.Fetch)
			e.Fill(topic, 1)
			lost.Wait()
			r.expect(topic, offsets{0: {offset}, 1: {offset}})
		}
	}, cluster.Nodes(1))
}

func TestAFetchReplyThatNamesStrangersOrRepeatsItselfDeliversNothingTwice(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 3)
		rewrite(e.tap, func(resp *kmsg.FetchResponse) {
			if len(resp.Topics) == 0 {
				return
			}
			first := &resp.Topics[0]
			stranger, negative := first.Partitions[0], first.Partitions[0]
			stranger.Partition, negative.Partition = 9, -1
			first.Partitions = append(first.Partitions, first.Partitions[0], stranger, negative)
			resp.Topics = append(resp.Topics, kmsg.FetchResponseTopic{Topic: "stranger", TopicID: [16]byte{1}, Partitions: first.Partitions})
		})
		r := e.read(e.assignAll(e.loner(), topic))
		r.expect(topic, offsets{0: span(0, 3)})
		e.Fill(topic, 1)
		r.expect(topic, offsets{0: {3}})
		require.Len(t, r.recs.all(), 4)
	})
}

func TestAThrottleTimeDelaysTheNextFetchButNoRecord(t *testing.T) {
	for name, tc := range map[string]struct {
		millis      int32
		least, most time.Duration
	}{
		"plausible": {3000, 3 * time.Second, 4 * time.Second},
		"absurd":    {math.MaxInt32, 3 * time.Second, time.Minute},
		"negative":  {-5000, 0, time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			aloneOnFake(t, func(t *testing.T, e *env) {
				topic := e.filled(1, 2)
				var once sync.Once
				rewrite(e.tap, func(resp *kmsg.FetchResponse) { once.Do(func() { resp.ThrottleMillis = tc.millis }) })
				r := e.read(e.assignAll(e.loner(), topic))
				r.expect(topic, offsets{0: {0, 1}})
				require.WithinDuration(t, e.tap.fetches()[0].answered, time.Now(), time.Second)

				e.Fill(topic, 1)
				r.expect(topic, offsets{0: {2}})
				fetches := e.tap.fetches()
				require.WithinRange(t, fetches[1].at, fetches[0].answered.Add(tc.least), fetches[0].answered.Add(tc.most))
			})
		})
	}
}

func TestAThrottledEmptyReplyLosesNoRecord(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		topic := e.filled(2, 2)
		r := e.read(e.assignAll(e.loner(), topic))
		r.expect(topic, offsets{0: {0, 1}, 1: {0, 1}})
		e.awaitFetches(3)
		// Kafka answers a throttled fetch with no partitions and no session id.
		stop := rewrite(e.tap, func(resp *kmsg.FetchResponse) { resp.ThrottleMillis, resp.SessionID, resp.Topics = 1000, 0, nil })
		e.Fill(topic, 1)
		e.requireCalm()
		stop()
		r.expect(topic, offsets{0: {2}, 1: {2}})
	}, cluster.Nodes(1))
}

func TestTheNextFetchIsInFlightWhileTheLastIsRead(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 10)
		for rec, err := range e.assignAll(e.loner(), topic).Records(e.Context()) {
			require.NoError(t, err)
			require.Zero(t, rec.Offset)
			e.Await("a fetch past the records that are held", func() bool { return slices.Contains(e.tap.asked(part(topic, 0)), 10) })
			break
		}
	})
}

func TestAnIdlePartitionsLongFetchDoesNotSlowABusyOne(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		const batches = 40
		topic := e.Topic(2)
		e.fillBatches(topic, 0, batches, 1, 10<<10)
		sub := e.assignAll(e.loner(kloop.WithFetchBytes(10<<10, 1<<20), kloop.WithMaxPollRecords(1)), topic)
		start := time.Now()
		for range batches {
			e.Poll(sub, 1)
			time.Sleep(10 * time.Millisecond)
		}
		require.Less(t, time.Since(start), 2*time.Second, "the reader needs 0.4 s")
	}, cluster.Nodes(1))
}
