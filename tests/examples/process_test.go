// Package examples_test builds the programs under examples and runs them as
// processes.
package examples_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/kloop/kloop/tests/cluster"
)

var (
	binDir   string
	buildMu  sync.Mutex
	binaries = map[string]string{}
)

func TestMain(m *testing.M) {
	var err error
	if binDir, err = os.MkdirTemp("", "kloop-examples"); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	goleak.VerifyTestMain(m, goleak.Cleanup(func(code int) {
		_ = os.RemoveAll(binDir)
		os.Exit(code)
	}))
}

// build compiles examples/name, once, and returns the program's path.
func build(t *testing.T, name string) string {
	t.Helper()
	buildMu.Lock()
	defer buildMu.Unlock()
	if binaries[name] == "" {
		path := filepath.Join(binDir, name)
		// It is built in its own directory, since it may be a module of its own.
		args := append([]string{"build", "-C", "../../examples/" + name, "-buildvcs=false", "-o", path}, buildFlags...)
		out, err := exec.CommandContext(t.Context(), "go", args...).CombinedOutput()
		require.NoError(t, err, "%s", out)
		binaries[name] = path
	}
	return binaries[name]
}

// eachProtocol runs test on a cluster where a consumer with the default options
// uses KIP-848, and on one where it uses the classic protocol. If the environment
// chooses the cluster, it runs test once.
func eachProtocol(t *testing.T, test func(*testing.T, *cluster.Cluster)) {
	t.Helper()
	t.Parallel()
	if cluster.IsReal() || os.Getenv("KLOOP_KFAKE_VERSION") != "" {
		test(t, cluster.New(t))
		return
	}
	for name, opts := range map[string][]cluster.Option{"consumer": nil, "classic": {cluster.Version("3.9")}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, cluster.New(t, opts...))
		})
	}
}

// process is a running example. It is killed with the test.
type process struct {
	t              *testing.T
	cluster        *cluster.Cluster
	cmd            *exec.Cmd
	stdout, stderr cluster.Output
	exited         chan struct{}
	err            error // set before exited is closed
}

// start runs examples/name with KAFKA_BROKERS set to the cluster.
func start(t *testing.T, c *cluster.Cluster, name string, args ...string) *process {
	t.Helper()
	p := &process{t: t, cluster: c, exited: make(chan struct{})}
	p.cmd = exec.CommandContext(c.Context(), build(t, name), args...)
	p.cmd.Env = append(os.Environ(), "KAFKA_BROKERS="+c.Bootstrap(), "GORACE=atexit_sleep_ms=0")
	p.cmd.Stdout, p.cmd.Stderr = &p.stdout, &p.stderr
	require.NoError(t, p.cmd.Start())
	go func() {
		p.err = p.cmd.Wait()
		close(p.exited)
	}()
	t.Cleanup(func() {
		_ = p.cmd.Process.Kill()
		<-p.exited
		if t.Failed() {
			t.Logf("%s wrote:\n%.2000s\nand logged:\n%s", name, &p.stdout, &p.stderr)
		}
	})
	return p
}

// await waits until done returns true, and fails if the process ends first.
func (p *process) await(what string, done func() bool) {
	p.t.Helper()
	p.cluster.Await(what, func() bool {
		select {
		case <-p.exited:
			require.True(p.t, done(), "the process ended (%v) before %s", p.err, what)
			return true
		default:
			return done()
		}
	})
}

// awaitText waits until the process has printed or logged text.
func (p *process) awaitText(text string) {
	p.t.Helper()
	p.await(fmt.Sprintf("the output %q", text), func() bool {
		return strings.Contains(p.stdout.String(), text) || strings.Contains(p.stderr.String(), text)
	})
}

// awaitLines waits until the process has printed at least n lines.
func (p *process) awaitLines(n int) {
	p.t.Helper()
	p.await(fmt.Sprintf("%d lines of output", n), func() bool { return len(p.stdout.Lines()) >= n })
}

// sigterm asks the process to shut down.
func (p *process) sigterm() {
	p.t.Helper()
	require.NoError(p.t, p.cmd.Process.Signal(syscall.SIGTERM))
}

// wait returns once the process has ended: nil if its status was 0.
func (p *process) wait() error {
	<-p.exited
	return p.err
}

// shutDown sends SIGTERM and requires a clean exit.
func (p *process) shutDown() {
	p.t.Helper()
	p.sigterm()
	require.NoError(p.t, p.wait())
}
