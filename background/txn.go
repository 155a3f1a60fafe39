package background

import (
	"errors"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/lease"
)

var (
	errAutoCommits  = errors.New("kloop: Transact needs a consumer made with WithAutoCommit(0), or offsets would be committed outside the transaction")
	errInTxn        = errors.New("another transaction is open on the partition; if that one aborted, this one would commit past its records")
	errNotInGroup   = errors.New("kloop: the consumer is not in its group at the moment")
	errStrayRefresh = errors.New("kloop: a refresh of the offsets got no reply, and for up to a minute could still undo a transaction; try again, or drop WithOffsetRefresh(true)")
)

// openTxn is a producer's transaction that covers some of a partition's records.
type openTxn struct {
	rewinds []func() // wait for its end
}

// outsideTxn runs a rewind once no transaction is open. Under one, its records
// would be read again although it may yet commit them.
func (p *partition) outsideTxn(rewind func()) {
	if p.txn != nil {
		p.txn.rewinds = append(p.txn.rewinds, rewind)
	} else {
		rewind()
	}
}

// onGroupMetadata ends the refreshing of offsets, since a producer is about to
// write them. A refresh in flight must arrive before the producer's offsets do.
func (c *committer) onGroupMetadata(e events.GroupMetadata) {
	c.refresh.on = false
	if c.inFlight != nil && c.inFlight.Refresh {
		c.afterRefresh = append(c.afterRefresh, e)
	} else {
		e.Send(c.groupMetadata(e.Leases))
	}
}

func (c *committer) groupMetadata(leases []*lease.Lease) (*sarama.ConsumerGroupMetadata, error) {
	if c.cfg.Member.Group == "" {
		return nil, fault.ErrNoGroup
	}
	for _, l := range leases {
		if p := c.parts.ofAssignment(l); p == nil || !p.canCommit() {
			return nil, l.Fault(-1, fault.ErrNotAssigned)
		}
		if err := l.Err(); err != nil {
			return nil, l.Fault(-1, err)
		}
	}
	id, inGroup := c.assignment.Identity()
	if !inGroup {
		return nil, errors.Join(errNotInGroup, fault.ErrNotAssigned)
	}
	// With auto-commit on, the consumer's own commits race with a producer's anyway.
	if c.cfg.AutoCommit == 0 && c.now.Before(c.refresh.strayUntil) {
		return nil, errStrayRefresh
	}
	group := &sarama.ConsumerGroupMetadata{GroupID: c.cfg.Member.Group, GenerationID: id.Epoch, MemberID: id.MemberID}
	if id.InstanceID != "" {
		group.GroupInstanceID = &id.InstanceID
	}
	return group, nil
}

func (ps *positions) onBeginTxn(e events.BeginTxn) error {
	switch {
	case ps.cfg.Member.Group == "":
		return fault.ErrNoGroup
	case ps.cfg.AutoCommit > 0:
		return errAutoCommits
	}
	for _, span := range e.Spans {
		err := span.Lease.Err()
		if err == nil && ps.parts.ofLease(span.Lease).txn != nil {
			err = errInTxn
		}
		if err != nil {
			ps.refuseTxn(e.Spans)
			return span.Lease.Fault(span.First, err)
		}
	}
	for i, span := range e.Spans {
		p := ps.parts.ofLease(span.Lease)
		p.txn = &openTxn{}
		e.Spans[i].Stored = p.commit.Committed.Offset
	}
	return nil
}

// refuseTxn rewinds the spans of a transaction that may not begin.
func (ps *positions) refuseTxn(spans []events.TxnSpan) {
	for _, span := range spans {
		if p := ps.parts.ofLease(span.Lease); p != nil {
			p.outsideTxn(func() { ps.rewindSpan(span, events.TxnAborted) })
		}
	}
}

func (ps *positions) onEndTxn(e events.EndTxn) {
	for _, span := range e.Spans {
		p := ps.parts.ofAssignment(span.Lease)
		if p == nil {
			continue
		}
		if e.Outcome == events.TxnCommitted {
			if p.lease.Lease == span.Lease {
				p.lease.Mark(span.End.Offset)
			}
			p.commit.Committed = span.End
			p.collectMarks()
		} else {
			ps.rewindSpan(span, e.Outcome)
		}
		for _, rewind := range p.txn.rewinds {
			rewind()
		}
		p.txn = nil
	}
}

func (ps *positions) rewindSpan(span events.TxnSpan, outcome events.TxnOutcome) {
	p := ps.parts.ofLease(span.Lease)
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
	ps.seek(p, to, startByApplication)
	p.commit.Done.Offset = min(p.commit.Done.Offset, offset)
}
