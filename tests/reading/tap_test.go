package reading

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"maps"
	"net"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
)

// maxRequests turns a hot loop, which would stop virtual time, into a failure.
const maxRequests = 20_000

type dialFunc = func(ctx context.Context, network, addr string) (net.Conn, error)

// tap reads one consumer's traffic, and lets a test rewrite the replies of any
// cluster. In every test it checks that no fetch names a negative offset.
type tap struct {
	t    *testing.T
	next dialFunc

	mu       sync.Mutex
	requests int
	edits    []*edit
	names    map[[16]byte]string
	sessions map[string]map[kloop.TopicPartition]int64 // by broker
	log      []*fetch
}

// fetch is a Fetch request as its broker understands it.
type fetch struct {
	at     time.Time
	broker string
	req    *kmsg.FetchRequest
	// from has every partition in the session, named in this request or not.
	from map[kloop.TopicPartition]int64

	// These are set by the reply, after any edit.
	answered time.Time
	codes    map[kloop.TopicPartition]int16
	bytes    int
}

type exchange struct {
	req   kmsg.Request
	fetch *fetch
}

type edit struct {
	key   int16
	apply func(exchange, kmsg.Response)
}

type fetchedPartition = kmsg.FetchResponseTopicPartition

func newTap(t *testing.T, next dialFunc) *tap {
	return &tap{t: t, next: next, names: map[[16]byte]string{}, sessions: map[string]map[kloop.TopicPartition]int64{}}
}

// rewrite edits each reply of one type until stop is called. Edits run one at a
// time, and must not call the tap.
func rewrite[R kmsg.Response](t *tap, apply func(R)) (stop func()) {
	var kind R
	return t.addEdit(kind.Key(), func(_ exchange, resp kmsg.Response) {
		if typed, ok := resp.(R); ok {
			apply(typed)
		}
	})
}

// rewriteFetched edits each partition of each Fetch reply until stop is called.
func (t *tap) rewriteFetched(apply func(*fetch, kloop.TopicPartition, *fetchedPartition)) (stop func()) {
	return t.addEdit(kmsg.Fetch.Int16(), func(x exchange, resp kmsg.Response) {
		t.eachFetched(resp, func(tp kloop.TopicPartition, p *fetchedPartition) { apply(x.fetch, tp, p) })
	})
}

func (t *tap) addEdit(key int16, apply func(exchange, kmsg.Response)) (stop func()) {
	added := &edit{key, apply}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.edits = append(t.edits, added)
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.edits = slices.DeleteFunc(t.edits, func(e *edit) bool { return e == added })
	}
}

// fetches returns the fetches so far, in the order of sending.
func (t *tap) fetches() []fetch {
	t.mu.Lock()
	defer t.mu.Unlock()
	list := make([]fetch, len(t.log))
	for i, f := range t.log {
		list[i] = *f
	}
	return list
}

// asked returns the offset of each fetch so far that covered a partition.
func (t *tap) asked(tp kloop.TopicPartition) (list []int64) {
	for _, f := range t.fetches() {
		if offset, ok := f.from[tp]; ok {
			list = append(list, offset)
		}
	}
	return list
}

func (t *tap) dial(ctx context.Context, network, addr string) (net.Conn, error) {
	conn, err := t.next(ctx, network, addr)
	if err != nil {
		return nil, err
	}
	return &tappedConn{Conn: conn, tap: t, broker: addr, open: map[int32]exchange{}}, nil
}

type tappedConn struct {
	net.Conn
	tap             *tap
	broker          string
	written, unread []byte
	open            map[int32]exchange // by correlation id, under tap.mu
}

func (c *tappedConn) Write(p []byte) (int, error) {
	c.written = append(c.written, p...)
	for len(c.written) >= 4 {
		end := 4 + int(binary.BigEndian.Uint32(c.written))
		if len(c.written) < end {
			break
		}
		if err := c.noteRequest(c.written[4:end]); err != nil {
			return 0, err
		}
		c.written = c.written[end:]
	}
	return c.Conn.Write(p)
}

func (c *tappedConn) Read(p []byte) (int, error) {
	if len(c.unread) == 0 {
		var size [4]byte
		if _, err := io.ReadFull(c.Conn, size[:]); err != nil {
			return 0, err
		}
		frame := make([]byte, binary.BigEndian.Uint32(size[:]))
		if _, err := io.ReadFull(c.Conn, frame); err != nil {
			return 0, err
		}
		c.unread = kbin.AppendBytes(nil, c.passReply(frame))
	}
	n := copy(p, c.unread)
	c.unread = c.unread[n:]
	return n, nil
}

func (c *tappedConn) noteRequest(frame []byte) error {
	r := kbin.Reader{Src: frame}
	x := exchange{req: kmsg.RequestForKey(r.Int16())}
	x.req.SetVersion(r.Int16())
	id := r.Int32()
	r.NullableString() // the client id
	if x.req.IsFlexible() {
		kmsg.SkipTags(&r)
	}
	if err := x.req.ReadFrom(r.Src); err != nil {
		return err
	}

	t := c.tap
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.requests++; t.requests == maxRequests {
		t.t.Errorf("a hot loop: %d requests, the last of them %s", maxRequests, kmsg.NameForKey(x.req.Key()))
	}
	if t.requests >= maxRequests {
		return errors.New("too many requests")
	}
	if req, ok := x.req.(*kmsg.FetchRequest); ok {
		x.fetch = t.noteFetch(c.broker, req)
	}
	c.open[id] = x
	return nil
}

// passReply returns a reply after the edits.
func (c *tappedConn) passReply(frame []byte) []byte {
	t := c.tap
	t.mu.Lock()
	defer t.mu.Unlock()
	r := kbin.Reader{Src: frame}
	id := r.Int32()
	x := c.open[id]
	delete(c.open, id)
	if x.req.IsFlexible() && x.req.Key() != kmsg.ApiVersions.Int16() {
		kmsg.SkipTags(&r)
	}
	header, resp := slices.Clone(frame[:len(frame)-len(r.Src)]), x.req.ResponseKind()
	if resp.ReadFrom(r.Src) != nil {
		return frame // an old broker refuses ApiVersions in another version's form
	}
	if meta, ok := resp.(*kmsg.MetadataResponse); ok {
		for _, topic := range meta.Topics {
			if topic.Topic != nil && topic.TopicID != [16]byte{} {
				t.names[topic.TopicID] = *topic.Topic
			}
		}
	}
	for _, e := range t.edits {
		if e.key == resp.Key() {
			e.apply(x, resp)
			frame = nil
		}
	}
	if f := x.fetch; f != nil {
		f.answered, f.codes = time.Now(), map[kloop.TopicPartition]int16{}
		t.eachFetched(resp, func(tp kloop.TopicPartition, p *fetchedPartition) {
			f.codes[tp] = p.ErrorCode
			f.bytes += len(p.RecordBatches)
		})
	}
	if frame == nil {
		return resp.AppendTo(header)
	}
	return frame
}

// The methods below need t.mu.

func (t *tap) noteFetch(broker string, req *kmsg.FetchRequest) *fetch {
	session := map[kloop.TopicPartition]int64{}
	if req.SessionEpoch > 0 {
		maps.Copy(session, t.sessions[broker])
	}
	for _, topic := range req.ForgottenTopics {
		for _, partition := range topic.Partitions {
			delete(session, part(t.name(topic.Topic, topic.TopicID), partition))
		}
	}
	for _, topic := range req.Topics {
		for _, p := range topic.Partitions {
			tp := part(t.name(topic.Topic, topic.TopicID), p.Partition)
			if session[tp] = p.FetchOffset; p.FetchOffset < 0 {
				t.t.Errorf("a fetch names %v, which has no position: offset %d", tp, p.FetchOffset)
			}
		}
	}
	if req.SessionEpoch >= 0 { // else the fetch has no session
		t.sessions[broker] = session
	}
	f := &fetch{at: time.Now(), broker: broker, req: req, from: session}
	t.log = append(t.log, f)
	return f
}

func (t *tap) name(topic string, id [16]byte) string {
	if topic != "" {
		return topic
	}
	return t.names[id]
}

func (t *tap) eachFetched(resp kmsg.Response, visit func(kloop.TopicPartition, *fetchedPartition)) {
	fetched, ok := resp.(*kmsg.FetchResponse)
	if !ok {
		return
	}
	for _, topic := range fetched.Topics {
		for i := range topic.Partitions {
			visit(part(t.name(topic.Topic, topic.TopicID), topic.Partitions[i].Partition), &topic.Partitions[i])
		}
	}
}
