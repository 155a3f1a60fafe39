package share_test

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"

	"github.com/kloop/kloop/tests/cluster"
)

// A seed chooses the jobs, the members' settings and lives, and the faults. Every
// third has only graceful restarts. KLOOP_SEEDS=1-1000 runs more of them.
func TestShareRulesHoldInSeededHistories(t *testing.T) {
	var first, last uint64
	seeds := cmp.Or(os.Getenv("KLOOP_SEEDS"), "1-9")
	if n, _ := fmt.Sscanf(seeds, "%d-%d", &first, &last); n < 2 {
		require.Equal(t, 1, n, "KLOOP_SEEDS is %q; pass a number, or two with a dash", seeds)
		last = first
	}
	for seed := first; seed <= last; seed++ {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			sweep := kfake.BrokerConfigs(map[string]string{"share.record.lock.sweep.interval.ms": "1000"})
			cluster.RunFake(t, func(t *testing.T, c *cluster.Cluster) { simulate(t, c, seed) }, cluster.Kfake(sweep))
		})
	}
}

func simulate(t *testing.T, c *cluster.Cluster, seed uint64) {
	random, faults := rand.New(rand.NewPCG(seed, seed)), seed%3 != 0
	partitions := 1 + random.Int32N(4)
	w := newWorld(&env{c, t, c.ShareGroup(), c.Topic(partitions)}, seed, 1+random.IntN(3), faults)
	producer := c.Producer()
	for range 10 {
		w.produce(producer, random, partitions)
		heal := func() {}
		switch fault := random.IntN(6); {
		case !faults:
		case fault == 0:
			c.Kfake().ShufflePartitionLeaders()
		case fault == 1:
			c.Kfake().RehashCoordinators()
		default:
			heal = w.breakLink(random)
		}
		// Mostly less than a second, and up to 50 s.
		time.Sleep(time.Duration(1+random.IntN(100)) * time.Millisecond << random.IntN(10))
		heal()
	}
	t.Logf("%+v", w.finish(faults))
}
