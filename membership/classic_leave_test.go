package membership_test

import (
	"io"
	"testing"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/wire"
	"github.com/kloop/kloop/membership"
)

func TestClassicLeaveModes(t *testing.T) {
	for _, tc := range []struct {
		instance string
		mode     kafka.LeaveMode
		leaves   bool
	}{
		{"", kafka.LeaveDefault, true}, {"", kafka.LeaveAlways, true}, {"", kafka.LeaveNever, false},
		{"i", kafka.LeaveDefault, false}, {"i", kafka.LeaveAlways, true}, {"i", kafka.LeaveNever, false},
	} {
		s := classicFollower(t, func(cfg *membership.Config) { cfg.InstanceID = tc.instance })
		s.Close(tc.mode)
		if tc.leaves {
			leave := s.leave()
			req := classicAs[*kmsg.LeaveGroupRequest](leave)
			require.Equal(t, []string{"m", "m"}, []string{req.MemberID, req.Members[0].MemberID})
			require.Equal(t, tc.instance != "", req.Members[0].InstanceID != nil)
			require.Equal(t, membership.StateLeaving, s.Status().State)
			s.answer(leave, sarama.ErrUnknownMemberId)
		}
		require.Equal(t, membership.StateClosed, s.Status().State, "%+v", tc)
		require.NoError(t, s.Status().Err)
		s.subscribe("b")
		s.pass(classicSession)
		s.silent(wire.ConnCoordinator, wire.ConnJoin)
	}
}

func TestClassicLeavesAtOnceDuringAJoinWithAKnownID(t *testing.T) {
	s := classicFollower(t)
	s.beat(sarama.ErrRebalanceInProgress)
	s.giveUp()
	join := s.join()
	s.Close(kafka.LeaveDefault)
	leave := s.leave()
	s.follow(join, 2)
	s.silent(wire.ConnJoin)
	s.answer(leave, sarama.ErrNoError)
	require.Equal(t, membership.StateClosed, s.Status().State)
}

func TestClassicLeaveWaitsForTheJoinThatGivesTheID(t *testing.T) {
	for _, code := range []sarama.KError{sarama.ErrNoError, sarama.ErrMemberIdRequired} {
		s := classicStart(t)
		join := s.join()
		s.Close(kafka.LeaveDefault)
		s.pass(classicRebalance)
		s.silent(wire.ConnCoordinator)
		require.Equal(t, membership.StateLeaving, s.Status().State)
		s.reply(join, &kmsg.JoinGroupResponse{ErrorCode: int16(code), MemberID: "late"})
		require.Equal(t, "late", classicAs[*kmsg.LeaveGroupRequest](s.leave()).MemberID)
		s.silent(wire.ConnJoin)
	}
}

func TestClassicLeaveAfterALostJoinReply(t *testing.T) {
	s := classicStart(t)
	join := s.join()
	s.Close(kafka.LeaveAlways)
	s.drop(join, io.EOF)
	require.Equal(t, membership.StateClosed, s.Status().State, "there is nothing to name")

	s = classicStart(t, classicStatic)
	join = s.join()
	s.Close(kafka.LeaveAlways)
	s.drop(join, io.EOF)
	leave := s.leave()
	require.EqualValues(t, 3, leave.MinVersion)
	require.Equal(t, "host-1", *classicAs[*kmsg.LeaveGroupRequest](leave).Members[0].InstanceID)
}

func TestClassicEmptySubscriptionLeavesAndALaterOneJoins(t *testing.T) {
	s := classicFollower(t, classicStatic, classicCooperative)
	s.subscribe()
	require.Empty(t, s.target())
	s.beat(sarama.ErrRebalanceInProgress)
	s.silent(wire.ConnJoin)
	s.identity()
	s.giveUp()
	s.answer(s.leave(), sarama.ErrNotCoordinatorForConsumer)
	require.True(t, s.TakeOutput().Rediscover)
	require.False(t, s.Announced())
	s.sleep()
	leave := s.leave()

	s.subscribe("b")
	s.silent(wire.ConnJoin)
	s.answer(leave, sarama.ErrNoError)
	require.True(t, s.join().Joining)
}

func TestClassicGivesUpALeaveWhenTheSessionHasEnded(t *testing.T) {
	s := classicFollower(t)
	s.subscribe()
	s.giveUp()
	s.Tick(s.now)
	require.Equal(t, classicSession, s.sleep())
	require.True(t, s.Announced())
	require.Equal(t, membership.StateIdle, s.Status().State)
}

func TestClassicFencedInstanceNeitherJoinsNorLeaves(t *testing.T) {
	s := classicFollower(t, classicStatic)
	s.beat(sarama.ErrFencedInstancedId)
	require.ErrorContains(t, s.TakeOutput().Fatal, `"host-1"`)
	s.pass(classicSession)
	s.silent(wire.ConnCoordinator, wire.ConnJoin)
	s.Close(kafka.LeaveAlways)
	s.silent(wire.ConnCoordinator)
	require.Equal(t, membership.StateClosed, s.Status().State)
}

func TestClassicStaticMemberNamesTheVersionThatItNeeds(t *testing.T) {
	s := classicStart(t, classicStatic)
	join := s.join()
	require.EqualValues(t, 5, join.MinVersion)
	s.drop(join, sarama.ErrUnsupportedVersion)
	fatal := s.TakeOutput().Fatal
	require.ErrorIs(t, fatal, sarama.ErrUnsupportedVersion)
	require.ErrorContains(t, fatal, "Kafka 2.3")
}

func TestClassicEagerRestartSendsTheSameMetadata(t *testing.T) {
	s := classicFollower(t, classicStatic)
	s.beat(sarama.ErrRebalanceInProgress)
	s.giveUp()
	restarted := classicStart(t, classicStatic)
	require.Equal(t,
		classicAs[*kmsg.JoinGroupRequest](s.join()).Protocols, classicAs[*kmsg.JoinGroupRequest](restarted.join()).Protocols)
}

func TestClassicRestartWithOtherTopicsForcesOneRebalance(t *testing.T) {
	s := classicStart(t, classicStatic)
	first := s.join()
	s.follow(first, 4)
	s.grant(s.sync(), "old", 0)
	second := s.join()
	require.NotEqual(t, classicSubscription(t, first), classicSubscription(t, second))
	s.follow(second, 5)
	s.grant(s.sync(), "old", 0)
	s.silent(wire.ConnJoin)
	require.Empty(t, s.target())
}
