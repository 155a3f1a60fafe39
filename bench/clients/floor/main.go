// Command floor is the least that a consumer can do. On one goroutine, with no
// group, it fetches into a reused buffer, checks CRCs, decompresses into another
// and walks the records. It trusts the broker, and reads only what the benchmark
// writes.
package main

import (
	"context"
	"crypto/tls"
	"encoding/binary"
	"io"
	"net"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/bench/internal/job"
)

// replyHeader is a correlation id and an empty list of tags.
const replyHeader = 5

// The buffers outlive a pass.
var (
	reply   []byte
	batches walker
)

// fetchBytes keeps the reused buffer small enough for the processor's cache.
const fetchBytes = 8 << 20

func main() { job.Main(read) }

func read(ctx context.Context, spec job.Spec, m *job.Meter) error {
	conn, err := dial(spec)
	if err != nil {
		return err
	}
	defer conn.Close()
	m.Begin()
	next := make([]int64, len(spec.Counts))
	for {
		req := request(spec, next)
		if req == nil {
			<-ctx.Done()
			return nil
		}
		resp, err := fetch(conn, req)
		if err != nil {
			return err
		}
		for _, topic := range resp.Topics {
			for _, p := range topic.Partitions {
				if err := kerr.ErrorForCode(p.ErrorCode); err != nil {
					return err
				}
				if err := batches.walk(p.RecordBatches, p.Partition, &next[p.Partition], m); err != nil {
					return err
				}
			}
		}
	}
}

func dial(spec job.Spec) (net.Conn, error) {
	cfg, err := spec.TLS()
	switch {
	case err != nil:
		return nil, err
	case cfg != nil:
		return tls.Dial("tcp", spec.Broker, cfg)
	}
	return net.Dial("tcp", spec.Broker)
}

// request asks for the partitions that have records left, or is nil if none has.
func request(spec job.Spec, next []int64) *kmsg.FetchRequest {
	topic := kmsg.FetchRequestTopic{Topic: spec.Topic}
	for i, offset := range next {
		if offset < spec.Counts[i] {
			p := kmsg.NewFetchRequestTopicPartition()
			p.Partition, p.FetchOffset, p.PartitionMaxBytes = int32(i), offset, job.NearPartitionBytes
			topic.Partitions = append(topic.Partitions, p)
		}
	}
	if len(topic.Partitions) == 0 {
		return nil
	}
	req := kmsg.NewPtrFetchRequest()
	req.Version, req.Topics = 12, []kmsg.FetchRequestTopic{topic}
	req.MinBytes, req.MaxBytes, req.MaxWaitMillis = 1, fetchBytes, int32(job.FetchWait.Milliseconds())
	return req
}

func fetch(conn net.Conn, req *kmsg.FetchRequest) (*kmsg.FetchResponse, error) {
	if _, err := conn.Write(kmsg.NewRequestFormatter().AppendRequest(nil, req, 1)); err != nil {
		return nil, err
	}
	var prefix [4]byte
	if _, err := io.ReadFull(conn, prefix[:]); err != nil {
		return nil, err
	}
	size := int(binary.BigEndian.Uint32(prefix[:]))
	reply = slices.Grow(reply[:0], size)[:size]
	if _, err := io.ReadFull(conn, reply); err != nil {
		return nil, err
	}
	resp := &kmsg.FetchResponse{Version: req.Version}
	if err := resp.UnsafeReadFrom(reply[replyHeader:]); err != nil {
		return nil, err
	}
	return resp, kerr.ErrorForCode(resp.ErrorCode)
}
