package slowlink_test

import (
	"context"
	"io"
	"net"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/kloop/kloop/tests/cluster/slowlink"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const replyBytes = 1_000_000

// dialServer connects to a server that answers one byte with replyBytes, and hangs up.
func dialServer(context.Context, string, string) (net.Conn, error) {
	client, server := net.Pipe()
	go func() {
		defer server.Close()
		if _, err := server.Read(make([]byte, 1)); err == nil {
			_, _ = server.Write(make([]byte, replyBytes))
		}
	}()
	return client, nil
}

func TestAReplyTakesTheRoundTripsAndItsShareOfTheLink(t *testing.T) {
	const roundTrip = 50 * time.Millisecond
	for name, tc := range map[string]struct {
		addrs []string
		want  time.Duration // after the dial and the request
	}{
		"alone":                {[]string{"a"}, time.Second},
		"two on one link":      {[]string{"a", "a"}, 2 * time.Second},
		"two on links of each": {[]string{"a", "b"}, time.Second},
		"a reshaped link":      {[]string{"slow"}, 4 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				network := slowlink.New(dialServer, slowlink.Shape{RoundTrip: roundTrip, Rate: 8 * slowlink.Mbit})
				defer network.Close()
				network.Reshape(slowlink.Shape{RoundTrip: roundTrip, Rate: 2 * slowlink.Mbit}, "slow")
				start := time.Now()
				var clients sync.WaitGroup
				for _, addr := range tc.addrs {
					clients.Go(func() {
						conn, err := network.Dial(t.Context(), "tcp", addr)
						if !assert.NoError(t, err) {
							return
						}
						defer conn.Close()
						_, err = conn.Write([]byte{0})
						assert.NoError(t, err)
						reply, err := io.ReadAll(conn)
						assert.NoError(t, err)
						assert.Len(t, reply, replyBytes)
						assert.WithinDuration(t, start.Add(2*roundTrip+tc.want), time.Now(), 25*time.Millisecond)
					})
				}
				clients.Wait()
				synctest.Wait()
				require.Equal(t, len(tc.addrs)*replyBytes, network.Received())
				require.Zero(t, network.Conns())
			})
		})
	}
}
