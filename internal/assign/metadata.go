package assign

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"iter"
	"maps"
	"slices"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// NoGeneration is the generation of a member that is not in the group.
const NoGeneration int32 = -1

const (
	subscriptionVersion = 3
	maxTopicLength      = 249
)

// ErrMalformed means that the leader's assignment cannot be read.
var ErrMalformed = errors.New("the group's leader sent a malformed assignment")

// Partitions holds partition numbers by topic.
type Partitions map[string][]int32

// sorted yields the topics that have partitions, in order. Each gets a copy of
// its numbers, sorted, without repeated or negative ones.
func (p Partitions) sorted() iter.Seq2[string, []int32] {
	return func(yield func(string, []int32) bool) {
		for _, topic := range slices.Sorted(maps.Keys(p)) {
			indexes := slices.Compact(slices.Sorted(slices.Values(p[topic])))
			indexes = slices.DeleteFunc(indexes, func(i int32) bool { return i < 0 })
			if len(indexes) > 0 && !yield(topic, indexes) {
				return
			}
		}
	}
}

func (p Partitions) normalized() Partitions { return maps.Collect(p.sorted()) }

// Assignment is what the leader gives one member.
type Assignment struct {
	Version    int16
	Partitions Partitions
	UserData   []byte
}

// DecodeAssignment reads an assignment of any version. No bytes mean no
// partitions: the coordinator sends that to a member that the leader left out.
func DecodeAssignment(data []byte) (Assignment, error) {
	if len(data) == 0 {
		return Assignment{}, nil
	}
	var msg kmsg.ConsumerMemberAssignment
	if err := msg.ReadFrom(data); err != nil {
		return Assignment{}, fmt.Errorf("%w: %w", ErrMalformed, err)
	}
	if msg.Version < 0 {
		return Assignment{}, fmt.Errorf("%w: version %d", ErrMalformed, msg.Version)
	}
	partitions := Partitions{}
	for _, t := range msg.Topics {
		partitions[t.Topic] = append(partitions[t.Topic], t.Partitions...)
	}
	return Assignment{Version: msg.Version, Partitions: partitions.normalized(), UserData: bytes.Clone(msg.UserData)}, nil
}

func (a Assignment) encode() []byte {
	msg := kmsg.ConsumerMemberAssignment{Version: a.Version, UserData: a.UserData}
	for topic, indexes := range a.Partitions.sorted() {
		msg.Topics = append(msg.Topics, kmsg.ConsumerMemberAssignmentTopic{Topic: topic, Partitions: indexes})
	}
	return msg.AppendTo(nil)
}

func (a Assignment) toSarama() *sarama.ConsumerGroupMemberAssignment {
	return &sarama.ConsumerGroupMemberAssignment{Version: a.Version, Topics: a.Partitions.normalized(), UserData: bytes.Clone(a.UserData)}
}

// Member is a member of the group as its leader sees it.
type Member struct {
	ID string
	// Topics is sorted. It is empty if the member's metadata cannot be read.
	Topics []string

	// stableID is unique in the group, and outlives a static member's restart. These
	// ids sort as the Java client sorts members: static ones first, by instance id.
	stableID   string
	version    int16
	userData   []byte
	owned      Partitions
	generation int32
	rack       *string
}

// DecodeMembers reads the members of a join reply, sorted by id. It never
// fails, so that one member's bad metadata costs the others nothing.
func DecodeMembers(listed []kmsg.JoinGroupResponseMember) []Member {
	members := make([]Member, 0, len(listed))
	ids, stableIDs := map[string]bool{}, map[string]bool{}
	for _, l := range listed {
		if ids[l.MemberID] {
			continue
		}
		m := decodeSubscription(l.ProtocolMetadata)
		m.ID, m.stableID = l.MemberID, "1"+l.MemberID
		if l.InstanceID != nil && !stableIDs["0"+*l.InstanceID] {
			m.stableID = "0" + *l.InstanceID
		}
		ids[m.ID], stableIDs[m.stableID] = true, true
		members = append(members, m)
	}
	slices.SortFunc(members, func(a, b Member) int { return cmp.Compare(a.ID, b.ID) })
	return members
}

// decodeSubscription reads the highest version that the bytes hold. Each
// version only appends to the last, and some clients claim more than they write.
func decodeSubscription(data []byte) Member {
	if len(data) < 2 || data[0] >= 0x80 {
		return Member{generation: NoGeneration}
	}
	data = bytes.Clone(data)
	for version := min(binary.BigEndian.Uint16(data), subscriptionVersion); ; version-- {
		binary.BigEndian.PutUint16(data, version)
		var msg kmsg.ConsumerMemberMetadata
		if msg.ReadFrom(data) == nil {
			return memberOf(&msg)
		}
		if version == 0 {
			return Member{generation: NoGeneration}
		}
	}
}

func memberOf(msg *kmsg.ConsumerMemberMetadata) Member {
	// The leader asks for these topics, and a broker may refuse the whole request over one.
	topics := slices.DeleteFunc(msg.Topics, func(t string) bool { return !legalTopic(t) })
	slices.Sort(topics)
	owned := Partitions{}
	for _, t := range msg.OwnedPartitions {
		owned[t.Topic] = append(owned[t.Topic], t.Partitions...)
	}
	return Member{
		Topics: slices.Compact(topics), version: msg.Version, userData: msg.UserData,
		owned: owned.normalized(), generation: msg.Generation, rack: msg.Rack,
	}
}

func legalTopic(name string) bool {
	for _, c := range []byte(name) {
		if c <= ' ' || c > '~' {
			return false
		}
	}
	return name != "" && len(name) <= maxTopicLength
}

// Wants reports whether the member subscribes to the topic.
func (m *Member) Wants(topic string) bool {
	_, found := slices.BinarySearch(m.Topics, topic)
	return found
}

// ownedSince is the generation of the member's owned partitions. Before version
// 2 it is in the user data: bare from Java and sarama, as sticky data from franz-go.
func (m *Member) ownedSince() int32 {
	switch {
	case m.version >= 2:
		return m.generation
	case len(m.userData) == 4:
		return int32(binary.BigEndian.Uint32(m.userData)) //nolint:gosec // the same 32 bits
	default:
		_, generation := decodeSticky(m.userData)
		return generation
	}
}

func (m *Member) toSarama() sarama.ConsumerGroupMemberMetadata {
	meta := sarama.ConsumerGroupMemberMetadata{
		Version: m.version, Topics: slices.Clone(m.Topics), UserData: bytes.Clone(m.userData), GenerationID: m.generation,
	}
	if m.rack != nil {
		meta.RackID = new(*m.rack)
	}
	for topic, indexes := range m.owned.sorted() {
		meta.OwnedPartitions = append(meta.OwnedPartitions, &sarama.OwnedPartition{Topic: topic, Partitions: indexes})
	}
	return meta
}

// encodeSticky writes the sticky strategy's user data, which all clients share.
func encodeSticky(partitions Partitions, generation int32) []byte {
	msg := kmsg.StickyMemberMetadata{Generation: generation}
	for topic, indexes := range partitions.sorted() {
		msg.CurrentAssignment = append(msg.CurrentAssignment,
			kmsg.StickyMemberMetadataCurrentAssignment{Topic: topic, Partitions: indexes})
	}
	return msg.AppendTo(nil)
}

// decodeSticky treats data that it cannot read as no earlier assignment.
func decodeSticky(data []byte) (Partitions, int32) {
	var msg kmsg.StickyMemberMetadata
	if msg.ReadFrom(data) != nil {
		return nil, NoGeneration
	}
	partitions := Partitions{}
	for _, t := range msg.CurrentAssignment {
		partitions[t.Topic] = append(partitions[t.Topic], t.Partitions...)
	}
	return partitions.normalized(), msg.Generation
}
