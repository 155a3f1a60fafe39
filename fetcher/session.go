package fetcher

import (
	"maps"
	"math"
	"slices"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/kafka"
)

// session mirrors a broker's fetch session (KIP-227), so that a request names only
// what has changed. Its work is in proportion to that too.
type session struct {
	id, epoch int32 // epoch 0 asks for a new session, and ends the old one
	members   map[kafka.TopicPartition]*member
	topics    map[string]int // how many members each has
	// pending holds the partitions that the next request may have to add, change or forget.
	pending map[*Partition]struct{}
	// withoutID counts the members that have no topic id. byName is set if the
	// session names topics, as before Fetch v13.
	withoutID int
	byName    bool
}

// member is a partition as the session has it.
type member struct {
	// asked is the partition that the fetch in flight is for.
	asked       Asked
	offset      int64
	leaderEpoch int32
	maxBytes    int
	// end is the last that the broker reported, or -1. It is not repeated while it stays the same.
	end int64
}

// entry is a partition that a request names.
type entry struct {
	partition *Partition
	maxBytes  int
}

// note takes a partition whose need has changed.
func (s *session) note(p *Partition) {
	if p.need != needPoll && s.memberOf(p) == nil {
		delete(s.pending, p)
		return
	}
	if s.pending == nil {
		s.pending = map[*Partition]struct{}{}
	}
	s.pending[p] = struct{}{}
}

func (s *session) hasPending() bool { return len(s.pending) > 0 }

func (s *session) memberOf(p *Partition) *member {
	if m := s.members[p.TopicPartition]; m != nil && m.asked.Partition == p {
		return m
	}
	return nil
}

// covers reports whether the last request asks for the partition's next records.
func (s *session) covers(p *Partition) bool {
	m := s.memberOf(p)
	return m != nil && m.asked.Stands() && m.offset == p.cursor.offset && s.serves(p)
}

func (s *session) serves(p *Partition) bool {
	return p.route.broker != nil && &p.route.broker.session == s
}

// wantsPoll reports whether the partition should be polled here, and no request names it.
func (s *session) wantsPoll(p *Partition) bool {
	return s.serves(p) && p.need == needPoll && p.fetch == nil
}

// toPoll returns the pending partitions that want to be polled.
func (s *session) toPoll() (parts []*Partition) {
	for p := range s.pending {
		if s.wantsPoll(p) {
			parts = append(parts, p)
		}
	}
	return parts
}

// polledElsewhere counts the partitions that an extra connection is polling.
func (s *session) polledElsewhere() (n int) {
	for p := range s.pending {
		if s.serves(p) && p.need == needPoll && p.fetch != nil {
			n++
		}
	}
	return n
}

// partitions returns the members in order.
func (s *session) partitions() (parts []*Partition) {
	for _, tp := range slices.SortedFunc(maps.Keys(s.members), kafka.TopicPartition.Compare) {
		parts = append(parts, s.members[tp].asked.Partition)
	}
	return parts
}

// update makes the members the polled partitions and the granted ones. It returns
// those that the request must name, and those that it must forget.
func (s *session) update(granted []entry) (named []entry, forgotten []*Partition) {
	pending, toPoll := s.pending, s.toPoll()
	s.pending = nil
	for _, p := range toPoll {
		delete(pending, p)
		if e := (entry{p, p.window.PollBytes()}); s.put(e) {
			named = append(named, e)
		}
	}
	for _, e := range granted {
		delete(pending, e.partition)
		s.put(e)
		named = append(named, e)
	}
	for p := range pending {
		if s.memberOf(p) != nil {
			s.remove(p)
			forgotten = append(forgotten, p)
		}
		if s.serves(p) {
			s.note(p) // it stays pending if an extra connection is polling it
		}
	}
	if byName := s.withoutID > 0; byName != s.byName {
		s.byName = byName
		s.restart()
	}
	if s.epoch != 0 {
		return named, forgotten
	}
	named = named[:0]
	for _, m := range s.members {
		named = append(named, entry{m.asked.Partition, m.maxBytes})
	}
	return named, nil
}

// put adds or changes a member, and reports whether the request must name it.
func (s *session) put(e entry) bool {
	p := e.partition
	old := s.members[p.TopicPartition]
	m := &member{Asked{p, p.generation}, p.cursor.offset, p.route.leader.Epoch, e.maxBytes, -1}
	if old != nil {
		s.remove(old.asked.Partition)
		if old.asked.Partition.TopicID == p.TopicID {
			m.end = old.end
		} else {
			s.restart()
		}
	}
	if s.members == nil {
		s.members, s.topics = map[kafka.TopicPartition]*member{}, map[string]int{}
	}
	s.members[p.TopicPartition] = m
	s.topics[p.Topic]++
	if p.TopicID == (kafka.TopicID{}) {
		s.withoutID++
	}
	// A failing partition is named, so that a reply which leaves it out ends its failure.
	return old == nil || old.asked.Partition != p || old.offset != m.offset || old.leaderEpoch != m.leaderEpoch || p.Failing.Err != nil
}

func (s *session) remove(p *Partition) {
	delete(s.members, p.TopicPartition)
	s.topics[p.Topic]--
	if s.topics[p.Topic] == 0 {
		delete(s.topics, p.Topic)
	}
	if p.TopicID == (kafka.TopicID{}) {
		s.withoutID--
	}
}

// restart makes the next request a full one, which also ends the old session.
func (s *session) restart() { s.epoch = 0 }

// advance moves the session on after a reply. A throttled reply may have id 0,
// which leads to a full request.
func (s *session) advance(id int32) {
	if id != 0 || s.epoch == 0 {
		s.id = id
	}
	switch {
	case id == 0:
		s.restart()
	case s.epoch == math.MaxInt32:
		s.epoch = 1
	default:
		s.epoch++
	}
}

// forget adds partitions to those that a request takes out of the session.
func forget(req *kmsg.FetchRequest, parts []*Partition) {
	slices.SortFunc(parts, func(a, b *Partition) int { return a.Compare(b.TopicPartition) })
	for _, p := range parts {
		if n := len(req.ForgottenTopics); n == 0 || req.ForgottenTopics[n-1].Topic != p.Topic || req.ForgottenTopics[n-1].TopicID != p.TopicID {
			req.ForgottenTopics = append(req.ForgottenTopics, kmsg.FetchRequestForgottenTopic{Topic: p.Topic, TopicID: p.TopicID})
		}
		topic := &req.ForgottenTopics[len(req.ForgottenTopics)-1]
		topic.Partitions = append(topic.Partitions, p.Partition)
	}
}
