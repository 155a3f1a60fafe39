package group_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/kit"
)

// The tests in this file let commits and lookups meet changes of the group.

func TestAPartitionGrantedDuringAnotherLookupGetsItsOwn(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		first, second := filled(e, 1, 5), filled(e, 1, 5)
		e.SetCommitted(e.GroupID, first, offsets{0: 1})
		e.SetCommitted(e.GroupID, second, offsets{0: 3})
		link := e.Link()
		lookup := link.HoldReply(kmsg.OffsetFetch)
		a := join(e, first, setup{link: link, opts: with(cooperative(), kloop.WithOffsetReset(kloop.ResetLatest))})
		b := a.also(second, setup{})
		a.read(nil)
		lookup.Wait()
		b.read(nil)
		settle(e)

		lookup.Release()
		require.Equal(t, span(1, 5), offsetsOf(a.awaitRecords(4)))
		require.Equal(t, span(3, 5), offsetsOf(b.awaitRecords(2)))
	})
}

func TestALookupThatKeepsFailingHoldsBackAndResetsNoPartition(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		topic := filled(e, 1, 5)
		e.SetCommitted(e.GroupID, topic, offsets{0: 2})
		unstable := failPartitions(e, kmsg.OffsetFetch, kerr.UnstableOffsetCommit, forever, 0)
		m := join(e, topic, setup{opts: with(cooperative())})
		m.read(nil)
		require.NoError(t, unstable.Wait(e.Context(), 2))

		e.AddPartitions(topic, 1)
		e.Fill(topic, 2)
		require.Equal(t, span(0, 2), offsetsOf(within(m.awaitRecords(2), m.tp(1))))
		unstable.Remove()
		require.Equal(t, span(2, 7), offsetsOf(within(m.awaitRecords(7), m.tp(0))))
		require.Empty(t, m.errs.all())
	})
}

func TestAStaleEpochIsRetriedUnseen(t *testing.T) {
	runConsumerFake(t, func(t *testing.T, e *kit.Env) {
		topic := filled(e, 1, 10)
		e.SetCommitted(e.GroupID, topic, offsets{0: 4})
		lookups := refuseLookups(e, kerr.StaleMemberEpoch, 2)
		m := join(e, topic, setup{manual: true, opts: with(noTimedCommit())})
		recs := e.Poll(m.sub, 6)
		require.Equal(t, span(4, 10), offsetsOf(recs))
		require.Equal(t, 2, lookups.Hits())

		commits := failPartitions(e, kmsg.OffsetCommit, kerr.StaleMemberEpoch, 2)
		require.NoError(t, m.Commit(e.Context(), recs[1]))
		require.Equal(t, 2, commits.Hits())

		refuseLookups(e, kerr.StaleMemberEpoch, 1)
		got, err := m.Committed(e.Context())
		require.NoError(t, err)
		require.Equal(t, checkpoint(m.tp(0), 6), got)

		failPartitions(e, kmsg.OffsetCommit, kerr.StaleMemberEpoch, 1)
		require.NoError(t, m.Mark(recs[3]))
		require.NoError(t, m.Close())
		m.requireLeft(offsets{0: 8})
		require.Equal(t, []kind{assigned, revoked}, m.kinds())
	})
}

func TestAClassicCommitThatMeetsARebalanceIsNotTakenForEviction(t *testing.T) {
	each(t, runClassicFake, byName(kerr.RebalanceInProgress, kerr.IllegalGeneration), func(t *testing.T, e *kit.Env, err *kerr.Error) {
		m := join(e, filled(e, 1, 5), setup{opts: with(cooperative(), noTimedCommit())})
		rec := m.breakAt(2)
		fault := failPartitions(e, kmsg.OffsetCommit, err, 2)
		require.NoError(t, m.Commit(e.Context(), rec))
		require.Equal(t, 2, fault.Hits())
		require.Equal(t, offsets{0: 3}, m.stored())
		require.True(t, m.Owns(rec))
	})
}

func TestACommitSurvivesTheSecondRoundOfACooperativeRebalance(t *testing.T) {
	runClassic(t, func(t *testing.T, e *kit.Env) {
		opts := with(cooperative(), noTimedCommit())
		m := join(e, filled(e, 2, 5), setup{manual: true, opts: opts})
		m.read(nil)
		recs := m.awaitRecords(10)
		// The leader's second SyncGroup is held, so the group is between generations.
		m.link.HoldRequest(kmsg.SyncGroup).Release()
		second := m.link.HoldRequest(kmsg.SyncGroup)
		next := join(e, m.topic, setup{opts: opts})
		next.read(nil)
		second.Wait()
		stays := m.awaitOwned(1)[0]

		commits := m.sent(isCommit)
		commit := start(e, func() error { return m.Commit(e.Context(), within(recs, stays)...) })
		e.Await("the commit to be sent", func() bool { return m.sent(isCommit) > commits })
		settle(e)
		second.Release()
		require.NoError(t, commit.wait())
		require.EqualValues(t, 5, m.stored()[stays.Partition])
		require.Equal(t, []kind{assigned, revoked}, m.kinds())
	})
}

func TestCommitsAndLookupsWorkWhileOthersComeAndGo(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m, other := join(e, filled(e, 1, 1), setup{manual: true, opts: with(cooperative())}), e.Topic(1)
		m.read(nil)
		m.awaitRecords(1)
		epoch := m.status().Epoch
		churned := make(chan struct{})
		committer := start(e, func() error {
			for n := int64(1); ; n++ {
				if err := m.CommitOffsets(e.Context(), checkpoint(m.tp(0), n)); err != nil {
					return err
				}
				got, err := m.Committed(e.Context())
				if err != nil {
					return err
				}
				if offset := got[m.tp(0)].Offset; offset != n {
					t.Errorf("committed %d, and read back %d", n, offset)
				}
				select {
				case <-churned:
					return nil
				case <-time.After(25 * time.Millisecond):
				}
			}
		})
		for range 3 {
			guest := join(e, other, setup{opts: with(cooperative())})
			guest.awaitAssignment(1)
			require.NoError(t, guest.Close())
		}
		e.AwaitStatus(m.Consumer, "a higher epoch", func(s kloop.Status) bool { return s.Epoch > epoch })
		close(churned)
		require.NoError(t, committer.wait())
		require.Equal(t, []kind{assigned}, m.kinds())
	})
}

func TestACommitThatLearnsOfEvictionLeadsToOneRejoinAtOnce(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 5), setup{manual: true, opts: with(slowHeartbeats(e), noTimedCommit())})
		m.read(nil)
		recs := m.awaitRecords(5)
		m.awaitHeartbeats(1)
		m.evict()

		began := time.Now()
		require.ErrorIs(t, m.Commit(e.Context(), recs[2]), kloop.ErrNotAssigned)
		m.awaitCall(lost, 1)
		require.Less(t, time.Since(began), 2*time.Second)
		require.NoError(t, m.Commit(e.Context(), m.awaitRecords(10)[9]))
		require.Equal(t, []int64{3, 5}, m.commitsOf(0))
		require.Equal(t, []kind{assigned, lost, assigned}, m.kinds())
	})
}

func TestASlowClassicMemberMayOutlastTheOthersRequestTimeout(t *testing.T) {
	runClassicFake(t, func(t *testing.T, e *kit.Env) {
		inCallback := newBarrier(e)
		slow := join(e, e.Topic(2), setup{on: kloop.Listener{OnRevoked: holding(inCallback)}})
		slow.read(nil)
		slow.awaitOwned(2)
		m := join(e, slow.topic, setup{opts: with(kloop.WithTimeouts(time.Second, 2*time.Second), kloop.WithSessionTimeout(6*time.Second))})
		m.read(nil)
		inCallback.await()
		time.Sleep(20 * time.Second)

		inCallback.open()
		m.awaitOwned(1)
		require.Equal(t, 1, m.sent(isJoin))
		require.Empty(t, m.logs.all())
	})
}

func TestCommitsAndLookupsPassALongClassicJoin(t *testing.T) {
	runClassic(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 5), setup{manual: true, opts: with(cooperative(), noTimedCommit())})
		m.read(nil)
		recs := m.awaitRecords(5)
		other := e.Topic(1)
		slow := join(e, other, setup{opts: with(cooperative())})
		slow.awaitAssignment(1)
		e.AwaitStable(e.GroupID, 2)

		rejoin := slow.link.HoldRequest(kmsg.JoinGroup)
		joins := m.sent(isJoin)
		join(e, other, setup{opts: with(cooperative())})
		rejoin.Wait()
		e.Await("the long join", func() bool { return m.sent(isJoin) > joins })

		require.NoError(t, m.Commit(e.Context(), recs[2]))
		got, err := m.Committed(e.Context())
		require.NoError(t, err)
		require.Equal(t, checkpoint(m.tp(0), 3), got)
		require.Equal(t, "PreparingRebalance", e.Group(e.GroupID).State)

		rejoin.Release()
		e.AwaitStable(e.GroupID, 3)
		require.Equal(t, joins+1, m.sent(isJoin))
		require.Equal(t, []kind{assigned}, m.kinds())
	})
}
