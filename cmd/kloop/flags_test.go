package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

func TestPastedKcatFlagsAndLeadingZerosAreUnderstood(t *testing.T) {
	t.Parallel()
	c := cluster.New(t)
	topic := c.Topic(11)
	c.Fill(topic, 12)
	require.Equal(t, strings.Repeat("10 ", 10), consume(t, c, "-c", "010", "-p", "010", "-f", "%p ", topic))
	require.Equal(t, "0@0\n", consume(t, c, "-C", "-u", "-p0", "-c1", topic))
}

func TestAGroupThatWillNotBeCommittedToIsPointedOut(t *testing.T) {
	t.Parallel()
	c := cluster.New(t)
	topic, group, file := c.Topic(1), c.Name("group"), filepath.Join(t.TempDir(), "client.properties")
	c.Fill(topic, 1)
	require.NoError(t, os.WriteFile(file, []byte("enable.auto.commit=false"), 0o600))
	status, _, stderr := invoke(t, "consume", "-b", c.Bootstrap(), "-F", file, "-G", group, "-e", topic)
	require.Equal(t, exitOK, status, stderr)
	require.Contains(t, stderr, "nothing will be committed")
	require.Empty(t, c.Committed(group, topic))

	consume(t, c, "-F", file, "-X", "enable.auto.commit=true", "-G", group, "-e", topic)
	require.Equal(t, map[int32]int64{0: 1}, c.Committed(group, topic))
}

func TestErrorsNameFlagsAndNotGoOptions(t *testing.T) {
	t.Parallel()
	c := cluster.New(t)
	topic := c.Topic(1)
	c.Fill(topic, 1)
	require.Equal(t, "0@0\n", consume(t, c, "-X", "group.instance.id=pod-1", "-e", topic))

	status, _, stderr := invoke(t, "consume", "-b", "SSL://"+c.Brokers()[0], topic)
	require.Equal(t, exitFailed, status)
	require.Contains(t, stderr, "-X security.protocol=SSL")
	require.NotContains(t, stderr, "With")

	status, _, stderr = invoke(t, "consume", "-b", c.Bootstrap(), "-X", "security.protocol=SASL_SSL", "-X", "sasl.mechanism=AWS_MSK_IAM", topic)
	require.Equal(t, exitFailed, status)
	require.Contains(t, stderr, "the command cannot sign in")
}

func TestConsumeWarnsBeforeItJoinsOtherMembers(t *testing.T) {
	t.Parallel()
	c := cluster.New(t)
	topic, group := c.Topic(2), c.Name("group")
	c.Fill(topic, 1)
	_, _, stderr := invoke(t, "consume", "-b", c.Bootstrap(), "-G", group, "-c1", topic)
	require.NotContains(t, stderr, "warning")

	join(t, c, group, topic, kloop.WithClientID("billing-1"), kloop.WithAutoCommit(0))
	_, _, notes := spawn(t, c, "-G", group, topic)
	c.Await("an assignment", func() bool { return strings.Contains(notes.String(), "assigned") })
	require.Regexp(t, `^kloop: warning: group .* has 1 member \(billing-1@.*\); .* take and commit`, notes.String())
}
