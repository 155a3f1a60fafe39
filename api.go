package kloop

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"regexp"
	"slices"

	"github.com/kloop/kloop/appthread"
	"github.com/kloop/kloop/background"
	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/kafka"
)

// Consumer reads Kafka as one member of a group, or from partitions of its own
// choosing. Its methods are safe from any goroutine. It must be closed.
type Consumer struct {
	client *appthread.Client
	group  string
	logger *slog.Logger
}

// NewConsumer checks the options and returns a consumer. It does no I/O.
//
// Each broker is host:port, or several separated by commas. The port defaults
// to 9092, and a prefix such as PLAINTEXT:// is allowed.
func NewConsumer(brokers []string, opts ...Option) (*Consumer, error) {
	loop, caller, err := configure(brokers, opts)
	if err != nil {
		return nil, fmt.Errorf("kloop: %w", err)
	}
	return &Consumer{client: appthread.NewClient(background.Start(loop), caller), group: loop.Member.Group, logger: loop.Logger}, nil
}

// Group returns the name that [WithGroup] set, or "".
func (c *Consumer) Group() string {
	if !c.made() {
		return ""
	}
	return c.group
}

// Logger returns the consumer's logger, for code that is built on the consumer.
func (c *Consumer) Logger() *slog.Logger {
	if !c.made() {
		return slog.Default()
	}
	return c.logger
}

// Subscribe joins the group for the given topics. It returns once a broker has
// answered, so a bad address or bad credentials fail here. A topic that does
// not exist is logged, shown in [Status], and read once it appears; it is never
// created. A consumer may have several subscriptions, each with its own topics.
//
// Read the subscription promptly: partitions start only when a reader is there.
func (c *Consumer) Subscribe(ctx context.Context, topics []string, opts ...SubscribeOption) (*Subscription, error) {
	if len(topics) == 0 {
		return nil, errors.New("kloop: topics is empty; name at least one")
	}
	for _, topic := range topics {
		if err := checkTopic(topic); err != nil {
			return nil, err
		}
	}
	return c.subscribe(ctx, events.Selection{Topics: slices.Compact(slices.Sorted(slices.Values(topics)))}, opts)
}

// SubscribePattern is Subscribe for every topic, now or later, whose whole name
// matches the RE2 expression re; Kafka's internal topics are not left out. A
// topic goes to the subscription that names it, else to the oldest pattern.
func (c *Consumer) SubscribePattern(ctx context.Context, re string, opts ...SubscribeOption) (*Subscription, error) {
	if re == "" {
		return nil, errors.New("kloop: the pattern is empty")
	}
	// Compiled alone first, so that a stray parenthesis cannot pair with ours.
	_, err := regexp.Compile(re)
	var whole *regexp.Regexp
	if err == nil {
		whole, err = regexp.Compile("^(?:" + re + ")$")
	}
	if err != nil {
		return nil, fmt.Errorf("kloop: pattern %q: %w", re, err)
	}
	return c.subscribe(ctx, events.Selection{Pattern: re, Match: whole}, opts)
}

// Assign reads the given partitions from the given positions, without joining a
// group. With [WithGroup], offsets are committed to that group, which must have
// no members. A consumer uses either Assign or the two Subscribe calls.
//
// Several Assign calls may share a topic, but not a partition. A partition that
// does not exist is read once it does, and [AtEnd] then means its start.
func (c *Consumer) Assign(ctx context.Context, from map[TopicPartition]Position, opts ...SubscribeOption) (*Subscription, error) {
	if len(from) == 0 {
		return nil, errors.New("kloop: from is empty; name at least one partition")
	}
	sel := events.Selection{From: make(map[kafka.TopicPartition]kafka.Position, len(from))}
	for tp, pos := range from {
		if err := errors.Join(tp.check(), pos.check()); err != nil {
			return nil, err
		}
		sel.From[kafka.TopicPartition(tp)] = pos.at
		sel.Topics = append(sel.Topics, tp.Topic)
	}
	slices.Sort(sel.Topics)
	sel.Topics = slices.Compact(sel.Topics)
	return c.subscribe(ctx, sel, opts)
}

// AssignTopic is Assign for every partition of a topic, each read from the given
// position. A partition that is added later is read from its start, and so is a
// topic that does not exist yet. Call it once for each topic.
func (c *Consumer) AssignTopic(ctx context.Context, topic string, from Position, opts ...SubscribeOption) (*Subscription, error) {
	if err := errors.Join(checkTopic(topic), from.check()); err != nil {
		return nil, err
	}
	sel := events.Selection{Topics: []string{topic}, From: map[kafka.TopicPartition]kafka.Position{}, WholeTopic: &from.at}
	return c.subscribe(ctx, sel, opts)
}

func (c *Consumer) subscribe(ctx context.Context, sel events.Selection, opts []SubscribeOption) (*Subscription, error) {
	if err := c.check(ctx); err != nil {
		return nil, err
	}
	cfg, err := configureSubscription(opts)
	if err != nil {
		return nil, err
	}
	sub, err := c.client.Subscribe(ctx, sel, cfg)
	if err != nil {
		return nil, export(err)
	}
	return &Subscription{sub: sub}, nil
}

// Seek moves an owned partition to a position. It commits nothing and does not
// wait for the reader: records read before it return [ErrSeeked] when marked,
// and the old mark stands until a record from the new position is done.
func (c *Consumer) Seek(ctx context.Context, tp TopicPartition, to Position) error {
	if err := errors.Join(c.check(ctx, tp), to.check()); err != nil {
		return err
	}
	return export(c.client.Seek(ctx, kafka.TopicPartition(tp), to.at))
}

// Pause stops the delivery of owned partitions until Resume, or until they are
// revoked. If one is not owned, none is paused. With no partitions it does
// nothing; to pause all, pass the result of [Consumer.Assignment].
func (c *Consumer) Pause(ctx context.Context, tps ...TopicPartition) error {
	return c.setPaused(ctx, tps, true)
}

// Resume undoes Pause. With no partitions it does nothing.
func (c *Consumer) Resume(ctx context.Context, tps ...TopicPartition) error {
	return c.setPaused(ctx, tps, false)
}

func (c *Consumer) setPaused(ctx context.Context, tps []TopicPartition, paused bool) error {
	if err := c.check(ctx, tps...); err != nil {
		return err
	}
	return export(c.client.Pause(ctx, importPartitions(tps), paused))
}

// Assignment returns the partitions that the consumer owns, in order.
func (c *Consumer) Assignment(ctx context.Context) ([]TopicPartition, error) {
	if err := c.check(ctx); err != nil {
		return nil, err
	}
	leases, err := c.client.Leases(ctx, nil)
	if err != nil {
		return nil, export(err)
	}
	tps := make([]TopicPartition, len(leases))
	for i, lease := range leases {
		tps[i] = TopicPartition(lease.TopicPartition)
	}
	return tps, nil
}

// Partitions asks a broker for a topic's partitions. It needs no subscription.
func (c *Consumer) Partitions(ctx context.Context, topic string) ([]TopicPartition, error) {
	if err := errors.Join(c.check(ctx), checkTopic(topic)); err != nil {
		return nil, err
	}
	tps, err := c.client.Partitions(ctx, topic)
	return exportPartitions(tps), export(err)
}

// Offsets looks up [AtStart], [AtEnd] or [AtTime] in the given partitions, which
// need not be owned. A time after the last record gives the end.
func (c *Consumer) Offsets(ctx context.Context, at Position, tps ...TopicPartition) (map[TopicPartition]int64, error) {
	if err := errors.Join(c.check(ctx, tps...), at.check()); err != nil {
		return nil, err
	}
	if at.at.Kind != kafka.AtTimestamp {
		return nil, errors.New("kloop: Offsets takes AtStart, AtEnd or AtTime; for committed offsets use Committed")
	}
	found, err := c.client.Offsets(ctx, at.at.Timestamp, importPartitions(tps))
	if err != nil {
		return nil, export(err)
	}
	offsets := make(map[TopicPartition]int64, len(found))
	for tp, offset := range found {
		offsets[TopicPartition(tp)] = offset
	}
	return offsets, nil
}

// Close is CloseContext with no deadline but the close timeout.
func (c *Consumer) Close() error { return c.CloseContext(context.Background()) }

// CloseContext stops delivery, lets each reader finish what it holds, runs
// OnRevoked, commits what is done, leaves the group and ends every goroutine.
// A record that is still held is not counted as done. If the last commit fails,
// the error names the partitions. The first call starts the work and chooses
// the options; every call that waits gets the same result.
//
// Callbacks run on a subscription's reader if it has one, else on the caller.
// Inside a loop body, handler or callback, CloseContext returns nil at once and
// the enclosing read sees the close through; a later call gives the result.
//
// When ctx ends, the waits are cut short. A callback that is due on the caller
// still runs, and the commit and the leave still get about a second.
func (c *Consumer) CloseContext(ctx context.Context, opts ...CloseOption) error {
	if err := c.check(ctx); err != nil {
		return err
	}
	leave := kafka.LeaveDefault
	for _, opt := range opts {
		if opt.leave != kafka.LeaveDefault {
			leave = opt.leave
		}
	}
	return export(c.client.Close(ctx, leave))
}

// CloseOption says what Close tells the group. By default a dynamic member
// leaves, and a static one ([WithInstanceID]) keeps its place.
type CloseOption struct{ leave kafka.LeaveMode }

// LeaveGroup leaves at once, also as a static member, so that others take over.
func LeaveGroup() CloseOption { return CloseOption{kafka.LeaveAlways} }

// RemainInGroup keeps the partitions reserved until the session times out.
func RemainInGroup() CloseOption { return CloseOption{kafka.LeaveNever} }

// Abort ends the consumer at once, as a crash would, even if an earlier Close is
// under way. It waits for no reader, commits nothing and tells the group nothing.
// The partitions are lost: OnLost runs, and OnRevoked does not.
func Abort() CloseOption { return CloseOption{kafka.LeaveAbort} }
