package main

import (
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/kloop/kloop/tests/cluster"
)

// asCommand makes the test binary act as the command, which saves a build.
const asCommand = "KLOOP_TEST_AS_COMMAND"

func TestMain(m *testing.M) {
	if os.Getenv(asCommand) != "" {
		main()
	}
	goleak.VerifyTestMain(m)
}

// invoke runs the command in this process.
func invoke(t *testing.T, args ...string) (status int, stdout, stderr string) {
	var out, err cluster.Output
	status = run(t.Context(), args, streams{out: &out, err: &err})
	return status, out.String(), err.String()
}

// consume returns the output of a "kloop consume" that must succeed.
func consume(t *testing.T, c *cluster.Cluster, args ...string) string {
	t.Helper()
	status, stdout, stderr := invoke(t, slices.Concat([]string{"consume", "-b", c.Bootstrap()}, args)...)
	require.Equal(t, exitOK, status, "%v: %s", args, stderr)
	return stdout
}

// spawn starts "kloop consume" as a process, and returns its output pipe.
func spawn(t *testing.T, c *cluster.Cluster, args ...string) (*exec.Cmd, *os.File, *cluster.Output) {
	t.Helper()
	r, w, err := os.Pipe()
	require.NoError(t, err)
	defer w.Close()
	stderr := new(cluster.Output)
	cmd := exec.CommandContext(c.Context(), os.Args[0], slices.Concat([]string{"consume", "-b", c.Bootstrap()}, args)...)
	cmd.Env = append(os.Environ(), asCommand+"=1", "GORACE=atexit_sleep_ms=0")
	cmd.Stdout, cmd.Stderr = w, stderr
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _, _, _ = cmd.Process.Kill(), cmd.Wait(), r.Close() })
	return cmd, r, stderr
}

func exitStatus(cmd *exec.Cmd) int {
	_ = cmd.Wait()
	return cmd.ProcessState.ExitCode()
}

func TestMistakesInTheCommandLineAreNamed(t *testing.T) {
	const ok = "consume -b 127.0.0.1:1 -t x "
	for line, want := range map[string]string{
		"consum": "consume", "consume -t x": "-b", "consume -b 127.0.0.1:1": "-t", "demo extra": "extra",
		ok + "--nope": "--nope", ok + "-c 0": "-c is 0", ok + "-p -1": "-p is -1", ok + "-p one": "one",
		ok + "-o stored": "-G", ok + "-o 2026-01-01": "zone", ok + "-J -f %s": "-J", ok + "-f %z": "%z",
		ok + "-f 100%": `"%"`, ok + `-D \x1`: "two hexadecimal", ok + `-f \q`: `\q`,
		ok + "-c ten": "-c is ten", "group": "list, lag or reset", "group lags": "lags", "group lag -b 127.0.0.1:1": "one group",
		"group lag g": "-b", "group lag g --interval 0s": "--interval", "group reset g --to end": "-t", "group reset g -t x": "--to",
		"group reset g -t x --to yesterday": `--to "yesterday"`, "group reset g -t x --to=": `--to ""`,
		"group reset g -t x --restore f": "--restore cannot",
	} {
		status, stdout, stderr := invoke(t, strings.Fields(line)...)
		require.Equal(t, exitUsage, status, line)
		require.Contains(t, stderr, want, line)
		require.Empty(t, stdout, line)
	}
}
