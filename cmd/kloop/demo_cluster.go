package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

const (
	demoHeartbeat = 200 * time.Millisecond
	// burst is how many records each partition gets at a time.
	burst        = 8
	adminTimeout = 10 * time.Second
)

// demoCluster holds the demo's cluster, topic and producer.
type demoCluster struct {
	brokers []string
	place   string // describes the cluster in messages
	name    string // of the topic and of the group
	fake    *kfake.Cluster
	client  *kgo.Client
	created bool
	serial  int
}

// openDemoCluster creates a topic at brokers, or in an embedded cluster if there are none.
func openDemoCluster(ctx context.Context, brokers []string) (_ *demoCluster, err error) {
	s := &demoCluster{name: "kloop-demo-" + strings.ToLower(rand.Text()[:8])}
	defer func() {
		if err != nil {
			err = errors.Join(err, s.close())
		}
	}()
	for _, addr := range brokers {
		addr = strings.TrimSpace(addr)
		if scheme, rest, ok := strings.Cut(addr, "://"); ok && strings.EqualFold(scheme, "PLAINTEXT") {
			addr = rest
		}
		if strings.ContainsAny(addr, "/@") || addr == "" {
			return nil, usagef("--brokers takes host:port; the demo connects without TLS or SASL")
		}
		s.brokers = append(s.brokers, addr)
	}
	s.place = strings.Join(s.brokers, ",")
	if len(brokers) == 0 {
		interval := strconv.FormatInt(demoHeartbeat.Milliseconds(), 10)
		s.fake, err = kfake.NewCluster(kfake.BrokerConfigs(map[string]string{"group.consumer.heartbeat.interval.ms": interval}))
		if err != nil {
			return nil, fmt.Errorf("start the embedded cluster: %w", err)
		}
		s.brokers, s.place = s.fake.ListenAddrs(), "an embedded cluster"
	}
	s.client, err = kgo.NewClient(kgo.SeedBrokers(s.brokers...), kgo.ClientID("kloop-demo"), kgo.DisableClientMetrics(),
		kgo.RecordPartitioner(kgo.ManualPartitioner()), kgo.ProducerLinger(0), kgo.RecordDeliveryTimeout(stepTimeout),
		kgo.MetadataMinAge(100*time.Millisecond), kgo.UnknownTopicRetries(-1))
	if err == nil {
		err = s.createTopic(ctx)
	}
	if err != nil {
		return nil, fmt.Errorf("create a topic on %s: %w", s.place, err)
	}
	return s, nil
}

func (s *demoCluster) createTopic(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, adminTimeout)
	defer cancel()
	if err := s.client.Ping(ctx); err != nil {
		return err
	}
	req := kmsg.NewPtrCreateTopicsRequest()
	req.Topics = []kmsg.CreateTopicsRequestTopic{{Topic: s.name, NumPartitions: demoPartitions, ReplicationFactor: -1}}
	for {
		resp, err := req.RequestWith(ctx, s.client)
		if err != nil {
			return err
		}
		for _, topic := range resp.Topics {
			err = kerr.ErrorForCode(topic.ErrorCode)
		}
		// Before Kafka 2.4, -1 does not stand for the broker's default.
		if factor := &req.Topics[0].ReplicationFactor; *factor < 0 && errors.Is(err, kerr.InvalidReplicationFactor) {
			*factor = 1
			continue
		}
		s.created = err == nil
		return err
	}
}

// produce writes a burst to each partition and enters it in the ledger.
func (s *demoCluster) produce(ctx context.Context, l *ledger) error {
	records := make([]*kgo.Record, demoPartitions*burst)
	for i := range records {
		s.serial++
		records[i] = &kgo.Record{Topic: s.name, Partition: int32(i % demoPartitions), Value: fmt.Appendf(nil, "record %d", s.serial)}
	}
	if err := s.client.ProduceSync(ctx, records...).FirstErr(); err != nil {
		return fmt.Errorf("produce to %s: %w", s.name, err)
	}
	for _, r := range records {
		l.addProduced(r.Partition, r.Offset, r.Value)
	}
	return nil
}

// close leaves the cluster as it was found.
func (s *demoCluster) close() error {
	if s.fake != nil {
		defer s.fake.Close()
	}
	if s.client != nil {
		defer s.client.Close()
	}
	if !s.created {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), adminTimeout)
	defer cancel()
	// A leftover group expires by itself, so only a failure to delete the topic is reported.
	groups := kmsg.NewPtrDeleteGroupsRequest()
	groups.Groups = []string{s.name}
	_, _ = groups.RequestWith(ctx, s.client)

	topics := kmsg.NewPtrDeleteTopicsRequest()
	topics.TopicNames, topics.Topics = []string{s.name}, []kmsg.DeleteTopicsRequestTopic{{Topic: &s.name}}
	resp, err := topics.RequestWith(ctx, s.client)
	if err == nil && len(resp.Topics) > 0 {
		err = kerr.ErrorForCode(resp.Topics[0].ErrorCode)
	}
	if err != nil {
		return fmt.Errorf("topic %s was not deleted: %w", s.name, err)
	}
	return nil
}
