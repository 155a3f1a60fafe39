package secure_test

import (
	"context"
	"errors"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
)

// session is how long a token lasts. The broker hangs up on any later request.
const session = 3 * time.Second

func TestShortSessionsAreRenewedUnnoticed(t *testing.T) {
	needReal(t)
	eachProtocol(t, func(t *testing.T, e *env, protocol kloop.Option) {
		var tokens, hangUps, losses atomic.Int32
		c := e.consumer(protocol,
			// A fetch is nearly always waiting at the broker when a session ends.
			kloop.WithFetchWait(session*2/3, 1), kloop.WithAutoCommit(100*time.Millisecond),
			kloop.WithOAuthToken(func(context.Context) (string, error) {
				tokens.Add(1)
				return token(session), nil
			}),
			kloop.WithDialer(func(ctx context.Context, network, addr string) (net.Conn, error) {
				conn, err := e.Dial(ctx, network, addr)
				if err != nil {
					return nil, err
				}
				return watchedConn{conn, &hangUps}, nil
			}))
		lose := func(context.Context, []kloop.TopicPartition) error {
			losses.Add(1)
			return nil
		}
		sub := e.subscribe(c, kloop.WithListener(kloop.Listener{OnRevoked: lose, OnLost: lose}))
		e.Fill(e.topic, 5)
		e.catchUp(sub)
		atFirst := tokens.Load()

		for range 3 {
			idle, cancel := context.WithTimeout(e.Context(), session)
			_, err := sub.Poll(idle)
			cancel()
			require.ErrorIs(t, err, context.DeadlineExceeded)
			e.Fill(e.topic, 5)
			e.catchUp(sub)
		}
		require.GreaterOrEqual(t, tokens.Load()-atFirst, int32(6), "three more for fetches, and three for the coordinator")
		require.Zero(t, hangUps.Load(), "connections that the broker closed")
		require.Zero(t, losses.Load())
		require.NotContains(t, e.log.String(), "level=WARN")
		require.NoError(t, c.Close())
	})
}

func TestRefusedRenewalReachesTheReaderAndIsCured(t *testing.T) {
	needReal(t)
	eachProtocol(t, func(t *testing.T, e *env, protocol kloop.Option) {
		var life atomic.Int64
		life.Store(int64(session))
		sub := e.subscribe(e.consumer(protocol, kloop.WithOAuthToken(func(context.Context) (string, error) {
			return token(time.Duration(life.Load())), nil
		})))
		e.Fill(e.topic, 5)
		e.catchUp(sub)

		life.Store(int64(-time.Minute))
		err := e.awaitError(sub)
		require.ErrorIs(t, err, kloop.ErrAuthentication)
		e.requireNamesBroker(err)

		e.Fill(e.topic, 5)
		life.Store(int64(time.Hour))
		e.catchUp(sub, kloop.ErrAuthentication)
	})
}

// watchedConn counts reads that fail because of the other side.
type watchedConn struct {
	net.Conn
	hangUps *atomic.Int32
}

func (c watchedConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if netErr, ok := errors.AsType[net.Error](err); err != nil && !errors.Is(err, net.ErrClosed) && (!ok || !netErr.Timeout()) {
		c.hangUps.Add(1)
	}
	return n, err
}
