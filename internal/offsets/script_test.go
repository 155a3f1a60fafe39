package offsets

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/cockroachdb/datadriven"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/wire"
)

// TestScripts runs the files in testdata. Each command is followed by what the
// queue does. Run with -rewrite to record a change. The commands, for topic t:
//
//	done p=N offset=N [metadata=S]  the application has finished that far
//	ask p=N                         queue a commit
//	repair p=N                      queue one if an unanswered commit may undo the last
//	wait p=(N,...)                  a caller waits for a minute at most
//	hold p=N, unhold p=N            keep a partition out of requests, or let it in
//	abandon p=N                     the partition is lost
//	regain p=N                      it has been given up and assigned again
//	confirm epoch=N                 a heartbeat has been accepted
//	send                            make the request that is due
//	reply [error=NAME] [p=N]        answer it; "lost" is a failed connection
//	advance by=D                    let time pass
//	refresh p=N stored=N            a refresh looks the offset up and finds it
func TestScripts(t *testing.T) {
	datadriven.Walk(t, "testdata", func(t *testing.T, path string) {
		s := &script{now: time.Unix(1e9, 0), epoch: 1, entries: map[int]*Entry{}}
		s.refresher.Allowed = func(*Entry) bool { return true }
		datadriven.RunTest(t, path, s.run)
	})
}

type script struct {
	queue     Queue
	refresher Refresher
	entries   map[int]*Entry
	now       time.Time
	epoch     int
	inFlight  *Commit
	out       []string
}

var errorCodes = map[string]sarama.KError{
	"NOT_COORDINATOR": sarama.ErrNotCoordinatorForConsumer, "STALE_MEMBER_EPOCH": sarama.ErrStaleMemberEpoch,
	"COORDINATOR_LOAD_IN_PROGRESS": sarama.ErrOffsetsLoadInProgress, "OFFSET_METADATA_TOO_LARGE": sarama.ErrOffsetMetadataTooLarge,
}

func (s *script) printf(format string, args ...any) {
	s.out = append(s.out, fmt.Sprintf(format, args...))
}

func (s *script) entry(p int) *Entry {
	if s.entries[p] == nil {
		s.entries[p] = NewEntry(kafka.TopicPartition{Topic: "t", Partition: int32(p)}, kafka.TopicID{})
	}
	return s.entries[p]
}

func (s *script) run(t *testing.T, d *datadriven.TestData) string {
	s.out = nil
	var parts []int
	var entries []*Entry
	d.MaybeScanArgs(t, "p", &parts)
	for _, p := range parts {
		entries = append(entries, s.entry(p))
	}
	switch d.Cmd {
	case "done":
		entries[0].Done.Metadata = ""
		d.ScanArgs(t, "offset", &entries[0].Done.Offset)
		d.MaybeScanArgs(t, "metadata", &entries[0].Done.Metadata)
	case "ask":
		s.queue.Ask(entries[0])
	case "repair":
		s.queue.Repair(s.now, entries[0])
	case "wait":
		s.queue.Wait(entries, s.now.Add(time.Minute), func(err error) { s.printf("the caller gets: %v", err) })
	case "hold", "unhold":
		entries[0].Held = d.Cmd == "hold"
	case "abandon":
		s.queue.Abandon(entries[0], fault.ErrNotAssigned)
	case "regain":
		delete(s.entries, parts[0])
	case "confirm":
		d.ScanArgs(t, "epoch", &s.epoch)
		s.queue.Confirm()
	case "send":
		s.send()
	case "reply":
		var name string
		d.MaybeScanArgs(t, "error", &name)
		s.reply(name, parts)
	case "advance":
		var by time.Duration
		d.ScanArgs(t, "by", &by)
		s.now = s.now.Add(by)
	case "refresh":
		found := Found{}
		d.ScanArgs(t, "stored", &found.Offset)
		s.refresher.Want(entries[0])
		lookup, _ := s.refresher.TakeDue(s.now)
		s.refresher.Found(lookup, map[kafka.TopicPartition]Found{entries[0].TopicPartition: found})
	default:
		d.Fatalf(t, "unknown command %s", d.Cmd)
	}
	s.queue.Tick(s.now, nil)
	return strings.Join(s.out, "\n")
}

func (s *script) send() {
	stamp := Stamp{Group: "g", MemberID: "m", Epoch: int32(s.epoch)}
	s.inFlight = s.queue.Next(s.now, stamp)
	if s.inFlight == nil {
		s.inFlight = s.refresher.Next(s.now, stamp)
	}
	if s.inFlight == nil {
		s.printf("nothing is due")
		return
	}
	req := s.inFlight.Req.(*kmsg.OffsetCommitRequest)
	for _, p := range req.Topics[0].Partitions {
		s.printf("%s", strings.TrimSpace(fmt.Sprintf("commit t/%d=%d at epoch %d %s", p.Partition, p.Offset, req.Generation, *p.Metadata)))
	}
}

// reply gives the named error to the listed partitions, or to all.
func (s *script) reply(name string, parts []int) {
	topic := kmsg.OffsetCommitResponseTopic{Topic: "t"}
	for _, it := range s.inFlight.items {
		p := kmsg.OffsetCommitResponseTopicPartition{Partition: it.entry.Partition}
		if len(parts) == 0 || slices.Contains(parts, int(p.Partition)) {
			p.ErrorCode = int16(errorCodes[name])
		}
		topic.Partitions = append(topic.Partitions, p)
	}
	reply := wire.Reply{Resp: &kmsg.OffsetCommitResponse{Topics: []kmsg.OffsetCommitResponseTopic{topic}}}
	if name == "lost" {
		reply = wire.Reply{Err: &fault.Broker{Err: io.EOF}}
	}
	out := s.queue.Handle(s.now, s.inFlight, reply)
	for _, it := range s.inFlight.items {
		if it.entry.Pending() {
			s.printf("%v is still to be committed", it.entry.TopicPartition)
		}
	}
	if out.Rediscover {
		s.printf("find the coordinator again")
	}
	if out.Stale {
		s.printf("check the membership")
	}
	for _, e := range out.Refused {
		s.printf("tell the reader that %v was refused", e.TopicPartition)
	}
}
