package notify

import (
	"slices"
	"time"

	"github.com/kloop/kloop/internal/kafka"
)

// Request mirrors the root package's type of that name.
type Request struct {
	APIKey     int16
	Broker     int32
	Took       time.Duration
	Err        error
	JoinsGroup bool
	Topics     []string
	Fetched    []Fetched
}

// Fetched mirrors the root package's type of that name.
type Fetched struct {
	kafka.TopicPartition
	From, To int64
	Bytes    int
}

// WantsRequests reports whether any hook observes requests.
func (n *Notifier) WantsRequests() bool {
	return slices.ContainsFunc(n.hooks, func(h Hooks) bool { return h.Request != nil })
}

// Request reports a request that has been answered or has failed.
func (n *Notifier) Request(r Request) {
	for _, h := range n.hooks {
		if f := h.Request; f != nil {
			n.hook(func() { f(r) })
		}
	}
}
