package kloop

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/kloop/kloop/appthread"
	"github.com/kloop/kloop/internal/sched"
	"github.com/kloop/kloop/internal/share"
	"github.com/kloop/kloop/internal/shareapp"
	"github.com/kloop/kloop/internal/shareloop"
)

// shareFetchBytes is the most that a share fetch asks for, unless an option says otherwise.
const shareFetchBytes = 8 << 20

// Why an option has no meaning in a share group.
const (
	noOffsets   = "it has no offsets to commit"
	noAssignors = "it has one protocol and one assignor"
	groupsOwn   = "set the group's own "
)

// consumerOnly makes an option that NewShareConsumer refuses, for the given reason.
func consumerOnly(name, reason string, apply func(*config) error) Option {
	return Option{func(c *config) error {
		c.notForShare = append(c.notForShare, fmt.Errorf("%s does not apply to a share group: %s", name, reason))
		return apply(c)
	}}
}

func configureShare(brokers []string, opts []Option) (shareapp.Config, shareloop.Config, error) {
	if err := checkShareOptions(opts); err != nil {
		return shareapp.Config{}, shareloop.Config{}, err
	}
	loop, caller, err := configure(brokers, opts)
	if err != nil {
		return shareapp.Config{}, shareloop.Config{}, err
	}
	member, fetch := &loop.Member, &loop.Fetch
	return shareapp.Config{Group: member.Group, PollRecords: caller.PollRecords, PollGrace: caller.PollGrace},
		shareloop.Config{
			Seeds: loop.Seeds, Wire: loop.Wire,
			Share: share.Config{
				Identity: share.Identity{Group: member.Group, MemberID: member.MemberID, Rack: member.Rack},
				MaxWait:  fetch.MaxWait, MinBytes: fetch.MinBytes, MaxBytes: min(cmp.Or(fetch.MaxBytes, shareFetchBytes), fetch.Budget),
				MaxHold: loop.MaxPollInterval,
			},
			Budget: fetch.Budget, MaxBatch: caller.MaxBatch,
			CloseTimeout: loop.CloseTimeout, MetadataMaxAge: cmp.Or(loop.MetadataMaxAge, 5*time.Minute),
			Logger: loop.Logger, Hooks: loop.Hooks, OnExit: loop.OnExit,
		}, nil
}

func checkShareOptions(opts []Option) error {
	c := defaults()
	if err := c.apply(opts); err != nil {
		return err
	}
	errs := c.notForShare
	if c.loop.Member.Group == "" {
		errs = append(errs, errors.New("a share consumer needs a group; pass WithGroup"))
	}
	// Ignoring this one would deliver the records of aborted transactions.
	if c.loop.Fetch.ReadCommitted || c.sarama != nil && c.sarama.Consumer.IsolationLevel != 0 {
		errs = append(errs, errors.New("WithReadCommitted does not apply to a share group, "+
			"nor does the isolation level of a sarama config or a properties file: "+groupsOwn+"share.isolation.level"))
	}
	return errors.Join(errs...)
}

func configureShareRun(opts []RunOption) (appthread.RunConfig, error) {
	cfg, err := configureRun(slices.Concat([]RunOption{WithOrder(Unordered)}, opts))
	switch {
	case err != nil:
		return cfg, err
	case cfg.Order != sched.Unordered:
		return cfg, errors.New("kloop: WithOrder: a share group keeps no order; leave the option out, or use a Consumer")
	case cfg.NotBefore != nil:
		return cfg, errors.New("kloop: WithNotBefore does not apply to a share group: " +
			"a waiting record stays locked, and uses up its deliveries; use a Consumer")
	}
	return cfg, nil
}
