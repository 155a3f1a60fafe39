package interop_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

func TestEveryRecordIsReadOnceAndInOrderAcrossHandovers(t *testing.T) {
	const partitions, writers = 12, 10
	// In a step, each writer adds stride records to each partition.
	records, handovers, stride := 20_000, 6, 10
	if full() {
		records, handovers, stride = 1_000_000, 30, 25
	}
	c := realKafka(t)
	c.NeedVersion("4.0")
	g := newGroup(t, c, partitions)
	content := &contentCheck{t: t, next: map[stream]int{}}
	g.inspect = content.inspect

	var written atomic.Int64 // by each writer, in each partition
	bySarama, byJava := saramaWriters(c, g.topic, partitions), javaWriters(t, c, g.topic, partitions)
	step := func() error {
		from := int(written.Load())
		defer written.Add(int64(stride))
		if err := bySarama(from, from+stride); err != nil {
			return err
		}
		return byJava(from, from+stride)
	}
	require.NoError(t, step())
	requireCodecsInLog(t, c, g.topic, writers)
	g.stopFlow = repeat(t, step)

	members := &churn{g: g, random: seeded(t), live: map[string]*member{}}
	members.join()
	g.settle(members.names()...)
	done := 0
	for ; done < handovers || int(written.Load())*partitions*writers < records; done++ {
		members.handOver()
		require.False(t, t.Failed())
	}
	g.finish()
	t.Logf("%d handovers among %d consumers", done, members.started)

	for _, m := range members.live {
		m.leave()
	}
	require.Empty(t, g.Group(g.id).Members, "right after the last Close")
	requireToolShowsAFinishedGroup(g)

	require.Zero(t, g.ledger.repeats)
	require.Len(t, content.next, partitions*writers)
	for s, n := range content.next {
		require.EqualValues(t, written.Load(), n, "records of %v", s)
	}
}

// seeded returns a source that KLOOP_SEED repeats.
func seeded(t *testing.T) *rand.Rand {
	seed, err := strconv.ParseUint(os.Getenv("KLOOP_SEED"), 10, 64)
	if err != nil {
		seed = rand.Uint64()
	}
	t.Logf("KLOOP_SEED=%d", seed)
	return rand.New(rand.NewPCG(seed, 0))
}

// churn keeps one to three consumers in a group.
type churn struct {
	g       *group
	random  *rand.Rand
	live    map[string]*member
	started int
}

func (c *churn) names() []string { return slices.Sorted(maps.Keys(c.live)) }

func (c *churn) join() {
	c.started++
	name := fmt.Sprint("kloop-", c.started)
	c.live[name] = c.g.joinKloop(name)
}

// handOver joins and closes consumers until partitions are read by new owners.
// Half the time, a change comes while the one before is still under way.
func (c *churn) handOver() {
	for before := c.g.ledger.readers(); maps.Equal(before, c.g.ledger.readers()) && !c.g.t.Failed(); {
		for range 1 + c.random.IntN(2) {
			if n := len(c.live); n == 1 || n == 2 && c.random.IntN(2) == 0 {
				c.join()
				continue
			}
			name := c.names()[c.random.IntN(len(c.live))]
			c.live[name].leave()
			delete(c.live, name)
		}
		c.g.settle(c.names()...)
	}
}

// stream is one writer's records in one partition.
type stream struct {
	writer    string
	partition int32
}

// contentCheck compares each record with the next that its writer wrote.
type contentCheck struct {
	t    *testing.T
	mu   sync.Mutex
	next map[stream]int
}

func (c *contentCheck) inspect(rec kloop.Record) {
	c.mu.Lock()
	defer c.mu.Unlock()
	s := stream{string(rec.Key), rec.Partition}
	if want := payload(s.writer, s.partition, c.next[s]); want != string(rec.Value) && !c.t.Failed() {
		assert.Equal(c.t, want, string(rec.Value), "at %d@%d", rec.Partition, rec.Offset)
	}
	c.next[s]++
}

// requireToolShowsAFinishedGroup asks kafka-consumer-groups. A member that had
// not left would still show, since its session lasts 45 s.
func requireToolShowsAFinishedGroup(g *group) {
	rows := func(args ...string) (rows [][]string) {
		out := g.Java(cluster.ConsumerGroupsTool, append(args, "--bootstrap-server", g.Bootstrap())...)
		for line := range strings.Lines(out) {
			if fields := strings.Fields(line); len(fields) > 0 && fields[0] == g.id {
				rows = append(rows, fields[1:])
			}
		}
		return rows
	}
	var want [][]string
	for partition, end := range g.EndOffsets(g.topic) {
		// Topic, partition, committed, end, lag, and the member's id, host and client.
		want = append(want, []string{g.topic, fmt.Sprint(partition), fmt.Sprint(end), fmt.Sprint(end), "0", "-", "-", "-"})
	}
	require.ElementsMatch(g.t, want, rows("--describe", "--group", g.id))
	require.Equal(g.t, [][]string{{"Consumer", "Empty"}}, rows("--list", "--type", "--state"))
}
