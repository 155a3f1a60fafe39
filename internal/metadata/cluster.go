// Package metadata keeps what is known of the cluster, and decides when and
// whom to ask again. It has no goroutine, lock, clock or socket.
package metadata

import (
	"cmp"
	"maps"
	"net"
	"slices"
	"strconv"
	"time"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/kafka"
)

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

// Cluster is the view of one consumer.
type Cluster struct {
	seeds  []string
	nodes  map[int32]string // addresses from metadata
	hinted map[int32]string // addresses from fetch replies, of nodes that metadata lacks
	topics map[string]*Topic
	names  map[kafka.TopicID]string
	refresher
}

// New returns a view that knows only the seed brokers, of which there is at least one.
func New(seeds []string) *Cluster {
	c := &Cluster{seeds: seeds, nodes: map[int32]string{}, hinted: map[int32]string{}}
	c.via = seeds[0]
	return c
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

// Hint takes a leader from a fetch reply (KIP-951), and reports whether it is news.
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
	if addr := Address(host, port); addr != "" && node >= 0 && c.nodes[node] == "" {
		c.hinted[node] = addr
		c.Refresh()
	}
}

// Address joins a host and port from a reply, or returns "" if they are no address.
func Address(host string, port int32) string {
	if host == "" || port <= 0 || port > 65535 {
		return ""
	}
	return net.JoinHostPort(host, strconv.Itoa(int(port)))
}

// absorb replaces the view, and returns the addresses that are no longer in it.
func (c *Cluster) absorb(now time.Time, req *Request, resp *kmsg.MetadataResponse) (gone []string) {
	before := append(c.candidates(), slices.Sorted(maps.Values(c.hinted))...)
	clear(c.nodes)
	clear(c.hinted)
	for _, b := range resp.Brokers {
		if addr := Address(b.Host, b.Port); addr != "" && b.NodeID >= 0 {
			c.nodes[b.NodeID] = addr
		}
	}
	after := c.candidates()
	gone = slices.DeleteFunc(before, func(addr string) bool { return slices.Contains(after, addr) })

	old := c.topics
	c.topics, c.names = make(map[string]*Topic, len(resp.Topics)), make(map[kafka.TopicID]string, len(resp.Topics))
	for i := range resp.Topics {
		t := &resp.Topics[i]
		if t.Topic != nil && t.ErrorCode != int16(sarama.ErrUnknownTopicOrPartition) {
			topic := merge(old[*t.Topic], t)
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
	return gone
}

func merge(old *Topic, reply *kmsg.MetadataResponseTopic) *Topic {
	if err := fault.Code(reply.ErrorCode, nil); err != nil {
		if !old.Exists() {
			return &Topic{Err: err}
		}
		return &Topic{ID: old.ID, Leaders: old.Leaders, Err: err}
	}
	t := &Topic{ID: reply.TopicID, Leaders: slices.Repeat([]Leader{NoLeader}, len(reply.Partitions))}
	for _, p := range reply.Partitions {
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
