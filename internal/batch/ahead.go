package batch

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/kloop/kloop/internal/buffer"
)

const (
	// maxInflaters bounds the goroutines that decompress for one reader.
	maxInflaters = 4
	// maxAhead bounds the batches that a Decoder has queued or decompressed ahead.
	maxAhead = 16
	// A batch of fewer compressed bytes costs less to decompress than to hand over.
	minAheadBytes = 2 << 10
)

// job is one batch to decompress ahead. If that fails for any reason, the Decoder
// decompresses the batch itself when it gets there, and finds the error.
type job struct {
	at    int // where the batch starts in the Decoder's data
	codec codec
	src   []byte
	limit int

	once     sync.Once // whoever comes first runs or cancels the job; others wait
	finished atomic.Bool
	records  []byte // nil if it failed
	buf      *buffer.Buf
}

func (j *job) run(s *Scratch) {
	j.once.Do(func() {
		j.records, j.buf, _ = s.decompress(j.codec, magicV2, j.src, 0, j.limit)
		j.finished.Store(true)
	})
}

// cancel returns once nothing reads src any more.
func (j *job) cancel() {
	j.once.Do(func() {})
	j.buf.Release()
}

// inflaters runs one reader's jobs in order, on goroutines that exist only while
// there are some.
type inflaters struct {
	running sync.WaitGroup

	mu    sync.Mutex
	queue []*job
	idle  []*Scratch // one for each goroutine that may start
}

// newInflaters leaves one processor to the reader.
func newInflaters(reuse bool) *inflaters {
	p := &inflaters{}
	for range min(runtime.GOMAXPROCS(0)-1, maxInflaters) {
		p.idle = append(p.idle, &Scratch{Reuse: reuse})
	}
	return p
}

func (p *inflaters) add(jobs []*job) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.queue = append(p.queue, jobs...)
	for range min(len(jobs), len(p.idle)) {
		s := p.idle[len(p.idle)-1]
		p.idle = p.idle[:len(p.idle)-1]
		p.running.Go(func() {
			for j := p.next(s); j != nil; j = p.next(s) {
				j.run(s)
			}
		})
	}
}

// next returns the oldest job. If there is none it returns nil, and takes back the
// Scratch of the goroutine that asked, unless that is nil.
func (p *inflaters) next(worker *Scratch) *job {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.queue) == 0 {
		if worker != nil {
			p.idle = append(p.idle, worker)
		}
		return nil
	}
	j := p.queue[0]
	p.queue = slices.Delete(p.queue, 0, 1)
	return j
}

// InflateAhead starts to decompress the gzip and zstd batches after the open one on
// other goroutines. It takes those that begin before offset end, as long as Inflated
// stays within room. Until ReleaseBatch, they may be reading the Decoder's data.
func (d *Decoder) InflateAhead(s *Scratch, end int64, room int) {
	// Jobs are added several at a time, since each addition may wake a goroutine.
	// Where a transaction was aborted, a batch may never be needed.
	if !d.compressed || len(d.ahead) > maxAhead/2 || d.txns != nil {
		return
	}
	if _, slow := slowCodec(d.data[d.at : d.at+d.size]); !slow || runtime.GOMAXPROCS(0) == 1 {
		return
	}
	// A batch may expand about twice as much as the open one has.
	expansion := 2*len(d.records)/d.size + 1
	room -= d.Inflated()
	old := len(d.ahead)
	for at := max(d.aheadTo, d.at+d.size); len(d.ahead) < maxAhead; at = d.aheadTo {
		b := d.data[at:]
		f, _ := readFrame(b, 0)
		limit := int(min(int64(expansion)*int64(f.size), int64(s.maxBatch())))
		if f.size == 0 || f.first >= end || limit > room {
			break
		}
		d.aheadTo = at + f.size
		if c, slow := slowCodec(b[:f.size]); slow {
			d.ahead = append(d.ahead, &job{at: at, codec: c, src: b[recordsAt:f.size], limit: limit})
			room -= limit
		}
	}
	if len(d.ahead) > old {
		if s.inflaters == nil {
			s.inflaters = newInflaters(s.Reuse)
		}
		s.inflaters.add(d.ahead[old:])
	}
}

// slowCodec reports whether a batch takes long enough to decompress to be worth
// handing over. Snappy and LZ4 are several times faster than the other two.
func slowCodec(b []byte) (c codec, slow bool) {
	if len(b) < minAheadBytes || b[magicAt] != magicV2 {
		return codecNone, false
	}
	c = codec(b[attributesAt+1] & codecMask)
	return c, c == codecGzip || c == codecZstd
}

// takeAhead returns the decompressed form of the batch at d.at, or nil if it was
// not decompressed ahead. Instead of waiting for it, the reader runs queued jobs.
func (d *Decoder) takeAhead(s *Scratch) ([]byte, *buffer.Buf) {
	for len(d.ahead) > 0 && d.ahead[0].at <= d.at {
		j := d.ahead[0]
		d.ahead = slices.Delete(d.ahead, 0, 1)
		if j.at < d.at { // its batch was skipped
			j.cancel()
			continue
		}
		for !j.finished.Load() {
			next := s.inflaters.next(nil)
			if next == nil {
				next = j
			}
			next.run(s)
		}
		return j.records, j.buf
	}
	return nil, nil
}
