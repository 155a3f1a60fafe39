package appthread

import "github.com/kloop/kloop/internal/kafka"

// TopicID returns the id of the topic that the record was read from. It is zero for
// a record that has no lease.
func (r *Receipt) TopicID() kafka.TopicID {
	if r.lease == nil {
		return kafka.TopicID{}
	}
	return r.lease.TopicID
}
