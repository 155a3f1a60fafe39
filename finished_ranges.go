package kloop

import "github.com/kloop/kloop/appthread"

// WithFinishedRanges says whether records that finish out of order are remembered
// across a handover or a crash. A commit's offset is always the first unfinished
// record. With this on, its metadata also lists what has finished beyond that, and a
// subscription that starts at the commit skips those records, with any reader. A
// graceful end then waits only for the handlers that are running.
//
// Other clients, and subscriptions with this off, deliver those records again.
// Metadata from [Consumer.CommitOffsets] is never replaced by ranges.
//
// It is on by default, except under [WithManualMarks] or WithAutoCommit(0). It has
// no effect without a group, or before Kafka 2.8.
func WithFinishedRanges(on bool) SubscribeOption {
	return SubscribeOption{func(c *appthread.SubscriptionConfig) { c.FinishedRanges = &on }}
}
