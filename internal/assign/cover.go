package assign

import "github.com/twmb/franz-go/pkg/kmsg"

// Covers reports whether every partition in counts that some member wants is
// given to a member, or is still claimed by one, as between the rounds of a
// cooperative rebalance. An assignment that cannot be read may hold any of them.
func Covers(members []kmsg.DescribeGroupsResponseGroupMember, counts map[string]int32) bool {
	wanted, taken := map[string]bool{}, Partitions{}
	for _, described := range members {
		given, err := DecodeAssignment(described.MemberAssignment)
		if err != nil {
			return true
		}
		m := decodeSubscription(described.ProtocolMetadata)
		for _, topic := range m.Topics {
			wanted[topic] = true
		}
		for _, partitions := range []Partitions{given.Partitions, m.owned} {
			for topic, indexes := range partitions {
				taken[topic] = append(taken[topic], indexes...)
			}
		}
	}
	taken = taken.normalized()
	for topic, count := range counts {
		// The numbers are sorted and distinct, so if the last one is right, all are.
		if have := taken[topic]; wanted[topic] && count > 0 && (len(have) < int(count) || have[count-1] != count-1) {
			return false
		}
	}
	return true
}
