package cluster

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// Request is a recorded request. Its Body is shared: do not change it.
type Request struct {
	At       time.Time
	Broker   string // the address that it was sent to
	ClientID string
	Body     kmsg.Request

	correlation int32
}

// Key returns the request's API key.
func (r Request) Key() kmsg.Key { return kmsg.Key(r.Body.Key()) }

// Sent returns the bodies of type T, in order:
//
//	fetches := cluster.Sent[*kmsg.FetchRequest](c.Requests())
func Sent[T kmsg.Request](requests []Request) []T {
	var bodies []T
	for _, r := range requests {
		if body, ok := r.Body.(T); ok {
			bodies = append(bodies, body)
		}
	}
	return bodies
}

type recorder struct {
	mu       sync.Mutex
	requests []Request
}

func (r *recorder) add(req Request) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.requests = append(r.requests, req)
}

func (r *recorder) snapshot() []Request {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.requests)
}

const maxFrame = 256 << 20

var errFrameSize = errors.New("cluster: not a Kafka frame: impossible length")

// readFrame returns a request or reply with its length prefix.
func readFrame(r io.Reader) ([]byte, error) {
	var prefix [4]byte
	if _, err := io.ReadFull(r, prefix[:]); err != nil {
		return nil, err
	}
	size := binary.BigEndian.Uint32(prefix[:])
	if size < 4 || size > maxFrame {
		return nil, errFrameSize
	}
	frame := make([]byte, 4+size)
	copy(frame, prefix[:])
	_, err := io.ReadFull(r, frame[4:])
	return frame, err
}

func parseRequest(broker string, frame []byte) (Request, error) {
	r := kbin.Reader{Src: frame[4:]}
	key, version := r.Int16(), r.Int16()
	req := Request{At: time.Now(), Broker: broker, Body: kmsg.RequestForKey(key), correlation: r.Int32()}
	if req.Body == nil {
		return req, fmt.Errorf("cluster: unknown API key %d", key)
	}
	if id := r.NullableString(); id != nil {
		req.ClientID = *id
	}
	req.Body.SetVersion(version)
	if req.Body.IsFlexible() {
		kmsg.SkipTags(&r)
	}
	return req, req.Body.ReadFrom(r.Src)
}
