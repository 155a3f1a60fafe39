package main

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop"
)

// shareBatch is the most records that are acquired for one write.
const shareBatch = 500

// notForShare blanks the settings that only a consumer group has, so that a
// service's file also serves for a share group.
var notForShare = []string{
	"group.instance.id=", "group.protocol=", "group.remote.assignor=", "partition.assignment.strategy=",
	"session.timeout.ms=", "heartbeat.interval.ms=", "enable.auto.commit=", "auto.commit.interval.ms=", "auto.offset.reset=",
}

// checkShare refuses the flags that a share group cannot honour.
func (f *consumeFlags) checkShare() error {
	switch {
	case !f.given("share"):
		return nil
	case strings.TrimSpace(f.share) == "":
		return usagef("--share is empty")
	case f.given("group"):
		return usagef("pass -G or --share, not both")
	case f.given("partition"):
		return usagef("--share cannot be combined with -p: the group chooses the partitions")
	case f.given("offset"):
		return usagef(`--share cannot be combined with -o; move the group with "kloop group reset"`)
	case f.toEnd:
		return usagef("--share cannot be combined with -e: a member cannot tell when the queue is empty; use -c")
	}
	return nil
}

// configureShare sets the connection and options of a job with --share.
func (f *consumeFlags) configureShare(j *job) (err error) {
	j.connection, err = f.loadWith(notForShare)
	if err != nil {
		return err
	}
	if unused := j.connection.settings.Unused; len(unused) > 0 {
		j.inform("settings not used: %s", strings.Join(unused, ", "))
	}
	if j.connection.settings.Reset != nil || j.connection.settings.ResetAge != nil {
		j.inform("auto.offset.reset is not used; a share group has its own share.auto.offset.reset")
	}
	j.options = slices.Concat([]kloop.Option{j.std.logger(f.logLevel())}, j.connection.options, []kloop.Option{
		kloop.WithGroup(f.share), kloop.WithMaxPollRecords(int(min(cmp.Or(j.count, shareBatch), shareBatch))),
	})
	return nil
}

// runShare is run for a share group.
func (j *job) runShare(ctx context.Context) error {
	consumer, err := kloop.NewShareConsumer(j.connection.brokers, j.options...)
	if err != nil {
		return err
	}
	if err := j.joinShare(ctx, consumer); err != nil {
		if ctx.Err() != nil {
			err = nil
		}
		return cmp.Or(err, consumer.Close())
	}
	return copyUntil(ctx, consumer.Close, func(ctx context.Context) error { return j.copyShare(ctx, consumer) })
}

func (j *job) joinShare(ctx context.Context, consumer *kloop.ShareConsumer) error {
	if err := consumer.Subscribe(ctx, j.topics); err != nil {
		return err
	}
	status, err := consumer.Status(ctx)
	if err != nil {
		return err
	}
	if len(status.MissingTopics) > 0 {
		return &kloop.TopicError{Topic: status.MissingTopics[0], Err: sarama.ErrUnknownTopicOrPartition}
	}
	j.inform("joined the share group: the records written here are taken from its other members. By default a new group starts at the end")
	return nil
}

// copyShare writes records to standard output, and accepts those that were written
// whole. Close releases the rest.
func (j *job) copyShare(ctx context.Context, consumer *kloop.ShareConsumer) error {
	var out recordWriter
	for {
		recs, err := consumer.Poll(ctx)
		if errors.Is(err, kloop.ErrClosed) {
			return nil
		}
		if err != nil {
			return err
		}
		written, last, err := out.write(j, recs)
		if err := consumer.Accept(recs[:written]...); err != nil {
			j.inform("some records will be delivered again: %v", err)
		}
		if last {
			_ = consumer.Close() // on this goroutine it releases the rest at once; the caller gets its result
			return err
		}
	}
}
