package background

import (
	"errors"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/kafka"
)

var (
	errAutoCommits = errors.New("kloop: Transact needs a consumer made with WithAutoCommit(0), or offsets would be committed outside the transaction")
	errNotInGroup  = errors.New("kloop: the consumer is not in its group at the moment")
)

func (l *Loop) onGroupMetadata(e events.GroupMetadata) (*sarama.ConsumerGroupMetadata, error) {
	if l.cfg.Member.Group == "" {
		return nil, fault.ErrNoGroup
	}
	for _, lease := range e.Leases {
		if p := l.tenant(lease); p == nil || !p.live() || p.deleted {
			return nil, lease.Fault(-1, fault.ErrNotAssigned)
		}
	}
	stamp, in := l.stamp()
	if !in || l.member == nil && !l.assigns {
		return nil, errors.Join(errNotInGroup, fault.ErrNotAssigned)
	}
	group := &sarama.ConsumerGroupMetadata{GroupID: stamp.Group, GenerationID: stamp.Epoch, MemberID: stamp.MemberID}
	if stamp.InstanceID != "" {
		group.GroupInstanceID = &stamp.InstanceID
	}
	return group, nil
}

func (l *Loop) onBeginTxn(e events.BeginTxn) error {
	switch {
	case l.cfg.Member.Group == "":
		return fault.ErrNoGroup
	case l.cfg.AutoCommit > 0:
		return errAutoCommits
	}
	for _, span := range e.Spans {
		if err := span.Lease.Err(); err != nil {
			l.rewindTxn(e.Spans, events.TxnAborted)
			return span.Lease.Fault(span.First, err)
		}
	}
	for i, span := range e.Spans {
		p := l.holder(span.Lease)
		p.txns++
		e.Spans[i].Stored = p.commit.Committed.Offset
	}
	return nil
}

func (l *Loop) onEndTxn(e events.EndTxn) {
	defer e.Fail(nil)
	for _, span := range e.Spans {
		p := l.tenant(span.Lease)
		if p == nil {
			continue
		}
		if p.txns--; e.Outcome == events.TxnCommitted {
			span.Lease.Mark(span.End.Offset)
			p.commit.Committed = span.End
			p.collect()
		}
	}
	if e.Outcome != events.TxnCommitted {
		l.rewindTxn(e.Spans, e.Outcome)
	}
}

func (l *Loop) rewindTxn(spans []events.TxnSpan, outcome events.TxnOutcome) {
	for _, span := range spans {
		p := l.holder(span.Lease)
		if p == nil {
			continue
		}
		offset := p.endLeaseAt(span.First)
		to := kafka.Position{Kind: kafka.AtOffset, Offset: offset, Epoch: p.fetch.EpochBefore(offset)}
		// The group's offset tells how a commit ended, unless it was there already.
		// The lookup waits until the broker has decided the transaction.
		if outcome == events.TxnInDoubt && span.Stored != span.End.Offset {
			to.Kind, to.Doubted = kafka.AtOffsetOrCommitted, span.End.Offset
		}
		l.seek(p, to, true)
		p.commit.Done.Offset = min(p.commit.Done.Offset, offset)
	}
}
