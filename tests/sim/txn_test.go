package sim

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/history"
)

// fate is how a transaction is to end.
type fate string

const (
	committed      fate = "committed"
	aborted        fate = "aborted"
	commitFailed   fate = "failed at the commit"
	commitNotHeard fate = "committed, with an error"
)

// transaction is a producer whose output is the history. It stores the offsets
// when they are added, which is where Kafka fences a zombie; from then on Kafka
// would make the next owner wait for the outcome.
type transaction struct {
	m      *member
	fate   fate
	held   []delivery
	stored bool
}

func (*transaction) BeginTxn() error { return nil }
func (*transaction) AbortTxn() error { return nil }

func (t *transaction) CommitTxn() error {
	t.m.w.reach("transaction " + string(t.fate))
	time.Sleep(t.m.dice.upTo(50 * time.Millisecond))
	if t.fate != committed {
		return errPlanned
	}
	return nil
}

func (t *transaction) AddOffsetsToTxnWithGroupMetadata(offsets map[string][]*sarama.PartitionOffsetMetadata, as *sarama.ConsumerGroupMetadata) error {
	m, w := t.m, t.m.w
	if t.fate == commitFailed {
		return nil
	}
	req := &kmsg.OffsetCommitRequest{Version: 8, Group: as.GroupID, Generation: as.GenerationID, MemberID: as.MemberID, InstanceID: as.GroupInstanceID}
	if w.plan.Protocol == "consumer" {
		req.Version = 9
	}
	for topic, points := range offsets {
		rt := kmsg.OffsetCommitRequestTopic{Topic: topic}
		for _, p := range points {
			rt.Partitions = append(rt.Partitions, kmsg.OffsetCommitRequestTopicPartition{Partition: p.Partition, Offset: p.Offset, LeaderEpoch: p.LeaderEpoch})
		}
		req.Topics = append(req.Topics, rt)
	}
	// Under the lock, so that the member is not killed halfway.
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.killed {
		return errPlanned
	}
	t.tell(history.Mark)
	for _, rt := range w.ask(w.fake.CoordinatorFor(group), req).(*kmsg.OffsetCommitResponse).Topics {
		if err := kerr.ErrorForCode(rt.Partitions[0].ErrorCode); err != nil {
			return err
		}
	}
	t.stored = true
	t.tell(history.Transacted)
	for _, rt := range req.Topics {
		for _, p := range rt.Partitions {
			m.recordLocked(history.Event{Kind: history.Stored, Partition: history.Partition{Topic: rt.Topic, Index: p.Partition}, Offset: p.Offset})
		}
	}
	return nil
}

func (t *transaction) tell(kind history.Kind) {
	for _, d := range t.held {
		t.m.recordLocked(history.Event{Kind: kind, Partition: d.event.Partition, Offset: d.rec.Offset, Lease: d.event.Lease})
	}
}

// transact passes records through Transact, and lets go of them.
func (s *subscription) transact(ctx context.Context, in scope, held []delivery) error {
	t := &transaction{m: s.m, fate: committed, held: held}
	if s.fails(0.25) {
		t.fate = pick(s.dice, aborted, commitFailed, commitNotHeard)
	}
	var recs []kloop.Record
	var parts []history.Partition
	for _, d := range held {
		if recs = append(recs, d.rec); !slices.Contains(parts, d.event.Partition) {
			parts = append(parts, d.event.Partition)
		}
	}
	// To the checker a rewind is a Seek. One to offset 0 excuses no record.
	g := -goroutine()
	for _, p := range parts {
		s.m.record(history.Event{Kind: history.Call, Op: history.Seek, G: g, Partition: p, Text: "if the transaction fails"})
	}
	var err error
	defer func() {
		end := history.Event{Kind: history.Return, Op: history.Seek, G: g, Refused: err == nil, Err: "not needed"}
		if err != nil {
			end.Err = err.Error()
		}
		for range parts {
			s.m.record(end)
		}
		s.letGo(t.stored, held...)
	}()
	err = errPanicked // if a callback unwinds it
	err = s.m.c.Transact(ctx, t, recs, func(context.Context) error {
		if s.dawdle(in); t.fate == aborted {
			s.m.w.reach("transaction " + string(aborted))
			return errPlanned
		}
		return nil
	})
	if err == nil && !t.stored {
		s.m.surprise("Transact returned nil, and committed nothing")
	}
	if err != nil && !errors.Is(err, kloop.ErrSeeked) {
		time.Sleep(50 * time.Millisecond) // a refusal lasts, and must not stop the clock
	}
	return err
}

// transactPolled is transact outside a read, where Transact itself sees a Close through.
func (s *subscription) transactPolled(held []delivery) {
	defer s.m.away()()
	ctx, own := enclose(context.Background(), history.Read)
	_ = s.m.call(history.Event{Op: history.Read, Sub: s.name, Text: "Transact"}, func() error {
		return s.transact(ctx, scope{inTransaction, s, own}, held)
	})
	if own.closed.Load() {
		s.m.closed()
	}
}
