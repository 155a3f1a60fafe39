package batch

import (
	"fmt"
	"slices"
)

// The versions of Fetch that ParseFetch reads.
const (
	MinFetchVersion = 4
	MaxFetchVersion = 18
)

// The first version with each feature.
const (
	sinceLogStart         = 5
	sinceSessions         = 7
	sincePreferredReplica = 11
	sinceFlexible         = 12
	sinceTopicIDs         = 13
)

// The fewest bytes that an array's item takes in any version.
const (
	minTopicSize     = 3
	minPartitionSize = 30
	minAbortedSize   = 16
	minNodeSize      = 11
)

const (
	currentLeaderTag = 1 // of a partition
	nodeEndpointsTag = 0 // of the reply
)

// Fetch is a fetch reply.
type Fetch struct {
	ThrottleMillis int32
	ErrorCode      int16
	SessionID      int32
	Partitions     []Partition
	// Nodes has the endpoints of the leaders that partitions hint at (KIP-951).
	Nodes []Node
}

// Node is a broker's endpoint.
type Node struct {
	ID   int32
	Host string
	Port int32
}

// Partition is one partition's part of a fetch reply.
type Partition struct {
	// Topic is set up to v12, and TopicID from v13.
	Topic     string
	TopicID   [16]byte
	Index     int32
	ErrorCode int16
	// LogStart is -1 before v5.
	HighWatermark, LastStable, LogStart int64
	// These are -1 when absent. The last two are the leader hint.
	PreferredReplica, LeaderID, LeaderEpoch int32
	Aborted                                 []Aborted
	// Data is the whole batches, as a slice of the reply; nil if there are none.
	Data []byte
	Span Span
}

// Aborted names an aborted transaction.
type Aborted struct {
	ProducerID, FirstOffset int64
}

// ParseFetch parses the body of a fetch reply. Only each partition's Data
// points into body. Damage inside a partition's batches is no error here: it
// shows in that partition's Span, or when they are decoded.
func ParseFetch(body []byte, version int16) (*Fetch, error) {
	if version < MinFetchVersion || version > MaxFetchVersion {
		return nil, fmt.Errorf("fetch reply v%d: only v%d to v%d can be read", version, MinFetchVersion, MaxFetchVersion)
	}
	r := fetchReader{reader: reader{b: body, flexible: version >= sinceFlexible}, version: version}
	f := &Fetch{ThrottleMillis: r.int32()}
	if version >= sinceSessions {
		f.ErrorCode = r.int16()
		f.SessionID = r.int32()
	}
	for n := r.count("topics", minTopicSize); n > 0 && r.err == nil; n-- {
		f.Partitions = r.topic(f.Partitions)
	}
	if field := r.tags(nodeEndpointsTag); field != nil {
		f.Nodes = r.nodes(field)
	}
	if r.err != nil {
		return nil, fmt.Errorf("malformed fetch reply v%d: %w", version, r.err)
	}
	return f, nil
}

type fetchReader struct {
	reader
	version int16
	epochs  []EpochStart
}

// topic appends one topic's partitions to all.
func (r *fetchReader) topic(all []Partition) []Partition {
	var (
		name string
		id   [16]byte
	)
	if r.version >= sinceTopicIDs {
		copy(id[:], r.take(len(id)))
	} else {
		name = string(r.text())
	}
	n := r.count("partitions", minPartitionSize)
	if len(all)+n > MaxPartitions {
		r.failf("%d partitions are over the limit of %d", len(all)+n, MaxPartitions)
		return all
	}
	all = slices.Grow(all, n)
	r.epochs = slices.Grow(r.epochs, n)
	for ; n > 0 && r.err == nil; n-- {
		all = append(all, Partition{Topic: name, TopicID: id, LogStart: -1, PreferredReplica: -1, LeaderID: -1, LeaderEpoch: -1})
		r.partition(&all[len(all)-1])
	}
	r.skipTags()
	return all
}

func (r *fetchReader) partition(p *Partition) {
	p.Index = r.int32()
	p.ErrorCode = r.int16()
	p.HighWatermark = r.int64()
	p.LastStable = r.int64()
	if r.version >= sinceLogStart {
		p.LogStart = r.int64()
	}
	if n := r.count("aborted transactions", minAbortedSize); n > 0 {
		p.Aborted = make([]Aborted, n)
		for i := range p.Aborted {
			p.Aborted[i] = Aborted{ProducerID: r.int64(), FirstOffset: r.int64()}
			r.skipTags()
			if r.err != nil {
				return
			}
		}
	}
	if r.version >= sincePreferredReplica {
		p.PreferredReplica = r.int32()
	}
	p.Data = r.take(r.length())
	r.epochs = p.measure(r.epochs)
	if field := r.tags(currentLeaderTag); field != nil {
		leader := reader{b: field, flexible: true}
		p.LeaderID = leader.int32()
		p.LeaderEpoch = leader.int32()
		r.adopt(&leader)
	}
}

func (r *fetchReader) nodes(field []byte) []Node {
	list := reader{b: field, flexible: true}
	n := list.count("endpoints", minNodeSize)
	if n > MaxNodes {
		list.failf("%d endpoints are over the limit of %d", n, MaxNodes)
	}
	var nodes []Node
	for ; n > 0 && list.err == nil; n-- {
		nodes = append(nodes, Node{ID: list.int32(), Host: string(list.text()), Port: list.int32()})
		list.text() // the rack
		list.skipTags()
	}
	r.adopt(&list)
	return nodes
}
