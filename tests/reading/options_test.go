package reading

import (
	"context"
	"crypto/tls"
	"math"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

func TestABadOptionIsNamed(t *testing.T) {
	t.Parallel()
	names := func(option func(string) kloop.Option) []kloop.Option {
		return []kloop.Option{option(""), option(" \t"), option(strings.Repeat("n", 1<<15))}
	}
	positive := func(option func(time.Duration) kloop.Option) []kloop.Option {
		return []kloop.Option{option(-time.Second), option(0), option(30)} // 30 ns was meant as seconds
	}
	sizes := func(option func(int) kloop.Option) []kloop.Option { return []kloop.Option{option(-1), option(0)} }
	login := func(option func(string, string) kloop.Option) []kloop.Option {
		return []kloop.Option{option("", password), option("user", "")}
	}
	for says, options := range map[string][]kloop.Option{
		"WithGroup":               names(kloop.WithGroup),
		"WithInstanceID":          names(kloop.WithInstanceID),
		"WithServerAssignor":      names(kloop.WithServerAssignor),
		"WithClientID":            names(kloop.WithClientID),
		"WithRack":                names(kloop.WithRack),
		"WithProtocol":            {kloop.WithProtocol(-1), kloop.WithProtocol(3)},
		"WithOffsetReset":         {kloop.WithOffsetReset(-1), kloop.WithOffsetReset(3)},
		"WithStrategies":          {kloop.WithStrategies()},
		"strategies":              {kloop.WithStrategies(nil), kloop.WithStrategies(sarama.NewBalanceStrategyRange(), sarama.NewBalanceStrategyRange())},
		"WithResetByAge":          {kloop.WithResetByAge(-1)},
		"WithAutoCommit":          {kloop.WithAutoCommit(-1), kloop.WithAutoCommit(5)},
		"WithCloseTimeout":        {kloop.WithCloseTimeout(-1)},
		"WithPollGrace":           {kloop.WithPollGrace(-1)},
		"WithMaxPollInterval":     positive(kloop.WithMaxPollInterval),
		"WithSessionTimeout":      positive(kloop.WithSessionTimeout),
		"WithHeartbeatInterval":   positive(kloop.WithHeartbeatInterval),
		"WithMetadataMaxAge":      positive(kloop.WithMetadataMaxAge),
		"WithMaxPollRecords":      sizes(kloop.WithMaxPollRecords),
		"WithBufferBytes":         sizes(kloop.WithBufferBytes),
		"WithMaxBatchBytes":       sizes(kloop.WithMaxBatchBytes),
		"WithFetchBytes: part":    {kloop.WithFetchBytes(0, 1)},
		"WithFetchBytes: total":   {kloop.WithFetchBytes(1, -1)},
		"WithFetchWait: wait":     {kloop.WithFetchWait(0, 1)},
		"WithFetchWait: minBytes": {kloop.WithFetchWait(time.Second, 0)},
		"WithTimeouts: dial":      {kloop.WithTimeouts(0, time.Second)},
		"WithTimeouts: request":   {kloop.WithTimeouts(time.Second, -1)},
		"WithDialer":              {kloop.WithDialer(nil)},
		"WithLogger":              {kloop.WithLogger(nil)},
		"WithTLS":                 {kloop.WithTLS(nil)},
		"WithOAuthToken":          {kloop.WithOAuthToken(nil)},
		"WithSASLPlain":           login(kloop.WithSASLPlain),
		"WithSCRAMSHA256":         login(kloop.WithSCRAMSHA256),
		"WithSCRAMSHA512":         login(kloop.WithSCRAMSHA512),
		"needs WithGroup":         {kloop.WithInstanceID("pod-0")},
		"WithSarama": {
			kloop.WithSarama(nil), kloop.WithSarama(&sarama.Config{}),
			fromSarama(func(cfg *sarama.Config) { cfg.Net.Proxy.Enable = true }),
			fromSarama(func(cfg *sarama.Config) { cfg.Net.SASL.Enable, cfg.Net.SASL.Password = true, password }),
			fromSarama(func(cfg *sarama.Config) { cfg.Net.ReadTimeout = -1 }),
			fromSarama(func(cfg *sarama.Config) { cfg.Consumer.Fetch.Default = 0 }),
			fromSarama(func(cfg *sarama.Config) { cfg.Consumer.MaxWaitTime = 0 }),
			fromSarama(func(cfg *sarama.Config) { cfg.Consumer.Group.Session.Timeout = -1 }),
		},
	} {
		for i, option := range options {
			c, _, err := offline(t, anyBroker, option)
			require.ErrorContains(t, err, says, "value %d", i)
			require.NotContains(t, err.Error(), password)
			require.Nil(t, c)
		}
	}
}

func TestNewConsumerDoesNoIO(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		c := e.member(kloop.Option{})
		time.Sleep(time.Minute)
		require.NoError(t, c.Close())
		require.Zero(t, e.link.Dials())
	})
}

func TestExtremeOptionValuesStillRead(t *testing.T) {
	const forever, huge = time.Duration(math.MaxInt64), math.MaxInt
	for name, options := range map[string][]kloop.Option{
		"largest": {
			kloop.WithAutoCommit(forever), kloop.WithMaxPollInterval(forever), kloop.WithCloseTimeout(forever),
			kloop.WithPollGrace(forever), kloop.WithMetadataMaxAge(forever), kloop.WithTimeouts(forever, forever),
			kloop.WithResetByAge(forever), kloop.WithHeartbeatInterval(forever), kloop.WithFetchWait(forever, 1),
			kloop.WithMaxPollRecords(huge), kloop.WithBufferBytes(huge), kloop.WithMaxBatchBytes(huge), kloop.WithFetchBytes(huge, huge),
		},
		"smallest": {
			kloop.WithAutoCommit(time.Millisecond), kloop.WithCloseTimeout(0), kloop.WithPollGrace(0),
			kloop.WithMaxPollRecords(1), kloop.WithBufferBytes(1), kloop.WithFetchBytes(1, 1), kloop.WithFetchWait(time.Millisecond, 1),
		},
		"a minimum above the budget": {kloop.WithBufferBytes(1024), kloop.WithFetchWait(time.Second, huge)},
	} {
		t.Run(name, func(t *testing.T) {
			inFakeGroup(t, func(t *testing.T, e *env) {
				topic := e.filled(1, 3)
				c := e.member(options...)
				recs := e.Poll(e.Subscribe(c, topic), 3)
				requireFilled(t, offsets{0: span(0, 3)}, recs)
				require.NoError(t, c.Mark(recs...))
				require.NoError(t, c.Close())
				require.Equal(t, map[int32]int64{0: 3}, e.Committed(e.GroupID, topic))
			})
		})
	}
}

func fromSarama(change func(*sarama.Config)) kloop.Option {
	cfg := sarama.NewConfig()
	change(cfg)
	return kloop.WithSarama(cfg)
}

// proxy has only the method that sarama asks for.
type proxy struct {
	ctx  context.Context
	dial dialFunc
}

func (p proxy) Dial(network, addr string) (net.Conn, error) { return p.dial(p.ctx, network, addr) }

// tuned returns a sarama config that differs from the defaults in all that is
// carried, and reaches the cluster through its proxy.
func (e *env) tuned() *sarama.Config {
	cfg := sarama.NewConfig()
	cfg.Net.Proxy.Enable, cfg.Net.Proxy.Dialer = true, proxy{e.Context(), e.tap.dial}
	cfg.ClientID, cfg.RackID = "from-sarama", "rack-s"
	cfg.Consumer.Fetch.Min, cfg.Consumer.Fetch.Default, cfg.Consumer.Fetch.MaxBytes = 2, 3000, 7000
	cfg.Consumer.MaxWaitTime, cfg.Consumer.IsolationLevel = 123*time.Millisecond, sarama.ReadCommitted
	group := &cfg.Consumer.Group
	group.Session.Timeout, group.Rebalance.Timeout = 11*time.Second, 22*time.Second
	group.Rebalance.GroupStrategies = []sarama.BalanceStrategy{sarama.NewBalanceStrategyRange()}
	group.Member.UserData = []byte("user data")
	if e.AtLeast("2.3") {
		group.InstanceId = "instance-s"
	}
	return cfg
}

// fetchSettings is what a first fetch shows of the options.
type fetchSettings struct {
	client, rack                 string
	wait, least, partition, most int32
	isolation                    int8
}

func (e *env) requireFetchSettings(want fetchSettings) {
	e.T.Helper()
	req := e.tap.fetches()[0].req
	if !e.AtLeast("2.3") {
		want.rack = ""
	}
	require.Equal(e.T, want, fetchSettings{
		e.link.Requests()[0].ClientID, req.Rack, req.MaxWaitMillis, req.MinBytes,
		req.Topics[0].Partitions[0].PartitionMaxBytes, req.MaxBytes, req.IsolationLevel,
	})
}

func TestWithSaramaCarriesACopyOfItsSettings(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 1)
		cfg := e.tuned()
		option, instance := kloop.WithSarama(cfg), cfg.Consumer.Group.InstanceId
		clear(cfg.Consumer.Group.Member.UserData)
		clear(cfg.Consumer.Group.Rebalance.GroupStrategies)
		*cfg = sarama.Config{}
		c := e.connect(e.Brokers(), option, kloop.WithGroup(e.GroupID), kloop.WithProtocol(e.Protocol))
		e.read(e.Subscribe(c, topic)).expect(topic, offsets{0: {0}})

		e.requireFetchSettings(fetchSettings{"from-sarama", "rack-s", 123, 2, 3000, 7000, 1})
		group := e.AwaitStable(e.GroupID, 1)
		require.Equal(t, "range", group.Assignor)
		require.Equal(t, instance, group.Members[0].InstanceID)
		if !e.Classic() {
			require.Equal(t, int32(22_000), cluster.Sent[*kmsg.ConsumerGroupHeartbeatRequest](e.link.Requests())[0].RebalanceTimeoutMillis)
			return
		}
		join := cluster.Sent[*kmsg.JoinGroupRequest](e.link.Requests())[0]
		require.Equal(t, [2]int32{11_000, 22_000}, [2]int32{join.SessionTimeoutMillis, join.RebalanceTimeoutMillis})
		require.Len(t, join.Protocols, 1)
		require.Contains(t, string(join.Protocols[0].Metadata), "user data")
	})
}

func TestOtherOptionsWinOverWithSaramaInAnyOrder(t *testing.T) {
	for name, place := range map[string]int{"first": 0, "last": 1} {
		t.Run(name, func(t *testing.T) {
			alone(t, func(t *testing.T, e *env) {
				topic := e.filled(1, 1)
				cfg := e.tuned()
				cfg.Net.Proxy.Dialer = proxy{e.Context(), func(context.Context, string, string) (net.Conn, error) { return nil, errNoNetwork }}
				options := []kloop.Option{
					{}, kloop.WithGroup(e.GroupID), kloop.WithDialer(e.tap.dial), kloop.WithClientID("own"), kloop.WithRack("rack-o"),
					kloop.WithFetchBytes(4000, 9000), kloop.WithFetchWait(77*time.Millisecond, 3), {},
				}
				options[place*(len(options)-1)] = kloop.WithSarama(cfg)
				e.read(e.assignAll(e.connect(e.Brokers(), options...), topic)).expect(topic, offsets{0: {0}})
				e.requireFetchSettings(fetchSettings{"own", "rack-o", 77, 3, 4000, 9000, 1})
			})
		})
	}
}

func TestWithSaramaSetsNeitherThePolicyNorAutoCommitNorVersions(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 3)
		c := e.member(fromSarama(func(cfg *sarama.Config) {
			cfg.Version = sarama.V0_10_2_0
			cfg.Consumer.Offsets.Initial, cfg.Consumer.Offsets.AutoCommit.Enable = sarama.OffsetNewest, false
			cfg.Producer.MaxMessageBytes = -1 // invalid, and of no concern to a consumer
		}))
		e.read(e.Subscribe(c, topic)).expect(topic, offsets{0: span(0, 3)})
		require.NoError(t, c.Close())
		require.Equal(t, map[int32]int64{0: 3}, e.Committed(e.GroupID, topic))
		require.GreaterOrEqual(t, e.tap.fetches()[0].req.Version, int16(10))
	})
}

func TestWithSaramaCarriesSASLAndNeedsNoSCRAMClient(t *testing.T) {
	for mechanism := range logins {
		t.Run(mechanism, func(t *testing.T) {
			aloneOnFake(t, func(t *testing.T, e *env) {
				topic := e.filled(1, 1)
				c := e.loner(fromSarama(func(cfg *sarama.Config) {
					sasl := &cfg.Net.SASL
					sasl.Enable, sasl.Mechanism, sasl.User, sasl.Password = true, sarama.SASLMechanism(mechanism), mechanism, password
				}))
				e.read(e.assignAll(c, topic)).expect(topic, offsets{0: {0}})
			}, withUsers()...)
		})
	}
}

func TestWithSaramaCarriesTLSOnlyIfItIsEnabled(t *testing.T) {
	t.Parallel()
	for _, enabled := range []bool{true, false} {
		_, _, err := offline(t, []string{"SSL://a.test"}, fromSarama(func(cfg *sarama.Config) {
			cfg.Net.TLS.Enable, cfg.Net.TLS.Config = enabled, &tls.Config{MinVersion: tls.VersionTLS12}
		}))
		require.Equal(t, enabled, err == nil, "%v", err)
	}
}

func TestWithSaramaCarriesTheTimeouts(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		c := e.member(fromSarama(func(cfg *sarama.Config) { cfg.Net.DialTimeout, cfg.Net.ReadTimeout = 3*time.Second, 7*time.Second }))
		e.link.BlackHole()
		_, err := c.Subscribe(e.Context(), []string{"orders"})
		require.ErrorContains(t, err, "timed out after 3s")

		e.link.Heal()
		for range 10 {
			e.link.HoldReply(kmsg.Metadata)
		}
		_, err = c.Subscribe(e.Context(), []string{"orders"})
		require.ErrorContains(t, err, "timed out after 7s")
	}, cluster.Nodes(1))
}

func TestAMaxPollIntervalBeyond32BitsOfMillisecondsIsCapped(t *testing.T) {
	inFakeGroup(t, func(t *testing.T, e *env) {
		e.Only(kloop.ProtocolConsumer)
		e.Poll(e.Subscribe(e.member(kloop.WithMaxPollInterval(30*24*time.Hour)), e.filled(1, 1)), 1)
		require.EqualValues(t, math.MaxInt32, cluster.Sent[*kmsg.ConsumerGroupHeartbeatRequest](e.link.Requests())[0].RebalanceTimeoutMillis)
	})
}
