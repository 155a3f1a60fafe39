package group_test

import (
	"math"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

// linesWith returns the log lines that contain a text.
func (m *member) linesWith(text string) []string {
	return slices.DeleteFunc(m.logs.all(), func(line string) bool { return !strings.Contains(line, text) })
}

func TestAGroupThatNeverGetsACoordinatorIsWarnedOfTheLikelyCause(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		topic := e.Topic(1)
		e.Kfake().Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.FindCoordinator}, Err: kerr.CoordinatorNotAvailable, Count: -1})
		m := join(e, topic, setup{})
		m.read(nil)
		<-time.After(9 * time.Second)
		require.Empty(t, m.logs.all(), "a new cluster needs a moment")

		<-time.After(4 * time.Second)
		require.Len(t, m.linesWith("offsets.topic.replication.factor"), 1)
		require.False(t, m.status().Ready)
		require.ErrorContains(t, m.status().LastError, "offsets.topic.replication.factor")
	})
}

// omitOffsets makes the next n OffsetFetch replies name the group and no partition.
func omitOffsets(e *kit.Env, n int) {
	e.Kfake().ControlKey(kmsg.OffsetFetch.Int16(), func(req kmsg.Request) (kmsg.Response, error, bool) {
		if n == 0 {
			return nil, nil, false
		}
		n--
		e.Kfake().KeepControl()
		resp := req.ResponseKind().(*kmsg.OffsetFetchResponse)
		resp.Groups = []kmsg.OffsetFetchResponseGroup{{Group: e.GroupID}}
		return resp, nil, true
	})
}

func TestAPartitionThatOffsetFetchKeepsLeavingOutHasNothingCommitted(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		topic := filled(e, 1, 3)
		omitOffsets(e, math.MaxInt)
		m := join(e, topic, setup{})
		m.read(nil)
		require.Equal(t, span(0, 3), offsetsOf(m.awaitRecords(3)))
		stored, err := m.Committed(e.Context())
		require.NoError(t, err)
		require.Empty(t, stored)
	})
}

func TestAPartitionThatOffsetFetchLeavesOutTwiceIsNotReset(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		topic := filled(e, 1, 3)
		e.SetCommitted(e.GroupID, topic, offsets{0: 2})
		omitOffsets(e, 2)
		m := join(e, topic, setup{})
		m.read(nil)
		require.Equal(t, []int64{2}, offsetsOf(m.awaitRecords(1)))
	})
}

func TestAPatternThatTakesInAnInternalTopicIsWarnedOfOnce(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		e.CreateTopic("__consumer_offsets", 3)
		m := newMember(e, setup{})
		_, err := m.SubscribePattern(e.Context(), ".*")
		require.NoError(t, err)
		m.awaitAssignment(3)
		require.NoError(t, m.Close())
		require.Len(t, m.linesWith("__consumer_offsets"), 1)
	})
}

func TestOneCauseInManyTopicsIsLoggedOnceWithACount(t *testing.T) {
	causes := byName(kerr.KafkaStorageError, kerr.UnsupportedCompressionType)
	each(t, func(t *testing.T, test func(*testing.T, *kit.Env), _ ...cluster.Option) {
		kit.RunFake(t, test, cluster.Nodes(1))
	}, causes, func(t *testing.T, e *kit.Env, cause *kerr.Error) {
		for i := range 30 {
			e.CreateTopic("many-"+strconv.Itoa(i), 1)
		}
		m := newMember(e, setup{})
		sub, err := m.SubscribePattern(e.Context(), "many-.*")
		require.NoError(t, err)
		start(e, func() error {
			for _, err := range sub.Records(e.Context()) {
				t.Log(err) // the topics are empty
			}
			return nil
		})
		m.awaitAssignment(30)
		<-time.After(2 * time.Second)

		e.Kfake().Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Fetch}, Err: cause, Count: -1})
		<-time.After(3 * time.Second)
		require.Len(t, m.logs.all(), 1)
		require.Contains(t, m.logs.all()[0], "count=30")
	})
}
