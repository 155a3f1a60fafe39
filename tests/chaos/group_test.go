//go:build unix

package chaos

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop/tests/history"
)

// group is the members under one protocol, and their histories.
type group struct {
	t      *testing.T
	name   string
	dir    string
	topics []string
	log    *history.Writer
	files  []string
	// members[0] is never killed or closed, so that a leak has time to show.
	members []*process
}

type process struct {
	name  string
	cmd   *exec.Cmd
	stdin io.Closer
}

func newGroup(t *testing.T, dir, name string, topics ...string) *group {
	g := &group{t: t, name: name, dir: dir, topics: topics}
	g.log = history.NewWriter(g.history(name))
	return g
}

func (g *group) create(name string) *os.File {
	f, err := os.Create(filepath.Join(g.dir, name))
	require.NoError(g.t, err)
	g.t.Cleanup(func() { _ = f.Close() })
	return f
}

func (g *group) history(name string) *os.File {
	f := g.create(name + ".jsonl")
	g.files = append(g.files, f.Name())
	return f
}

func (g *group) start() {
	n := len(g.files)
	p := &process{name: fmt.Sprintf("%s-%d", g.name, n), cmd: exec.Command(os.Args[0])}
	p.cmd.Env = append(os.Environ(), "CHAOS_MEMBER="+p.name, "CHAOS_GROUP="+g.name, "CHAOS_TOPICS="+strings.Join(g.topics, ","))
	p.cmd.Env = append(p.cmd.Env, "CHAOS_READER="+string(readers[n%len(readers)]))
	p.cmd.Stdout, p.cmd.Stderr = g.history(p.name), g.create(p.name+".log")
	var err error
	p.stdin, err = p.cmd.StdinPipe()
	require.NoError(g.t, err)
	require.NoError(g.t, p.cmd.Start())
	g.t.Cleanup(func() {
		if p.cmd.ProcessState == nil {
			_ = p.cmd.Process.Kill()
			_ = p.cmd.Wait()
		}
	})
	g.members = append(g.members, p)
}

func (g *group) take(i int) *process {
	p := g.members[i]
	g.members = slices.Delete(g.members, i, i+1)
	return p
}

func (g *group) kill(i int) {
	p := g.take(i)
	g.log.Record(history.Event{Kind: history.Impaired, Member: p.name})
	require.NoError(g.t, p.cmd.Process.Kill())
	assert.ErrorContains(g.t, p.cmd.Wait(), "killed", "%s had ended by itself", p.name)
	g.log.Record(history.Event{Kind: history.Killed, Member: p.name})
}

func (g *group) close(i int) {
	p := g.take(i)
	require.NoError(g.t, p.stdin.Close())
	overdue := time.AfterFunc(40*time.Second, func() { _ = p.cmd.Process.Signal(syscall.SIGQUIT) })
	defer overdue.Stop()
	assert.NoError(g.t, p.cmd.Wait(), "closing %s", p.name)
}

func (g *group) signal(sig syscall.Signal, members ...*process) {
	for _, p := range members {
		require.NoError(g.t, p.cmd.Process.Signal(sig))
	}
}

const rangesStored = "ranges stored"

// check runs the checker, and requires that the oldest member has not grown.
func (g *group) check(veteran string) {
	t := g.t
	var files []io.Reader
	for _, name := range g.files {
		f, err := os.Open(name)
		require.NoError(t, err)
		t.Cleanup(func() { _ = f.Close() })
		files = append(files, f)
	}
	checker := history.NewChecker(history.Config{SettleWithin: settleWithin})
	counts := map[string]int{}
	var heaps, goroutines []int
	for e, err := range history.Merge(files...) {
		require.NoError(t, err)
		checker.Add(e)
		var heap, routines int
		switch {
		case e.Kind == history.Deliver:
			counts["delivered"]++
		case (e.Kind == history.Undone || e.Kind == history.Done) && e.Text != "":
			counts[e.Text]++
		case e.Kind == history.Stored && e.Metadata != "":
			counts[rangesStored]++
		case e.Kind == history.Produced:
			counts["produced"]++
		case e.Kind == history.Call:
			counts[strings.TrimSpace(string(e.Op)+" "+e.Text)]++
		case e.Kind != history.Note:
		case strings.HasPrefix(e.Text, readError):
			t.Errorf("%s: a retry can cure every fault here, yet: %s", e.Member, e.Text)
		case e.Member == veteran:
			_, err := fmt.Sscanf(e.Text, usageFormat, &heap, &routines)
			require.NoError(t, err)
			heaps, goroutines = append(heaps, heap>>10), append(goroutines, routines)
		}
	}
	for _, v := range checker.Finish() {
		t.Errorf("%s: %v", g.name, v)
	}
	t.Logf("%s: %v", g.name, counts)
	for _, what := range []string{errBusy.Error(), errSlow.Error(), deadLetter, string(history.Skip), rangesStored} {
		assert.Positive(t, counts[what], "%s never met: %s", g.name, what)
	}

	heap, routines := quarters(heaps), quarters(goroutines)
	t.Logf("%s: medians of each quarter: heap %v KiB, goroutines %v", g.name, heap, routines)
	// In the first quarter of a short run, workers and buffers are still being made.
	assert.LessOrEqual(t, heap[3], heap[1]+512, "the heap has grown")
	// A member opens a connection to a node only once it needs it.
	assert.LessOrEqual(t, routines[3], routines[1]+6, "the goroutines have grown")
}

func quarters(samples []int) (medians [4]int) {
	for i := range medians {
		part := samples[i*len(samples)/4 : ((i+1)*len(samples)+3)/4]
		medians[i] = slices.Sorted(slices.Values(part))[len(part)/2]
	}
	return medians
}
