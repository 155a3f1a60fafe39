package membership

import (
	"bytes"
	"cmp"
	"maps"
	"slices"
)

// Partition names a partition as its protocol does: by TopicID under KIP-848
// and by Topic under classic. The other field is zero.
type Partition struct {
	Topic   string
	TopicID [16]byte
	Index   int32
}

// Set is a set of partitions.
type Set map[Partition]struct{}

// Sorted lists a set in order.
func (s Set) Sorted() []Partition {
	return slices.SortedFunc(maps.Keys(s), func(a, b Partition) int {
		return cmp.Or(cmp.Compare(a.Topic, b.Topic), bytes.Compare(a.TopicID[:], b.TopicID[:]), cmp.Compare(a.Index, b.Index))
	})
}

// addByID adds partitions from a KIP-848 reply, except for negative numbers.
func (s Set) addByID(topic [16]byte, indexes []int32) {
	for _, index := range indexes {
		if index >= 0 {
			s[Partition{TopicID: topic, Index: index}] = struct{}{}
		}
	}
}

func (s Set) subsetOf(whole Set) bool {
	for p := range s {
		if _, ok := whole[p]; !ok {
			return false
		}
	}
	return true
}

// inTopics returns the partitions of the given topics, which are sorted.
func (s Set) inTopics(topics []string) Set {
	kept := Set{}
	for p := range s {
		if _, found := slices.BinarySearch(topics, p.Topic); found {
			kept[p] = struct{}{}
		}
	}
	return kept
}

// ownership is what the group lets a member use, and what its driver is using.
type ownership struct {
	target Set // replaced, never changed
	held   Set
	// targetChanged is set until the driver has been told.
	targetChanged bool
}

// Target implements Member.
func (o *ownership) Target() Set { return o.target }

// Hold implements Member.
func (o *ownership) Hold(p Partition) { o.held[p] = struct{}{} }

func (o *ownership) setTarget(target Set) {
	if !maps.Equal(o.target, target) {
		o.target, o.targetChanged = target, true
	}
}

func (o *ownership) disown() {
	o.setTarget(nil)
	clear(o.held)
}

func (o *ownership) ownsAny() bool { return len(o.held) > 0 || len(o.target) > 0 }

// owned is what the member reports to the coordinator: the target, which the
// driver may start on at any moment, and all that is still being revoked.
func (o *ownership) owned() Set {
	owned := make(Set, len(o.target))
	maps.Copy(owned, o.target)
	maps.Copy(owned, o.held)
	return owned
}
