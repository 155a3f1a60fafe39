package main

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/cluster/slowlink"
)

// job is a backlog to read.
type job struct {
	scenario
	t       *testing.T
	cluster *cluster.Cluster
	topic   string
	records int
}

// speed is in MB/s.
type speed struct{ fromRecord, fromFetch float64 }

// A reader calls handle for each record of the job's topic, until that returns false.
type reader func(j job, dial slowlink.DialFunc, handle func() (more bool))

func (j job) measure(read reader) speed {
	network := slowlink.New(j.cluster.Dial, j.link)
	defer network.Close()
	before := len(j.cluster.Requests())
	var first, last time.Time
	left := j.records
	read(j, network.Dial, func() bool {
		if first.IsZero() {
			first = time.Now()
		}
		time.Sleep(j.handler)
		last = time.Now()
		left--
		return left > 0
	})
	requests := j.cluster.Requests()[before:]
	firstFetch := requests[slices.IndexFunc(requests, func(r cluster.Request) bool { return r.Key() == kmsg.Fetch })]
	sent := firstFetch.At.Add(-j.link.RoundTrip / 2)
	megabytes := float64(j.records) * recordBytes / 1e6
	return speed{megabytes / last.Sub(first).Seconds(), megabytes / last.Sub(sent).Seconds()}
}

func readKloop(j job, dial slowlink.DialFunc, handle func() bool) {
	consumer, err := kloop.NewConsumer(j.cluster.Brokers(), kloop.WithDialer(dial))
	require.NoError(j.t, err)
	defer consumer.Close()
	from := map[kloop.TopicPartition]kloop.Position{}
	for partition := range j.partitions {
		from[kloop.TopicPartition{Topic: j.topic, Partition: partition}] = kloop.AtStart()
	}
	sub, err := consumer.Assign(j.cluster.Context(), from)
	require.NoError(j.t, err)
	for _, err := range sub.Records(j.cluster.Context()) {
		require.NoError(j.t, err)
		if !handle() {
			return
		}
	}
}

func readFranz(j job, dial slowlink.DialFunc, handle func() bool) {
	client, err := kgo.NewClient(kgo.SeedBrokers(j.cluster.Brokers()...), kgo.Dialer(dial), kgo.ConsumeTopics(j.topic))
	require.NoError(j.t, err)
	defer client.Close()
	for {
		fetches := client.PollFetches(j.cluster.Context())
		require.NoError(j.t, fetches.Err())
		for range fetches.RecordsAll() {
			if !handle() {
				return
			}
		}
	}
}
