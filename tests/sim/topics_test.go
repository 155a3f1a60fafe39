package sim

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"io"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/tests/history"
)

var (
	topicNames = []string{"a", "b"}
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
)

// topics is what the simulation has written. Only the director changes it.
type topics struct {
	mu     sync.Mutex
	byName map[string]*topic
	byID   map[[16]byte]*topic
}

// topic is one life of a name.
type topic struct {
	name    string
	era     int
	deleted bool
	logs    []bounds
}

type bounds struct{ start, end int64 }

// resolve returns the name and era of a topic that a request names either way.
func (ts *topics) resolve(name string, id [16]byte) (string, int) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	t := ts.byID[id]
	if t == nil {
		t = ts.byName[name]
	}
	return t.name, t.era
}

// all returns the partitions that exist.
func (ts *topics) all() (all []history.Partition) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	for _, name := range topicNames {
		for i := range ts.byName[name].logs {
			all = append(all, history.Partition{Topic: name, Index: int32(i)})
		}
	}
	return all
}

func (ts *topics) bounds(p history.Partition) bounds {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	if logs := ts.byName[p.Topic].logs; int(p.Index) < len(logs) {
		return logs[p.Index]
	}
	return bounds{}
}

func (ts *topics) change(f func()) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	f()
}

func (w *world) createTopic(name string) {
	t := &topic{name: name, logs: make([]bounds, 1+w.dice.n(3))}
	if old := w.topics.byName[name]; old != nil {
		t.era = old.era + 1
	}
	// Under the lock, so that no member's request names the id before it is known.
	w.topics.change(func() {
		must(w.fake.CreateTopic(name, int32(len(t.logs)), nil))
		w.topics.byName[name], w.topics.byID[w.fake.TopicInfo(name).TopicID] = t, t
	})
	w.note("topic %s is made with %d partitions, era %d", name, len(t.logs), t.era)
}

// backlogValueBytes is the size of a value in a seed with a backlog.
const backlogValueBytes = 1500

// valueAt is a record's value: the topic's era, and then its offset again and again.
func (w *world) valueAt(era int, offset int64) []byte {
	return append([]byte{byte(era)}, bytes.Repeat([]byte{byte(offset)}, when(w.plan.Backlog, backlogValueBytes))...)
}

// produceBacklog puts every partition several fetches behind.
func (w *world) produceBacklog() {
	for _, p := range w.topics.all() {
		for range 4 + w.dice.n(4) {
			w.produce(p, 1+w.dice.n(2))
		}
	}
}

// produce appends one batch.
func (w *world) produce(p history.Partition, n int) {
	t := w.topics.byName[p.Topic]
	if t.deleted {
		return
	}
	now := time.Now().UnixMilli()
	batch := kmsg.RecordBatch{
		Magic: 2, LastOffsetDelta: int32(n - 1), NumRecords: int32(n), FirstTimestamp: now, MaxTimestamp: now,
		ProducerID: -1, ProducerEpoch: -1, FirstSequence: -1,
	}
	for i := range n {
		r := kmsg.Record{OffsetDelta: int32(i), Key: []byte{pick[byte](w.dice, 'x', 'y', 'z')}, Value: w.valueAt(t.era, t.logs[p.Index].end+int64(i))}
		r.Length = int32(len(r.AppendTo(nil)) - 1)
		batch.Records = r.AppendTo(batch.Records)
	}
	raw := batch.AppendTo(nil)
	binary.BigEndian.PutUint32(raw[8:], uint32(len(raw)-12))
	binary.BigEndian.PutUint32(raw[17:], crc32.Checksum(raw[21:], castagnoli))

	log := &t.logs[p.Index]
	w.log.Record(history.Event{Kind: history.Produced, Partition: p, Offset: log.end, End: log.end + int64(n), Era: t.era})
	w.topics.change(func() { log.end += int64(n) })
	resp := w.ask(w.fake.LeaderFor(p.Topic, p.Index), &kmsg.ProduceRequest{Version: 7, Acks: -1, Topics: []kmsg.ProduceRequestTopic{{
		Topic: p.Topic, Partitions: []kmsg.ProduceRequestTopicPartition{{Partition: p.Index, Records: raw}},
	}}})
	must(kerr.ErrorForCode(resp.(*kmsg.ProduceResponse).Topics[0].Partitions[0].ErrorCode))
}

func (w *world) addPartition() {
	t := w.topics.byName[pick(w.dice, topicNames...)]
	if t.deleted || len(t.logs) >= maxPartitions {
		return
	}
	w.fault("added partition", "%s/%d", t.name, len(t.logs))
	controller := int32(w.plan.Brokers - 1)
	resp := w.ask(controller, &kmsg.CreatePartitionsRequest{Version: 1, Topics: []kmsg.CreatePartitionsRequestTopic{{
		Topic: t.name, Count: int32(len(t.logs) + 1),
	}}})
	must(kerr.ErrorForCode(resp.(*kmsg.CreatePartitionsResponse).Topics[0].ErrorCode))
	w.topics.change(func() { t.logs = append(t.logs, bounds{}) })
}

// trim removes old records, after a burst that some reader is likely to miss. It
// leaves one, because kfake gives an emptied log's epochs an end offset of zero.
func (w *world) trim() {
	p := pick(w.dice, w.topics.all()...)
	t := w.topics.byName[p.Topic]
	if t.deleted {
		return
	}
	w.produce(p, 2+w.dice.n(4))
	log := &t.logs[p.Index]
	below := max(log.start, log.end-1-int64(w.dice.n(3)))
	w.fault("retention", "%v", p)
	w.log.Record(history.Event{Kind: history.Trimmed, Partition: p, Offset: below})
	w.topics.change(func() { log.start = below })
	must(w.fake.DeleteRecords(p.Topic, p.Index, below))
}

// deleteTopic deletes a topic, or makes a deleted one again.
func (w *world) deleteTopic() {
	t := w.topics.byName[pick(w.dice, topicNames...)]
	if !t.deleted {
		w.fault("deleted topic", "%s", t.name)
		for i := range maxPartitions {
			w.log.Record(history.Event{Kind: history.Deleted, Partition: history.Partition{Topic: t.name, Index: int32(i)}, Era: t.era + 1})
		}
		t.deleted = true
		must(w.fake.DeleteTopic(t.name))
		if w.dice.chance(0.5) {
			return
		}
	}
	w.createTopic(t.name)
}

// ask makes a request of a broker, over a connection that has no faults.
func (w *world) ask(node int32, req kmsg.Request) kmsg.Response {
	w.adminMu.Lock()
	defer w.adminMu.Unlock()
	s := w.admin[node]
	if s == nil {
		up, down, p := newStream(), newStream(), w.ports[w.brokers[node]]
		p.sockets <- &socket{stream: up, addr: p.addr, write: func(b []byte) bool { return down.send(frame{data: b}) }, close: up.abort}
		s = &socket{stream: down, write: func(b []byte) bool { return up.send(frame{data: b}) }}
		w.admin[node] = s
	}
	s.write(kmsg.NewRequestFormatter().AppendRequest(nil, req, 1))
	var size [4]byte
	_, err := io.ReadFull(s, size[:])
	must(err)
	body := make([]byte, binary.BigEndian.Uint32(size[:]))
	_, err = io.ReadFull(s, body)
	must(err)
	return decodeReply(req, body)
}

func codeName(code int16) string {
	if e := kerr.TypedErrorForCode(code); e != nil {
		return e.Message
	}
	return fmt.Sprint(code)
}
