package kloop

import (
	"context"
	"errors"

	"github.com/IBM/sarama"
)

// TxnProducer is the part of a transactional producer that Transact uses.
// sarama's SyncProducer and AsyncProducer both have it. Their Config.Version
// must be 2.5 or later, or the broker cannot fence a zombie.
type TxnProducer interface {
	BeginTxn() error
	CommitTxn() error
	AbortTxn() error
	AddOffsetsToTxnWithGroupMetadata(map[string][]*sarama.PartitionOffsetMetadata, *sarama.ConsumerGroupMetadata) error
}

// GroupMetadata returns the member's current standing, for a producer that
// commits offsets in a transaction. The broker refuses it once the member has
// been replaced. It changes at each rebalance, so fetch it for each transaction.
func (c *Consumer) GroupMetadata(ctx context.Context) (*sarama.ConsumerGroupMetadata, error) {
	if err := c.check(ctx); err != nil {
		return nil, err
	}
	group, err := c.client.GroupMetadata(ctx)
	return group, export(err)
}

// Transact begins a transaction, calls produce, and commits what it wrote
// together with the offsets after recs. A revocation of their partitions waits
// for it. The consumer must have WithAutoCommit(0), and a partition's records
// must come in order: those of a Run by key or unordered are refused.
//
// On any failure the transaction is aborted and the partitions of recs are
// rewound, so the reader gets the records again and may simply go on. If the
// producer reports a fatal state, replace it.
func (c *Consumer) Transact(ctx context.Context, producer TxnProducer, recs []Record, produce func(context.Context) error) error {
	switch err := c.check(ctx); {
	case err != nil:
		return err
	case producer == nil:
		return errors.New("kloop: producer is nil")
	case produce == nil:
		return errors.New("kloop: produce is nil")
	}
	return export(c.client.Transact(ctx, producer, importRecords(recs), produce))
}
