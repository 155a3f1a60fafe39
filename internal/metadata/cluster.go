// Package metadata keeps what is known of the cluster, and decides when and
// whom to ask again. It has no goroutine, lock, clock or socket.
package metadata

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/wire"
)

// reliableEpochs is the first version of Metadata whose leader epochs can be used.
// Kafka 2.1 to 2.3 give stale ones during a reassignment (KAFKA-9212).
const reliableEpochs = 9

// Leader is a partition's leader. Node is -1 when there is none.
type Leader struct{ Node, Epoch int32 }

// NoLeader is the leader of a partition that is not known.
var NoLeader = Leader{-1, -1}

// Topic is what the last reply said of a topic.
type Topic struct {
	ID      kafka.TopicID
	Leaders []Leader // by partition
	// MissingSince is when brokers began to say that it does not exist.
	MissingSince time.Time
	// Err is any other error. The fields above are then as they were before.
	Err error
}

// Exists reports whether the topic's partitions are known. t may be nil.
func (t *Topic) Exists() bool { return t != nil && t.MissingSince.IsZero() && len(t.Leaders) > 0 }

// Missing reports whether a broker has said that the topic does not exist.
func (t *Topic) Missing() bool { return t != nil && !t.MissingSince.IsZero() }

// Cluster is what one consumer knows of the brokers and topics.
type Cluster struct {
	brokers
	hinted map[int32]string // addresses from fetch replies, of nodes that metadata lacks
	topics map[string]*Topic
	names  map[kafka.TopicID]string
	refresher
}

// New returns a Cluster that knows only the seed brokers, of which there is at least one.
func New(seeds []string) *Cluster {
	return &Cluster{brokers: brokers{seeds: seeds, next: seeds[0]}, hinted: map[int32]string{}}
}

// Topic returns a topic, or nil if no reply has covered it.
func (c *Cluster) Topic(name string) *Topic { return c.topics[name] }

// Name returns the name of an existing topic, or "".
func (c *Cluster) Name(id kafka.TopicID) string { return c.names[id] }

// Names lists the existing topics in order.
func (c *Cluster) Names() []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(c.topics)), func(name string) bool { return !c.topics[name].Exists() })
}

// Addr returns a node's address, or "".
func (c *Cluster) Addr(node int32) string { return cmp.Or(c.nodes[node], c.hinted[node]) }

// Hinted reports whether a node's address is known only from a fetch reply.
func (c *Cluster) Hinted(node int32) bool { return c.hinted[node] != "" }

// Leader returns the leader of a partition of the topic with that id.
func (c *Cluster) Leader(tp kafka.TopicPartition, id kafka.TopicID) Leader {
	if l := c.leader(tp, id); l != nil {
		if c.Addr(l.Node) == "" {
			return Leader{-1, l.Epoch}
		}
		return *l
	}
	return NoLeader
}

func (c *Cluster) leader(tp kafka.TopicPartition, id kafka.TopicID) *Leader {
	t := c.topics[tp.Topic]
	if !t.Exists() || Differ(id, t.ID) || int(tp.Partition) >= len(t.Leaders) {
		return nil
	}
	return &t.Leaders[tp.Partition]
}

// Differ reports whether two ids are known to be those of different topics.
func Differ(a, b kafka.TopicID) bool { return a != b && a != kafka.TopicID{} && b != kafka.TopicID{} }

// Hint takes a leader from a fetch reply (KIP-951), and reports whether it is newer
// than the known one.
func (c *Cluster) Hint(tp kafka.TopicPartition, id kafka.TopicID, hint Leader) bool {
	l := c.leader(tp, id)
	if l == nil || hint.Epoch <= l.Epoch || c.Addr(hint.Node) == "" {
		return false
	}
	*l = hint
	return true
}

// AddNode takes a node's address from a fetch reply, if metadata lacks the node.
// A proxy may rewrite the addresses in metadata and not those in fetch replies,
// so the address stands only until the refresh that this asks for.
func (c *Cluster) AddNode(node int32, host string, port int32) {
	if addr := wire.Address(host, port); addr != "" && node >= 0 && c.nodes[node] == "" {
		c.hinted[node] = addr
		c.Refresh()
	}
}

// setNodes replaces the brokers, and returns the addresses that are no longer in use.
func (c *Cluster) setNodes(listed []kmsg.MetadataResponseBroker) (gone []string) {
	before := append(c.candidates(), slices.Sorted(maps.Values(c.hinted))...)
	clear(c.hinted)
	c.nodes = map[int32]string{}
	for _, b := range listed {
		if addr := wire.Address(b.Host, b.Port); addr != "" && b.NodeID >= 0 {
			c.nodes[b.NodeID] = addr
		}
	}
	after := c.candidates()
	return slices.DeleteFunc(before, func(addr string) bool { return slices.Contains(after, addr) })
}

// setTopics replaces the topics with those of a reply.
func (c *Cluster) setTopics(now time.Time, req *Request, resp *kmsg.MetadataResponse) {
	old := c.topics
	c.topics, c.names = make(map[string]*Topic, len(resp.Topics)), make(map[kafka.TopicID]string, len(resp.Topics))
	for i := range resp.Topics {
		t := &resp.Topics[i]
		if t.Topic != nil && t.ErrorCode != int16(sarama.ErrUnknownTopicOrPartition) {
			topic := merge(old[*t.Topic], t, resp.Version)
			topic.Err = fault.DeniedBy(req.Addr, topic.Err)
			c.topics[*t.Topic] = topic
		}
	}
	for name, t := range c.topics {
		if t.Exists() && t.ID != (kafka.TopicID{}) {
			c.names[t.ID] = name
		}
	}
	for _, name := range req.Topics {
		if c.topics[name] == nil {
			c.topics[name] = &Topic{MissingSince: now}
			if was := old[name]; was.Missing() {
				c.topics[name] = was
			}
		}
	}
}

func sameTopic(a, b *Topic) bool { return a.ID == b.ID && slices.Equal(a.Leaders, b.Leaders) }

// merge returns a topic as a reply has it, except for what is known to be newer.
func merge(old *Topic, reply *kmsg.MetadataResponseTopic, version int16) *Topic {
	if err := fault.Code(reply.ErrorCode, nil); err != nil {
		if !old.Exists() {
			return &Topic{Err: err}
		}
		return &Topic{ID: old.ID, Leaders: old.Leaders, Err: err}
	}
	t := &Topic{ID: reply.TopicID, Leaders: slices.Repeat([]Leader{NoLeader}, len(reply.Partitions))}
	for _, p := range reply.Partitions {
		if version < reliableEpochs {
			p.LeaderEpoch = -1
		}
		if p.Partition >= 0 && int(p.Partition) < len(t.Leaders) {
			t.Leaders[p.Partition] = Leader{max(p.Leader, -1), max(p.LeaderEpoch, -1)}
		}
	}
	// A broker may lag behind the one asked before. Without ids, a lower epoch
	// may as well be a new topic's, and has to be believed.
	if old.Exists() && old.ID == t.ID && t.ID != (kafka.TopicID{}) {
		for i, was := range old.Leaders {
			if i >= len(t.Leaders) {
				t.Leaders = append(t.Leaders, was)
			} else if epoch := t.Leaders[i].Epoch; epoch >= 0 && was.Epoch > epoch {
				t.Leaders[i] = was
			}
		}
	}
	return t
}
