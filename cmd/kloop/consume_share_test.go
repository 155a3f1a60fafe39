package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop/tests/cluster"
)

func TestAShareGroupAcceptsOnlyWhatWasWrittenWhole(t *testing.T) {
	t.Parallel()
	c := cluster.New(t)
	topic, group := c.Topic(1), c.ShareGroup()
	c.Fill(topic, 5)
	require.Equal(t, "0@0\n0@1\n", consume(t, c, "--share", group, "-c2", topic,
		"-X", "session.timeout.ms=45000", "-X", "enable.auto.commit=false", "-X", "auto.offset.reset=latest"))

	args := []string{"consume", "-b", c.Bootstrap(), "--share", group, topic}
	require.Equal(t, exitClosedPipe, run(c.Context(), args, streams{out: &shortPipe{len("0@2\n0@")}, err: new(cluster.Output)}))
	require.Equal(t, "0@3\n0@4\n", consume(t, c, "--share", group, "-c2", topic))
	require.Zero(t, c.ShareMembers(group))

	status, _, stderr := invoke(t, "consume", "-b", c.Bootstrap(), "--share", group, "absent-topic")
	require.Equal(t, exitFailed, status)
	require.Contains(t, stderr, "absent-topic")
}

func TestFlagsThatAShareGroupCannotHonourAreNamed(t *testing.T) {
	for flags, want := range map[string]string{
		"--share=": "--share is empty", "--share g -G h": "-G", "--share g -p 0": "-p", "--share g -o end": "-o", "--share g -e": "-e",
	} {
		status, _, stderr := invoke(t, strings.Fields("consume -b 127.0.0.1:1 -t x "+flags)...)
		require.Equal(t, exitUsage, status, flags)
		require.Contains(t, stderr, want)
	}
}
