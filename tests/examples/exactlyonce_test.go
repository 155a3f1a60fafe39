//go:build unix

package examples_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

func TestExactlyOnceSurvivesKillsAndPauses(t *testing.T) {
	const session = 3 * time.Second
	rounds := 1
	if os.Getenv("KLOOP_FULL") == "1" {
		rounds = 6
	}
	eachProtocol(t, func(t *testing.T, c *cluster.Cluster) {
		c.NeedVersion("2.8")
		build(t, "exactlyonce")
		in, out, group := c.Topic(4), c.Topic(2), c.Name("group")
		if c.AtLeast("4.0") {
			c.SetSessionTimeout(group, session)
		}
		ids := []string{c.Name("txn"), c.Name("txn")}
		launch := func(i int) *process {
			return start(t, c, "exactlyonce", "-in", in, "-out", out, "-group", group, "-id", ids[i], "-session", session.String())
		}
		stopFlow := flowWords(t, c, in)
		instances := []*process{launch(0), launch(1)}
		bothWork := func() {
			c.AwaitStable(group, 2)
			for _, p := range instances {
				p.awaitLines(len(p.stdout.Lines()) + 2)
			}
		}
		// A random instant after a commit, which is mostly inside the next transaction.
		strike := func(i int, signal syscall.Signal) {
			bothWork()
			<-time.After(rand.N(50 * time.Millisecond))
			require.NoError(t, instances[i].cmd.Process.Signal(signal))
		}

		// The strikes go on until one has cut a transaction short after it wrote.
		done, aborted := 0, 0
		for ; done < rounds || aborted == 0; done++ {
			i := rand.N(2)
			strike(i, syscall.SIGKILL)
			require.Error(t, instances[i].wait())
			instances[i] = launch(i)
			instances[i].awaitLines(1)

			i = rand.N(2)
			strike(i, syscall.SIGSTOP)
			c.AwaitStable(group, 1)
			evictedAt := c.EndOffsets(in)
			instances[1-i].await("the paused instance's partitions to move on", func() bool {
				committed := c.Committed(group, in)
				maps.DeleteFunc(evictedAt, func(p int32, end int64) bool { return committed[p] > end })
				return len(evictedAt) == 0
			})
			require.NoError(t, instances[i].cmd.Process.Signal(syscall.SIGCONT))
			bothWork()

			aborted = 0
			for _, n := range countValues(t, c, out) {
				aborted += n - 1
			}
		}

		words := stopFlow()
		ends := c.EndOffsets(in)
		c.Await("all input to be committed", func() bool { return maps.Equal(ends, c.Committed(group, in)) })
		for _, p := range instances {
			p.shutDown()
		}
		var counts map[string]int
		c.Await("the last transaction's markers", func() bool {
			counts = countValues(t, c, out, kloop.WithReadCommitted())
			return len(counts) >= words
		})
		require.Len(t, counts, words)
		for n := range words {
			require.Equal(t, 1, counts[fmt.Sprint("WORD-", n)], "copies of word %d", n)
		}
		t.Logf("%d words, each once, after %d kills and %d pauses; %d aborted copies", words, done, done, aborted)
	})
}

// flowWords writes numbered words to four partitions until stop, which says how many.
func flowWords(t *testing.T, c *cluster.Cluster, topic string) (stop func() int) {
	producer := c.Producer()
	var stopping atomic.Bool
	var flowing sync.WaitGroup
	words := 0
	flowing.Go(func() {
		tick := time.NewTicker(20 * time.Millisecond)
		defer tick.Stop()
		for ; !stopping.Load(); <-tick.C {
			records := make([]cluster.Record, 4)
			for i := range records {
				records[i] = cluster.Record{Partition: int32(i), Value: fmt.Append(nil, "word-", words)}
				words++
			}
			if _, err := producer.TryProduce(topic, records...); !assert.NoError(t, err) {
				return
			}
		}
	})
	stop = func() int {
		stopping.Store(true)
		flowing.Wait()
		return words
	}
	t.Cleanup(func() { stop() })
	return stop
}

// countValues reads a topic to its present end.
func countValues(t *testing.T, c *cluster.Cluster, topic string, opts ...kloop.Option) map[string]int {
	reader, err := kloop.NewConsumer(c.Brokers(), opts...)
	require.NoError(t, err)
	defer reader.Close()
	from := map[kloop.TopicPartition]kloop.Position{}
	for partition := range c.Partitions(topic) {
		from[kloop.TopicPartition{Topic: topic, Partition: partition}] = kloop.AtStart()
	}
	sub, err := reader.Assign(c.Context(), from, kloop.WithReadToEnd())
	require.NoError(t, err)
	counts := map[string]int{}
	for rec, err := range sub.Records(c.Context()) {
		require.NoError(t, err)
		counts[string(rec.Value)]++
	}
	return counts
}
