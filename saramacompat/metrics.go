package saramacompat

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"

	"github.com/rcrowley/go-metrics"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
)

// sarama's histograms keep a sample of this size, weighted to the last five minutes.
const (
	sampleSize  = 1028
	sampleDecay = 0.015
)

// registry feeds a config's MetricRegistry under the names that sarama uses.
type registry struct {
	parent  metrics.Registry // nil turns metrics off
	groupID string

	mu sync.Mutex
	// created holds the names that unregister removes. A metric that a sarama client
	// had already registered is shared, and stays.
	created map[string]bool
}

func newRegistry(parent metrics.Registry, groupID string) *registry {
	return &registry{parent: parent, groupID: groupID, created: map[string]bool{}}
}

func (r *registry) hooks() kloop.Hooks {
	if r.parent == nil || metrics.UseNilMetrics {
		return kloop.Hooks{}
	}
	return kloop.Hooks{OnRequest: r.onRequest}
}

func (r *registry) onRequest(req kloop.Request) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.countForBroker(req, "")
	if req.Broker >= 0 {
		r.countForBroker(req, "-for-broker-"+strconv.Itoa(int(req.Broker)))
	}
	for _, topic := range req.Topics {
		r.meter("consumer-fetch-rate-for-topic-" + strings.ReplaceAll(topic, ".", "_")).Mark(1)
	}
	for _, fetched := range req.Fetched {
		r.histogram("consumer-batch-size").Update(fetched.To - fetched.From)
		r.histogram("consumer-fetch-response-size").Update(int64(fetched.Bytes))
	}
	switch {
	case req.JoinsGroup:
		r.countAttempt("join", req.Err)
	case req.APIKey == kmsg.SyncGroup.Int16():
		r.countAttempt("sync", req.Err)
	}
}

// countForBroker updates the metrics that exist both in total and for each broker.
func (r *registry) countForBroker(req kloop.Request, suffix string) {
	r.meter("request-rate" + suffix).Mark(1)
	r.meter("protocol-requests-rate-" + strconv.Itoa(int(req.APIKey)) + suffix).Mark(1)
	if _, noReply := errors.AsType[*kloop.BrokerError](req.Err); !noReply {
		r.meter("response-rate" + suffix).Mark(1)
		r.histogram("request-latency-in-ms" + suffix).Update(req.Took.Milliseconds())
	}
	if req.APIKey == kmsg.Fetch.Int16() {
		bytes := 0
		for _, fetched := range req.Fetched {
			bytes += fetched.Bytes
		}
		r.meter("consumer-fetch-rate" + suffix).Mark(1)
		r.meter("incoming-byte-rate" + suffix).Mark(int64(bytes))
	}
}

func (r *registry) countAttempt(step string, err error) {
	total := register(r, fmt.Sprintf("consumer-group-%s-total-%s", step, r.groupID), metrics.NewCounter)
	failed := register(r, fmt.Sprintf("consumer-group-%s-failed-%s", step, r.groupID), metrics.NewCounter)
	total.Inc(1)
	if err != nil {
		failed.Inc(1)
	}
}

func (r *registry) meter(name string) metrics.Meter { return register(r, name, newMeter) }

func (r *registry) histogram(name string) metrics.Histogram {
	return register(r, name, func() metrics.Histogram {
		return metrics.NewHistogram(metrics.NewExpDecaySample(sampleSize, sampleDecay))
	})
}

// register returns the named metric, and creates it if need be. The result is not kept,
// since whoever shares the registry may unregister it. The caller holds r.mu.
func register[M any](r *registry, name string, create func() M) M {
	if metric, ok := r.parent.Get(name).(M); ok {
		return metric
	}
	r.created[name] = true
	return r.parent.GetOrRegister(name, create).(M)
}

// unregister removes the metrics, as sarama does at Close.
func (r *registry) unregister() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for name := range r.created {
		r.parent.Unregister(name)
	}
	clear(r.created)
}
