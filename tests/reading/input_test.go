package reading

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"log"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

var errNoNetwork = errors.New("this test has no network")

// offline returns a consumer that can reach nothing, and the addresses it tried.
func offline(t *testing.T, brokers []string, opts ...kloop.Option) (*kloop.Consumer, *journal[string], error) {
	t.Helper()
	dialled := new(journal[string])
	c, err := kloop.NewConsumer(brokers, append([]kloop.Option{
		kloop.WithLogger(slog.New(slog.DiscardHandler)),
		kloop.WithDialer(func(_ context.Context, _, addr string) (net.Conn, error) {
			dialled.add(addr)
			return nil, errNoNetwork
		}),
	}, opts...)...)
	if err == nil {
		t.Cleanup(func() { require.NoError(t, c.Close()) })
	}
	return c, dialled, err
}

var anyBroker = []string{"kafka.test:9092"}

func TestMalformedAddressesAreNamed(t *testing.T) {
	t.Parallel()
	for _, tc := range []struct {
		brokers []string
		says    string
	}{
		{nil, "no brokers"},
		{[]string{"", " , "}, "no brokers"},
		{[]string{"a.test:port"}, "a.test:port"},
		{[]string{"a.test:0"}, "65535"},
		{[]string{"a.test:65536"}, "65535"},
		{[]string{"a.test:"}, "port"},
		{[]string{":9092"}, "host"},
		{[]string{"a.test:9092 b.test:9092"}, "commas"},
		{[]string{"a.test", "http://b.test:9092"}, "http://b.test:9092"},
		{[]string{"a.test:9092/orders"}, "a.test:9092/orders"},
		{[]string{"[::1:9092"}, "brackets"},
		{[]string{"SSL://a.test:9093"}, "WithTLS"},
		{[]string{"user:" + password + "@a.test"}, "credentials"},
	} {
		c, _, err := offline(t, tc.brokers)
		require.Nil(t, c)
		require.ErrorContains(t, err, "brokers", "%q", tc.brokers)
		require.ErrorContains(t, err, tc.says)
		require.NotContains(t, err.Error(), password)
	}
}

func TestAddressesWorkAsPeopleTypeThem(t *testing.T) {
	for typed, want := range map[string][]string{
		"  a.test:1234 ":                 {"a.test:1234"},
		"a.test":                         {"a.test:9092"},
		"a.test:1, b.test ,,c.test:3,":   {"a.test:1", "b.test:9092", "c.test:3"},
		"PLAINTEXT://a.test:1":           {"a.test:1"},
		"plaintext://a.test,a.test:9092": {"a.test:9092"},
		"[::1]:1234":                     {"[::1]:1234"},
		"[::1]":                          {"[::1]:9092"},
		"::1":                            {"[::1]:9092"},
	} {
		t.Run(typed, func(t *testing.T) {
			aloneOnFake(t, func(t *testing.T, e *env) {
				topic := e.filled(1, 1)
				for _, live := range want {
					// Only this one of the addresses leads to the cluster.
					dial := func(ctx context.Context, network, addr string) (net.Conn, error) {
						if addr == live {
							addr = e.Brokers()[0]
						} else if addr != e.Brokers()[0] {
							return nil, errNoNetwork
						}
						return e.Dial(ctx, network, addr)
					}
					c := e.connect([]string{typed}, kloop.WithDialer(dial))
					e.read(e.assignAll(c, topic)).expect(topic, offsets{0: {0}})
				}
			}, cluster.Nodes(1))
		})
	}
}

// greeter listens on loopback, and answers every connection with reply, in which
// "{id}" stands for the correlation id of the first request.
func greeter(t *testing.T, reply string) string {
	t.Helper()
	ln, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	var wg sync.WaitGroup
	wg.Go(func() {
		for {
			conn, err := ln.Accept()
			if err != nil {
				return
			}
			wg.Go(func() {
				var header [12]byte
				_, _ = io.ReadFull(conn, header[:])
				_, _ = io.WriteString(conn, strings.Replace(reply, "{id}", string(header[8:]), 1))
				_, _ = io.Copy(io.Discard, conn)
				_ = conn.Close()
			})
		}
	})
	t.Cleanup(func() {
		_ = ln.Close()
		wg.Wait()
	})
	return ln.Addr().String()
}

func webServer(t *testing.T, start func(*httptest.Server)) string {
	t.Helper()
	server := httptest.NewUnstartedServer(http.NotFoundHandler())
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	start(server)
	t.Cleanup(server.Close)
	return server.Listener.Addr().String()
}

func TestAPortThatIsNotPlainKafkaIsNamedAsSuch(t *testing.T) {
	t.Parallel()
	withTLS := kloop.WithTLS(&tls.Config{MinVersion: tls.VersionTLS12})
	greets := func(reply string) func(*testing.T) string {
		return func(t *testing.T) string { return greeter(t, reply) }
	}
	secure := func(t *testing.T) string { return webServer(t, (*httptest.Server).StartTLS) }
	for name, tc := range map[string]struct {
		listen func(*testing.T) string
		option kloop.Option
		cause  error
		says   string
	}{
		"HTTP":                 {listen: greets("HTTP/1.1 400 Bad Request\r\n\r\n"), cause: kloop.ErrNotKafka, says: "HTTP"},
		"SSH":                  {listen: greets("SSH-2.0-test\r\n"), cause: kloop.ErrNotKafka, says: "Kafka"},
		"a length of 2 GiB":    {listen: greets("\x7f\xff\xff\xff{id}"), cause: kloop.ErrNotKafka, says: "limit"},
		"a negative length":    {listen: greets("\xff\xff\xff\xff{id}"), cause: kloop.ErrNotKafka, says: "length"},
		"TLS is wanted":        {listen: secure, cause: kloop.ErrTLS, says: "wants TLS"},
		"an unknown authority": {listen: secure, option: withTLS, cause: kloop.ErrTLS, says: "certificate"},
		"TLS is not spoken": {
			listen: func(t *testing.T) string { return cluster.Fake(t, cluster.Nodes(1)).Brokers()[0] },
			option: withTLS, cause: kloop.ErrTLS, says: "plaintext",
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			addr := tc.listen(t)
			c, err := kloop.NewConsumer([]string{addr}, kloop.WithGroup("g"), kloop.WithLogger(slog.New(slog.DiscardHandler)), tc.option)
			require.NoError(t, err)
			defer func() { require.NoError(t, c.Close()) }()
			_, err = c.Subscribe(t.Context(), []string{"orders"})
			require.ErrorIs(t, err, tc.cause)
			require.ErrorContains(t, err, tc.says)
			var typed *kloop.BrokerError
			require.ErrorAs(t, err, &typed)
			require.Equal(t, addr, typed.Addr)
		})
	}
}

func TestIllegalTopicNamesAreNamedBeforeAnyIO(t *testing.T) {
	t.Parallel()
	c, dialled, err := offline(t, anyBroker, kloop.WithGroup("g"))
	require.NoError(t, err)
	ctx := t.Context()
	for _, topic := range []string{"", ".", "..", "a b", "a,b", "orders/1", "orders*", "größe", "\xff", strings.Repeat("a", 250)} {
		tp := part(topic, 0)
		for i, err := range []error{
			second(c.Subscribe(ctx, []string{"fine", topic})),
			second(c.Assign(ctx, map[kloop.TopicPartition]kloop.Position{tp: kloop.AtStart()})),
			second(c.Partitions(ctx, topic)),
			second(c.Offsets(ctx, kloop.AtEnd(), tp)),
			second(c.Committed(ctx, tp)),
			c.CommitOffsets(ctx, map[kloop.TopicPartition]kloop.Checkpoint{tp: {}}),
			c.Seek(ctx, tp, kloop.AtStart()), c.Pause(ctx, tp), c.Resume(ctx, tp), c.Drain(ctx, tp),
		} {
			require.ErrorContains(t, err, "topic", "call %d with %q", i, topic)
			require.ErrorContains(t, err, "name", "call %d with %q", i, topic)
		}
	}
	require.Empty(t, dialled.all())
}

func second[T any](_ T, err error) error { return err }

func TestBadArgumentsAreNamedBeforeAnyIO(t *testing.T) {
	t.Parallel()
	c, dialled, err := offline(t, anyBroker, kloop.WithGroup("g"))
	require.NoError(t, err)
	ctx, tp := t.Context(), part("orders", 0)
	assign := func(tp kloop.TopicPartition, from kloop.Position) error {
		return second(c.Assign(ctx, map[kloop.TopicPartition]kloop.Position{tp: from}))
	}
	commit := func(cp kloop.Checkpoint) error {
		return c.CommitOffsets(ctx, map[kloop.TopicPartition]kloop.Checkpoint{tp: cp})
	}
	for says, errs := range map[string][]error{
		"topics":    {second(c.Subscribe(ctx, nil))},
		"from":      {second(c.Assign(ctx, nil))},
		"pattern":   {second(c.SubscribePattern(ctx, "")), second(c.SubscribePattern(ctx, "*")), second(c.SubscribePattern(ctx, "a)|(b"))},
		"orders/-1": {assign(part("orders", -1), kloop.AtStart()), c.Pause(ctx, part("orders", -1))},
		"Position":  {assign(tp, kloop.Position{}), c.Seek(ctx, tp, kloop.Position{}), second(c.Offsets(ctx, kloop.Position{}, tp))},
		"offset -2": {assign(tp, kloop.AtOffset(-2)), c.Seek(ctx, tp, kloop.AtOffsetEpoch(-2, 1)), commit(kloop.Checkpoint{Offset: -2})},
		"metadata":  {commit(kloop.Checkpoint{Metadata: strings.Repeat("m", 1<<15)})},
		"AtStart":   {second(c.Offsets(ctx, kloop.AtOffset(1), tp)), second(c.Offsets(ctx, kloop.AtCommitted(), tp))},
		"Record": {
			c.Mark(kloop.Record{}), c.Ack(kloop.Record{}), c.Commit(ctx, kloop.Record{}),
			c.Mark(kloop.Record{Topic: "orders", Offset: 3}), c.Mark(kloop.Record{}.Clone()),
		},
		"WithBufferReuse": {second(c.Subscribe(ctx, []string{"orders"}, kloop.WithBufferReuse(), kloop.WithManualMarks()))},
	} {
		for i, err := range errs {
			require.ErrorContains(t, err, says, "call %d", i)
		}
	}
	require.False(t, c.Owns(kloop.Record{}))
	require.Empty(t, dialled.all())
}

// consumerCalls makes every call on a consumer that takes a context.
func consumerCalls(ctx context.Context, c *kloop.Consumer) []error {
	tp := part("orders", 0)
	return []error{
		second(c.Subscribe(ctx, []string{"orders"})), second(c.SubscribePattern(ctx, "orders")),
		second(c.Assign(ctx, map[kloop.TopicPartition]kloop.Position{tp: kloop.AtStart()})),
		second(c.Partitions(ctx, "orders")), second(c.Offsets(ctx, kloop.AtEnd(), tp)),
		second(c.Committed(ctx)), second(c.Assignment(ctx)), second(c.Status(ctx)),
		c.Commit(ctx), c.CommitOffsets(ctx, nil), c.Drain(ctx),
		c.Seek(ctx, tp, kloop.AtStart()), c.Pause(ctx, tp), c.Resume(ctx, tp), c.CloseContext(ctx),
	}
}

// subscriptionCalls makes every call on a subscription. Each loop adds all that
// it yields.
func subscriptionCalls(ctx context.Context, sub *kloop.Subscription) []error {
	errs := []error{
		second(sub.Poll(ctx)), sub.Run(ctx, func(context.Context, kloop.Record) error { return nil }),
		sub.Stop(ctx), sub.Unsubscribe(ctx),
	}
	for _, err := range sub.Records(ctx) {
		errs = append(errs, err)
	}
	for _, err := range sub.Batches(ctx, 1, 0) {
		errs = append(errs, err)
	}
	return errs
}

func TestBadArgumentsLeaveASubscriptionWorking(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 2)
		c := e.member()
		sub := e.assignAll(c, topic, kloop.SubscribeOption{}, kloop.WithListener(kloop.Listener{}))
		var none context.Context
		errs := subscriptionCalls(none, sub)
		require.Len(t, errs, 6)
		for i, err := range append(errs, consumerCalls(none, c)...) {
			require.ErrorContains(t, err, "ctx is nil", "call %d", i)
		}

		ctx := e.Context()
		run := func(opt kloop.RunOption) error {
			return sub.Run(ctx, func(context.Context, kloop.Record) error { return errNoNetwork }, kloop.RunOption{}, opt)
		}
		batches := func(size int, linger time.Duration) (err error) {
			for _, err = range sub.Batches(ctx, size, linger) {
				break
			}
			return err
		}
		for says, err := range map[string]error{
			"handle": sub.Run(ctx, nil), "size": batches(0, 0), "linger": batches(1, -1),
			"WithWorkers": run(kloop.WithWorkers(0)), "WithOrder": run(kloop.WithOrder(3)),
			"WithMaxInFlight": run(kloop.WithMaxInFlight(0)), "WithOnFailure": run(kloop.WithOnFailure(nil)),
			"attempts": run(kloop.WithRetry(0, 0, 0)), "backoff": run(kloop.WithRetry(1, -1, 0)), "maxBackoff": run(kloop.WithRetry(1, 2, 1)),
		} {
			require.ErrorContains(t, err, says)
		}
		requireFilled(t, offsets{0: {0, 1}}, e.Poll(sub, 2))
		require.NoError(t, c.CloseContext(ctx, kloop.CloseOption{}))
	})
}

func TestZeroValuesReturnErrors(t *testing.T) {
	t.Parallel()
	for _, c := range []*kloop.Consumer{nil, {}} {
		for i, err := range append(consumerCalls(t.Context(), c), c.Close(), c.Mark(), c.Ack()) {
			require.ErrorContains(t, err, "NewConsumer", "call %d", i)
		}
		require.False(t, c.Owns(kloop.Record{}))
	}
	for _, sub := range []*kloop.Subscription{nil, {}} {
		errs := subscriptionCalls(t.Context(), sub)
		require.Len(t, errs, 6)
		for i, err := range errs {
			require.ErrorContains(t, err, "Subscribe", "call %d", i)
		}
	}
}

func TestARecordOfAnotherConsumerIsRefused(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 2)
		mine, theirs := e.member(), e.Consumer(kloop.WithGroup(e.Name("group")))
		e.Poll(e.assignAll(mine, topic, kloop.WithManualMarks()), 2)
		foreign := e.Poll(e.assignAll(theirs, topic, kloop.WithManualMarks()), 2)[1]
		require.Error(t, mine.Commit(e.Context(), foreign))
		require.False(t, mine.Owns(foreign))
		require.Zero(t, e.Committed(e.GroupID, topic)[0])
	})
}

func TestArgumentsAreCopied(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 1)
		brokers, topics := e.Brokers(), []string{topic, topic}
		c := e.connect(brokers, kloop.WithGroup(e.GroupID), kloop.WithProtocol(e.Protocol), kloop.WithDialer(e.Dial))
		clear(brokers)
		sub, err := c.Subscribe(e.Context(), topics)
		require.NoError(t, err)
		clear(topics)
		e.read(sub).expect(topic, offsets{0: {0}})
	})
}
