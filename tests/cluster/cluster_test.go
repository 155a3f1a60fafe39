package cluster_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"go.uber.org/goleak"

	"github.com/kloop/kloop/tests/cluster"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// client returns a franz-go client, which stands in for the client under test.
func client(t *testing.T, c *cluster.Cluster, opts ...kgo.Opt) *kgo.Client {
	t.Helper()
	base := []kgo.Opt{kgo.SeedBrokers(c.Brokers()...), kgo.Dialer(c.Dial), kgo.ClientID("probe"), kgo.DisableClientMetrics()}
	cl, err := kgo.NewClient(append(base, opts...)...)
	require.NoError(t, err)
	t.Cleanup(cl.Close)
	return cl
}

func read(t *testing.T, c *cluster.Cluster, cl *kgo.Client, n int) (records []*kgo.Record) {
	t.Helper()
	for len(records) < n {
		fetches := cl.PollFetches(c.Context())
		require.NoError(t, fetches.Err())
		records = append(records, fetches.Records()...)
	}
	return records
}

func TestFillWritesKnownValuesInEveryCodec(t *testing.T) {
	for _, codec := range cluster.Codecs {
		t.Run(codec.String(), func(t *testing.T) {
			c := cluster.New(t)
			topic := c.Topic(2)
			c.Fill(topic, 50, cluster.Codec(codec))
			c.Fill(topic, 50, cluster.Codec(codec))
			require.Equal(t, map[int32]int64{0: 100, 1: 100}, c.EndOffsets(topic))
			for _, r := range read(t, c, client(t, c, kgo.ConsumeTopics(topic)), 200) {
				require.Equal(t, cluster.Value(r.Partition, r.Offset), r.Value)
				require.EqualValues(t, codec, r.Attrs.CompressionType())
			}
		})
	}
}

func TestEveryCodecWorksInOneBubbleAfterAnother(t *testing.T) {
	for range 2 {
		cluster.RunFake(t, func(t *testing.T, c *cluster.Cluster) {
			topic := c.Topic(1)
			for _, codec := range cluster.Codecs {
				c.Fill(topic, 100, cluster.Codec(codec))
			}
			require.Equal(t, map[int32]int64{0: 500}, c.EndOffsets(topic))
		})
	}
}

func TestSilentMemberIsEvictedAfterTheSessionTimeout(t *testing.T) {
	cluster.Run(t, func(t *testing.T, c *cluster.Cluster) {
		topic, group, link := c.Topic(1), c.Name("group"), c.Link()
		c.SetSessionTimeout(group, 2*time.Second)
		client(t, c, kgo.Dialer(link.Dial), kgo.ConsumeTopics(topic), kgo.ConsumerGroup(group), kgo.ServerSideBalancer())
		c.AwaitStable(group, 1)

		link.BlackHole()
		defer link.Heal()
		start := time.Now()
		c.AwaitStable(group, 0)
		require.Less(t, time.Since(start), 40*time.Second)
	})
}

func TestProduceKeepsEveryFieldOverTCP(t *testing.T) {
	c := cluster.New(t)
	topic, at := c.Topic(2), time.Now().Add(-time.Minute).Truncate(time.Millisecond)
	offsets := c.Produce(topic,
		cluster.Record{Partition: 1, Key: []byte("k"), Headers: []cluster.Header{{Key: "h", Value: []byte("v")}}, Timestamp: at},
		cluster.Record{Partition: 1, Value: []byte{}})
	require.Equal(t, []int64{0, 1}, offsets)

	got := read(t, c, client(t, c, kgo.ConsumeTopics(topic)), 2)
	require.EqualValues(t, 1, got[0].Partition)
	require.Equal(t, []byte("k"), got[0].Key)
	require.Nil(t, got[0].Value)
	require.Equal(t, []kgo.RecordHeader{{Key: "h", Value: []byte("v")}}, got[0].Headers)
	require.WithinDuration(t, at, got[0].Timestamp, 0)
	require.Nil(t, got[1].Key)
	require.Equal(t, []byte{}, got[1].Value)
}

func TestTransactionsEndWithTheirMarkers(t *testing.T) {
	cluster.Run(t, func(t *testing.T, c *cluster.Cluster) {
		topic := c.Topic(1)
		p := c.Producer(cluster.Transactional(c.Name("txn")))
		p.Begin()
		p.Produce(topic, cluster.Record{Value: []byte("aborted")})
		p.Abort()
		p.Begin()
		p.Produce(topic, cluster.Record{Value: []byte("committed")})
		p.Commit()
		require.Equal(t, map[int32]int64{0: 4}, c.EndOffsets(topic))

		cl := client(t, c, kgo.ConsumeTopics(topic), kgo.FetchIsolationLevel(kgo.ReadCommitted()))
		require.Equal(t, "committed", string(read(t, c, cl, 1)[0].Value))
	})
}

func TestTopicChangesAreVisibleOnReturn(t *testing.T) {
	cluster.Run(t, func(t *testing.T, c *cluster.Cluster) {
		topic := c.Topic(1, "retention.ms=-1")
		c.AddPartitions(topic, 2)
		c.Fill(topic, 5)
		c.DeleteRecords(topic, 2, 3)
		require.Equal(t, map[int32]int64{0: 0, 1: 0, 2: 3}, c.StartOffsets(topic))
		require.Contains(t, c.Brokers(), c.Leader(topic, 2))

		c.DeleteTopic(topic)
		require.Zero(t, c.Partitions(topic))
		c.CreateTopic(topic, 2)
		c.Fill(topic, 1)
		require.Equal(t, map[int32]int64{0: 1, 1: 1}, c.EndOffsets(topic))
	})
}

func TestGroupsAreDescribedUnderEitherProtocol(t *testing.T) {
	for _, protocol := range []string{"classic", "consumer"} {
		t.Run(protocol, func(t *testing.T) {
			cluster.Run(t, func(t *testing.T, c *cluster.Cluster) {
				topic, group := c.Topic(2), c.Name("group")
				opts := []kgo.Opt{kgo.ConsumeTopics(topic), kgo.ConsumerGroup(group), kgo.DisableAutoCommit()}
				if protocol == "consumer" {
					c.NeedVersion("4.0")
					opts = append(opts, kgo.ServerSideBalancer())
				}
				require.Equal(t, cluster.Group{State: "Dead"}, c.Group(group))
				require.Empty(t, c.Committed(group, topic))
				require.Contains(t, c.Brokers(), c.Coordinator(group))
				c.Fill(topic, 3)
				c.SetCommitted(group, topic, map[int32]int64{1: 2})
				require.Equal(t, map[int32]int64{1: 2}, c.Committed(group, topic))

				cl := client(t, c, opts...)
				require.NoError(t, cl.CommitRecords(c.Context(), read(t, c, cl, 4)...))
				g := c.AwaitStable(group, 1)
				require.Equal(t, protocol, g.Protocol)
				require.Equal(t, "probe", g.Members[0].ClientID)
				require.Equal(t, map[string][]int32{topic: {0, 1}}, g.Members[0].Assignment)
				require.Equal(t, c.EndOffsets(topic), c.Committed(group, topic))

				require.NoError(t, cl.LeaveGroupContext(c.Context()))
				require.Empty(t, c.Group(group).Members)
			})
		})
	}
}

func TestRequestsLeaveOutTheHarnessAndObeyTheCap(t *testing.T) {
	for release, fetchVersion := range map[string]int16{"2.1": 10, "2.8": 12} {
		cluster.RunFake(t, func(t *testing.T, c *cluster.Cluster) {
			require.True(t, c.AtLeast(release))
			require.False(t, c.AtLeast("2.10"))
			topic := c.Topic(1)
			c.Fill(topic, 1)
			require.Empty(t, c.Requests())

			read(t, c, client(t, c, kgo.ConsumeTopics(topic)), 1)
			require.Equal(t, "probe", c.Requests()[0].ClientID)
			fetch := cluster.Sent[*kmsg.FetchRequest](c.Requests())[0]
			require.Equal(t, topic, fetch.Topics[0].Topic)
			require.Equal(t, fetchVersion, fetch.Version)
		}, cluster.Version(release))
	}
}

func TestHelpersReachASecuredCluster(t *testing.T) {
	server := httptest.NewTLSServer(nil) // only for its certificate
	server.Close()
	roots := x509.NewCertPool()
	roots.AddCert(server.Certificate())
	clientTLS := &tls.Config{RootCAs: roots, ServerName: "127.0.0.1"}

	cluster.RunFake(t, func(t *testing.T, c *cluster.Cluster) {
		topic := c.Topic(1)
		c.Fill(topic, 2)
		require.Equal(t, map[int32]int64{0: 2}, c.EndOffsets(topic))

		ctx, cancel := context.WithTimeout(c.Context(), time.Minute)
		defer cancel()
		require.Error(t, client(t, c).Ping(ctx), "a plaintext client got in")
	}, cluster.TLS(&tls.Config{Certificates: server.TLS.Certificates}, clientTLS), cluster.SASL())
}

func TestKafkasOwnToolsRun(t *testing.T) {
	c := cluster.Real(t)
	topic, group := c.Topic(1), c.Name("group")
	c.SetCommitted(group, topic, map[int32]int64{0: 0})
	c.Java(cluster.VerifiableProducerTool, "--bootstrap-server", c.Bootstrap(), "--topic", topic, "--max-messages", "7")
	out := c.Java(cluster.ConsumerGroupsTool, "--bootstrap-server", c.Bootstrap(), "--describe", "--group", group)
	require.Regexp(t, topic+` +0 +0 +7 +7 `, out)
}
