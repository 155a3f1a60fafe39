package lease

import (
	"context"
	"flag"
	"math"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"pgregory.net/rapid"

	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/kafka"
)

func TestMain(m *testing.M) {
	if err := flag.Set("rapid.seed", "1"); err != nil { // the command line may choose another
		panic(err)
	}
	goleak.VerifyTestMain(m)
}

func newLease(tenure context.Context, quiet bool) handles {
	control, progress := New(tenure, Config{TopicPartition: kafka.TopicPartition{Topic: "t"}, Manual: true, NoCommitUntilMarked: quiet}, func(*Lease) {})
	return handles{progress, control}
}

// handles is both sides of a lease.
type handles struct {
	*Progress
	loop *Control
}

// spell is a lease beside a plain model of it: a flag for each delivered record.
type spell struct {
	lease   handles
	quiet   bool
	start   int64
	records []*record
	// passed is how far the log is known to have no further record.
	passed int64
	ended  error
}

type record struct {
	spell        *spell
	from, offset int64
	done         bool
}

// bounds gives the range in which done must lie. Both ends are safe to commit
// and repeat nothing; they differ only by offsets that have no record.
func (s *spell) bounds() (least, most int64) {
	for _, r := range s.records {
		if !r.done {
			if s.quiet && least == 0 {
				return 0, 0
			}
			return least, r.offset
		}
		least = r.offset + 1
	}
	if s.quiet && least == 0 {
		return 0, 0
	}
	least = max(least, s.passed)
	return least, least
}

func (s *spell) lastEnd() int64 {
	if len(s.records) == 0 {
		return 0
	}
	return s.records[len(s.records)-1].offset + 1
}

func TestDoneStopsAtTheFirstUnfinishedRecord(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var (
			spells    []*spell
			all       []*record
			cur       *spell
			tenure    context.Context
			endTenure = func() {}
		)
		defer func() { endTenure() }()
		begin := func(quiet bool) {
			cur = &spell{lease: newLease(tenure, quiet), quiet: quiet, start: rapid.Int64Range(0, 50).Draw(t, "start")}
			cur.lease.loop.Begin(cur.start)
			spells = append(spells, cur)
		}
		regrant := func(*rapid.T) {
			endTenure()
			for _, s := range spells {
				s.lease.loop.End()
				s.ended = fault.ErrNotAssigned
			}
			tenure, endTenure = context.WithCancel(context.Background())
			begin(false)
		}
		next := func(t *rapid.T) int64 {
			return max(cur.start, cur.lastEnd(), cur.passed) + rapid.SampledFrom([]int64{0, 0, 0, 1, 7}).Draw(t, "gap")
		}
		deliver := func(t *rapid.T) {
			for range rapid.IntRange(1, 8).Draw(t, "count") {
				r := &record{spell: cur, from: cur.lastEnd(), offset: next(t)}
				if r.offset != r.from {
					cur.lease.Skip(r.from, r.offset)
				}
				cur.lease.Take(r.offset + 1)
				cur.records, all = append(cur.records, r), append(all, r)
			}
		}
		// pick favours recent records, and so the live lease. It repeats freely.
		pick := func(t *rapid.T) *record {
			if len(all) == 0 {
				t.Skip("nothing is delivered")
			}
			return all[len(all)-1-rapid.IntRange(0, min(len(all)-1, 24)).Draw(t, "back")]
		}
		ack := func(t *rapid.T) {
			for range rapid.IntRange(1, 8).Draw(t, "count") {
				r := pick(t)
				require.Equal(t, r.spell.ended == nil, r.spell.lease.Ack(r.from, r.offset+1))
				r.done = r.done || r.spell.ended == nil
			}
		}
		regrant(t)
		t.Repeat(map[string]func(*rapid.T){
			"deliver": deliver, "deliver more": deliver, "ack": ack, "ack more": ack, "ack again": ack,
			"mark": func(t *rapid.T) {
				r := pick(t)
				require.Equal(t, r.spell.ended == nil, r.spell.lease.Mark(r.offset+1))
				for _, before := range r.spell.records {
					before.done = before.done || r.spell.ended == nil && before.offset <= r.offset
				}
			},
			"pass markers": func(t *rapid.T) {
				cur.passed = next(t) + 1
				cur.lease.Pass(cur.lastEnd(), cur.passed)
			},
			"seek": func(*rapid.T) {
				cur.lease.loop.End()
				cur.ended = fault.ErrSeeked
				begin(true)
			},
			"revoke and regrant": regrant,
			"": func(t *rapid.T) {
				for _, s := range spells {
					least, most := s.bounds()
					require.GreaterOrEqual(t, s.lease.Done(), least)
					require.LessOrEqual(t, s.lease.Done(), most)
					require.Equal(t, s.ended, s.lease.Err())
					unfinished, oldest := int64(0), int64(-1)
					for _, r := range s.records {
						if !r.done && unfinished == 0 {
							oldest = r.offset
						}
						if !r.done {
							unfinished++
						}
					}
					require.Equal(t, oldest, s.lease.Oldest(math.MaxInt64))
					counted := s.lease.Snapshot(s.lease.Taken()).Unfinished
					require.GreaterOrEqual(t, counted, unfinished)
					require.Equal(t, unfinished == 0, counted == 0)
				}
			},
		})
	})
}

// A mark that races with the end of its lease is either refused or collected.
func TestAcceptedMarksAreNeverLost(t *testing.T) {
	for range 200 {
		lease := newLease(t.Context(), false)
		var accepted atomic.Int64
		var wg sync.WaitGroup
		running := make(chan struct{})
		wg.Go(func() {
			close(running)
			for end := int64(1); end < math.MaxInt32 && lease.Mark(end); end++ {
				accepted.Store(end)
			}
		})
		<-running
		lease.loop.End()
		collected := lease.Done()
		wg.Wait()
		require.Equal(t, accepted.Load(), collected)
	}
}
