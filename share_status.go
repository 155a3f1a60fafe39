package kloop

import (
	"context"
	"time"
)

// ShareStatus is a snapshot of a share consumer.
type ShareStatus struct {
	// Ready is the verdict for a readiness probe: the consumer is in its group, and
	// nothing has been failing for more than 10 s. Reason says why not.
	Ready  bool
	Reason string

	State         MemberState
	MemberID      string
	Epoch         int32
	Coordinator   string
	LastHeartbeat time.Time // the last one that was accepted
	// LastError is the latest failure of any kind, which may have been cured.
	LastError error

	// MissingTopics are subscribed to, but do not exist.
	MissingTopics []string
	// Held counts the records that are locked to the consumer and not finished.
	// Pending ones are acknowledged, and wait for the broker's answer.
	Held, Pending int
	// Partitions are those that are assigned or still have locks, in order.
	Partitions []SharePartitionStatus
}

// SharePartitionStatus describes a partition that a share consumer reads.
type SharePartitionStatus struct {
	TopicPartition
	Held, Pending int
	// Err is the failure that the partition is retrying, if any.
	Err error
}

// Status describes the consumer. It makes no request, so it answers at once even
// when every broker is gone.
func (c *ShareConsumer) Status(ctx context.Context) (ShareStatus, error) {
	if err := c.check(ctx); err != nil {
		return ShareStatus{}, err
	}
	s, err := c.client.Status(ctx)
	if err != nil {
		return ShareStatus{}, export(err)
	}
	status := ShareStatus{
		Ready: s.Reason == "", Reason: s.Reason,
		State: MemberState(s.State.String()), MemberID: s.MemberID, Epoch: s.Epoch, Coordinator: s.Coordinator,
		LastHeartbeat: s.LastHeartbeat, LastError: statusError(s.LastError), MissingTopics: s.MissingTopics,
	}
	for _, p := range s.Partitions {
		status.Held += p.Held
		status.Pending += p.Pending
		status.Partitions = append(status.Partitions, SharePartitionStatus{
			TopicPartition: TopicPartition(p.TopicPartition), Held: p.Held, Pending: p.Pending, Err: statusError(p.Err),
		})
	}
	return status, nil
}
