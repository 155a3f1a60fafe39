package sim

import (
	"encoding/binary"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/tests/history"
)

// maxOmissions is one less than the replies after which kloop believes an omission.
const maxOmissions = 2

// oddities are the lasting faults in what brokers tell one member. They go on after
// the calm, since the member must get round them. Guarded by link.mu.
type oddities struct {
	// staleBroker never learns of a new leader or coordinator.
	staleBroker string
	leaders     map[partitionID]kmsg.MetadataResponseTopicPartition
	coordinator *kmsg.FindCoordinatorResponse
	// omitsUncommitted has OffsetFetch leave out the partitions that have no commit.
	omitsUncommitted bool
	omissions        int
}

type partitionID struct {
	topic [16]byte
	index int32
}

// strikeOddly injects a fault of a broker or network that is not plain Kafka's.
func (w *world) strikeOddly(m *member) {
	l, d := m.link, w.dice
	set := func(mishap mishap, key kmsg.Key) {
		l.change(func() { l.traps = append(l.traps, trap{keys: []kmsg.Key{key}, mishap: mishap}) })
	}
	d.choose(
		option{3, func() { set(rebootstrap, kmsg.Metadata); w.moveLeader() }},
		option{3, func() { set(omission, kmsg.OffsetFetch) }},
		option{when(w.plan.Weather == harsh, 3), func() { w.halfOpen(m) }},
	)
}

func (w *world) chooseOddities(d *dice) oddities {
	o := oddities{leaders: map[partitionID]kmsg.MetadataResponseTopicPartition{}}
	if w.plan.OddBrokers && w.plan.Weather != fair {
		o.omitsUncommitted = d.chance(0.3)
		if len(w.brokers) > 1 && d.chance(0.5) {
			o.staleBroker = pick(d, w.brokers...)
		}
	}
	return o
}

// distort returns a reply as the member is to get it. The caller holds link.mu.
func (c *connection) distort(x exchange, data []byte) []byte {
	o, w := &c.link.odd, c.link.m.w
	stale := c.broker == o.staleBroker
	switch key := kmsg.Key(x.req.Key()); {
	case x.trap.mishap == rebootstrap && x.req.GetVersion() >= 13:
		w.reach("state told to bootstrap again")
		return rewrite(x.req, data, func(resp *kmsg.MetadataResponse) {
			resp.ErrorCode, resp.Brokers, resp.Topics = kerr.RebootstrapRequired.Code, nil, nil
		})
	case key == kmsg.Metadata && stale:
		return rewrite(x.req, data, func(resp *kmsg.MetadataResponse) { o.keepLeaders(w, resp) })
	case key == kmsg.FindCoordinator && stale:
		return rewrite(x.req, data, func(resp *kmsg.FindCoordinatorResponse) { o.keepCoordinator(resp) })
	case x.trap.mishap == omission && o.omissions < maxOmissions && !o.omitsUncommitted:
		o.omissions++
		return rewrite(x.req, data, func(resp *kmsg.OffsetFetchResponse) { omit(w, resp, func(int64) bool { return true }) })
	case key == kmsg.OffsetFetch && o.omitsUncommitted:
		return rewrite(x.req, data, func(resp *kmsg.OffsetFetchResponse) { omit(w, resp, func(offset int64) bool { return offset < 0 }) })
	}
	return data
}

// rewrite returns a reply's frame with a change to its body.
func rewrite[R kmsg.Response](req kmsg.Request, data []byte, change func(R)) []byte {
	resp := decodeReply(req, data[4:]).(R)
	change(resp)
	header := 8 + when(resp.IsFlexible(), 1) // the size, the correlation id and no tags
	data = resp.AppendTo(data[:header:header])
	binary.BigEndian.PutUint32(data, uint32(len(data)-4))
	return data
}

func (o *oddities) keepLeaders(w *world, resp *kmsg.MetadataResponse) {
	for _, rt := range resp.Topics {
		for i, p := range rt.Partitions {
			id := partitionID{rt.TopicID, p.Partition}
			first, known := o.leaders[id]
			if !known {
				o.leaders[id] = p
			} else if first.LeaderEpoch != p.LeaderEpoch {
				w.reach("fault stale broker")
				rt.Partitions[i] = first
			}
		}
	}
}

func (o *oddities) keepCoordinator(resp *kmsg.FindCoordinatorResponse) {
	refused := func(c kmsg.FindCoordinatorResponseCoordinator) bool { return c.ErrorCode != 0 }
	if o.coordinator != nil {
		*resp = *o.coordinator
	} else if resp.ErrorCode == 0 && !slices.ContainsFunc(resp.Coordinators, refused) {
		o.coordinator = resp
	}
}

func omit(w *world, resp *kmsg.OffsetFetchResponse, leftOut func(offset int64) bool) {
	goes := func(p kmsg.OffsetFetchResponseTopicPartition) bool {
		if p.ErrorCode != 0 || !leftOut(p.Offset) {
			return false
		}
		w.reach("fault partition left out of OffsetFetch")
		return true
	}
	for i, rt := range resp.Topics {
		resp.Topics[i].Partitions = slices.DeleteFunc(rt.Partitions, goes)
	}
	for _, g := range resp.Groups {
		for i, rt := range g.Topics {
			g.Topics[i].Partitions = slices.DeleteFunc(rt.Partitions, func(p kmsg.OffsetFetchResponseGroupTopicPartition) bool {
				return goes(kmsg.OffsetFetchResponseTopicPartition(p))
			})
		}
	}
}

// halfOpen has a member's connections carry nothing more, as when a firewall forgets
// them. New ones work. The member is impaired until it has closed each.
func (w *world) halfOpen(m *member) {
	l := m.link
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, c := range l.conns {
		if !c.halfOpen {
			w.fault("half-open connection", "of %s to %s", m.name, c.broker)
			w.log.Record(history.Event{Kind: history.Impaired, Member: m.name})
			c.halfOpen = true
		}
	}
}
