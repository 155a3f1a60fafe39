package group_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

// steady returns a member that has read five records, marked none, and has
// nothing more to tell its coordinator.
func steady(e *kit.Env, opts ...kloop.Option) (*member, *task) {
	m := join(e, filled(e, 1, 5), setup{manual: true, opts: append(opts, noTimedCommit())})
	reader := m.read(nil)
	m.awaitRecords(5)
	m.awaitHeartbeats(2)
	settle(e)
	return m, reader
}

// requireUndisturbed checks that a member from steady has kept its lease, and
// can read and commit.
func (m *member) requireUndisturbed() {
	t := m.e.T
	t.Helper()
	m.awaitHeartbeats(2)
	m.e.Fill(m.topic, 1)
	recs := m.awaitRecords(6)
	require.Equal(t, span(0, 6), offsetsOf(recs))
	require.NoError(t, m.Commit(m.e.Context(), recs[0], recs[5]))
	require.Equal(t, offsets{0: 6}, m.stored())
	require.Equal(t, []kind{assigned}, m.kinds())
}

func TestAHeartbeatThatMissesTheCoordinatorKeepsTheAssignment(t *testing.T) {
	each(t, kit.RunFake, byName(kerr.NotCoordinator, kerr.CoordinatorNotAvailable), func(t *testing.T, e *kit.Env, err *kerr.Error) {
		m, _ := steady(e)
		searches, beats := m.sent(is[*kmsg.FindCoordinatorRequest]), len(m.heartbeats())
		refuse(e, isHeartbeat, err, 1).await(e, 1)
		m.requireUndisturbed()
		require.Greater(t, m.sent(is[*kmsg.FindCoordinatorRequest]), searches)
		require.Empty(t, m.errs.all())
		if !e.Classic() {
			require.False(t, isFull(m.nextHeartbeat(beats)))
			require.True(t, isFull(m.nextHeartbeat(beats+1)))
		}
	})
}

func TestALoadingCoordinatorIsAskedAgainWithBackoff(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		m, _ := steady(e)
		loading := refuse(e, isHeartbeat, kerr.CoordinatorLoadInProgress, forever)
		time.Sleep(10 * time.Second)
		loading.ended.Store(true)
		require.InDelta(t, 20, loading.hits.Load(), 18)
		m.requireUndisturbed()
		require.Empty(t, m.errs.all())
	})
}

func TestALostHeartbeatReplyLosesNothing(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m, _ := steady(e)
		dropped := m.link.DropReply(keyFor(e, kmsg.Heartbeat)).Wait()
		m.requireUndisturbed()
		if beat, ok := dropped.Body.(*kmsg.ConsumerGroupHeartbeatRequest); ok {
			require.True(t, isFull(m.nextHeartbeat(slices.Index(m.heartbeats(), beat)+1)))
		}
	})
}

func TestAnAssignmentWhoseReplyIsLostIsSentAgain(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m, next, stays, _ := handOver(e)
		e.AwaitStable(e.GroupID, 2)
		if e.Classic() {
			m.link.DropReply(kmsg.SyncGroup)
			require.NoError(t, next.Close())
		} else {
			quiet := m.link.HoldReply(kmsg.ConsumerGroupHeartbeat)
			quiet.Wait()
			require.NoError(t, next.Close())
			m.link.DropReply(kmsg.ConsumerGroupHeartbeat)
			quiet.Release()
		}
		m.awaitOwned(2)
		require.Equal(t, []kind{assigned, revoked, assigned}, m.kinds())
		require.NoError(t, m.Commit(e.Context(), within(m.records.all(), stays)...))
	})
}

func requireEvictionIsSurvived(t *testing.T, e *kit.Env, err *kerr.Error) {
	m, _ := steady(e)
	old, id := m.records.all()[2], m.status().MemberID
	require.NoError(t, m.Mark(old))
	refuse(e, isHeartbeat, err, 1)

	require.Equal(t, span(0, 5), offsetsOf(m.awaitRecords(10)[5:]))
	require.Equal(t, []kind{assigned, lost, assigned}, m.kinds())
	require.False(t, m.Owns(old))
	require.Zero(t, m.sent(isCommit))
	require.Empty(t, m.errs.all())
	if !e.Classic() {
		require.Equal(t, id, m.status().MemberID)
	}
}

func TestAFencedMemberLosesItsPartitionsAndJoinsAgainWithTheSameID(t *testing.T) {
	each(t, runConsumerFake, byName(kerr.UnknownMemberID, kerr.FencedMemberEpoch, kerr.GroupIDNotFound), requireEvictionIsSurvived)
}

func TestAClassicMemberThatMissedARoundLosesItsPartitionsAndJoinsAgain(t *testing.T) {
	each(t, runClassicFake, byName(kerr.UnknownMemberID, kerr.IllegalGeneration), requireEvictionIsSurvived)
}

func TestAJoinThatIsFencedByItsOwnEntryLeavesAndJoinsAgain(t *testing.T) {
	runConsumerFake(t, func(t *testing.T, e *kit.Env) {
		m, _ := steady(e)
		// Kafka 4.0 and 4.1 do this for as long as they have the member.
		refuse(e, func(req kmsg.Request) bool {
			return !isLeave(req) && m.sent(isLeave) == 0 && (isJoin(req) || isHeartbeat(req))
		},
			kerr.FencedMemberEpoch, forever)
		began := time.Now()
		m.awaitRecords(10)
		require.Less(t, time.Since(began), promptly)
		require.Equal(t, []kind{assigned, lost, assigned}, m.kinds())
	})
}

func TestADeniedTopicInAHeartbeatIsReportedAndTheStateKept(t *testing.T) {
	runConsumerFake(t, func(t *testing.T, e *kit.Env) {
		m, _ := steady(e)
		refuse(e, isHeartbeat, kerr.TopicAuthorizationFailed, 4).await(e, 4)
		m.requireUndisturbed()
		require.NotEmpty(t, m.errs.all())
		require.ErrorIs(t, m.errs.all()[0], asSarama(kerr.TopicAuthorizationFailed))
	})
}

func requireTerminal(t *testing.T, e *kit.Env, code *kerr.Error) {
	m, reader := steady(e)
	refuse(e, isHeartbeat, code, 1)
	err := reader.wait()
	require.ErrorIs(t, err, asSarama(code))
	if !e.Classic() {
		require.ErrorContains(t, err, brokerMessage)
	}
	require.Len(t, m.errs.all(), 1)
	require.Equal(t, []kind{assigned, lost}, m.kinds())
	require.False(t, m.Owns(m.records.all()[0]))

	joins, beats := m.sent(isJoin), m.sent(isHeartbeat)
	time.Sleep(10 * time.Second)
	_, err = m.sub.Poll(e.Context())
	require.ErrorIs(t, err, asSarama(code), "a terminal error stays")
	require.Equal(t, []int{joins, beats}, []int{m.sent(isJoin), m.sent(isHeartbeat)})
	require.Equal(t, kloop.StateFailed, m.status().State)
	_, err = m.Subscribe(e.Context(), []string{"other"})
	require.ErrorIs(t, err, asSarama(code))

	began := time.Now()
	require.NoError(t, m.Close())
	require.Less(t, time.Since(began), time.Second)
	require.Zero(t, m.sent(isCommit))
}

func TestATerminalHeartbeatErrorEndsTheLoopWithTheBrokersMessage(t *testing.T) {
	each(t, runConsumerFake, byName(kerr.GroupAuthorizationFailed, kerr.InvalidRequest, kerr.UnsupportedAssignor,
		kerr.FencedInstanceID, kerr.InvalidRegularExpression, kerr.GroupMaxSizeReached), requireTerminal)
}

func TestATerminalClassicErrorEndsTheLoop(t *testing.T) {
	each(t, runClassicFake, byName(kerr.GroupAuthorizationFailed, kerr.FencedInstanceID), requireTerminal)
}

// firstError returns the error from Subscribe, or else from the first read.
func firstError(e *kit.Env, c *kloop.Consumer, topic string) error {
	sub, err := c.Subscribe(e.Context(), []string{topic})
	if err == nil {
		_, err = sub.Poll(e.Context())
	}
	return err
}

func TestARefusedJoinIsTerminal(t *testing.T) {
	each(t, kit.RunFake, byName(kerr.GroupAuthorizationFailed, kerr.GroupMaxSizeReached), func(t *testing.T, e *kit.Env, code *kerr.Error) {
		refused := refuse(e, isJoin, code, forever)
		require.ErrorIs(t, firstError(e, e.Consumer(), filled(e, 1, 1)), asSarama(code))
		time.Sleep(10 * time.Second)
		require.EqualValues(t, 1, refused.hits.Load())
	})
}

func TestALeaveOfAMemberThatIsGoneAlreadySucceeds(t *testing.T) {
	each(t, kit.RunFake, byName(kerr.UnknownMemberID, kerr.GroupIDNotFound), func(t *testing.T, e *kit.Env, err *kerr.Error) {
		m, _ := steady(e)
		refused := refuse(e, isLeave, err, forever)
		require.NoError(t, m.Close())
		require.EqualValues(t, 1, refused.hits.Load())
		require.Empty(t, m.logs.all())
	})
}

func TestALeaveFollowsTheCoordinator(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		m, _ := steady(e)
		refuse(e, isLeave, kerr.NotCoordinator, 1)
		require.NoError(t, m.Close())
		require.Empty(t, e.Group(e.GroupID).Members)
	})
}

func TestAMovedCoordinatorIsFoundWithTheAssignmentKept(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		m, _ := steady(e)
		for old := e.Coordinator(e.GroupID); e.Coordinator(e.GroupID) == old; {
			e.Kfake().RehashCoordinators()
		}
		m.requireUndisturbed()
		require.Equal(t, e.Coordinator(e.GroupID), m.status().Coordinator)
	})
}

// samePort tells brokers apart, each of which goes by several host names.
func samePort(a, b string) bool {
	return a[strings.LastIndex(a, ":"):] == b[strings.LastIndex(b, ":"):]
}

// isolateCoordinator makes another broker lead the member's partition, and
// returns the coordinator's address.
func isolateCoordinator(m *member) string {
	fake := m.e.Kfake()
	require.NoError(m.e.T, fake.MoveTopicPartition(m.topic, 0, (fake.CoordinatorFor(m.e.GroupID)+1)%3))
	leader, before := m.e.Leader(m.topic, 0), len(m.link.Requests())
	m.e.Await("a fetch from the new leader", func() bool {
		return slices.ContainsFunc(m.link.Requests()[before:], func(r cluster.Request) bool { return isFetch(r.Body) && samePort(r.Broker, leader) })
	})
	return m.e.Coordinator(m.e.GroupID)
}

func TestAnOutageOfTheCoordinatorThatIsShorterThanTheSessionLosesNothing(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		m, _ := steady(e)
		m.link.Refuse(isolateCoordinator(m))
		time.Sleep(25 * time.Second)
		m.link.Heal()
		m.requireUndisturbed()
	})
}

func TestAConnectionToTheCoordinatorThatHangsIsReplacedWithinTheSession(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		m, _ := steady(e, session(e, 10*time.Second))
		m.link.HoldRequest(keyFor(e, kmsg.Heartbeat)).Wait()
		time.Sleep(15 * time.Second)
		m.requireUndisturbed()
	})
}

func TestAMemberCutOffFromItsCoordinatorStopsAfterTheSessionTimeout(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		const timeout = 12 * time.Second
		m, _ := steady(e, session(e, timeout))
		m.link.BlackHole(isolateCoordinator(m))
		began := time.Now()
		e.Fill(m.topic, 1)
		m.awaitRecords(6)

		require.WithinRange(t, m.awaitCall(lost, 1).at, began.Add(timeout-4*time.Second), began.Add(timeout))
		e.Fill(m.topic, 1)
		time.Sleep(3 * time.Second)
		require.Equal(t, 6, m.records.len(), "a record of a lost partition")

		m.link.Heal()
		require.Equal(t, span(0, 7), offsetsOf(m.awaitRecords(13)[6:]))
		require.Equal(t, []kind{assigned, lost, assigned}, m.kinds())
	})
}
