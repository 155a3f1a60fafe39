package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
)

// retryTimeout bounds the retries of one request, such as to a partition with no leader.
const retryTimeout = 5 * time.Second

// The timestamps by which ListOffsets names the two ends of a partition.
const (
	logEnd   = -1
	logStart = -2
)

var errNotInReply = errors.New("the broker's reply left it out")

// admin asks a cluster about groups and offsets. It joins no group.
type admin struct {
	client        *kgo.Client
	consumer      *kloop.Consumer // reads the records that give the lag in time
	versions      *kmsg.ApiVersionsResponse
	readCommitted bool
}

// withAdmin connects, calls use, and disconnects.
func withAdmin(ctx context.Context, c *connection, use func(*admin) error) error {
	const firstRecordBytes = 64 << 10 // the consumer reads one record of each partition
	consumer, err := kloop.NewConsumer(c.brokers, append(slices.Clone(c.options),
		kloop.WithLogger(slog.New(slog.DiscardHandler)), kloop.WithOffsetReset(kloop.ResetEarliest),
		kloop.WithFetchBytes(firstRecordBytes, 8<<20), kloop.WithFetchWait(50*time.Millisecond, 1))...)
	if err != nil {
		return err
	}
	defer consumer.Close()
	// The consumer connects first, because its errors say what is wrong with an
	// address, TLS or a login. Whether the topic exists does not matter.
	_, err = consumer.Partitions(ctx, "__consumer_offsets")
	if _, answered := errors.AsType[*kloop.TopicError](err); err != nil && !answered {
		return err
	}

	a, err := newAdmin(ctx, c)
	if err != nil {
		return err
	}
	defer a.client.Close()
	a.consumer = consumer
	return use(a)
}

// newAdmin returns an admin without a consumer. The caller closes its client.
func newAdmin(ctx context.Context, c *connection) (*admin, error) {
	client, err := c.adminClient()
	if err != nil {
		return nil, err
	}
	request := kmsg.NewPtrApiVersionsRequest()
	request.ClientSoftwareName, request.ClientSoftwareVersion = "kloop", "1"
	versions, err := request.RequestWith(ctx, client)
	if err != nil {
		client.Close()
		return nil, err
	}
	return &admin{client: client, versions: versions, readCommitted: orZero(c.settings.ReadCommitted)}, nil
}

func (a *admin) supports(key kmsg.Key) bool {
	return slices.ContainsFunc(a.versions.ApiKeys, func(k kmsg.ApiVersionsResponseApiKey) bool { return k.ApiKey == key.Int16() })
}

// topic is what metadata says of a topic.
type topic struct {
	id         [16]byte
	partitions []kloop.TopicPartition // in order
	err        error
}

func (a *admin) topics(ctx context.Context, names []string) (map[string]topic, error) {
	topics := map[string]topic{}
	if len(names) == 0 { // an empty request would mean every topic
		return topics, nil
	}
	req := kmsg.NewPtrMetadataRequest()
	req.AllowAutoTopicCreation = false
	for _, name := range names {
		req.Topics = append(req.Topics, kmsg.MetadataRequestTopic{Topic: &name})
		topics[name] = topic{err: fmt.Errorf("topic %s: %w", name, errNotInReply)}
	}
	resp, err := req.RequestWith(ctx, a.client)
	if err != nil {
		return nil, fmt.Errorf("look up topics: %w", err)
	}
	for _, t := range resp.Topics {
		name, found := orZero(t.Topic), topic{id: t.TopicID}
		switch err := kerr.ErrorForCode(t.ErrorCode); {
		case errors.Is(err, kerr.UnknownTopicOrPartition):
			found.err = fmt.Errorf("topic %s does not exist", name)
		case err != nil:
			found.err = fmt.Errorf("topic %s: %w", name, err)
		}
		for _, p := range t.Partitions {
			found.partitions = append(found.partitions, kloop.TopicPartition{Topic: name, Partition: p.Partition})
		}
		slices.SortFunc(found.partitions, comparePartitions)
		topics[name] = found
	}
	return topics, nil
}

// topicName returns "" if it cannot find the topic.
func (a *admin) topicName(ctx context.Context, id [16]byte) string {
	resp, err := (&kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{{TopicID: id}}}).RequestWith(ctx, a.client)
	if err != nil || len(resp.Topics) == 0 {
		return ""
	}
	return orZero(resp.Topics[0].Topic)
}

// offsets holds an offset for each of some partitions.
type offsets map[kloop.TopicPartition]int64

// get returns nil if the partition has no offset.
func (o offsets) get(tp kloop.TopicPartition) *int64 {
	if offset, ok := o[tp]; ok {
		return &offset
	}
	return nil
}

// failures holds an error for each partition that had one.
type failures map[kloop.TopicPartition]error

// failAll starts each partition as failed, so that one that a reply leaves out is noticed.
func failAll(tps []kloop.TopicPartition, err error) failures {
	failed := failures{}
	for _, tp := range tps {
		failed[tp] = err
	}
	return failed
}

// record sets or clears a partition's error from a reply's error code.
func (f failures) record(tp kloop.TopicPartition, code int16) {
	if code == 0 {
		delete(f, tp)
	} else {
		f[tp] = kerr.ErrorForCode(code)
	}
}

// join returns one line for each cause, with the partitions that it struck, or nil.
func (f failures) join() error {
	byCause := map[string][]kloop.TopicPartition{}
	for _, tp := range slices.SortedFunc(maps.Keys(f), comparePartitions) {
		byCause[f[tp].Error()] = append(byCause[f[tp].Error()], tp)
	}
	var lines []error
	for _, cause := range slices.Sorted(maps.Keys(byCause)) {
		lines = append(lines, fmt.Errorf("%v: %s", byCause[cause], cause))
	}
	return errors.Join(lines...)
}

// listOffsets looks up a time in milliseconds, logStart or logEnd. A time after
// a partition's last record gives -1. One broker's failure does not hide the others' answers.
func (a *admin) listOffsets(ctx context.Context, tps []kloop.TopicPartition, timestamp int64) (offsets, failures) {
	found, failed := offsets{}, failAll(tps, errNotInReply)
	if len(tps) == 0 {
		return found, failed
	}
	req := kmsg.NewPtrListOffsetsRequest()
	if a.readCommitted {
		req.IsolationLevel = 1
	}
	for name, numbers := range byTopic(tps) {
		t := kmsg.ListOffsetsRequestTopic{Topic: name}
		for _, number := range numbers {
			p := kmsg.NewListOffsetsRequestTopicPartition()
			p.Partition, p.Timestamp = number, timestamp
			t.Partitions = append(t.Partitions, p)
		}
		req.Topics = append(req.Topics, t)
	}
	for _, shard := range a.client.RequestSharded(ctx, req) {
		resp, answered := shard.Resp.(*kmsg.ListOffsetsResponse)
		if !answered {
			for _, t := range shard.Req.(*kmsg.ListOffsetsRequest).Topics {
				for _, p := range t.Partitions {
					failed[kloop.TopicPartition{Topic: t.Topic, Partition: p.Partition}] = cmp.Or(shard.Err, errNotInReply)
				}
			}
			continue
		}
		for _, t := range resp.Topics {
			for _, p := range t.Partitions {
				tp := kloop.TopicPartition{Topic: t.Topic, Partition: p.Partition}
				failed.record(tp, p.ErrorCode)
				if p.ErrorCode == 0 {
					found[tp] = p.Offset
				}
			}
		}
	}
	return found, failed
}

// logBounds looks up where the partitions start and end.
func (a *admin) logBounds(ctx context.Context, tps []kloop.TopicPartition) (starts, ends offsets, failed failures) {
	starts, failed = a.listOffsets(ctx, tps, logStart)
	ends, endFailed := a.listOffsets(ctx, slices.Collect(maps.Keys(starts)), logEnd)
	maps.Copy(failed, endFailed)
	return starts, ends, failed
}

func byTopic(tps []kloop.TopicPartition) map[string][]int32 {
	numbers := map[string][]int32{}
	for _, tp := range tps {
		numbers[tp.Topic] = append(numbers[tp.Topic], tp.Partition)
	}
	return numbers
}

func comparePartitions(a, b kloop.TopicPartition) int {
	return cmp.Or(cmp.Compare(a.Topic, b.Topic), cmp.Compare(a.Partition, b.Partition))
}

func orZero[T any](p *T) (value T) {
	if p != nil {
		value = *p
	}
	return value
}
