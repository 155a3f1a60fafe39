package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

func TestResetMovesEveryPartitionToEachKindOfPosition(t *testing.T) {
	t.Parallel()
	c := cluster.New(t)
	topic, group := c.Topic(3), c.Name("group")
	fillHourly(c, topic)
	c.DeleteRecords(topic, 2, 2)
	c.SetCommitted(group, topic, map[int32]int64{0: 5})
	for _, tc := range []struct {
		flags string
		want  map[int32]int64
	}{
		{"--to stored", map[int32]int64{0: 5}},
		{"--to beginning", map[int32]int64{0: 0, 1: 0, 2: 2}},
		{"--to end", map[int32]int64{0: 5, 1: 5, 2: 5}},
		{"--to 1", map[int32]int64{0: 1, 1: 1, 2: 2}},
		{"--to 99 -p 1", map[int32]int64{0: 1, 1: 5, 2: 2}},
		{"--to -1", map[int32]int64{0: 4, 1: 4, 2: 4}},
		{"--to 1969-12-31T23:59:59.999Z", map[int32]int64{0: 0, 1: 0, 2: 2}},
		{"--to " + time.Now().Add(-150*time.Minute).Format(time.RFC3339), map[int32]int64{0: 3, 1: 3, 2: 3}},
		{fmt.Sprint("--to s@", time.Now().UnixMilli()), map[int32]int64{0: 5, 1: 5, 2: 5}},
	} {
		runGroup(t, c, append(strings.Fields("reset --execute "+tc.flags), "-t", topic, group)...)
		require.Equal(t, tc.want, c.Committed(group, topic), tc.flags)
	}
}

func TestResetNeedsExecuteClearsMetadataAndCanBeUndone(t *testing.T) {
	t.Parallel()
	for _, protocol := range []kloop.Protocol{kloop.ProtocolClassic, kloop.ProtocolAuto} {
		t.Run(protocol.String(), func(t *testing.T) {
			t.Parallel()
			c := cluster.New(t)
			c.NeedVersion("2.4") // for OffsetDelete
			topic, group, undo := c.Topic(2), c.Name("group"), filepath.Join(t.TempDir(), "undo.json")
			c.Fill(topic, 5)
			member := join(t, c, group, topic, kloop.WithProtocol(protocol), kloop.WithAutoCommit(0))
			c.Await("a commit", func() bool {
				checkpoint := kloop.Checkpoint{Offset: 4, Metadata: "finished ranges"}
				return member.CommitOffsets(c.Context(), map[kloop.TopicPartition]kloop.Checkpoint{{Topic: topic}: checkpoint}) == nil
			})
			require.NoError(t, member.Close())
			before := c.Commits(group, topic)

			args := []string{"reset", group, "-t", topic, "--to", "1", "--save", undo}
			plan := "TOPIC PARTITION OLD NEW CHANGE\n" + topic + " 0 4 1 -3\n" + topic + " 1 - 1 -\n"
			require.Equal(t, plan, runGroup(t, c, args...))
			require.Equal(t, before, c.Commits(group, topic))

			require.Equal(t, plan, runGroup(t, c, append(args, "--execute")...))
			require.Equal(t, map[int32]int64{0: 1, 1: 1}, c.Committed(group, topic))
			require.Empty(t, c.Commits(group, topic)[0].Metadata)

			status, _, stderr := tryGroup(t, c, append(args, "--to", "2", "--execute")...)
			require.Equal(t, exitFailed, status, "the file must not be replaced")
			require.Contains(t, stderr, "choose another name")
			require.Equal(t, map[int32]int64{0: 1, 1: 1}, c.Committed(group, topic))

			runGroup(t, c, "reset", group, "--restore", undo, "--execute")
			require.Equal(t, map[int32]int64{0: 4}, c.Committed(group, topic))
		})
	}
}

func TestResetNamesThePartitionsThatItCouldNotMove(t *testing.T) {
	t.Parallel()
	c := cluster.Fake(t)
	topic, group := c.Topic(4), c.Name("group")
	c.SetCommitted(group, topic, map[int32]int64{0: 0})
	id := c.TopicID(topic)
	c.Kfake().ControlKey(kmsg.OffsetCommit.Int16(), func(request kmsg.Request) (kmsg.Response, error, bool) {
		resp := request.ResponseKind().(*kmsg.OffsetCommitResponse)
		resp.Topics = []kmsg.OffsetCommitResponseTopic{{Topic: topic, TopicID: id, Partitions: []kmsg.OffsetCommitResponseTopicPartition{
			{Partition: 0}, {Partition: 1, ErrorCode: kerr.UnknownMemberID.Code}, {Partition: 2, ErrorCode: kerr.TopicAuthorizationFailed.Code},
		}}}
		return resp, nil, true
	})
	status, _, stderr := tryGroup(t, c, "reset", group, "-t", topic, "--to", "end", "--execute")
	require.Equal(t, exitFailed, status)
	for _, want := range []string{"moved 1 of 4 partitions", "/1]: a member has just joined", "/2]: TOPIC_AUTHORIZATION_FAILED", "/3]: the broker's reply left it out"} {
		require.Contains(t, stderr, want)
	}
}

func TestVersion1OfTheOffsetsFileStaysAsItIs(t *testing.T) {
	golden, path := string(must(os.ReadFile("testdata/offsets-v1.json"))), filepath.Join(t.TempDir(), "undo.json")
	want := offsets{{Topic: "orders"}: 42, {Topic: "orders", Partition: 1}: noOffset}
	require.NoError(t, saveOffsets(path, "billing", want))
	require.Equal(t, golden, string(must(os.ReadFile(path))))

	load := func(text string) (offsets, error) {
		require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
		return loadOffsets(path, "billing")
	}
	require.Equal(t, want, must(load(golden)))
	require.Equal(t, want, must(load("\ufeff"+strings.ReplaceAll(golden, "\n", "\r\n"))))
	for _, tc := range []struct{ old, new, want string }{
		{golden, "orders,0,42", "not a file that --save wrote"},
		{`"version": 1`, `"version": 2`, "version 2"},
		{"billing", "audit", "group audit, not of billing"},
		{`"offset": 42`, `"offest": 42`, "entry 1 needs"},
		{`"partition": 1`, `"partition": 0`, "twice"},
	} {
		_, err := load(strings.Replace(golden, tc.old, tc.new, 1))
		require.ErrorContains(t, err, tc.want)
	}
}
