package share_test

import (
	"context"
	"fmt"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

func TestAJavaMemberAndAKloopMemberShareAPartition(t *testing.T) {
	t.Parallel()
	c := cluster.Real(t)
	e := &env{c, t, c.ShareGroup(), c.Topic(1)}
	var theirs, ours, log cluster.Output
	java := c.JavaCommand("org.apache.kafka.tools.consumer.ConsoleShareConsumer",
		"--bootstrap-server", c.Bootstrap(), "--group", e.group, "--topic", e.topic)
	java.Stdout, java.Stderr = &theirs, &log
	require.NoError(t, java.Start())

	member := e.member()
	e.start(member, func(ctx context.Context, r kloop.Record) error {
		fmt.Fprintf(&ours, "%s\n", r.Value)
		return pause(ctx, 50*time.Millisecond)
	}, kloop.WithWorkers(2))

	var want []string
	producer := c.Producer()
	handled := func() []string { return slices.Concat(theirs.Lines(), ours.Lines()) }
	c.Await("both members to take records", func() bool {
		for range 5 {
			want = append(want, fmt.Sprint("job", len(want)))
			producer.Produce(e.topic, cluster.Record{Value: []byte(want[len(want)-1])})
		}
		return len(theirs.Lines()) >= 20 && len(ours.Lines()) >= 20
	})
	require.Equal(t, 2, c.ShareMembers(e.group))
	c.Await("the queue to drain", func() bool { return len(handled()) >= len(want) })
	require.NoError(t, member.Close())
	require.NoError(t, java.Process.Signal(syscall.SIGTERM))
	_ = java.Wait() // its status is that of the signal
	require.ElementsMatch(t, want, handled(), "%s", log.String())
	require.Empty(t, e.remaining())
}
