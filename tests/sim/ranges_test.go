package sim

import (
	"hash/crc32"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/history"
)

// chooseRanges decides whether the subscription has finished ranges. It has dice of
// its own, so that it moves no other choice.
func (s *subscription) chooseRanges() []kloop.SubscribeOption {
	w := s.m.w
	d := newDice(w.seed, uint64(crc32.ChecksumIEEE([]byte(s.m.name+s.name))))
	s.ranges = !s.manual && !w.plan.NoAutoCommit
	if d.chance(0.5) || w.plan.Theme == transactions {
		return nil
	}
	s.ranges = d.chance(0.75)
	return []kloop.SubscribeOption{kloop.WithFinishedRanges(s.ranges)}
}

// epochEnds records a leader's answers about epochs.
func (t *tap) epochEnds(req *kmsg.OffsetForLeaderEpochRequest, resp *kmsg.OffsetForLeaderEpochResponse) {
	asked := map[history.Partition]int32{}
	for _, rt := range req.Topics {
		for _, p := range rt.Partitions {
			asked[history.Partition{Topic: rt.Topic, Index: p.Partition}] = p.LeaderEpoch
		}
	}
	for _, rt := range resp.Topics {
		for _, p := range rt.Partitions {
			e := history.Event{Kind: history.EpochEnd, Partition: history.Partition{Topic: rt.Topic, Index: p.Partition}, Offset: p.EndOffset}
			if p.ErrorCode != 0 || p.LeaderEpoch != asked[e.Partition] {
				e.Offset = -1
			}
			t.m.record(e)
		}
	}
}
