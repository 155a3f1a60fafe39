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

// session is a sarama.ConsumerGroupSession: one call of Consume.
type session struct {
	group    *group
	member   *member
	cfg      *settings
	consumer *kloop.Consumer
	handler  sarama.ConsumerGroupHandler

	ctx    context.Context
	cancel context.CancelCauseFunc
	// workers are the claims, the revocations under way and auto-commit.
	workers sync.WaitGroup

	memberID   string
	generation atomic.Int32
	// committing is held across a commit, so that none overtakes a newer one.
	committing chan struct{}

	// These belong to Consume's goroutine.
	released   bool
	cleanupErr error

	mu     sync.RWMutex
	claims map[kloop.TopicPartition]*claim
}

func newSession(ctx context.Context, m *member, status kloop.Status, handler sarama.ConsumerGroupHandler) (*session, error) {
	g := m.group
	tps := slices.Collect(maps.Keys(m.owned))
	var committed map[kloop.TopicPartition]kloop.Checkpoint
	if len(tps) > 0 {
		var err error
		if committed, err = m.consumer.Committed(ctx, tps...); err != nil {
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

// run is the life of a session, from Setup to the last commit.
func (s *session) run() error {
	s.attach()
	defer s.detach()
	if s.cfg.Consumer.Offsets.AutoCommit.Enable {
		s.workers.Go(s.autoCommit)
	}
	if err := s.handler.Setup(s); err != nil {
		s.release()
		return err
	}
	for _, c := range s.allClaims() {
		s.workers.Go(c.run)
	}
	s.pump()
	s.release()
	if errors.Is(context.Cause(s.ctx), sarama.ErrRebalanceTimedOut) {
		return sarama.ErrRebalanceTimedOut
	}
	return s.cleanupErr
}

func (s *session) attach() {
	g := s.group
	g.mu.Lock()
	defer g.mu.Unlock()
	g.session, s.member.session = s, s
	maps.DeleteFunc(g.starts, func(tp kloop.TopicPartition, _ int64) bool { return !s.member.owned[tp] })
}

// detach also stops the workers, in case Setup has panicked.
func (s *session) detach() {
	s.cancel(nil)
	s.workers.Wait()
	g := s.group
	g.mu.Lock()
	defer g.mu.Unlock()
	g.session, s.member.session = nil, nil
}

// pump hands records to the claims until the session ends.
func (s *session) pump() {
	for s.ctx.Err() == nil {
		recs, err := s.member.sub.Poll(s.ctx)
		if err == nil {
			s.dispatch(recs)
		} else if s.ctx.Err() == nil && !s.endIfFailed() {
			s.group.errors.report(err)
		}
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

func (s *session) dispatch(recs []kloop.Record) {
	for len(recs) > 0 {
		tp, n := kloop.TopicPartition{Topic: recs[0].Topic, Partition: recs[0].Partition}, 1
		for n < len(recs) && recs[n].Partition == tp.Partition && recs[n].Topic == tp.Topic {
			n++
		}
		if c := s.claim(tp); c != nil {
			c.push(recs[:n])
		}
		recs = recs[n:]
	}
}

// release ends the claims, calls Cleanup and commits, once.
func (s *session) release() {
	if s.released {
		return
	}
	s.released = true
	s.cancel(nil)
	s.workers.Wait()
	if s.cleanupErr = s.handler.Cleanup(s); s.cleanupErr != nil {
		s.group.errors.send(s.cleanupErr)
	}
	s.commitLast()
	// Whoever keeps the session must not commit into the next one.
	for _, c := range s.allClaims() {
		c.mark.discard()
	}
}

// extend starts claims for partitions that a cooperative rebalance has added.
func (s *session) extend(tps []kloop.TopicPartition) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, tp := range tps {
		if old := s.claims[tp]; old != nil {
			// It has come back while its last claim is still running.
			old.mark.discard()
			s.cancel(sarama.ErrRebalanceTimedOut)
			continue
		}
		s.claims[tp] = newClaim(s, tp)
		s.workers.Go(s.claims[tp].run)
	}
}

// shrink ends the claims that a cooperative rebalance takes, commits, and calls
// release. It does not wait, so the other claims go on. ctx is the revocation's.
func (s *session) shrink(ctx context.Context, tps []kloop.TopicPartition, release func()) {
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
				s.giveUp(ctx)
				return
			}
		}
		s.commitLast()
		s.group.mu.Lock()
		defer s.group.mu.Unlock()
		s.mu.Lock()
		defer s.mu.Unlock()
		for _, c := range revoked {
			delete(s.claims, c.tp)
			delete(s.group.starts, c.tp)
		}
	})
}

// giveUp ends the session because a revocation has ended before its claims.
func (s *session) giveUp(revocation context.Context) {
	if !errors.Is(context.Cause(revocation), context.DeadlineExceeded) {
		s.lose()
		return
	}
	s.group.errors.send(sarama.ErrRebalanceTimedOut)
	s.cancel(sarama.ErrRebalanceTimedOut)
}

// lose ends the session because the member is out of its group.
func (s *session) lose() {
	if !s.endIfFailed() {
		s.cancel(sarama.ErrUnknownMemberId)
	}
}

// jump decides about a position that is out of range.
func (s *session) jump(gap kloop.Gap) error {
	c := s.claim(gap.TopicPartition)
	if c == nil {
		return nil
	}
	start, reading, fed := c.progress()
	switch {
	case !reading: // its Seek is still to come
	case !s.cfg.Consumer.Group.ResetInvalidOffsets:
		return &kloop.PartitionError{
			TopicPartition: c.tp, Offset: gap.From, Err: fmt.Errorf("%w: %w", sarama.ErrOffsetOutOfRange, gap.Cause),
		}
	case !errors.Is(gap.Cause, kloop.ErrRetention):
		// Messages from the old log may yet be marked, so their claim must end.
		to := c.mark.rewind(gap.To, start, fed)
		if fed {
			s.cancel(gap.Cause)
		}
		s.group.mu.Lock()
		defer s.group.mu.Unlock()
		s.group.starts[c.tp] = to
	}
	return nil
}

func (s *session) claim(tp kloop.TopicPartition) *claim {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.claims[tp]
}

func (s *session) allClaims() []*claim {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return slices.Collect(maps.Values(s.claims))
}

// refresh brings the generation and the high watermarks up to date, and returns
// the claims whose partitions are still owned. One that was lost and has come
// back is not among them: it stays unannounced for the rest of the session.
func (s *session) refresh() map[*claim]bool {
	held := map[*claim]bool{}
	status, err := s.consumer.Status(context.Background())
	if err != nil {
		return held
	}
	current := s.group.currentSession() == s
	s.mu.RLock()
	defer s.mu.RUnlock()
	for _, p := range status.Partitions {
		if c := s.claims[p.TopicPartition]; c != nil && current && p.Gate != kloop.GateAnnouncing {
			held[c] = true
			if p.End >= 0 {
				c.end.Store(p.End)
			}
		}
	}
	// A session that has lost a partition keeps its generation, and so is fenced.
	if current && len(held) == len(s.claims) && status.Epoch > 0 {
		s.generation.Store(status.Epoch)
	}
	return held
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
	s.refresh()
	return s.generation.Load()
}

// Context implements sarama.ConsumerGroupSession.
func (s *session) Context() context.Context { return s.ctx }
