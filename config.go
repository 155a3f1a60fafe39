package kloop

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/appthread"
	"github.com/kloop/kloop/background"
	"github.com/kloop/kloop/internal/assign"
	"github.com/kloop/kloop/internal/wire"
)

// replySlack is room in a fetch reply for the fields of each partition.
const replySlack = 16 << 20

// config is what the options build.
type config struct {
	loop     background.Config
	caller   appthread.Config
	protocol Protocol
	sarama   *sarama.Config
	login    loginConfig
	life     context.Context // ends at Close
	// notForShare says why a share consumer cannot take some of the options.
	notForShare []error
}

func defaults() *config {
	c := &config{loop: background.DefaultConfig()}
	c.loop.Logger = slog.Default()
	c.caller = appthread.Config{PollRecords: 500, PollGrace: 2 * time.Second, MaxBatch: 128 << 20}
	return c
}

func configure(brokers []string, opts []Option) (background.Config, appthread.Config, error) {
	c := defaults()
	err := c.apply(opts)
	if base := c.sarama; err == nil && base != nil {
		// The other options win over a sarama config, wherever it stands.
		c = defaults()
		if err = c.adopt(base); err == nil {
			err = c.apply(opts)
		}
	}
	if err == nil {
		err = errors.Join(c.setBrokers(brokers), c.setLogin(), c.setProtocol())
	}
	if err != nil {
		return background.Config{}, appthread.Config{}, err
	}

	loop, member := &c.loop, &c.loop.Member
	c.life, loop.OnExit = context.WithCancel(context.Background())
	member.MemberID = rand.Text()
	member.HeartbeatInterval = min(member.HeartbeatInterval, member.SessionTimeout/3)
	loop.Fetch.Rack = member.Rack
	// A broker sends the first batch whole, whatever the fetch asked for.
	largest := int64(max(loop.Fetch.MaxBytes, c.caller.MaxBatch, 128<<20))
	loop.Wire.MaxFetchReply = int(min(largest+replySlack, math.MaxInt32))
	c.caller.Budget, c.caller.ReadCommitted = loop.Fetch.Budget, loop.Fetch.ReadCommitted
	c.caller.Group, c.caller.MaxPollInterval = member.Group, loop.MaxPollInterval
	return c.loop, c.caller, nil
}

func (c *config) apply(opts []Option) error {
	for _, opt := range opts {
		if opt.apply == nil {
			continue
		}
		if err := opt.apply(c); err != nil {
			return err
		}
	}
	return nil
}

func (c *config) setBrokers(brokers []string) (err error) {
	if c.loop.Seeds, err = wire.ParseBrokers(brokers); err != nil {
		return fmt.Errorf("brokers: %w", err)
	}
	if addr, wantsTLS := wire.TLSScheme(brokers); wantsTLS && c.loop.Wire.TLS == nil {
		return fmt.Errorf("brokers: %s is given as a TLS listener; add WithTLS", addr)
	}
	return nil
}

func (c *config) setProtocol() error {
	member := &c.loop.Member
	if member.InstanceID != "" && member.Group == "" {
		return errors.New("an instance id needs WithGroup")
	}
	if err := assign.Check(member.Strategies); err != nil {
		return fmt.Errorf("strategies: %w", err)
	}
	assignor, classicOnly := assign.Server(member.Strategies)
	if classicOnly && c.protocol == ProtocolConsumer {
		return errors.New("a strategy of your own cannot run under ProtocolConsumer; use ProtocolClassic, or WithServerAssignor")
	}
	if member.ServerAssignor == "" {
		member.ServerAssignor = assignor
	}
	c.loop.Classic = classicOnly || c.protocol == ProtocolClassic
	c.loop.Fallback = c.protocol == ProtocolAuto
	return nil
}
