package reading

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

// opener is a way to begin reading one topic.
type opener = func(*env, *kloop.Consumer, string, ...kloop.SubscribeOption) *kloop.Subscription

var openers = map[string]opener{"name": (*env).Subscribe, "pattern": (*env).pattern, "Assign": (*env).assignAll}

// recreate replaces a topic of one partition while the consumer cannot hear.
func (e *env) recreate(topic string, records int) {
	e.link.BlackHole()
	e.DeleteTopic(topic)
	e.CreateTopic(topic, 1)
	e.Fill(topic, records)
	e.link.Heal()
}

func TestARecreatedTopicIsReadFromItsStartAndOldMarksDie(t *testing.T) {
	test := func(open opener) func(*testing.T, *env) {
		return func(t *testing.T, e *env) {
			e.NeedVersion("3.1") // fetches name topics by id
			topic := e.filled(1, 10)
			var w witness
			c := e.member(kloop.WithAutoCommit(time.Hour))
			r := e.read(open(e, c, topic, w.listen(), kloop.WithManualMarks()))
			old := r.expect(topic, offsets{0: span(0, 10)})
			require.NoError(t, c.Mark(old[7]))

			e.recreate(topic, 15)
			fresh := r.expect(topic, offsets{0: span(0, 15)})
			w.requireGaps(t, gap(topic, 0, 10, 0, kloop.ErrTopicRecreated))
			require.Error(t, c.Mark(old[9]))
			require.False(t, c.Owns(old[9]))
			require.NoError(t, c.Commit(e.Context()))
			require.Zero(t, e.Committed(e.GroupID, topic)[0], "a mark of the old topic reached the new one")

			require.NoError(t, c.Commit(e.Context(), fresh[2]))
			require.Equal(t, int64(3), e.Committed(e.GroupID, topic)[0])
			require.Less(t, e.sent(kmsg.Metadata), 60)
		}
	}
	t.Run("Subscribe", func(t *testing.T) { inGroup(t, test((*env).Subscribe)) })
	t.Run("Assign", func(t *testing.T) { alone(t, test((*env).assignAll)) })
}

func TestACommitThatHasNotGoneOutIsRecalledWhenItsTopicIsReplaced(t *testing.T) {
	inFakeGroup(t, func(t *testing.T, e *env) {
		topic, c := e.filled(1, 10), e.member(kloop.WithAutoCommit(0), kloop.WithMetadataMaxAge(time.Second))
		old := e.Poll(e.Subscribe(c, topic), 10)
		held, result := e.link.HoldRequest(kmsg.OffsetCommit), make(chan error)
		go func() { result <- c.Commit(e.Context(), old...) }()
		held.Wait()

		e.DeleteTopic(topic)
		e.CreateTopic(topic, 1)
		require.ErrorIs(t, <-result, sarama.ErrUnknownTopicOrPartition)
		synctest.Wait()
		held.Release()
		require.NoError(t, c.Close())
		require.Empty(t, e.Committed(e.GroupID, topic))
	}, cluster.Version("4.0")) // a commit names its topic
}

func TestARecreatedTopicThatIsShorterIsAGapOnAnyBroker(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 10)
		var w witness
		c := e.member()
		r := e.read(e.Subscribe(c, topic, w.listen()))
		r.expect(topic, offsets{0: span(0, 10)})

		e.recreate(topic, 4)
		r.expect(topic, offsets{0: span(0, 4)})
		gaps := w.gaps.all()
		require.Len(t, gaps, 1)
		require.Equal(t, [2]int64{10, 0}, [2]int64{gaps[0].From, gaps[0].To})
		e.awaitFetches(2)
		require.NoError(t, c.Close())
		require.Equal(t, map[int32]int64{0: 4}, e.Committed(e.GroupID, topic))
		require.Empty(t, r.fresh(topic))
	})
}

func TestADeletedTopicIsRevokedWithNoCommitAndNoSpin(t *testing.T) {
	inFakeGroup(t, func(t *testing.T, e *env) {
		doomed, kept := e.filled(1, 5), e.filled(1, 5)
		var w witness
		c := e.member(cooperative(), kloop.WithAutoCommit(time.Hour))
		sub, err := c.Subscribe(e.Context(), []string{doomed, kept}, w.listen())
		require.NoError(t, err)
		r := e.read(sub)
		old := r.expect(doomed, offsets{0: span(0, 5)})
		r.expect(kept, offsets{0: span(0, 5)})

		id := e.TopicID(doomed)
		e.DeleteTopic(doomed)
		e.AwaitStatus(c, "the topic to go", func(s kloop.Status) bool {
			return slices.Equal(s.MissingTopics, []string{doomed}) && len(s.Partitions) == 1
		})
		require.Equal(t, []kloop.TopicPartition{part(doomed, 0)}, w.revoked.all())
		require.ErrorIs(t, c.Mark(old[4]), kloop.ErrNotAssigned)
		for _, commit := range cluster.Sent[*kmsg.OffsetCommitRequest](e.link.Requests()) {
			for _, topic := range commit.Topics {
				require.False(t, topic.Topic == doomed || topic.Topic == "" && topic.TopicID == id, "a commit for the deleted topic")
			}
		}
		e.requireCalm()

		e.CreateTopic(doomed, 1)
		e.Fill(doomed, 8)
		e.Fill(kept, 1)
		r.expect(doomed, offsets{0: span(0, 8)})
		r.expect(kept, offsets{0: {5}})
	})
}

func TestATopicThatWasSeenToGoIsReadFromItsStartOnAnyBroker(t *testing.T) {
	for name, open := range openers {
		t.Run(name, func(t *testing.T) {
			inGroup(t, func(t *testing.T, e *env) {
				topic := e.filled(1, 5)
				var w witness
				c := e.member()
				r := e.read(open(e, c, topic, w.listen()))
				require.NoError(t, c.Commit(e.Context(), r.expect(topic, offsets{0: span(0, 5)})...))

				e.DeleteTopic(topic)
				e.AwaitStatus(c, "the topic to go", func(s kloop.Status) bool { return len(s.Partitions) == 0 })
				e.link.BlackHole()
				e.CreateTopic(topic, 1)
				e.Fill(topic, 8)
				e.link.Heal()
				r.expect(topic, offsets{0: span(0, 8)})
				w.requireGaps(t, gap(topic, 0, 5, 0, kloop.ErrTopicRecreated))
			})
		})
	}
}

func TestAddedPartitionsAreAssignedAndRead(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 3)
		var w witness
		r := e.read(e.Subscribe(e.member(cooperative()), topic, w.listen()))
		r.expect(topic, offsets{0: span(0, 3)})

		e.AddPartitions(topic, 2)
		e.Fill(topic, 3)
		r.expect(topic, offsets{0: span(3, 6), 1: span(0, 3), 2: span(0, 3)})
		w.requireUndisturbed(t)
	})
}

func TestAMissingTopicIsReportedAndReadOnceItAppears(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		topic := e.Name("late")
		c := e.member()
		r := e.read(e.Subscribe(c, topic))
		e.AwaitStatus(c, "the topic to be missed", func(s kloop.Status) bool { return slices.Equal(s.MissingTopics, []string{topic}) })
		e.awaitLog("WARN", topic)
		e.AwaitStable(e.GroupID, 1)

		e.CreateTopic(topic, 2)
		e.Fill(topic, 3)
		r.expect(topic, offsets{0: span(0, 3), 1: span(0, 3)})
		e.AwaitStatus(c, "no topic to be missed", func(s kloop.Status) bool { return len(s.MissingTopics) == 0 })
	})
}

func TestALateTopicThatOnlyASecondMemberWantsIsAssignedAndRead(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		first, late := e.filled(1, 1), e.Name("late")
		leader := e.Consumer()
		e.read(e.Subscribe(leader, first)).expect(first, offsets{0: {0}})
		follower := e.member()
		r := e.read(e.Subscribe(follower, late))
		e.AwaitStable(e.GroupID, 2)
		status := e.AwaitStatus(follower, "the join", func(s kloop.Status) bool { return s.State == kloop.StateStable })
		require.False(t, status.Leader)

		e.CreateTopic(late, 1)
		e.Fill(late, 2)
		r.expect(late, offsets{0: span(0, 2)})
		e.AddPartitions(late, 1)
		e.Fill(late, 2)
		r.expect(late, offsets{0: span(2, 4), 1: span(0, 2)})
	})
}

// hideTopic makes metadata lack a topic until stop is called.
func (e *env) hideTopic(name string) (stop func()) {
	id := e.TopicID(name)
	return e.tap.addEdit(kmsg.Metadata.Int16(), func(x exchange, reply kmsg.Response) {
		req, _ := x.req.(*kmsg.MetadataRequest)
		resp, _ := reply.(*kmsg.MetadataResponse)
		i := slices.IndexFunc(resp.Topics, func(t kmsg.MetadataResponseTopic) bool { return t.Topic != nil && *t.Topic == name })
		switch {
		case i < 0:
		case req.Topics == nil:
			resp.Topics = slices.Delete(resp.Topics, i, i+1)
		case req.Topics[0].Topic == nil:
			resp.Topics[i] = kmsg.MetadataResponseTopic{TopicID: id, ErrorCode: kerr.UnknownTopicID.Code}
		default:
			resp.Topics[i] = kmsg.MetadataResponseTopic{Topic: &name, ErrorCode: kerr.UnknownTopicOrPartition.Code}
		}
	})
}

func TestATopicIDThatMetadataLacksHoldsUpNothingElse(t *testing.T) {
	for _, kind := range []string{"name", "pattern"} {
		t.Run(kind, func(t *testing.T) {
			alone(t, func(t *testing.T, e *env) {
				e.NeedVersion("4.0")
				known, unknown := e.filled(2, 3), e.filled(2, 3)
				reveal := e.hideTopic(unknown)
				var w witness
				c := e.member(kloop.WithProtocol(kloop.ProtocolConsumer))
				var sub *kloop.Subscription
				var err error
				if kind == "name" {
					sub, err = c.Subscribe(e.Context(), []string{known, unknown}, w.listen())
				} else {
					sub, err = c.SubscribePattern(e.Context(), known+"|"+unknown, w.listen())
				}
				require.NoError(t, err)
				r := e.read(sub)
				r.expect(known, offsets{0: span(0, 3), 1: span(0, 3)})
				e.AwaitGroup(e.GroupID, func(g cluster.Group) bool { return g.Assigned() == 4 })
				e.awaitFetches(4)
				require.Empty(t, r.fresh(unknown))

				reveal()
				r.expect(unknown, offsets{0: span(0, 3), 1: span(0, 3)})
				w.requireUndisturbed(t)
			})
		})
	}
}

func TestOneStaleMetadataReplyNeitherRepeatsNorSkipsARecord(t *testing.T) {
	for name, open := range openers {
		t.Run(name, func(t *testing.T) {
			inFakeGroup(t, func(t *testing.T, e *env) {
				topic := e.filled(1, 5)
				var w witness
				c := e.member(kloop.WithMetadataMaxAge(time.Second), kloop.WithAutoCommit(time.Hour))
				r := e.read(open(e, c, topic, w.listen()))
				r.expect(topic, offsets{0: span(0, 5)})

				reveal := e.hideTopic(topic)
				asked := e.sent(kmsg.Metadata)
				e.Await("a refresh", func() bool { return e.sent(kmsg.Metadata) > asked })
				time.Sleep(time.Millisecond)
				reveal()
				time.Sleep(20 * time.Second)
				e.Fill(topic, 1)
				r.expect(topic, offsets{0: {5}})
				w.requireUndisturbed(t)
			})
		})
	}
}

func TestCloseCommitsThroughOneStaleMetadataReply(t *testing.T) {
	inFakeGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 5)
		c := e.member(kloop.WithMetadataMaxAge(time.Second), kloop.WithAutoCommit(time.Hour))
		e.read(e.Subscribe(c, topic)).expect(topic, offsets{0: span(0, 5)})

		reveal := e.hideTopic(topic)
		e.AwaitStatus(c, "the topic to be missed", func(s kloop.Status) bool { return len(s.MissingTopics) > 0 })
		reveal()
		require.NoError(t, c.Close())
		require.Equal(t, map[int32]int64{0: 5}, e.Committed(e.GroupID, topic))
	})
}

func TestAMissingTopicIsNeverCreated(t *testing.T) {
	eager := sarama.NewConfig()
	eager.Metadata.AllowAutoTopicCreation = true
	for name, option := range map[string]kloop.Option{"by default": {}, "WithSarama": kloop.WithSarama(eager)} {
		t.Run(name, func(t *testing.T) {
			inGroup(t, func(t *testing.T, e *env) {
				topic, asked := e.Name("missing"), e.Name("asked")
				c := e.member(option)
				e.read(e.Subscribe(c, topic))
				e.AwaitStable(e.GroupID, 1)
				_, err := c.Partitions(e.Context(), asked)
				require.ErrorIs(t, err, sarama.ErrUnknownTopicOrPartition)
				require.NoError(t, c.Close())

				requests := cluster.Sent[*kmsg.MetadataRequest](e.link.Requests())
				require.NotEmpty(t, requests)
				for _, req := range requests {
					require.False(t, req.AllowAutoTopicCreation)
				}
				require.Zero(t, e.Partitions(topic))
				require.Zero(t, e.Partitions(asked))
			}, cluster.Kfake(kfake.AllowAutoTopicCreation()))
		})
	}
}

func TestAssignKeepsItsPlaceInATopicThatOnlySeemedDeleted(t *testing.T) {
	// vanish hides the topic until its partition is given up, and writes two records meanwhile.
	vanish := func(e *env, w *witness, topic string) {
		reveal := e.hideTopic(topic)
		e.Await("a revocation", func() bool { return len(w.revoked.all()) > 0 })
		e.Fill(topic, 2)
		reveal()
		time.Sleep(10 * time.Second)
		e.Fill(topic, 1)
	}
	t.Run("from the end", func(t *testing.T) {
		aloneOnFake(t, func(t *testing.T, e *env) {
			e.NeedVersion("2.8")
			var w witness
			topic, c := e.filled(1, 5), e.loner(kloop.WithMetadataMaxAge(time.Second))
			r := e.read(e.assign(c, topic, at(kloop.AtEnd()), w.listen()))
			e.awaitPosition(c, part(topic, 0), 5)
			vanish(e, &w, topic)
			r.expect(topic, offsets{0: span(5, 8)})
			w.requireGaps(t)
		})
	})
	t.Run("after a Seek", func(t *testing.T) {
		aloneOnFake(t, func(t *testing.T, e *env) {
			e.NeedVersion("2.8")
			var w witness
			topic, c := e.filled(1, 5), e.loner(kloop.WithMetadataMaxAge(time.Second))
			r := e.read(e.assignAll(c, topic, w.listen()))
			r.expect(topic, offsets{0: span(0, 5)})
			require.NoError(t, c.Pause(e.Context(), part(topic, 0)))
			require.NoError(t, c.Seek(e.Context(), part(topic, 0), kloop.AtOffset(2)))
			vanish(e, &w, topic)
			r.expect(topic, offsets{0: span(2, 8)})
			w.requireGaps(t)
		})
	})
}
