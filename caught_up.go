package kloop

// CaughtUp returns a channel that is closed once every partition of the subscription is
// done up to the end that it had at the start. Reading goes on, and the channel stays
// closed. It suits the readiness probe of a service that fills a cache.
//
// In a group it covers the member's share, once the assignment has settled. A topic that
// does not exist, or a subscription that ends early, never catches up: wait with a select.
//
// A partition's end is looked up when it is assigned, under [Consumer.AssignTopic] or
// once CaughtUp has been called. Otherwise it is the end at the partition's first fetch.
func (s *Subscription) CaughtUp() <-chan struct{} {
	if s == nil || s.sub == nil {
		return nil
	}
	return s.sub.CaughtUp()
}
