package shareloop

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/appthread"
	"github.com/kloop/kloop/internal/batch"
	"github.com/kloop/kloop/internal/buffer"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/share"
	"github.com/kloop/kloop/internal/wire"
)

const (
	// Records are copied out if they are less than one part in sparse of the memory
	// that they would keep alive. A broker sends a whole batch for one record.
	sparse = 4
	// maxPresized bounds the room that is made for records on the word of a reply.
	maxPresized = 1 << 14
)

var errMissing = fmt.Errorf("%w: the reply lacks records that it acquired", fault.ErrCorrupt)

// acquisitions is shared by the process, so that no consumer takes another's
// record for its own.
var acquisitions atomic.Int64

// delivery is the records of one acquisition.
type delivery struct {
	acquisition share.Acquisition
	records     []appthread.Record
	bytes       int
	// deliveries is the highest count among the records.
	deliveries int
}

// decoder turns one broker's replies into what the loop needs. It runs on that
// connection's goroutine, since only decoding shows which offsets have no record.
type decoder struct{ scratch batch.Scratch }

func (d *decoder) decode(req *share.Request, raw wire.Reply) (share.Reply, []delivery) {
	defer raw.Buf.Release()
	if raw.Err != nil {
		return share.Reply{Err: raw.Err}, nil
	}
	if resp, ok := raw.Resp.(*kmsg.ShareAcknowledgeResponse); ok {
		return ackReply(resp), nil
	}
	resp := kmsg.ShareFetchResponse{Version: raw.Version}
	if err := resp.ReadFrom(raw.Body); err != nil {
		return share.Reply{Err: &fault.Broker{Addr: req.Addr, Err: fmt.Errorf("malformed ShareFetch reply: %w", err)}}, nil
	}

	reply := share.Reply{Err: fault.Code(resp.ErrorCode, resp.ErrorMessage), LockTime: millis(resp.AcquisitionLockTimeoutMillis)}
	var deliveries []delivery
	for _, topic := range resp.Topics {
		for i := range topic.Partitions {
			from := &topic.Partitions[i]
			part := share.PartitionReply{
				PartitionID: share.PartitionID{TopicID: topic.TopicID, Index: from.Partition},
				Err:         fault.Code(from.ErrorCode, from.ErrorMessage),
				AckErr:      fault.Code(from.AcknowledgeErrorCode, from.AcknowledgeErrorMessage),
			}
			if !inOrder(from.AcquiredRecords) {
				part.Err = errors.New("the reply's acquired offsets overlap or are out of range")
			} else if len(from.AcquiredRecords) > 0 {
				deliveries = append(deliveries, d.records(req.Names[topic.TopicID], from, raw.Buf, &part))
			}
			reply.Partitions = append(reply.Partitions, part)
		}
	}
	return reply, deliveries
}

func millis(ms int32) time.Duration { return time.Duration(ms) * time.Millisecond }

func ackReply(resp *kmsg.ShareAcknowledgeResponse) share.Reply {
	reply := share.Reply{Err: fault.Code(resp.ErrorCode, resp.ErrorMessage), LockTime: millis(resp.AcquisitionLockTimeoutMillis)}
	for _, topic := range resp.Topics {
		for _, p := range topic.Partitions {
			reply.Partitions = append(reply.Partitions, share.PartitionReply{
				PartitionID: share.PartitionID{TopicID: topic.TopicID, Index: p.Partition},
				AckErr:      fault.Code(p.ErrorCode, p.ErrorMessage),
			})
		}
	}
	return reply
}

type acquired = kmsg.ShareFetchResponseTopicPartitionAcquiredRecord

// inOrder sorts acquired ranges, and reports whether they are sound.
func inOrder(ranges []acquired) bool {
	slices.SortFunc(ranges, func(a, b acquired) int { return cmp.Compare(a.FirstOffset, b.FirstOffset) })
	next := int64(0)
	for _, r := range ranges {
		if r.FirstOffset < next || r.LastOffset < r.FirstOffset || r.LastOffset == math.MaxInt64 {
			return false
		}
		next = r.LastOffset + 1
	}
	return true
}

// records decodes the acquired records of a partition, and fills in part with
// what each acquired offset holds.
func (d *decoder) records(topic string, from *kmsg.ShareFetchResponseTopicPartition, buf *buffer.Buf, part *share.PartitionReply) delivery {
	part.Acquisition = share.Acquisition(acquisitions.Add(1))
	ranges := from.AcquiredRecords
	var room int64
	for _, r := range ranges {
		room += min(r.LastOffset-r.FirstOffset+1, maxPresized)
	}
	out := delivery{acquisition: part.Acquisition, records: newRecords(int(min(room, maxPresized, int64(len(from.Records)))))}

	var (
		batches batch.Decoder
		rec     appthread.Record
		err     error
	)
	rec.Topic, rec.Partition = topic, from.Partition
	backing := len(from.Records)
	batches.Init(from.Records, buf, nil)
	for len(ranges) > 0 {
		var opened bool
		opened, err = batches.NextBatch(&d.scratch, ranges[0].FirstOffset)
		if !opened {
			break
		}
		backing += batches.Inflated()
		for len(ranges) > 0 && batches.Next(&d.scratch, &rec.Record) {
			for len(ranges) > 0 && ranges[0].LastOffset < rec.Offset {
				ranges = ranges[1:]
			}
			if len(ranges) > 0 && ranges[0].FirstOffset <= rec.Offset {
				out.add(&rec, ranges[0])
				if ranges[0].LastOffset == rec.Offset {
					ranges = ranges[1:]
				}
			}
		}
	}

	// Every record below this offset has been seen.
	readTo := batches.Passed()
	if len(ranges) == 0 {
		readTo = rec.Offset
	}
	part.Ranges = contents(from.AcquiredRecords, out.records, readTo)
	if part.Ranges[len(part.Ranges)-1].Content == share.Unreadable {
		part.DecodeErr = cmp.Or(err, errMissing)
	}
	if out.bytes < backing/sparse {
		for i := range out.records {
			out.records[i] = out.records[i].Clone()
		}
	}
	return out
}

func (d *delivery) add(rec *appthread.Record, in acquired) {
	deliveries := max(int(in.DeliveryCount), 1)
	rec.Receipt = appthread.ShareReceipt(int64(d.acquisition), deliveries)
	d.records = append(d.records, *rec)
	d.bytes += len(rec.Key) + len(rec.Value)
	for _, h := range rec.Headers {
		d.bytes += len(h.Key) + len(h.Value)
	}
	d.deliveries = max(d.deliveries, deliveries)
}

// contents divides the acquired offsets by what they hold. One without a record
// is empty if it lies below readTo.
func contents(ranges []acquired, recs []appthread.Record, readTo int64) (out []share.Range) {
	add := func(first, last int64, content share.Content) {
		switch n := len(out) - 1; {
		case first > last:
		case n >= 0 && out[n].Content == content && out[n].Last+1 == first:
			out[n].Last = last
		default:
			out = append(out, share.Range{First: first, Last: last, Content: content})
		}
	}
	for _, r := range ranges {
		next := r.FirstOffset
		for ; len(recs) > 0 && recs[0].Offset <= r.LastOffset; recs = recs[1:] {
			offset := recs[0].Offset
			add(next, offset-1, share.Empty)
			add(offset, offset, share.Records)
			next = offset + 1
		}
		add(next, min(r.LastOffset, readTo-1), share.Empty)
		add(max(next, readTo), r.LastOffset, share.Unreadable)
	}
	return out
}
