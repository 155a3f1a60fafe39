package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"strconv"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/bench/internal/job"
)

const (
	adminTimeoutMillis = 60_000
	produceBytes       = 4 << 20
)

// topic is a workload on a broker.
type topic struct {
	*writer
	spec  job.Spec
	id    [16]byte
	admin *kgo.Client
	// leaders has the nodes, which get the partitions in turn.
	leaders []*kgo.Broker
	stop    func()
}

// newTopic makes an empty topic, which must be closed.
func newTopic(ctx context.Context, b broker, w workload) (_ *topic, err error) {
	t := &topic{writer: newWriter(w)}
	if t.spec, t.stop, err = b.open(ctx, w.tls); err != nil {
		return nil, err
	}
	t.spec.Topic = "kloop-bench-" + rand.Text()[:8]
	tls, err := t.spec.TLS()
	if err == nil {
		t.admin, err = kgo.NewClient(kgo.SeedBrokers(t.spec.Broker), kgo.DialTLSConfig(tls), kgo.DisableClientMetrics())
	}
	if err != nil {
		t.stop()
		return nil, err
	}
	if err := t.create(ctx); err != nil {
		t.close()
		return nil, fmt.Errorf("create a topic on %s: %w", t.spec.Broker, err)
	}
	return t, nil
}

func (t *topic) create(ctx context.Context) error {
	meta, err := (&kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{}}).RequestWith(ctx, t.admin)
	if err != nil {
		return err
	}
	count := max(t.brokers, 1)
	if len(meta.Brokers) < count {
		return fmt.Errorf("the cluster lists %d brokers, and %d are needed", len(meta.Brokers), count)
	}
	nodes := meta.Brokers[:count]
	for _, node := range nodes {
		t.leaders = append(t.leaders, t.admin.Broker(int(node.NodeID)))
	}
	t.spec.Broker = net.JoinHostPort(nodes[0].Host, strconv.Itoa(int(nodes[0].Port)))
	want := kmsg.CreateTopicsRequestTopic{Topic: t.spec.Topic, NumPartitions: -1, ReplicationFactor: -1}
	for p := range int32(t.partitions) {
		want.ReplicaAssignment = append(want.ReplicaAssignment,
			kmsg.CreateTopicsRequestTopicReplicaAssignment{Partition: p, Replicas: []int32{nodes[int(p)%count].NodeID}})
	}
	req := kmsg.CreateTopicsRequest{Topics: []kmsg.CreateTopicsRequestTopic{want}, TimeoutMillis: adminTimeoutMillis}
	resp, err := req.RequestWith(ctx, t.admin)
	if err != nil {
		return err
	}
	t.id = resp.Topics[0].TopicID
	return kerr.ErrorForCode(resp.Topics[0].ErrorCode)
}

func (t *topic) close() {
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	req := kmsg.DeleteTopicsRequest{
		TopicNames: []string{t.spec.Topic}, Topics: []kmsg.DeleteTopicsRequestTopic{{Topic: &t.spec.Topic}},
		TimeoutMillis: adminTimeoutMillis,
	}
	_, _ = req.RequestWith(ctx, t.admin) // a topic that is left behind harms no result
	t.admin.Close()
	t.stop()
}

// fill writes each records to every partition. They must be of one length.
func (t *topic) fill(ctx context.Context, each int) error {
	return t.fillFirst(ctx, t.partitions, each)
}

// fillFirst is fill for the first n partitions.
func (t *topic) fillFirst(ctx context.Context, n, each int) error {
	end := t.next[0] + int64(each)
	for t.next[0] < end {
		err := t.writeFirst(ctx, n, func(p int) ([]byte, error) { return t.batch(p, int(end-t.next[p])) })
		if err != nil {
			return err
		}
	}
	return nil
}

// writeOne writes one record to a partition.
func (t *topic) writeOne(ctx context.Context, partition int) error {
	batch, err := t.batch(partition, 1)
	if err != nil {
		return err
	}
	return t.write(ctx, map[int32][]byte{int32(partition): batch})
}

// writeFirst writes one batch to each of the first n partitions.
func (t *topic) writeFirst(ctx context.Context, n int, batch func(partition int) ([]byte, error)) error {
	batches, size := map[int32][]byte{}, 0
	for p := range n {
		b, err := batch(p)
		if err != nil {
			return err
		}
		if batches[int32(p)], size = b, size+len(b); size >= produceBytes || p == n-1 {
			if err := t.write(ctx, batches); err != nil {
				return err
			}
			size = 0
		}
	}
	return nil
}

// write empties batches into their partitions. It waits for new ones to have a leader.
func (t *topic) write(ctx context.Context, batches map[int32][]byte) error {
	for node := range t.leaders {
		if err := t.writeTo(ctx, node, batches); err != nil {
			return err
		}
	}
	return nil
}

// writeTo is write for the partitions of one node.
func (t *topic) writeTo(ctx context.Context, node int, batches map[int32][]byte) error {
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(50 * time.Millisecond) {
		to := kmsg.ProduceRequestTopic{Topic: t.spec.Topic, TopicID: t.id}
		for p, b := range batches {
			if int(p)%len(t.leaders) == node {
				to.Partitions = append(to.Partitions, kmsg.ProduceRequestTopicPartition{Partition: p, Records: b})
			}
		}
		if len(to.Partitions) == 0 {
			return nil
		}
		req := kmsg.ProduceRequest{Acks: -1, TimeoutMillis: adminTimeoutMillis, Topics: []kmsg.ProduceRequestTopic{to}}
		resp, err := req.RequestWith(ctx, t.leaders[node])
		if err != nil {
			return fmt.Errorf("produce: %w", err)
		}
		failed := len(to.Partitions)
		for _, p := range resp.Topics[0].Partitions {
			if err := kerr.ErrorForCode(p.ErrorCode); err == nil {
				delete(batches, p.Partition)
				failed--
			} else if !kerr.IsRetriable(err) || time.Now().After(deadline) {
				return fmt.Errorf("produce to partition %d: %w", p.Partition, err)
			}
		}
		if failed == 0 {
			return nil
		}
	}
}

// empty deletes every record of the partitions from first on, which must be on one node.
func (t *topic) empty(ctx context.Context, first int) error {
	from := kmsg.DeleteRecordsRequestTopic{Topic: t.spec.Topic}
	for p := first; p < t.partitions; p++ {
		from.Partitions = append(from.Partitions, kmsg.DeleteRecordsRequestTopicPartition{Partition: int32(p), Offset: t.next[p]})
	}
	req := kmsg.DeleteRecordsRequest{Topics: []kmsg.DeleteRecordsRequestTopic{from}, TimeoutMillis: adminTimeoutMillis}
	resp, err := req.RequestWith(ctx, t.leaders[first%len(t.leaders)])
	if err != nil {
		return err
	}
	for _, p := range resp.Topics[0].Partitions {
		if err := kerr.ErrorForCode(p.ErrorCode); err != nil {
			return fmt.Errorf("delete records: %w", err)
		}
	}
	return nil
}

// setHeartbeat sets a KIP-848 group's interval on real Kafka.
func (t *topic) setHeartbeat(ctx context.Context, group string, interval time.Duration) error {
	req := kmsg.IncrementalAlterConfigsRequest{Resources: []kmsg.IncrementalAlterConfigsRequestResource{{
		ResourceType: kmsg.ConfigResourceTypeGroupConfig, ResourceName: group,
		Configs: []kmsg.IncrementalAlterConfigsRequestResourceConfig{{
			Name: "consumer.heartbeat.interval.ms", Value: kmsg.StringPtr(strconv.FormatInt(interval.Milliseconds(), 10)),
		}},
	}}}
	resp, err := req.RequestWith(ctx, t.leaders[0])
	if err != nil {
		return err
	}
	return kerr.ErrorForCode(resp.Resources[0].ErrorCode)
}

// job returns the orders to read what the topic holds, as a new group.
func (t *topic) job(mode job.Mode) job.Spec {
	spec := t.spec
	spec.Mode, spec.Group, spec.Counts = mode, "kloop-bench-"+rand.Text()[:8], t.counts()
	spec.PartitionBytes = job.NearPartitionBytes
	return spec
}

// verify checks what a client read against what was written.
func (t *topic) verify(res job.Result, deep bool) error {
	if len(res.Passes) == 0 {
		return errors.New("it read nothing")
	}
	want := t.tally(deep)
	for _, got := range res.Passes {
		if got != want {
			return fmt.Errorf("it read %d records with checksum %016x, but %d with %016x were written", got.Records, got.Sum, want.Records, want.Sum)
		}
	}
	return nil
}
