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
	errInTxn       = errors.New("another transaction is open on the partition; if that one aborted, this one would commit past its records")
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
		if err := lease.Err(); err != nil {
			return nil, lease.Fault(-1, err)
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
		err := span.Lease.Err()
		if err == nil && l.holder(span.Lease).inTxn {
			err = errInTxn
		}
		if err != nil {
			l.refuseTxn(e.Spans)
			return span.Lease.Fault(span.First, err)
		}
	}
	for i, span := range e.Spans {
		p := l.holder(span.Lease)
		p.inTxn = true
		e.Spans[i].Stored = p.commit.Committed.Offset
	}
	return nil
}

func (l *Loop) onEndTxn(e events.EndTxn) {
	defer e.Done(nil)
	for _, span := range e.Spans {
		p := l.tenant(span.Lease)
		if p == nil {
			continue
		}
		if p.inTxn = false; e.Outcome == events.TxnCommitted {
			if p.lease.Lease == span.Lease {
				p.lease.Mark(span.End.Offset)
			}
			p.commit.Committed = span.End
			p.collect()
		} else {
			l.rewindSpan(span, e.Outcome)
		}
		for _, rewind := range p.afterTxn {
			rewind()
		}
		p.afterTxn = nil
	}
}

// outsideTxn runs a rewind once no transaction is open. Under one, its records
// would be read again although it may yet commit them.
func (p *partition) outsideTxn(rewind func()) {
	if p.inTxn {
		p.afterTxn = append(p.afterTxn, rewind)
	} else {
		rewind()
	}
}

func (l *Loop) rewindSpan(span events.TxnSpan, outcome events.TxnOutcome) {
	p := l.holder(span.Lease)
	if p == nil {
		return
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

// refuseTxn rewinds the spans of a transaction that may not begin.
func (l *Loop) refuseTxn(spans []events.TxnSpan) {
	for _, span := range spans {
		if p := l.holder(span.Lease); p != nil {
			p.outsideTxn(func() { l.rewindSpan(span, events.TxnAborted) })
		}
	}
}
