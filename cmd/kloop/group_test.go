package main

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

// join adds a member that takes its partitions and then reads nothing.
func join(t *testing.T, c *cluster.Cluster, group, topic string, opts ...kloop.Option) *kloop.Consumer {
	t.Helper()
	consumer, err := kloop.NewConsumer(c.Brokers(), append(opts, kloop.WithGroup(group))...)
	require.NoError(t, err)
	t.Cleanup(func() { _ = consumer.Close() })
	_, err = consumer.Subscribe(c.Context(), []string{topic})
	require.NoError(t, err)
	c.AwaitGroup(group, func(g cluster.Group) bool { return g.State == "Stable" && g.Assigned() == int(c.Partitions(topic)) })
	return consumer
}

func tryGroup(t *testing.T, c *cluster.Cluster, args ...string) (status int, stdout, stderr string) {
	return invoke(t, slices.Concat([]string{"group"}, args, []string{"-b", c.Bootstrap()})...)
}

// runGroup returns the output of a "kloop group" that must succeed, with one space between columns.
func runGroup(t *testing.T, c *cluster.Cluster, args ...string) (squeezed string) {
	t.Helper()
	status, stdout, stderr := tryGroup(t, c, args...)
	require.Equal(t, exitOK, status, "%v: %s", args, stderr)
	for line := range strings.Lines(stdout) {
		squeezed += strings.Join(strings.Fields(line), " ") + "\n"
	}
	return squeezed
}

func lagOf(t *testing.T, c *cluster.Cluster, group string) (report lagReport) {
	t.Helper()
	require.NoError(t, json.Unmarshal([]byte(runGroup(t, c, "lag", group, "--json")), &report))
	return report
}

// fillHourly gives each partition 5 records, which are 5, 4, 3, 2 and 1 hours old.
func fillHourly(c *cluster.Cluster, topic string) {
	var recs []cluster.Record
	for partition := range c.Partitions(topic) {
		for hours := 5; hours > 0; hours-- {
			recs = append(recs, cluster.Record{Partition: partition, Timestamp: time.Now().Add(-time.Duration(hours) * time.Hour)})
		}
	}
	c.Produce(topic, recs...)
}

func TestLagShowsOwnersOffsetsAndAges(t *testing.T) {
	t.Parallel()
	for _, protocol := range []kloop.Protocol{kloop.ProtocolClassic, kloop.ProtocolConsumer} {
		t.Run(protocol.String(), func(t *testing.T) {
			t.Parallel()
			c := cluster.New(t)
			if protocol == kloop.ProtocolConsumer {
				c.NeedVersion("4.0")
			}
			topic, group := c.Topic(4), c.Name("group")
			fillHourly(c, topic)
			c.SetCommitted(group, topic, map[int32]int64{0: 3, 1: 5, 2: 0})
			c.DeleteRecords(topic, 2, 1)
			join(t, c, group, topic, kloop.WithProtocol(protocol), kloop.WithClientID("billing-1"), kloop.WithAutoCommit(0))
			before := c.Group(group)

			require.Regexp(t, strings.NewReplacer("$topic", topic, "$owner", `billing-1@\S+`).Replace(
				`^Group `+group+` \(`+protocol.String()+`\) is Stable, with 1 member, at \S+
TOPIC PARTITION OWNER COMMITTED END LAG TIME
$topic 0 $owner 3 5 2 2h0m\d+s
$topic 1 $owner 5 5 0 0s
$topic 2 $owner 0 5 4 4h0m\d+s
$topic 3 $owner - 5 - -
TOTAL 6 4h0m\d+s
$`), runGroup(t, c, "lag", group))

			require.Regexp(t, `"partition":3,"owners":\[{"member_id":"[^"]+","client_id":"billing-1","host":"[^"]+"}\],`+
				`"committed":null,"end":5,"lag":null,"lag_seconds":null}\],"total":{"lag":6,"lag_seconds":144\d\d[.\d]*}}`,
				runGroup(t, c, "lag", group, "--json"))
			require.Contains(t, runGroup(t, c, "list"), fmt.Sprintf("\n%s %s ", group, protocol))
			require.Contains(t, runGroup(t, c, "list", "--json"), fmt.Sprintf(`{"group":%q,"type":%q,`, group, protocol))

			status, _, stderr := tryGroup(t, c, "reset", group, "-t", topic, "--to", "end", "--execute")
			require.Equal(t, exitFailed, status)
			require.Contains(t, stderr, "is in use by 1 member (billing-1@")
			require.Equal(t, before, c.Group(group))
			require.Equal(t, map[int32]int64{0: 3, 1: 5, 2: 0}, c.Committed(group, topic))
		})
	}
}

func TestALagOfOnlyATransactionMarkerHasNoAge(t *testing.T) {
	t.Parallel()
	c := cluster.New(t)
	topic, group := c.Topic(2), c.Name("group")
	fillHourly(c, topic)
	txn := c.Producer(cluster.Transactional(c.Name("txn")))
	txn.Begin()
	txn.Produce(topic, cluster.Record{Value: []byte("a")})
	txn.Commit()
	c.Await("the marker", func() bool { return c.EndOffsets(topic)[0] == 7 })
	c.SetCommitted(group, topic, map[int32]int64{0: 6, 1: 0})
	require.Regexp(t, ` 0 - 6 7 1 0s\n.* 1 - 0 5 5 5h0m\d+s\n`, runGroup(t, c, "lag", group))
}

func TestAShareGroupIsShownAndReset(t *testing.T) {
	t.Parallel()
	c := cluster.New(t)
	c.NeedVersion("4.2")
	topic, group := c.Topic(1), c.Name("group")
	fillHourly(c, topic)
	config := &kmsg.IncrementalAlterConfigsRequest{Resources: []kmsg.IncrementalAlterConfigsRequestResource{{
		ResourceType: kmsg.ConfigResourceTypeGroupConfig, ResourceName: group,
		Configs: []kmsg.IncrementalAlterConfigsRequestResourceConfig{{Name: "share.auto.offset.reset", Value: new("earliest")}},
	}}}
	require.Zero(t, must(config.RequestWith(c.Context(), c.Admin())).Resources[0].ErrorCode)
	newMember := func() *kgo.Client {
		member := must(kgo.NewClient(kgo.SeedBrokers(c.Brokers()...), kgo.ShareGroup(group), kgo.ConsumeTopics(topic),
			kgo.ClientID("worker-1"), kgo.FetchMaxWait(100*time.Millisecond)))
		t.Cleanup(member.Close)
		return member
	}
	member := newMember()
	recs := member.PollFetches(c.Context()).Records()
	require.Len(t, recs, 5)
	for _, finished := range []int{0, 1, 3} {
		recs[finished].Ack(kgo.AckAccept)
	}
	require.NoError(t, member.FlushAcks(c.Context()))

	c.Await("the acks", func() bool { return orZero(lagOf(t, c, group).Total.Records) == 2 })
	// Kafka may report the start offset as it was before the last acknowledgements.
	require.Regexp(t, `\(share\) is Stable, with 1 member.*\n.*\n`+topic+` 0 worker-1@\S+ (2 5 2 3|0 5 2 5)h0m\d+s\n`, runGroup(t, c, "lag", group))
	require.Contains(t, runGroup(t, c, "list"), "\n"+group+" share Stable\n")
	status, _, stderr := tryGroup(t, c, "reset", group, "-t", topic, "--to", "1", "--execute")
	require.Equal(t, exitFailed, status)
	require.Contains(t, stderr, "is in use by 1 member (worker-1@")

	member.Close()
	c.Await("an empty group", func() bool { return lagOf(t, c, group).Members == 0 })
	old := *lagOf(t, c, group).Partitions[0].Committed
	unread, undo := c.Topic(1), t.TempDir()+"/undo.json"
	plan := runGroup(t, c, "reset", group, "-t", topic, "-t", unread, "--to", "1", "--save", undo, "--execute")
	require.Contains(t, plan, fmt.Sprintf("%s 0 %d 1 %+d\n", topic, old, 1-old))
	require.Contains(t, plan, unread+" 0 - 0 -\n")
	require.Regexp(t, topic+` 0 - 1 5 4 4h`, runGroup(t, c, "lag", group))

	runGroup(t, c, "reset", group, "--restore", undo, "--execute")
	restored := lagOf(t, c, group).Partitions
	require.Len(t, restored, 1)
	require.Equal(t, &old, restored[0].Committed)
}

func TestWatchShowsARateUntilItIsInterrupted(t *testing.T) {
	t.Parallel()
	c := cluster.New(t)
	topic, group := c.Topic(1), c.Name("group")
	c.Fill(topic, 100)
	c.SetCommitted(group, topic, map[int32]int64{0: 10})
	ctx, interrupt := context.WithCancel(c.Context())
	defer interrupt()
	var stdout, stderr cluster.Output
	ended := make(chan int, 1)
	go func() {
		args := []string{"group", "lag", group, "-b", c.Bootstrap(), "--watch", "--interval", "50ms"}
		ended <- run(ctx, args, streams{out: &stdout, err: &stderr})
	}()
	c.Await("a stalled group", func() bool { return strings.Contains(stdout.String(), "0.0/s  never") })
	c.SetCommitted(group, topic, map[int32]int64{0: 60})
	c.Await("progress", func() bool { return strings.Count(stdout.String(), " 40 ") >= 2 })
	interrupt()
	require.Equal(t, exitOK, <-ended)
	require.Regexp(t, `TOTAL +40 +\S+s +[\d.]+/s +\S+s\n\n$`, stdout.String())
	require.Empty(t, stderr.String())
}

func TestTheTimeToCatchUpAllowsForNewRecords(t *testing.T) {
	var history lagHistory
	measure := func(second, committed, end int64) lag {
		row := partitionLag{Topic: "orders", Committed: &committed, End: &end, lag: lag{Records: new(end - committed)}}
		report := &lagReport{Time: time.Unix(second, 0), Partitions: []partitionLag{row}, Total: row.lag}
		history.add(report)
		require.Equal(t, report.Partitions[0].lag, report.Total)
		return report.Total
	}
	require.Nil(t, measure(0, 0, 1000).Rate)
	// 30 a second are committed and 10 written, so the lag of 800 shrinks by 20 a second.
	require.Equal(t, lag{Records: new(int64(800)), Rate: new(30.0), CatchUpSeconds: new(40.0)}, measure(10, 300, 1100))
	// The first measurement is now too old to count.
	require.Equal(t, lag{Records: new(int64(900)), Rate: new(1.0)}, measure(70, 360, 1260))
}

func TestAPartitionThatCannotBeLookedUpIsNamedAndHidesNoOther(t *testing.T) {
	t.Parallel()
	c := cluster.Fake(t, cluster.Nodes(1))
	topic, group := c.Topic(2), c.Name("group")
	c.Fill(topic, 3)
	c.SetCommitted(group, topic, map[int32]int64{0: 3, 1: 1})
	c.Kfake().ControlKey(kmsg.ListOffsets.Int16(), func(request kmsg.Request) (kmsg.Response, error, bool) {
		c.Kfake().KeepControl()
		req := request.(*kmsg.ListOffsetsRequest)
		if len(req.Topics[0].Partitions) == 1 {
			return nil, nil, false
		}
		resp := req.ResponseKind().(*kmsg.ListOffsetsResponse)
		resp.Topics = []kmsg.ListOffsetsResponseTopic{{Topic: topic, Partitions: []kmsg.ListOffsetsResponseTopicPartition{
			{Partition: 0}, {Partition: 1, ErrorCode: kerr.UnknownServerError.Code},
		}}}
		return resp, nil, true
	})
	status, stdout, stderr := tryGroup(t, c, "lag", group)
	require.Equal(t, exitFailed, status)
	require.Regexp(t, `0 +- +3 +3 +0 +0s\n.* 1 +- +1 +- +- +-\n`, stdout)
	require.Contains(t, stderr, topic+"/1]: UNKNOWN_SERVER_ERROR")

	status, _, stderr = tryGroup(t, c, "reset", group, "-t", topic, "--to", "beginning", "--execute")
	require.Equal(t, exitFailed, status)
	require.Regexp(t, "nothing was changed.*\n.*"+topic+"/1]", stderr)
	require.Equal(t, map[int32]int64{0: 3, 1: 1}, c.Committed(group, topic))
}

func TestNamesFromTheClusterCannotSteerATerminal(t *testing.T) {
	t.Parallel()
	c := cluster.Fake(t) // a shared cluster should not keep such a group
	const hostile = "\x1b[2J\n\u009b\u202e"
	topic, group := c.Topic(1), "group"+hostile
	join(t, c, group, topic, kloop.WithClientID("client"+hostile))
	for _, args := range [][]string{{"list"}, {"list", "-J"}, {"lag", group}, {"lag", group, "-J"}, {"reset", group, "-t", topic, "--to", "0"}} {
		var out cluster.Output
		run(t.Context(), slices.Concat([]string{"group", "-b", c.Bootstrap()}, args), streams{out: &out, err: &out, terminal: true})
		require.Contains(t, out.String(), `\u009b\u202e`, args[0])
		require.False(t, strings.ContainsAny(out.String(), "\x1b\u009b\u202e"), "%q", out.String())
	}
}

func TestAMissingGroupOrTopicIsNamed(t *testing.T) {
	t.Parallel()
	c := cluster.New(t)
	topic, group, absent := c.Topic(1), c.Name("group"), c.Name("absent")
	c.SetCommitted(group, topic, map[int32]int64{0: 0})
	for _, tc := range []struct{ args, want string }{
		{"lag " + absent, "group " + absent + " does not exist"},
		{"lag --watch " + absent, "group " + absent + " does not exist"},
		{"reset --to 0 --execute -t " + topic + " " + absent, "group " + absent + " does not exist"},
		{"reset --to 0 --execute -t " + absent + " " + group, "topic " + absent + " does not exist"},
		{"reset --to 0 --execute -p 1 -t " + topic + " " + group, "has no partition 1"},
	} {
		status, stdout, stderr := tryGroup(t, c, strings.Fields(tc.args)...)
		require.Equal(t, exitFailed, status, tc.args)
		require.Contains(t, stderr, tc.want)
		require.Empty(t, stdout)
	}
}
