package kloop

// WithOffsetRefresh says whether stored offsets are kept from expiring. Kafka can
// delete an offset that has not been committed for a week, so kloop looks up those
// of quiet partitions and commits them again unchanged: at assignment, and then
// about once a minute. It stops for good once [Consumer.GroupMetadata] or
// [Consumer.Transact] has been called, since a producer then writes the offsets.
// Without auto-commit, those calls fail for a minute after a refresh that got no reply,
// which could still arrive and undo the producer's offsets.
//
// It is on by default, except under WithAutoCommit(0).
func WithOffsetRefresh(on bool) Option {
	return consumerOnly("WithOffsetRefresh", noOffsets, func(c *config) error {
		c.loop.OffsetRefresh = &on
		return nil
	})
}
