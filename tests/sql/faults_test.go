//go:build unix

package sql_test

import (
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/kloopsql"
	"github.com/kloop/kloop/tests/cluster"
)

var (
	faultCount = flag.Int("faults", 0, "how many faults each database gets in the fault run; by default one of each kind")
	faultSeed  = flag.Uint64("seed", 1, "the seed of the fault run's choices")
)

const (
	members         = 3
	faultPartitions = 6
)

type fault struct {
	name        string
	needsServer bool
	inject      func(*faultRun)
}

var faults = []fault{
	{"kill -9", false, (*faultRun).kill},
	{"SIGSTOP past the session", false, (*faultRun).suspend},
	{"rebalance", false, (*faultRun).replace},
	{"cut connections", true, func(r *faultRun) { r.proxy.cut() }},
	{"database restart", true, (*faultRun).restartDatabase},
	{"COMMIT lost", true, func(r *faultRun) { r.loseCommit(false) }},
	{"COMMIT's answer lost", true, func(r *faultRun) { r.loseCommit(true) }},
}

// It restarts the servers, so it does not run beside the other tests.
func TestEachRecordIsWrittenOnceThroughRealFaults(t *testing.T) {
	for i, dialect := range dialects {
		t.Run(dialect.String(), func(t *testing.T) {
			t.Parallel()
			protocol := []kloop.Protocol{kloop.ProtocolAuto, kloop.ProtocolClassic}[(*faultSeed+1+uint64(i))%2]
			r := startFaultRun(t, dialect, protocol)
			stopProducing := r.produce()
			counts := map[string]int{}
			for _, f := range r.plan() {
				r.awaitProgress()
				f.inject(r)
				counts[f.name]++
			}
			r.awaitProgress()
			stopProducing()
			r.awaitNoLag()
			for _, m := range r.members {
				r.close(m)
			}
			t.Logf("protocol %v, faults %v", protocol, counts)
			r.judge()
		})
	}
}

// faultRun is a group of sinks, each a process, that records keep flowing to.
type faultRun struct {
	*env
	random  *rand.Rand
	spec    memberSpec
	proxy   *proxy
	members []*member
}

type member struct {
	cmd    *exec.Cmd
	stdin  io.Closer
	log    cluster.Output
	exited chan struct{}
	err    error // set before exited is closed
}

func startFaultRun(t *testing.T, dialect kloopsql.Dialect, protocol kloop.Protocol) *faultRun {
	e := newEnv(t, dialect, faultPartitions, cluster.Patience(3*time.Minute+time.Duration(*faultCount)*10*time.Second))
	e.db.SetMaxIdleConns(0) // a restart would leave dead ones
	if e.AtLeast("4.0") {
		e.SetSessionTimeout(e.group, session)
	}
	r := &faultRun{
		env: e, random: rand.New(rand.NewPCG(*faultSeed, uint64(dialect))),
		spec: memberSpec{Brokers: e.Brokers(), Topic: e.topic, Group: e.group, Protocol: protocol, Dialect: dialect, DSN: e.dsn},
	}
	if dialect != kloopsql.SQLite {
		r.proxy, r.spec.DSN = e.proxied()
	}
	for range members {
		r.members = append(r.members, r.start())
	}
	return r
}

// plan returns rounds of every kind of fault, each round shuffled.
func (r *faultRun) plan() (plan []fault) {
	kinds := slices.DeleteFunc(slices.Clone(faults), func(f fault) bool { return f.needsServer && r.proxy == nil })
	count := max(*faultCount, len(kinds))
	for len(plan) < count {
		r.random.Shuffle(len(kinds), func(i, j int) { kinds[i], kinds[j] = kinds[j], kinds[i] })
		plan = append(plan, kinds...)
	}
	return plan[:count]
}

func (r *faultRun) start() *member {
	r.spec.Workers = 1 + r.random.IntN(3)
	spec, err := json.Marshal(r.spec)
	require.NoError(r.t, err)
	m := &member{cmd: exec.Command(os.Args[0]), exited: make(chan struct{})}
	m.cmd.Env = append(os.Environ(), memberVariable+"="+string(spec), "GORACE=atexit_sleep_ms=0")
	m.cmd.Stderr = &m.log
	m.stdin, err = m.cmd.StdinPipe()
	require.NoError(r.t, err)
	require.NoError(r.t, m.cmd.Start())
	go func() {
		m.err = m.cmd.Wait()
		close(m.exited)
	}()
	r.t.Cleanup(func() {
		_ = m.cmd.Process.Kill()
		<-m.exited
	})
	return m
}

// close requires a member to shut down cleanly.
func (r *faultRun) close(m *member) {
	_ = m.stdin.Close()
	<-m.exited
	require.NoError(r.t, m.err, "%s", &m.log)
}

// produce writes to every partition until stop is called.
func (r *faultRun) produce() (stop func()) {
	producer := r.Producer()
	recs := make([]cluster.Record, 10*faultPartitions)
	for i := range recs {
		recs[i].Partition = int32(i % faultPartitions)
	}
	done := make(chan struct{})
	var wg sync.WaitGroup
	wg.Go(func() {
		for {
			select {
			case <-done:
				return
			case <-time.After(100 * time.Millisecond):
				_, err := producer.TryProduce(r.topic, recs...)
				assert.NoError(r.t, err)
			}
		}
	})
	stop = sync.OnceFunc(func() {
		close(done)
		wg.Wait()
	})
	r.t.Cleanup(stop)
	return stop
}

// awaitProgress waits until every partition has gained a row. No member may end by itself.
func (r *faultRun) awaitProgress() {
	latest := r.number("SELECT COALESCE(MAX(seq), 0) FROM effects")
	r.Await("every partition to move", func() bool {
		for _, m := range r.members {
			select {
			case <-m.exited:
				r.t.Fatalf("a member ended (%v):\n%s", m.err, &m.log)
			default:
			}
		}
		time.Sleep(50 * time.Millisecond) // each query needs a new connection
		return r.number(fmt.Sprintf("SELECT COUNT(DISTINCT part) FROM effects WHERE seq > %d", latest)) == faultPartitions
	})
}

func (r *faultRun) kill() {
	i := r.random.IntN(members)
	require.NoError(r.t, r.members[i].cmd.Process.Kill())
	<-r.members[i].exited
	r.members[i] = r.start()
}

func (r *faultRun) replace() {
	i := r.random.IntN(members)
	old := r.members[i]
	r.members[i] = r.start()
	r.close(old)
}

// suspend stops a member until the others have written to its partitions.
func (r *faultRun) suspend() {
	r.AwaitStable(r.group, members)
	process := r.members[r.random.IntN(members)].cmd.Process
	require.NoError(r.t, process.Signal(syscall.SIGSTOP))
	r.AwaitGroup(r.group, func(g cluster.Group) bool { return len(g.Members) < members })
	if r.dialect != kloopsql.SQLite { // where it may hold the file's lock
		r.awaitProgress()
	}
	require.NoError(r.t, process.Signal(syscall.SIGCONT))
}

func (r *faultRun) restartDatabase() {
	name := map[kloopsql.Dialect]string{kloopsql.Postgres: "postgres", kloopsql.MySQL: "mariadb"}[r.dialect]
	for _, action := range []string{"kill", "start"} {
		out, err := exec.Command(filepath.Join(os.Getenv("DATABASES_DIR"), name, "server"), action).CombinedOutput()
		require.NoError(r.t, err, "%s", out)
	}
}

// loseCommit cuts a connection at its COMMIT. Half the time, the database then
// stays out of reach for a moment.
func (r *faultRun) loseCommit(deliver bool) {
	goDown := r.random.IntN(2) == 0
	select {
	case <-r.proxy.loseCommit(deliver, goDown):
	case <-r.Context().Done():
		r.t.Fatal("no COMMIT came")
	}
	if goDown {
		time.Sleep(200 * time.Millisecond)
		r.proxy.down.Store(false)
	}
}

func (r *faultRun) judge() {
	var records, duplicates, missing, outOfOrder int
	for partition, end := range r.EndOffsets(r.topic) {
		written := r.written(partition)
		distinct := len(slices.Compact(slices.Sorted(slices.Values(written))))
		records += int(end)
		duplicates += len(written) - distinct
		missing += int(end) - distinct
		if !slices.IsSorted(written) {
			outOfOrder++
		}
	}
	r.t.Logf("%d records: %d duplicates, %d missing, %d partitions out of order", records, duplicates, missing, outOfOrder)
	require.Equal(r.t, []int{0, 0, 0}, []int{duplicates, missing, outOfOrder})
}
