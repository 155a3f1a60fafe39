package wire

import (
	"context"
	"crypto/tls"
	"net"
	"os"
	"runtime"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"
)

func TestRepliesKeepTheirOrderAcrossDrops(t *testing.T) {
	c := loopbackCluster(t).client(t, Config{})
	const calls = 300
	var order []int
	last := make(chan Reply)
	for i := range calls {
		c.Send(c.to, metadata(), func(r Reply) {
			if order = append(order, i); i == calls-1 {
				last <- r
			}
		})
		if i%50 == 7 {
			c.Drop(c.to)
		}
	}
	r := <-last
	require.NoError(t, r.Err)
	require.Len(t, r.Resp.(*kmsg.MetadataResponse).Brokers, 1)
	require.Len(t, order, calls)
	require.IsIncreasing(t, order)
}

func TestAWaitingFetchHoldsUpNoOtherConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := piped(scripted(func(r request) {
			if r.Key() != kmsg.Fetch.Int16() {
				r.ok()
			}
		})).client(t, Config{})
		start := time.Now()
		c.Send(Endpoint{Addr: c.to.Addr, Kind: ConnFetch}, fetch(time.Hour), func(Reply) {})
		require.NoError(t, c.do(metadata()).Err)
		require.Zero(t, time.Since(start))
	})
}

func TestDropAndCloseCutEveryStageShortAtOnce(t *testing.T) {
	dialling := target{"broker.test:9092", func(ctx context.Context, _, _ string) (net.Conn, error) {
		<-ctx.Done()
		return nil, ctx.Err()
	}}
	mute := piped(scripted(func(request) {}))
	for name, stage := range map[string]struct {
		to  target
		cfg Config
	}{
		"dial":     {dialling, Config{}},
		"TLS":      {piped(silent), Config{TLS: &tls.Config{}}},
		"versions": {piped(silent), Config{}},
		"SASL":     {mute, Config{SASL: saslConfig("PLAIN", secret)}},
		"fetch":    {mute, Config{}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				c := stage.to.client(t, stage.cfg)
				for _, end := range []func(){func() { c.Drop(c.to) }, c.Close} {
					first, second := c.start(fetch(time.Minute)), c.start(metadata())
					time.Sleep(stalledHandshake + time.Millisecond)
					start := time.Now()
					end()
					requireFailure(t, <-first, ErrDropped, false, c.to.Addr)
					requireFailure(t, <-second, ErrDropped, false, c.to.Addr)
					require.Zero(t, time.Since(start))
				}
				dials := c.dials.Load()
				requireFailure(t, c.do(metadata()), ErrDropped, false, "")
				require.Equal(t, dials, c.dials.Load(), "a closed pool does not dial")
			})
		})
	}
}

func TestCloseLeavesADialerThatIgnoresCancellationBehind(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		release := make(chan struct{})
		near, far := net.Pipe()
		c := target{"broker.test:9092", func(context.Context, string, string) (net.Conn, error) {
			<-release
			return near, nil
		}}.client(t, Config{})
		reply := c.start(metadata())
		synctest.Wait()
		start := time.Now()
		c.Close()
		require.Equal(t, abandonedGrace, time.Since(start))
		requireFailure(t, <-reply, ErrDropped, false, "")
		close(release)
		silent(far) // returns only if the late connection is closed
	})
}

func TestABrokenDialerIsAnError(t *testing.T) {
	for says, misbehave := range map[string]func(){
		"the dialer panicked: boom": func() { panic("boom") },
		"Goexit":                    runtime.Goexit,
		"neither a connection":      func() {},
	} {
		c := target{"broker.test:9092", func(context.Context, string, string) (conn net.Conn, err error) {
			misbehave()
			return conn, err
		}}.client(t, Config{})
		requireFailure(t, c.do(metadata()), nil, false, says)
	}
}

func TestASilentBrokerFailsItsWholeQueueAtTheFirstTimeout(t *testing.T) {
	cfg := Config{DialTimeout: 3 * time.Second, RequestTimeout: 5 * time.Second}
	for after, serve := range map[time.Duration]func(net.Conn){
		3 * time.Second:  silent,
		12 * time.Second: scripted(func(request) {}),
	} {
		synctest.Test(t, func(t *testing.T) {
			c := piped(serve).client(t, cfg)
			start := time.Now()
			replies := []<-chan Reply{c.start(fetch(7 * time.Second)), c.start(metadata())}
			time.Sleep(time.Second)
			for _, reply := range append(replies, c.start(metadata())) {
				requireFailure(t, <-reply, os.ErrDeadlineExceeded, false, "timed out after "+after.String())
			}
			require.Equal(t, after, time.Since(start))
		})
	}
}

func TestAConnectionClosedWhileIdleIsReplacedUnseen(t *testing.T) {
	for _, network := range []string{"tcp", "pipe"} {
		if network == "tcp" && runtime.GOOS == "windows" {
			continue
		}
		closed := make(chan struct{}, 3)
		serve := scripted(func(r request) { r.ok(); r.hangUp(); closed <- struct{}{} })
		to := piped(serve)
		if network == "tcp" {
			to = loopback(t, serve)
		}
		c := to.client(t, Config{})
		for range cap(closed) {
			require.NoError(t, c.do(metadata()).Err, network)
			<-closed
		}
	}
}

func TestALongIdleConnectionIsNotTrusted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := piped(scripted(request.ok)).client(t, Config{})
		for _, idle := range []time.Duration{0, maxIdle, maxIdle + 1} {
			time.Sleep(idle)
			require.NoError(t, c.do(metadata()).Err)
		}
		require.EqualValues(t, 2, c.dials.Load())
	})
}

func TestARequestThatMayHaveArrivedIsNeverSentAgain(t *testing.T) {
	seen := make(chan struct{}, 10)
	c := loopback(t, scripted(func(r request) {
		if seen <- struct{}{}; len(seen) == 2 {
			r.hangUp()
		}
		r.ok()
	})).client(t, Config{})
	require.NoError(t, c.do(metadata()).Err)
	requireFailure(t, c.do(metadata()), nil, false, "closed the connection")
	require.Len(t, seen, 2)
	require.NoError(t, c.do(metadata()).Err)
}

func TestAThrottleDelaysTheNextRequest(t *testing.T) {
	for _, tc := range []struct {
		version int16
		millis  int32
		delay   time.Duration
	}{{12, 700, 700 * time.Millisecond}, {12, 1 << 30, MaxThrottle}, {12, -5, 0}, {5, 700, 0}} {
		synctest.Test(t, func(t *testing.T) {
			c := piped(scripted(func(r request) {
				r.reply(&kmsg.MetadataResponse{Version: tc.version, ThrottleMillis: tc.millis})
			})).client(t, Config{RequestTimeout: 100 * time.Millisecond})
			call := metadata()
			call.MaxVersion = tc.version
			start := time.Now()
			require.NoError(t, c.do(call).Err)
			require.Zero(t, time.Since(start))
			require.NoError(t, c.do(call).Err)
			require.Equal(t, tc.delay, time.Since(start))

			c.start(call)
			synctest.Wait()
			c.Close()
			require.Equal(t, tc.delay, time.Since(start), "Close does not wait for a throttle")
		})
	}
}

func TestARequestThatCannotBeEncodedFailsAlone(t *testing.T) {
	c := piped(scripted(request.ok)).client(t, Config{})
	long := &kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{{Topic: new(strings.Repeat("x", 1<<16))}}}
	bad, good := c.start(Call{Req: long, MaxVersion: 8}), c.start(metadata())
	requireFailure(t, <-bad, nil, true, "too long")
	require.NoError(t, (<-good).Err)
}

func TestATimeoutEndsTheBrokersOtherSilentConnectionsButNoBusyOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := piped(scripted(func(r request) {
			if r.Key() != kmsg.DescribeGroups.Int16() {
				return
			}
			for _, b := range appendReply(nil, r.id, r.ResponseKind()) {
				time.Sleep(5 * time.Second)
				r.write([]byte{b})
			}
		})).client(t, Config{})
		waiting, busy := make(chan Reply, 1), make(chan Reply, 1)
		c.Send(Endpoint{Addr: c.to.Addr, Index: 1}, fetch(time.Hour), func(r Reply) { waiting <- r })
		c.Send(Endpoint{Addr: c.to.Addr, Index: 2}, Call{Req: kmsg.NewPtrDescribeGroupsRequest()}, func(r Reply) { busy <- r })
		start := time.Now()
		requireFailure(t, c.do(metadata()), os.ErrDeadlineExceeded, false, "timed out")
		requireFailure(t, <-waiting, errOtherSilent, false, "went silent")
		require.Equal(t, defaultRequestTimeout, time.Since(start))
		require.NoError(t, (<-busy).Err)
		require.Equal(t, time.Minute, time.Since(start))
	})
}
