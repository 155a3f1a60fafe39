package reading

import (
	"context"
	"net"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

func TestFetchesKeepTheirSizeAsBrokersComeAndGo(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 1)
		r := e.read(e.assignAll(e.loner(), topic))
		r.expect(topic, offsets{0: {0}})
		for i := range int32(12) {
			node, _, err := e.Kfake().AddNode(100+i, 0)
			require.NoError(t, err)
			require.NoError(t, e.Kfake().MoveTopicPartition(topic, 0, node))
			if i > 0 {
				require.NoError(t, e.Kfake().RemoveNode(node-1))
				require.NoError(t, e.Kfake().MoveTopicPartition(topic, 0, node))
			}
			e.Fill(topic, 1)
			r.expect(topic, offsets{0: {int64(i) + 1}})
			e.awaitFetches(2)
		}
		fetches := e.tap.fetches()
		require.Equal(t, fetches[0].req.MaxBytes, fetches[len(fetches)-1].req.MaxBytes)
	}, cluster.Nodes(1))
}

func TestNodesThatShareAnAddressDoNotWaitForEachOthersLongPolls(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		const nodes = 6
		topic := e.Topic(nodes)
		rewrite(e.tap, func(resp *kmsg.MetadataResponse) {
			resp.Brokers = slices.Repeat(resp.Brokers[:1], nodes)
			for i := range resp.Brokers {
				resp.Brokers[i].NodeID = int32(i)
			}
			for _, topic := range resp.Topics {
				for i := range topic.Partitions {
					topic.Partitions[i].Leader = topic.Partitions[i].Partition
				}
			}
		})
		sub, producer := e.assignAll(e.loner(), topic), e.Producer()
		for i := range 5 {
			producer.Produce(topic, cluster.Record{Partition: 3})
			written := time.Now()
			e.Poll(sub, 1)
			if i > 0 { // the first waits for the start
				require.Less(t, time.Since(written), 100*time.Millisecond)
			}
		}
	}, cluster.Nodes(1))
}

// A proxy rewrites the addresses in metadata, but not those in fetch replies.
func TestAWrongAddressInALeaderHintEndsNoReader(t *testing.T) {
	for name, known := range map[string]bool{"of a node in the metadata": true, "of a new node": false} {
		t.Run(name, func(t *testing.T) {
			aloneOnFake(t, func(t *testing.T, e *env) {
				e.NeedVersion("3.7")
				const wrongHost = "behind-the-proxy.invalid"
				var wrongDials atomic.Int32
				dial := func(ctx context.Context, network, addr string) (net.Conn, error) {
					if host, _, _ := net.SplitHostPort(addr); host == wrongHost {
						wrongDials.Add(1)
						return pipeToWebServer(), nil
					}
					return e.tap.dial(ctx, network, addr)
				}
				rewrite(e.tap, func(resp *kmsg.FetchResponse) {
					for i := range resp.Brokers {
						resp.Brokers[i].Host = wrongHost
					}
				})
				topic := e.filled(1, 2)
				e.lead(topic, 0, 0)
				r := e.read(e.assignAll(e.loner(kloop.WithDialer(dial)), topic))
				r.expect(topic, offsets{0: {0, 1}})

				node := int32(1)
				if !known {
					var err error
					node, _, err = e.Kfake().AddNode(-1, 0)
					require.NoError(t, err)
				}
				metadata := e.link.HoldReply(kmsg.Metadata)
				require.NoError(t, e.Kfake().MoveTopicPartition(topic, 0, node))
				time.Sleep(2 * time.Second)
				require.Equal(t, known, wrongDials.Load() == 0, "%d dials to the hinted address", wrongDials.Load())
				metadata.Release()
				e.Fill(topic, 2)
				r.expect(topic, offsets{0: {2, 3}})
			})
		})
	}
}

// pipeToWebServer returns a connection whose peer answers in HTTP.
func pipeToWebServer() net.Conn {
	client, server := net.Pipe()
	go func() {
		defer server.Close()
		if _, err := server.Read(make([]byte, 4096)); err == nil {
			_, _ = server.Write([]byte("HTTP/1.1 400 Bad Request\r\n\r\n"))
		}
	}()
	return client
}

func TestABrokerWhoseFetchTimedOutIsNotAskedForMetadata(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 1)
		frozen := e.lead(topic, 0, 0) // the first seed, so the one that is asked
		r := e.read(e.assignAll(e.loner(), topic))
		r.expect(topic, offsets{0: {0}})

		e.link.BlackHole(frozen)
		time.Sleep(time.Second)
		e.lead(topic, 0, 1)
		e.Fill(topic, 1)
		start := time.Now()
		r.expect(topic, offsets{0: {1}})
		require.Less(t, time.Since(start), 32*time.Second, "one request timeout")
	})
}

func TestCloseEndsTheFetchSessions(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		topic, c := e.filled(6, 1), e.loner()
		e.Poll(e.assignAll(c, topic), 6)
		e.awaitFetches(9)
		require.NoError(t, c.Close())

		type session struct {
			broker string
			id     int32
		}
		open := map[session]bool{}
		for _, f := range e.tap.fetches() {
			if f.req.SessionID != 0 {
				open[session{f.broker, f.req.SessionID}] = f.req.SessionEpoch >= 0 || f.answered.IsZero()
			}
		}
		require.NotEmpty(t, open)
		for s, isOpen := range open {
			require.False(t, isOpen, "%+v", s)
		}
	})
}
