package reading

import (
	"context"
	"net"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

// impostor is another cluster, which can take over the addresses of the test's.
type impostor struct {
	e       *env
	network kfake.VirtualNetwork
	active  atomic.Bool
	asked   journal[kmsg.Key]
}

func newImpostor(e *env) *impostor {
	other := &impostor{e: e}
	fake, err := kfake.NewCluster(kfake.ClusterID("other"), kfake.Ports(9092), kfake.ListenFn(other.network.Listen))
	require.NoError(e.T, err)
	e.T.Cleanup(fake.Close)
	fake.Control(func(req kmsg.Request) (kmsg.Response, error, bool) {
		other.asked.add(kmsg.Key(req.Key()))
		return nil, nil, false
	})
	return other
}

func (i *impostor) dial(ctx context.Context, network, addr string) (net.Conn, error) {
	if i.active.Load() {
		return i.network.DialContext(ctx, network, "localhost:9092")
	}
	return i.e.link.Dial(ctx, network, addr)
}

func (i *impostor) requireOnlyAskedWhoItIs() {
	require.NotEmpty(i.e.T, i.asked.all())
	require.Subset(i.e.T, []kmsg.Key{kmsg.ApiVersions, kmsg.Metadata}, i.asked.all())
}

func TestABrokerOfAnotherClusterIsRefusedAndGetsNoCommit(t *testing.T) {
	for name, limit := range map[string]kloop.Option{"ids in ApiVersions": {}, "Metadata": kloop.WithMaxVersion(sarama.V4_0_0_0)} {
		t.Run(name, func(t *testing.T) {
			inFakeGroup(t, func(t *testing.T, e *env) {
				topic, other := e.filled(1, 1), newImpostor(e)
				c := e.member(kloop.WithDialer(other.dial), limit)
				sub := e.Subscribe(c, topic)
				records := e.Poll(sub, 1)

				other.active.Store(true)
				e.link.Cut()
				require.Error(t, c.Commit(e.within(5*time.Second), records...))
				_, err := sub.Poll(e.Context())
				require.ErrorIs(t, err, kloop.ErrWrongCluster)
				require.ErrorContains(t, err, `"other"`)
				var typed *kloop.BrokerError
				require.ErrorAs(t, err, &typed)
				e.AwaitStatus(c, "not to be ready", func(s kloop.Status) bool { return !s.Ready })
				require.Error(t, c.Close())
				other.requireOnlyAskedWhoItIs()
			})
		})
	}
}

func TestAnAddressThatLeadsElsewhereForAMomentEndsNoReader(t *testing.T) {
	inFakeGroup(t, func(t *testing.T, e *env) {
		topic, other := e.filled(1, 1), newImpostor(e)
		sub := e.Subscribe(e.member(kloop.WithDialer(other.dial)), topic)
		e.Poll(sub, 1)

		other.active.Store(true)
		e.link.Cut()
		time.AfterFunc(5*time.Second, func() { other.active.Store(false) })
		e.Fill(topic, 1)
		e.Poll(sub, 1)
		other.requireOnlyAskedWhoItIs()
	})
}

// A proxy that renumbers the nodes makes every broker refuse the ids in ApiVersions.
func TestABrokerOfTheSameClusterThatRefusesItsNodeIDIsStillUsed(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		e.NeedVersion("4.4")
		topic := e.filled(1, 1)
		rewrite(e.tap, func(resp *kmsg.MetadataResponse) {
			for i := range resp.Brokers {
				resp.Brokers[i].NodeID += 100
			}
			for _, topic := range resp.Topics {
				topic.Partitions[0].Leader += 100
			}
		})
		e.Poll(e.assignAll(e.loner(), topic), 1)
		require.True(t, slices.ContainsFunc(cluster.Sent[*kmsg.ApiVersionsRequest](e.link.Requests()),
			func(req *kmsg.ApiVersionsRequest) bool { return req.NodeID >= 100 }), "no id was there to refuse")
	})
}

func TestAProxyThatHangsUpOnNewVersionsWorksWithAMaxVersion(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		e.NeedVersion("4.0")
		topic := e.filled(1, 1)
		proxy := filter{next: e.link.Dial, request: func(key kmsg.Key, version int16) {
			if key == kmsg.Metadata && version > 12 {
				e.link.DropReply(key)
			}
		}}
		_, err := e.member(kloop.WithDialer(proxy.dial)).Subscribe(e.Context(), []string{topic})
		require.ErrorContains(t, err, "Metadata v13")
		require.ErrorContains(t, err, "WithMaxVersion")

		c := e.member(kloop.WithDialer(proxy.dial), kloop.WithMaxVersion(sarama.V3_6_0_0))
		require.NoError(t, c.Commit(e.Context(), e.Poll(e.Subscribe(c, topic), 1)...))
		require.Zero(t, e.sent(kmsg.ConsumerGroupHeartbeat))
	})
}

func TestAMaxVersionThatIsTooOldIsNamed(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		_, err := kloop.NewConsumer(e.Brokers(), kloop.WithMaxVersion(sarama.V2_0_0_0))
		require.ErrorContains(t, err, "WithMaxVersion")

		c := e.member(kloop.WithProtocol(kloop.ProtocolConsumer), kloop.WithMaxVersion(sarama.V3_6_0_0))
		_, err = e.Subscribe(c, e.Topic(1)).Poll(e.Context())
		require.ErrorIs(t, err, sarama.ErrUnsupportedVersion)
		require.ErrorContains(t, err, "WithMaxVersion(3.6.0)")
	}, cluster.Version("4.0"))
}
