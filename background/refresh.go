package background

import (
	"time"

	"github.com/kloop/kloop/internal/offsets"
)

// refreshEvery is how often the offsets of quiet partitions are committed again.
// Kafka keeps an offset for a week by default, but an operator can make it minutes.
const refreshEvery = time.Minute

// offsetRefresh decides when stored offsets are committed again, so that they do not expire.
type offsetRefresh struct {
	*state
	offsets.Refresher
	on   bool
	next time.Time
	// strayUntil is how long a refresh that got no reply may still reach the broker.
	strayUntil time.Time
}

func newOffsetRefresh(s *state) *offsetRefresh {
	r := &offsetRefresh{state: s, on: s.cfg.AutoCommit > 0}
	if s.cfg.OffsetRefresh != nil {
		r.on = *s.cfg.OffsetRefresh
	}
	r.on = r.on && s.cfg.Member.Group != ""
	r.Allowed = func(e *offsets.Entry) bool {
		p := s.parts.get(e.TopicPartition)
		return r.on && p != nil && p.commit == e && p.revocation == nil && p.txn == nil
	}
	return r
}

func (r *offsetRefresh) onAssigned(p *partition) {
	if r.on {
		r.Want(p.commit)
	}
}

func (r *offsetRefresh) tick() {
	switch {
	case !r.on || r.parts.count() == 0:
		r.next = time.Time{}
	case r.next.IsZero():
		r.next = r.now.Add(refreshEvery)
	case r.reached(r.next):
		r.next = r.now.Add(refreshEvery)
		for _, p := range r.parts.all() {
			r.WantIfIdle(p.commit)
		}
	}
}
