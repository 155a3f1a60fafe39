package kloop

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/internal/wire"
)

// The defaults of sarama's Consumer.Fetch.Default and Consumer.Fetch.MaxBytes.
const (
	saramaPartitionBytes = 1 << 20
	saramaFetchBytes     = 50 << 20
)

// WithSarama takes settings from a sarama config, which is copied: TLS, SASL,
// the proxy, the dial and read timeouts, the client and rack ids, the fetch
// sizes and wait, the isolation level, and the group's strategies, instance id,
// user data and timeouts. Every other option wins over it, in any order.
//
// It never sets the reset policy or auto-commit, never creates topics, and its
// Version is ignored: each request's version is agreed with the broker.
func WithSarama(cfg *sarama.Config) Option {
	if cfg == nil {
		return Option{func(*config) error { return errors.New("WithSarama: the config is nil") }}
	}
	clone := *cfg
	clone.Net.TLS.Config = cfg.Net.TLS.Config.Clone()
	group := &clone.Consumer.Group
	group.Rebalance.GroupStrategies = slices.Clone(group.Rebalance.GroupStrategies)
	group.Member.UserData = slices.Clone(group.Member.UserData)
	return Option{func(c *config) error {
		c.sarama = &clone
		return nil
	}}
}

// adopt lays a sarama config over the defaults.
func (c *config) adopt(from *sarama.Config) error {
	cfg := *from
	sasl := &cfg.Net.SASL
	isSCRAM := sasl.Mechanism == sarama.SASLTypeSCRAMSHA256 || sasl.Mechanism == sarama.SASLTypeSCRAMSHA512
	if isSCRAM && sasl.SCRAMClientGeneratorFunc == nil {
		sasl.SCRAMClientGeneratorFunc = wire.SCRAM(sasl.Mechanism)
	}
	if err := validateSarama(cfg); err != nil {
		return fmt.Errorf("WithSarama: %w", err)
	}

	link := &c.loop.Wire
	link.ClientID = cmp.Or(cfg.ClientID, link.ClientID)
	link.DialTimeout, link.RequestTimeout = cfg.Net.DialTimeout, cfg.Net.ReadTimeout
	link.Dial = saramaDialer(&cfg)
	if cfg.Net.TLS.Enable {
		link.TLS = cmp.Or(cfg.Net.TLS.Config, &tls.Config{})
	}
	if sasl.Enable {
		link.SASL = &cfg
	}

	fetch := &c.loop.Fetch
	fetch.MinBytes = int(cfg.Consumer.Fetch.Min)
	// sarama's default sizes are nobody's choice, so they cap nothing.
	if size := cfg.Consumer.Fetch.Default; size != saramaPartitionBytes {
		fetch.PartitionBytes = int(size)
	}
	if size := cfg.Consumer.Fetch.MaxBytes; size > 0 && size != saramaFetchBytes {
		fetch.MaxBytes = int(size)
	}
	fetch.ReadCommitted = cfg.Consumer.IsolationLevel == sarama.ReadCommitted

	group, member := &cfg.Consumer.Group, &c.loop.Member
	member.Rack, member.InstanceID, member.UserData = cfg.RackID, group.InstanceId, group.Member.UserData
	member.Strategies = group.Rebalance.GroupStrategies
	if old := group.Rebalance.Strategy; old != nil { //nolint:staticcheck // Deprecated, but sarama still lets it win.
		member.Strategies = []sarama.BalanceStrategy{old}
	}
	return errors.Join(
		setDuration("WithSarama: Consumer.MaxWaitTime", &fetch.MaxWait, cfg.Consumer.MaxWaitTime),
		setDuration("WithSarama: Consumer.Group.Session.Timeout", &member.SessionTimeout, group.Session.Timeout),
		setDuration("WithSarama: Consumer.Group.Heartbeat.Interval", &member.HeartbeatInterval, group.Heartbeat.Interval),
		setDuration("WithSarama: Consumer.Group.Rebalance.Timeout", &member.RebalanceTimeout, group.Rebalance.Timeout))
}

// validateSarama applies sarama's own checks to the parts that are used.
func validateSarama(cfg sarama.Config) error {
	if cfg.Net.Proxy.Enable && cfg.Net.Proxy.Dialer == nil {
		return errors.New("Net.Proxy.Enable is set, but Net.Proxy.Dialer is nil")
	}
	used := sarama.NewConfig()
	used.Version = sarama.MaxVersion
	used.Net, used.Consumer.Fetch = cfg.Net, cfg.Consumer.Fetch
	return used.Validate()
}

func saramaDialer(cfg *sarama.Config) func(context.Context, string, string) (net.Conn, error) {
	if !cfg.Net.Proxy.Enable {
		return (&net.Dialer{KeepAlive: cfg.Net.KeepAlive, LocalAddr: cfg.Net.LocalAddr}).DialContext
	}
	proxy := cfg.Net.Proxy.Dialer
	if d, ok := proxy.(interface {
		DialContext(context.Context, string, string) (net.Conn, error)
	}); ok {
		return d.DialContext
	}
	return func(_ context.Context, network, addr string) (net.Conn, error) { return proxy.Dial(network, addr) }
}
