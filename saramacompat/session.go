package saramacompat

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop"
)

// batchSize is the most records that a session takes from kloop at a time.
const batchSize = 500

// session is a sarama.ConsumerGroupSession: one call of Consume.
type session struct {
	group    *group
	member   *member
	cfg      *settings
	consumer *kloop.Consumer
	handler  sarama.ConsumerGroupHandler

	ctx    context.Context
	cancel context.CancelCauseFunc
	// workers are the goroutines of the claims, of revocations and of auto-commit.
	workers sync.WaitGroup

	memberID   string
	generation atomic.Int32
	// committing is a lock that is held during a commit, so that an old commit cannot
	// overwrite a newer one.
	committing chan struct{}

	// These belong to Consume's goroutine.
	finished   bool
	cleanupErr error

	mu     sync.RWMutex
	claims map[kloop.TopicPartition]*claim
	// recent caches claims by partition number, since each mark has to find its claim.
	// It is written under mu, and read without.
	recent [64]atomic.Pointer[claim]
}

func newSession(ctx context.Context, m *member, status kloop.Status, handler sarama.ConsumerGroupHandler) (*session, error) {
	g := m.group
	tps := slices.Collect(maps.Keys(m.owned))
	var committed map[kloop.TopicPartition]kloop.Checkpoint
	if len(tps) > 0 {
		var err error
		committed, err = m.consumer.Committed(ctx, tps...)
		if err != nil {
			return nil, err
		}
	}
	s := &session{
		group: g, member: m, cfg: g.cfg, consumer: m.consumer, handler: handler, memberID: status.MemberID,
		committing: make(chan struct{}, 1), claims: map[kloop.TopicPartition]*claim{},
	}
	s.ctx, s.cancel = context.WithCancelCause(ctx)
	s.generation.Store(status.Epoch)
	for _, tp := range tps {
		s.claims[tp] = newClaim(s, tp)
		s.claims[tp].mark.load(tp, committed)
	}
	return s, nil
}

// run calls Setup, runs the claims until the session ends, calls Cleanup and commits.
func (s *session) run() error {
	s.attach()
	defer s.detach()
	if s.cfg.Consumer.Offsets.AutoCommit.Enable {
		s.workers.Go(s.autoCommit)
	}
	if err := s.handler.Setup(s); err != nil {
		s.finish()
		return err
	}
	for _, c := range s.allClaims() {
		s.workers.Go(c.run)
	}
	s.deliver()
	s.finish()
	if errors.Is(context.Cause(s.ctx), sarama.ErrRebalanceTimedOut) {
		return sarama.ErrRebalanceTimedOut
	}
	return s.cleanupErr
}

// attach makes s the group's current session.
func (s *session) attach() {
	g := s.group
	g.mu.Lock()
	defer g.mu.Unlock()
	g.session, s.member.session = s, s
	g.starts.forget(func(tp kloop.TopicPartition) bool { return !s.member.owned[tp] })
}

// detach undoes attach. It also stops the workers, in case Setup has panicked.
func (s *session) detach() {
	s.cancel(nil)
	s.workers.Wait()
	g := s.group
	g.mu.Lock()
	defer g.mu.Unlock()
	g.session, s.member.session = nil, nil
}

// deliver hands records to the claims until the session ends.
func (s *session) deliver() {
	for s.ctx.Err() == nil {
		for recs, err := range s.member.sub.Batches(s.ctx, batchSize, 0) {
			switch {
			case s.ctx.Err() != nil:
				return
			case err == nil:
				s.dispatch(recs)
			default:
				s.readFailed(err)
			}
		}
		if s.ctx.Err() == nil {
			s.endIfFailed() // the loop also ends without an error, when the member is closed
		}
	}
}

func (s *session) readFailed(err error) {
	ended := s.endIfFailed()
	if !ended {
		s.group.errors.report(err)
	}
}

// endIfFailed ends the session of a member that has failed for good. As in sarama,
// the cause goes to Errors now, and the next Consume returns it.
func (s *session) endIfFailed() bool {
	status, err := s.consumer.Status(context.Background())
	if err == nil && status.State != kloop.StateFailed {
		return false
	}
	err = cmp.Or(err, status.LastError)
	s.group.errors.report(err)
	s.cancel(err)
	return true
}

// dispatch gives each run of records from one partition to that partition's claim.
func (s *session) dispatch(recs []kloop.Record) {
	for len(recs) > 0 {
		tp, n := kloop.TopicPartition{Topic: recs[0].Topic, Partition: recs[0].Partition}, 1
		for n < len(recs) && recs[n].Partition == tp.Partition && recs[n].Topic == tp.Topic {
			n++
		}
		if c := s.claim(tp); c != nil {
			c.add(recs[:n])
		}
		recs = recs[n:]
	}
}

// finish ends the claims, calls Cleanup and commits. Only the first call does anything.
func (s *session) finish() {
	if s.finished {
		return
	}
	s.finished = true
	s.cancel(nil)
	s.workers.Wait()
	s.cleanupErr = s.handler.Cleanup(s)
	if s.cleanupErr != nil {
		s.group.errors.send(s.cleanupErr)
	}
	s.commitBeforeRelease()
	// A handler that keeps this session must not commit during the next one.
	for _, c := range s.allClaims() {
		c.mark.discard()
	}
}

// addClaims starts claims for partitions that a cooperative rebalance has added.
func (s *session) addClaims(tps []kloop.TopicPartition) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, tp := range tps {
		if old := s.claims[tp]; old != nil {
			// The partition has come back while its last claim is still running.
			old.mark.discard()
			s.cancel(sarama.ErrRebalanceTimedOut)
			continue
		}
		s.claims[tp] = newClaim(s, tp)
		s.workers.Go(s.claims[tp].run)
	}
}

// revokeClaims ends the claims that a cooperative rebalance takes away, commits, and
// calls release. It does not wait, so the other claims go on. ctx is the revocation's.
func (s *session) revokeClaims(ctx context.Context, tps []kloop.TopicPartition, release func()) {
	var revoked []*claim
	for _, tp := range tps {
		if c := s.claim(tp); c != nil {
			c.cancel(errRevoked)
			revoked = append(revoked, c)
		}
	}
	s.workers.Go(func() {
		defer release()
		for _, c := range revoked {
			select {
			case <-c.done:
			case <-ctx.Done():
				s.abortRevocation(ctx)
				return
			}
		}
		s.commitBeforeRelease()
		s.group.mu.Lock()
		defer s.group.mu.Unlock()
		s.mu.Lock()
		defer s.mu.Unlock()
		for _, c := range revoked {
			delete(s.claims, c.tp)
			s.cacheSlot(c.tp).Store(nil)
			delete(s.group.starts.chosen, c.tp)
		}
	})
}

// abortRevocation ends the session because claims are still running when their
// revocation is over.
func (s *session) abortRevocation(revocation context.Context) {
	if !errors.Is(context.Cause(revocation), context.DeadlineExceeded) {
		s.endAsLost()
		return
	}
	s.group.errors.send(sarama.ErrRebalanceTimedOut)
	s.cancel(sarama.ErrRebalanceTimedOut)
}

// endAsLost ends the session because the member is out of its group.
func (s *session) endAsLost() {
	ended := s.endIfFailed()
	if !ended {
		s.cancel(sarama.ErrUnknownMemberId)
	}
}

// handleGap decides whether a claim whose offset is out of range may go on elsewhere.
func (s *session) handleGap(gap kloop.Gap) error {
	c := s.claim(gap.TopicPartition)
	if c == nil {
		return nil
	}
	state := c.currentState()
	switch {
	case !state.reading: // the claim has yet to seek, which will replace this position
	case !s.cfg.Consumer.Group.ResetInvalidOffsets:
		return &kloop.PartitionError{
			TopicPartition: c.tp, Offset: gap.From, Err: fmt.Errorf("%w: %w", sarama.ErrOffsetOutOfRange, gap.Cause),
		}
	case !errors.Is(gap.Cause, kloop.ErrRetention):
		// The handler could still mark messages from the old log, so a claim that has
		// delivered any must end.
		to := c.mark.rewind(gap.To, state.start, state.hasRecords)
		if state.hasRecords {
			s.cancel(gap.Cause)
		}
		s.group.mu.Lock()
		defer s.group.mu.Unlock()
		s.group.starts.chosen[c.tp] = to
	}
	return nil
}

func (s *session) claim(tp kloop.TopicPartition) *claim {
	slot := s.cacheSlot(tp)
	if c := slot.Load(); c != nil && c.tp == tp {
		return c
	}
	s.mu.RLock()
	defer s.mu.RUnlock()
	c := s.claims[tp]
	slot.Store(c)
	return c
}

func (s *session) cacheSlot(tp kloop.TopicPartition) *atomic.Pointer[claim] {
	return &s.recent[uint(tp.Partition)%uint(len(s.recent))]
}

func (s *session) allClaims() []*claim {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return slices.Collect(maps.Values(s.claims))
}

// updateFromStatus brings the generation and the high watermarks up to date. It returns
// the claims whose partitions are still owned. A partition that was lost and has come
// back does not count, because its OnAssigned runs only after this session.
func (s *session) updateFromStatus() map[*claim]bool {
	owned := map[*claim]bool{}
	status, err := s.consumer.Status(context.Background())
	if err != nil {
		return owned
	}
	current := s.group.currentSession() == s
	s.mu.RLock()
	defer s.mu.RUnlock()
	for _, p := range status.Partitions {
		if c := s.claims[p.TopicPartition]; c != nil && current && p.Gate != kloop.GateAnnouncing {
			owned[c] = true
			if p.End >= 0 {
				c.end.Store(p.End)
			}
		}
	}
	// A session that has lost a partition keeps its old generation, so that the broker
	// refuses its transactions.
	if current && len(owned) == len(s.claims) && status.Epoch > 0 {
		s.generation.Store(status.Epoch)
	}
	return owned
}

// Claims implements sarama.ConsumerGroupSession.
func (s *session) Claims() map[string][]int32 {
	claims := map[string][]int32{}
	for _, c := range s.allClaims() {
		claims[c.tp.Topic] = append(claims[c.tp.Topic], c.tp.Partition)
	}
	for _, partitions := range claims {
		slices.Sort(partitions)
	}
	return claims
}

// MemberID implements sarama.ConsumerGroupSession.
func (s *session) MemberID() string { return s.memberID }

// GenerationID implements sarama.ConsumerGroupSession. A KIP-848 epoch can rise
// at any heartbeat, so it is asked for each time.
func (s *session) GenerationID() int32 {
	s.updateFromStatus()
	return s.generation.Load()
}

// Context implements sarama.ConsumerGroupSession.
func (s *session) Context() context.Context { return s.ctx }
