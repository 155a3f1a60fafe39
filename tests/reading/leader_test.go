package reading

import (
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

func TestLeaderChangesNeitherSkipNorRepeatARecord(t *testing.T) {
	inFakeGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(2, 3)
		var w witness
		c := e.member()
		r := e.read(e.Subscribe(c, topic, w.listen()))
		r.expect(topic, offsets{0: span(0, 3), 1: span(0, 3)})

		// The repeated node is an election that keeps the leader.
		for i, node := range []int32{0, 1, 1, 2, 0} {
			e.lead(topic, 0, node)
			if i%2 == 0 {
				time.Sleep(2 * time.Second) // the new leader has nothing of its own yet
			}
			e.Fill(topic, 3)
			next := span(int64(3*i+3), int64(3*i+6))
			for _, rec := range r.expect(topic, offsets{0: next, 1: next}) {
				require.Equal(t, e.Kfake().PartitionInfo(topic, rec.Partition).Epoch, rec.LeaderEpoch)
			}
		}
		w.requireUndisturbed(t)
		require.NoError(t, c.Close())
		require.Equal(t, cluster.Commit{Offset: 18, LeaderEpoch: 5}, e.Commits(e.GroupID, topic)[0])
	})
}

func TestABrokerThatJoinsOrLeavesTheClusterIsFollowed(t *testing.T) {
	inFakeGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 2)
		var w witness
		r := e.read(e.Subscribe(e.member(), topic, w.listen()))
		r.expect(topic, offsets{0: {0, 1}})

		node, _, err := e.Kfake().AddNode(-1, 0)
		require.NoError(t, err)
		require.NoError(t, e.Kfake().MoveTopicPartition(topic, 0, node))
		e.Fill(topic, 2)
		r.expect(topic, offsets{0: {2, 3}})

		added := e.Leader(topic, 0)
		require.NoError(t, e.Kfake().RemoveNode(node))
		e.link.Refuse(added)
		e.Fill(topic, 2)
		r.expect(topic, offsets{0: {4, 5}})
		dials := e.link.Dials()
		e.requireCalm()
		require.Less(t, e.link.Dials()-dials, 5, "the broker that left is still being dialled")
		w.requireGaps(t)
	})
}

func TestALeaderHintWinsOverStaleMetadata(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		e.NeedVersion("3.7")
		topic := e.Topic(1)
		e.lead(topic, 0, 0)
		e.Fill(topic, 3)
		r := e.read(e.assignAll(e.loner(kloop.WithMetadataMaxAge(time.Second)), topic))
		r.expect(topic, offsets{0: span(0, 3)})

		rewrite(e.tap, func(resp *kmsg.MetadataResponse) {
			for _, topic := range resp.Topics {
				topic.Partitions[0].Leader, topic.Partitions[0].LeaderEpoch = 0, 1
			}
		})
		e.lead(topic, 0, 1)
		e.Fill(topic, 3)
		r.expect(topic, offsets{0: span(3, 6)})
		since := len(e.tap.fetches())
		e.awaitFetches(10)
		for _, f := range e.tap.fetches()[since:] {
			require.False(t, f.broker == e.Brokers()[0] && len(f.from) > 0, "an older epoch moved the partition back")
		}
	})
}

func TestFetchErrorsThatARetryCuresNeverReachTheReader(t *testing.T) {
	for _, cause := range []*kerr.Error{
		kerr.NotLeaderForPartition, kerr.FencedLeaderEpoch, kerr.UnknownLeaderEpoch, kerr.UnknownTopicOrPartition,
		kerr.UnknownTopicID, kerr.InconsistentTopicID, kerr.KafkaStorageError, kerr.ReplicaNotAvailable,
		kerr.OffsetNotAvailable, kerr.LeaderNotAvailable, kerr.RequestTimedOut,
	} {
		t.Run(cause.Message, func(t *testing.T) {
			aloneOnFake(t, func(t *testing.T, e *env) {
				topic := e.filled(2, 3)
				var w witness
				r := e.read(e.assignAll(e.loner(), topic, w.listen()))
				r.expect(topic, offsets{0: span(0, 3), 1: span(0, 3)})

				fault := e.Kfake().Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Fetch}, Partitions: []int32{0}, Err: cause, Count: -1})
				require.NoError(t, fault.Wait(e.Context(), 1))
				e.Fill(topic, 3)
				r.expect(topic, offsets{1: span(3, 6)})
				e.requireCalm()
				require.NotEmpty(t, e.logs.all(), "a partition was stuck for a minute in silence")

				fault.Remove()
				r.expect(topic, offsets{0: span(3, 6)})
				w.requireUndisturbed(t)
			}, cluster.Nodes(1))
		})
	}
}

// nearFollower makes a partition whose leader, node 0, sends a consumer in rack
// "near" to node 1 while prefer holds. It returns once that node has served.
func (e *env) nearFollower(prefer *atomic.Bool, w *witness, opts ...kloop.Option) (topic string, r *reader) {
	e.NeedVersion("2.4")
	topic = e.Topic(1)
	leader := e.lead(topic, 0, 0)
	e.Kfake().SetFollowers(topic, 0, []int32{1})
	e.Fill(topic, 3)
	prefer.Store(true)
	e.tap.rewriteFetched(func(f *fetch, _ kloop.TopicPartition, p *fetchedPartition) {
		if f.broker == leader && f.req.Rack == "near" && prefer.Load() {
			p.PreferredReadReplica, p.RecordBatches = 1, nil
		}
	})
	c := e.loner(append(opts, kloop.WithRack("near"), kloop.WithOffsetReset(kloop.ResetLatest))...)
	r = e.read(e.assignAll(c, topic, w.listen()))
	r.expect(topic, offsets{0: span(0, 3)})
	return topic, r
}

// servers returns the brokers that have sent data, without repeats in a row.
func (e *env) servers() (brokers []string) {
	for _, f := range e.tap.fetches() {
		if f.bytes > 0 {
			brokers = append(brokers, f.broker)
		}
	}
	return slices.Compact(brokers)
}

func TestARackIsServedByTheReplicaThatTheLeaderNames(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		var prefer atomic.Bool
		var w witness
		topic, r := e.nearFollower(&prefer, &w)
		e.requireCalm()
		e.Fill(topic, 3)
		r.expect(topic, offsets{0: span(3, 6)})
		require.Equal(t, e.Brokers()[1:2], e.servers())
		require.Empty(t, e.logs.all())
	})
}

func TestAFailingFollowerSendsThePartitionBackToItsLeader(t *testing.T) {
	refuse := func(cause *kerr.Error) func(*env) {
		return func(e *env) {
			e.Kfake().Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Fetch}, Nodes: []int32{1}, Err: cause, Count: -1})
		}
	}
	for name, fail := range map[string]func(*env){
		"out of range":  refuse(kerr.OffsetOutOfRange),
		"not available": refuse(kerr.OffsetNotAvailable),
		"no replica":    refuse(kerr.NotLeaderForPartition),
		"dead":          func(e *env) { e.link.Refuse(e.Brokers()[1]) },
		"silent":        func(e *env) { e.link.BlackHole(e.Brokers()[1]) },
	} {
		t.Run(name, func(t *testing.T) {
			aloneOnFake(t, func(t *testing.T, e *env) {
				var prefer atomic.Bool
				var w witness
				topic, r := e.nearFollower(&prefer, &w)
				fail(e)
				time.Sleep(time.Second)
				e.Fill(topic, 3)
				e.requireCalm() // the leader still names the follower

				prefer.Store(false)
				r.expect(topic, offsets{0: span(3, 6)})
				require.Equal(t, []string{e.Brokers()[1], e.Brokers()[0]}, e.servers())
				w.requireUndisturbed(t)
			})
		})
	}
}

func TestAFollowerThatLagsWithoutAnErrorIsGivenUpInTheEnd(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		var prefer atomic.Bool
		var w witness
		topic, r := e.nearFollower(&prefer, &w, kloop.WithFetchWait(5*time.Second, 1<<20))
		prefer.Store(false)
		e.tap.rewriteFetched(func(f *fetch, _ kloop.TopicPartition, p *fetchedPartition) {
			if f.broker == e.Brokers()[1] {
				p.RecordBatches, p.HighWatermark, p.LastStableOffset = nil, 3, 3
			}
		})
		e.Fill(topic, 3)
		r.expect(topic, offsets{0: span(3, 6)})
		w.requireUndisturbed(t)
	}, cluster.Patience(6*time.Minute))
}

func TestAPreferredReplicaThatNobodyKnowsIsNoHotLoop(t *testing.T) {
	for name, node := range map[string]int32{"unknown": 77, "the leader itself": 0} {
		t.Run(name, func(t *testing.T) {
			aloneOnFake(t, func(t *testing.T, e *env) {
				e.NeedVersion("2.4")
				topic := e.filled(1, 3)
				stop := e.tap.rewriteFetched(func(_ *fetch, _ kloop.TopicPartition, p *fetchedPartition) {
					p.PreferredReadReplica, p.RecordBatches = node, nil
				})
				r := e.read(e.assignAll(e.loner(kloop.WithRack("near")), topic))
				e.requireCalm()
				stop()
				r.expect(topic, offsets{0: span(0, 3)})
			}, cluster.Nodes(1))
		})
	}
}

func TestRecordsDoNotWaitWhileALeaderNamesItsFollowerAgain(t *testing.T) {
	const partitions = 8
	aloneOnFake(t, func(t *testing.T, e *env) {
		e.NeedVersion("2.4")
		topic := e.Topic(partitions)
		for i := range int32(partitions) {
			e.lead(topic, i, 0)
			e.Kfake().SetFollowers(topic, i, []int32{1})
		}
		// Like Kafka, the leader answers at once when it names a follower.
		e.Kfake().ControlKey(kmsg.Fetch.Int16(), func(request kmsg.Request) (kmsg.Response, error, bool) {
			e.Kfake().KeepControl()
			req, _ := request.(*kmsg.FetchRequest)
			if e.Kfake().CurrentNode() != 0 || req.Rack == "" {
				return nil, nil, false
			}
			resp, _ := req.ResponseKind().(*kmsg.FetchResponse)
			for _, asked := range req.Topics {
				answer := kmsg.FetchResponseTopic{Topic: asked.Topic, TopicID: asked.TopicID}
				for _, from := range asked.Partitions {
					p := kmsg.NewFetchResponseTopicPartition()
					p.Partition, p.HighWatermark, p.PreferredReadReplica = from.Partition, from.FetchOffset, 1
					answer.Partitions = append(answer.Partitions, p)
				}
				resp.Topics = append(resp.Topics, answer)
			}
			return resp, nil, true
		})
		r := e.read(e.assignAll(e.loner(kloop.WithRack("near")), topic))
		var longest time.Duration
		for i, start := int32(0), time.Now(); time.Since(start) < 6*time.Minute; i++ {
			time.Sleep(170 * time.Millisecond)
			e.Append(topic, i%partitions, cluster.Backlog{Batches: 1, BatchRecords: 1, ValueBytes: 1})
			written := time.Now()
			r.take(topic, 1)
			longest = max(longest, time.Since(written))
		}
		t.Logf("longest wait: %v", longest)
		require.Less(t, longest, 750*time.Millisecond)
	}, cluster.Patience(10*time.Minute))
}
