//go:build unix

package share_test

import (
	"math/rand/v2"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop/tests/cluster"
)

// This kills, stops and freezes brokers, so it needs a cluster of its own:
//
//	KLOOP_SHARE_FAULTS=5m tests/with-kafka --nodes 3 go test ./tests/share -run RealNodes -v -timeout 0
func TestShareRulesHoldWithFaultsOnRealNodes(t *testing.T) {
	if os.Getenv("KLOOP_SHARE_FAULTS") == "" {
		t.Skip("set KLOOP_SHARE_FAULTS to a duration")
	}
	length, err := time.ParseDuration(os.Getenv("KLOOP_SHARE_FAULTS"))
	require.NoError(t, err)
	c := cluster.Real(t, cluster.Patience(length+10*time.Minute))
	require.Len(t, c.Brokers(), 3)

	const partitions = 6
	seed := uint64(time.Now().Unix())
	t.Log("seed", seed)
	random := rand.New(rand.NewPCG(seed, seed))
	w := newWorld(&env{c, t, c.ShareGroup(shortLocks()...), c.Topic(partitions)}, seed, 3, true)
	// An idempotent producer's retries write no record that the checker has not heard of.
	producer := c.Producer(idempotent)
	produceFor := func(d time.Duration) {
		for end := time.Now().Add(d); time.Now().Before(end); {
			w.produce(producer, random, partitions)
			require.NoError(t, pause(c.Context(), time.Second))
		}
	}
	for round, end := 0, time.Now().Add(length); time.Now().Before(end); round++ {
		for range 3 {
			heal := w.breakLink(random)
			produceFor(4 * time.Second)
			heal()
		}
		addr := c.Leader(w.topic, random.Int32N(partitions))
		node, signal := c.Node(addr), []syscall.Signal{syscall.SIGKILL, syscall.SIGSTOP, syscall.SIGTERM}[round%3]
		t.Logf("%v: %s", signal, addr)
		node.Signal(signal)
		if signal == syscall.SIGSTOP {
			require.NoError(t, pause(c.Context(), 15*time.Second))
			node.Signal(syscall.SIGCONT)
		} else {
			produceFor(10 * time.Second)
			node.Start()
		}
	}
	t.Logf("%+v", w.finish(true))
}

func idempotent(cfg *sarama.Config) {
	cfg.Producer.Idempotent, cfg.Producer.Retry.Max = true, 1000
}
