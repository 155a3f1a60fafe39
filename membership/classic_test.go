package membership_test

import (
	"io"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/wire"
	"github.com/kloop/kloop/membership"
)

func TestClassicJoinsWithTheIDItIsGiven(t *testing.T) {
	s := classicStart(t)
	first := s.join()
	require.True(t, first.Joining)
	s.reply(first, &kmsg.JoinGroupResponse{ErrorCode: int16(sarama.ErrMemberIdRequired), MemberID: "m"})
	require.Equal(t, membership.StateJoining, s.Status().State)
	require.False(t, s.Announced())

	second := s.join()
	req := classicAs[*kmsg.JoinGroupRequest](second)
	require.False(t, second.Joining)
	require.Equal(t, "m", req.MemberID)
	require.Nil(t, req.InstanceID)
	require.Equal(t, []string{"cooperative-sticky", "range"}, []string{req.Protocols[0].Name, req.Protocols[1].Name})
	require.GreaterOrEqual(t, second.Wait, classicRebalance)

	s.pass(classicRebalance) // a slow member holds the join, and no session runs out meanwhile
	s.follow(second, 7)
	sync := s.sync()
	require.Zero(t, sync.Wait, "a sync that is lost must not cost a rebalance timeout")
	s.grant(sync, "a", 1, 0, 1, -4)
	require.Equal(t, membership.Output{Retarget: true, Confirmed: true}, s.TakeOutput())
	require.Equal(t, []string{"a/0", "a/1"}, s.target())
	require.True(t, s.Announced())
	require.Equal(t, membership.Status{
		State: membership.StateStable, Classic: true, Assignor: "cooperative-sticky", MemberID: "m", Epoch: 7, LastHeartbeat: s.now,
	}, s.Status())
}

func TestClassicEagerJoinsOnceAllIsReleased(t *testing.T) {
	s := classicFollower(t)
	s.beat(sarama.ErrRebalanceInProgress)
	require.True(t, s.TakeOutput().Retarget)
	require.Empty(t, s.target())
	for range 2 * classicSession / classicInterval {
		s.silent(wire.ConnJoin)
		s.beat(sarama.ErrRebalanceInProgress)
	}
	require.NoError(t, s.TakeOutput().Lost)
	s.giveUp()
	require.Empty(t, classicOwned(t, s.join()))
	require.EqualValues(t, 1, s.identity().Epoch)
}

func TestClassicCooperativeJoinsAgainOnceTheRevokedAreReleased(t *testing.T) {
	s := classicFollower(t, classicCooperative)
	s.beat(sarama.ErrRebalanceInProgress)
	join := s.join()
	require.Equal(t, []int32{0, 1}, classicOwned(t, join))
	require.False(t, s.TakeOutput().Retarget)
	s.follow(join, 2)
	s.grant(s.sync(), "a", 0)
	require.Equal(t, []string{"a/0"}, s.target())
	s.silent(wire.ConnJoin)
	s.giveUp()
	join = s.join()
	require.Equal(t, []int32{0}, classicOwned(t, join))
	require.EqualValues(t, 2, classicSubscription(t, join).Generation)
}

func TestClassicSlowRevocationDoesNotHoldUpACooperativeGroup(t *testing.T) {
	s := classicFollower(t, classicCooperative)
	s.beat(sarama.ErrRebalanceInProgress)
	s.follow(s.join(), 2)
	s.grant(s.sync(), "a", 0)
	s.beat(sarama.ErrRebalanceInProgress)
	join := s.join()
	require.Equal(t, []int32{0, 1}, classicOwned(t, join))

	s.giveUp() // too late for this round, in which the leader withholds it again
	s.follow(join, 3)
	s.grant(s.sync(), "a", 0)
	require.Equal(t, []int32{0}, classicOwned(t, s.join()))
}

func TestClassicClaimsWhatTheDriverMayStillTakeUp(t *testing.T) {
	s := classicStart(t, classicCooperative)
	s.follow(s.join(), 1)
	s.grant(s.sync(), "a", 3)
	s.beat(sarama.ErrRebalanceInProgress)
	require.Equal(t, []int32{3}, classicOwned(t, s.join()))
}

func TestClassicSubscriptionChangeJoinsAgain(t *testing.T) {
	s := classicFollower(t)
	s.Subscribe(membership.Subscription{Pattern: "a.*", Matched: []string{"a"}})
	s.silent(wire.ConnJoin)
	require.True(t, s.Announced(), "the topics are the same")

	s.subscribe("a", "b")
	require.False(t, s.Announced())
	s.giveUp()
	join := s.join()
	s.subscribe("a", "c")
	s.follow(join, 2)
	s.grant(s.sync(), "a", 0)
	require.Empty(t, s.target(), "an eager member starts nothing that it must stop at once")
	require.False(t, s.Announced())
	join = s.join()
	require.Equal(t, []string{"a", "c"}, classicSubscription(t, join).Topics)
	s.follow(join, 3)
	require.True(t, s.Announced())
}

func TestClassicSessionIsCountedFromTheSendTime(t *testing.T) {
	s := classicFollower(t, classicStatic)
	s.metadata(map[string]int32{"a": 2})
	s.pass(classicInterval)
	beat := s.heartbeat()
	s.pass(10 * time.Second)
	s.answer(beat, sarama.ErrNoError)
	late := s.heartbeat()
	require.Equal(t, classicSession-10*time.Second, s.sleep())

	require.Error(t, s.TakeOutput().Lost)
	require.Empty(t, s.target())
	s.answer(late, sarama.ErrNoError)
	_, ok := s.Identity()
	require.False(t, ok, "no commit may go out")
	require.Equal(t, "m", classicAs[*kmsg.JoinGroupRequest](s.join()).MemberID, "an empty id would evict a twin")
}

func TestClassicReplyReadAfterAPauseRevivesNothing(t *testing.T) {
	s := classicFollower(t)
	s.pass(classicInterval)
	beat := s.heartbeat()
	s.now = s.now.Add(classicSession)
	s.answer(beat, sarama.ErrNoError)
	require.Error(t, s.TakeOutput().Lost)
}

func TestClassicKeepsItsPartitionsThroughALongJoin(t *testing.T) {
	s := classicFollower(t, classicCooperative)
	s.beat(sarama.ErrRebalanceInProgress)
	join := s.join()
	for range classicRebalance / classicInterval {
		s.beat(sarama.ErrRebalanceInProgress)
	}
	s.beat(sarama.ErrIllegalGeneration) // the join's reply is on its way
	s.pass(classicInterval)
	late := s.heartbeat()
	s.follow(join, 2)
	s.answer(late, sarama.ErrIllegalGeneration)
	sync := s.sync()
	s.pass(classicInterval)
	late = s.heartbeat()
	s.grant(sync, "a", 0, 1)
	s.answer(late, sarama.ErrRebalanceInProgress) // what old brokers say between join and sync
	require.Equal(t, membership.Output{Confirmed: true}, s.TakeOutput())
	require.Equal(t, membership.StateStable, s.Status().State)
}

func TestClassicLosesItsPartitionsIfTheJoinReplyNeverComes(t *testing.T) {
	s := classicFollower(t, classicCooperative)
	s.beat(sarama.ErrRebalanceInProgress)
	s.join()
	for range classicSession/classicInterval - 1 {
		s.beat(sarama.ErrIllegalGeneration)
	}
	require.NoError(t, s.TakeOutput().Lost)
	s.pass(classicInterval)
	require.Error(t, s.TakeOutput().Lost)
}

func TestClassicMissedGenerationIsALoss(t *testing.T) {
	for name, tc := range map[string]struct {
		generation int32
		leader     string
		lost       bool
	}{
		"the same": {1, "other", false}, "the next": {2, "other", false}, "one skipped": {3, "other", true},
		"an earlier one": {0, "other", true}, "epochs of a converted group": {9, "", false},
	} {
		t.Run(name, func(t *testing.T) {
			s := classicFollower(t, classicCooperative)
			s.beat(sarama.ErrRebalanceInProgress)
			join := s.join()
			resp := classicJoinReply(join, tc.generation)
			resp.LeaderID = tc.leader
			s.reply(join, resp)
			require.Equal(t, tc.lost, s.TakeOutput().Lost != nil)
			require.Equal(t, tc.lost, len(s.Target()) == 0)
			s.sync()
		})
	}
}

func TestClassicInterruptedSyncKeepsThePartitions(t *testing.T) {
	s := classicFollower(t, classicCooperative)
	s.beat(sarama.ErrRebalanceInProgress)
	s.follow(s.join(), 2)
	s.answer(s.sync(), sarama.ErrRebalanceInProgress)
	require.EqualValues(t, 2, s.identity().Epoch)
	s.sleep()
	join := s.join()
	require.EqualValues(t, 2, classicSubscription(t, join).Generation, "old Java leaders ignore older claims")
	s.follow(join, 3)
	require.Zero(t, s.TakeOutput())
}

func TestClassicCommitThatLearnsOfEvictionRejoinsAtOnce(t *testing.T) {
	s := classicFollower(t)
	s.CheckMembership(s.identity())
	s.answer(s.heartbeat(), sarama.ErrUnknownMemberId)
	out := s.TakeOutput()
	require.ErrorIs(t, out.Lost, sarama.ErrUnknownMemberId)
	require.False(t, out.Confirmed)
	require.True(t, s.join().Joining)
}

func TestClassicCommitRefusedInARoundIsConfirmedByItsSync(t *testing.T) {
	s := classicFollower(t, classicCooperative)
	old := s.identity()
	s.beat(sarama.ErrRebalanceInProgress)
	join := s.join()
	s.CheckMembership(old)
	s.answer(s.heartbeat(), sarama.ErrIllegalGeneration)
	s.follow(join, 2)
	sync := s.sync()
	s.CheckMembership(s.identity())
	s.beat(sarama.ErrNoError)
	require.Zero(t, s.TakeOutput(), "the coordinator takes no commit before the sync")
	s.grant(sync, "a", 0, 1)
	require.Equal(t, membership.Output{Confirmed: true}, s.TakeOutput())
	s.CheckMembership(old)
	require.True(t, s.TakeOutput().Confirmed, "the identity has moved on")
}

func TestClassicConfirmsTheCommitThatARevocationWaitsFor(t *testing.T) {
	s := classicFollower(t)
	s.pass(classicInterval)
	earlier := s.heartbeat()
	s.CheckMembership(s.identity())
	s.answer(earlier, sarama.ErrRebalanceInProgress)
	require.False(t, s.TakeOutput().Confirmed, "it was sent before the doubt")
	s.answer(s.heartbeat(), sarama.ErrRebalanceInProgress)
	require.True(t, s.TakeOutput().Confirmed)
}

func TestClassicCommitThatIsAlwaysRefusedDoesNotSpin(t *testing.T) {
	s := classicFollower(t)
	s.CheckMembership(s.identity())
	confirmed := 0
	for end := s.now.Add(time.Minute); s.now.Before(end) && confirmed < 1000; {
		if req := s.Next(s.now, wire.ConnCoordinator); req != nil {
			s.answer(req, sarama.ErrNoError)
		} else {
			s.sleep()
		}
		if s.TakeOutput().Confirmed {
			confirmed++
			s.CheckMembership(s.identity())
		}
	}
	require.InDelta(t, 35, confirmed, 10)
}

func TestClassicSettlesAfterACleanHeartbeatAnIntervalOn(t *testing.T) {
	s := classicFollower(t)
	s.CheckMembership(s.identity())
	s.answer(s.heartbeat(), sarama.ErrNoError)
	require.False(t, s.Settled(s.now))
	s.beat(sarama.ErrNoError)
	require.True(t, s.Settled(s.now))
	s.beat(sarama.ErrRebalanceInProgress)
	require.False(t, s.Settled(s.now))
}

func TestClassicReactsToEachError(t *testing.T) {
	requests := map[string]func(*classicScript) *membership.Request{
		"heartbeat": func(s *classicScript) *membership.Request { s.pass(classicInterval); return s.heartbeat() },
		"join":      func(s *classicScript) *membership.Request { s.subscribe("a", "b"); return s.join() },
		"sync": func(s *classicScript) *membership.Request {
			s.subscribe("a", "b")
			s.follow(s.join(), 2)
			return s.sync()
		},
	}
	type reaction struct{ rediscover, report, lost, fatal bool }
	for code, want := range map[sarama.KError]reaction{
		sarama.ErrOffsetsLoadInProgress:           {},
		sarama.ErrRebalanceInProgress:             {},
		sarama.ErrNotCoordinatorForConsumer:       {rediscover: true},
		sarama.ErrConsumerCoordinatorNotAvailable: {rediscover: true},
		sarama.ErrUnknown:                         {report: true},
		sarama.KError(3000):                       {report: true},
		sarama.ErrUnknownMemberId:                 {lost: true},
		sarama.ErrIllegalGeneration:               {lost: true},
		sarama.ErrGroupIDNotFound:                 {lost: true},
		sarama.ErrFencedInstancedId:               {fatal: true},
		sarama.ErrGroupAuthorizationFailed:        {fatal: true},
		sarama.ErrInconsistentGroupProtocol:       {fatal: true},
		sarama.ErrInvalidSessionTimeout:           {fatal: true},
		sarama.ErrInvalidGroupId:                  {fatal: true},
		sarama.ErrGroupMaxSizeReached:             {fatal: true},
	} {
		for name, request := range requests {
			s := classicFollower(t, classicCooperative)
			s.answer(request(s), code)
			out := s.TakeOutput()
			got := reaction{out.Rediscover, out.Report != nil, out.Lost != nil, out.Fatal != nil}
			require.Equal(t, want, got, "%s: %v", name, code)
			require.Equal(t, want.lost || want.fatal, len(s.Target()) == 0, "%s: %v", name, code)
			require.Equal(t, want.fatal, s.Status().State == membership.StateFailed, "%s: %v", name, code)
			if code != sarama.ErrRebalanceInProgress {
				require.ErrorIs(t, s.Status().Err, code, name)
			}
		}
	}
}

func TestClassicBacksOffWhileJoinsFail(t *testing.T) {
	for name, fail := range map[string]func(*classicScript, *membership.Request){
		"no reply":       func(s *classicScript, r *membership.Request) { s.drop(r, io.EOF) },
		"empty reply":    func(s *classicScript, r *membership.Request) { s.reply(r, nil) },
		"no member id":   func(s *classicScript, r *membership.Request) { s.answer(r, sarama.ErrNoError) },
		"server error":   func(s *classicScript, r *membership.Request) { s.answer(r, sarama.ErrUnknown) },
		"unknown member": func(s *classicScript, r *membership.Request) { s.answer(r, sarama.ErrUnknownMemberId) },
		"id required": func(s *classicScript, r *membership.Request) {
			s.reply(r, &kmsg.JoinGroupResponse{ErrorCode: int16(sarama.ErrMemberIdRequired), MemberID: "m"})
		},
		"sync refused": func(s *classicScript, r *membership.Request) {
			s.follow(r, 1)
			s.answer(s.sync(), sarama.ErrRebalanceInProgress)
		},
	} {
		s := classicStart(t)
		joins, reports := 0, 0
		for end := s.now.Add(time.Minute); s.now.Before(end) && joins < 1000; {
			if req := s.Next(s.now, wire.ConnJoin); req != nil {
				joins++
				fail(s, req)
			} else {
				s.sleep()
			}
			if s.TakeOutput().Report != nil {
				reports++
			}
		}
		require.InDelta(t, 35, joins, 10, name)
		require.LessOrEqual(t, reports, 1, name)
	}
}

func TestClassicKeepsItsPartitionsWhileTheCoordinatorMoves(t *testing.T) {
	s := classicFollower(t)
	s.pass(classicInterval)
	s.drop(s.heartbeat(), io.EOF)
	require.Equal(t, membership.Output{Rediscover: true}, s.TakeOutput())
	s.silent(wire.ConnCoordinator, wire.ConnJoin)
	require.Less(t, s.sleep(), time.Second)
	s.answer(s.heartbeat(), sarama.ErrNoError)
	require.Len(t, s.Target(), 2)
	require.NoError(t, s.Status().Err)
}

func TestClassicObjectsOnceToAnUnreadableAssignment(t *testing.T) {
	s := classicStart(t)
	for generation := range int32(2) {
		s.follow(s.join(), generation)
		s.reply(s.sync(), &kmsg.SyncGroupResponse{MemberAssignment: []byte{0, 0, 9}})
		require.ErrorContains(t, s.TakeOutput().Report, "malformed assignment")
	}
	s.silent(wire.ConnJoin)
}
