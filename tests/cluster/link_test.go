package cluster_test

import (
	"context"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/tests/cluster"
)

func dial(t *testing.T, c *cluster.Cluster, link *cluster.Link, addr string) net.Conn {
	t.Helper()
	conn, err := link.Dial(c.Context(), "tcp", addr)
	require.NoError(t, err)
	return conn
}

// sendCreate asks for a topic, whose existence shows that the broker handled the request.
func sendCreate(t *testing.T, conn net.Conn, topic string) {
	t.Helper()
	req := kmsg.NewPtrCreateTopicsRequest()
	req.Version = 3
	req.Topics = []kmsg.CreateTopicsRequestTopic{{Topic: topic, NumPartitions: 1, ReplicationFactor: 1}}
	_, err := conn.Write(kmsg.NewRequestFormatter().AppendRequest(nil, req, 7))
	require.NoError(t, err)
}

// awaitReply reads one small reply.
func awaitReply(conn net.Conn, wait time.Duration) error {
	_ = conn.SetReadDeadline(time.Now().Add(wait)) // a closed connection shows in Read
	_, err := conn.Read(make([]byte, 4096))
	return err
}

func TestHeldReplyComesAfterTheBrokerActed(t *testing.T) {
	cluster.Run(t, func(t *testing.T, c *cluster.Cluster) {
		link, other, topic := c.Link(), c.Name("topic"), c.Name("topic")
		trap := link.HoldReply(kmsg.CreateTopics, func(req kmsg.Request) bool {
			return req.(*kmsg.CreateTopicsRequest).Topics[0].Topic == topic
		})
		conn := dial(t, c, link, c.Brokers()[0])
		sendCreate(t, conn, other)
		require.NoError(t, awaitReply(conn, time.Minute))

		sendCreate(t, conn, topic)
		require.Equal(t, c.Brokers()[0], trap.Wait().Broker)
		c.Await("the topic", func() bool { return c.Partitions(topic) == 1 })
		require.ErrorIs(t, awaitReply(conn, 50*time.Millisecond), os.ErrDeadlineExceeded)
		trap.Release()
		require.NoError(t, awaitReply(conn, time.Minute))
		require.Len(t, cluster.Sent[*kmsg.CreateTopicsRequest](link.Requests()), 2)
	}, cluster.Nodes(1))
}

func TestDroppedReplyEndsTheConnectionAfterTheBrokerActed(t *testing.T) {
	cluster.Run(t, func(t *testing.T, c *cluster.Cluster) {
		link, topic := c.Link(), c.Name("topic")
		link.DropReply(kmsg.CreateTopics)
		conn := dial(t, c, link, c.Brokers()[0])
		sendCreate(t, conn, topic)
		require.ErrorIs(t, awaitReply(conn, time.Minute), io.EOF)
		c.Await("the topic", func() bool { return c.Partitions(topic) == 1 })
		c.Await("the connection's end", func() bool { return link.Conns() == 0 })
	}, cluster.Nodes(1))
}

func TestHeldRequestDoesNotReachTheBroker(t *testing.T) {
	cluster.RunFake(t, func(t *testing.T, c *cluster.Cluster) {
		link := c.Link()
		trap := link.HoldRequest(kmsg.CreateTopics)
		conn := dial(t, c, link, c.Brokers()[0])
		sendCreate(t, conn, "held")
		require.ErrorIs(t, awaitReply(conn, time.Minute), os.ErrDeadlineExceeded)
		require.Empty(t, c.Requests())
		trap.Release()
		require.NoError(t, awaitReply(conn, time.Minute))
		require.Len(t, c.Requests(), 1)
	})
}

func TestBlackHoleSilencesOneBrokerForOneClient(t *testing.T) {
	cluster.RunFake(t, func(t *testing.T, c *cluster.Cluster) {
		link, silent := c.Link(), c.Brokers()[0]
		conn := dial(t, c, link, silent)
		link.BlackHole(silent)
		sendCreate(t, conn, "late")
		require.ErrorIs(t, awaitReply(conn, time.Minute), os.ErrDeadlineExceeded)
		require.Empty(t, c.Requests())

		ctx, cancel := context.WithTimeout(c.Context(), time.Minute)
		defer cancel()
		_, err := link.Dial(ctx, "tcp", silent)
		require.ErrorIs(t, err, context.DeadlineExceeded)

		for _, healthy := range []net.Conn{dial(t, c, link, c.Brokers()[1]), dial(t, c, c.Link(), silent)} {
			sendCreate(t, healthy, "prompt")
			require.NoError(t, awaitReply(healthy, time.Second))
		}
		link.Heal()
		require.NoError(t, awaitReply(conn, time.Second))
	})
}

func TestCutAllowsANewConnectionAndRefuseDoesNot(t *testing.T) {
	cluster.Run(t, func(t *testing.T, c *cluster.Cluster) {
		link, addr := c.Link(), c.Brokers()[0]
		conn := dial(t, c, link, addr)
		link.Cut()
		require.ErrorIs(t, awaitReply(conn, time.Minute), io.EOF)

		conn = dial(t, c, link, addr)
		link.Refuse(addr)
		require.ErrorIs(t, awaitReply(conn, time.Minute), io.EOF)
		_, err := link.Dial(c.Context(), "tcp", addr)
		require.ErrorIs(t, err, syscall.ECONNREFUSED)

		link.Heal()
		dial(t, c, link, addr)
		require.Equal(t, 4, link.Dials())
	})
}
