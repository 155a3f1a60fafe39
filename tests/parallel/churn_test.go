package parallel_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

var quickHeartbeats = kloop.WithHeartbeatInterval(200 * time.Millisecond)

// eachStrategy runs test as kit.Run does, and under the classic protocol with
// both eager and cooperative rebalances.
func eachStrategy(t *testing.T, test func(*testing.T, *kit.Env, kloop.Option)) {
	t.Parallel()
	t.Run("default", func(t *testing.T) {
		kit.Run(t, func(t *testing.T, e *kit.Env) { test(t, e, kloop.Option{}) })
	})
	t.Run("cooperative", func(t *testing.T) {
		kit.Run(t, func(t *testing.T, e *kit.Env) {
			e.Only(kloop.ProtocolClassic)
			test(t, e, cooperative)
		})
	})
}

// balanced reports whether the members share so many partitions evenly.
func balanced(e *kit.Env, members []*kloop.Consumer, partitions int) bool {
	total := 0
	for _, c := range members {
		s := status(e, c)
		if n := len(s.Partitions); s.State != kloop.StateStable || n < partitions/len(members) || n > (partitions+len(members)-1)/len(members) {
			return false
		}
		total += len(s.Partitions)
	}
	return total == partitions
}

// workTime is a record's handling time: random, but the same in every run.
func workTime(rec kloop.Record, limit time.Duration) time.Duration {
	random := rand.New(rand.NewPCG(uint64(rec.Partition), uint64(rec.Offset)))
	if random.IntN(50) == 0 {
		limit *= 5
	}
	return time.Duration(random.Int64N(int64(limit)))
}

// ledger is shared by all members. A record's value is its number within its key.
type ledger struct {
	mu       sync.Mutex
	next     map[string]int
	busy     map[string]bool
	byMember map[int]int
	total    int
}

func (l *ledger) handler(member int) handler {
	return func(_ context.Context, rec kloop.Record) error {
		key := string(rec.Key)
		l.mu.Lock()
		defer l.mu.Unlock()
		if l.busy[key] {
			return fmt.Errorf("key %s is in two handlers at once", key)
		}
		if string(rec.Value) != strconv.Itoa(l.next[key]) {
			return fmt.Errorf("key %s: got number %s, want %d", key, rec.Value, l.next[key])
		}
		l.busy[key] = true
		l.mu.Unlock()
		time.Sleep(workTime(rec, 100*time.Millisecond))
		l.mu.Lock()
		l.busy[key] = false
		l.next[key]++
		l.byMember[member]++
		l.total++
		return nil
	}
}

func (l *ledger) handled(member int) (byMember, total int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.byMember[member], l.total
}

func TestEachKeyIsHandledInOrderAndOnceWhileMembersComeAndGo(t *testing.T) {
	eachStrategy(t, func(t *testing.T, e *kit.Env, strategy kloop.Option) {
		const partitions, keys, backlog = 6, 120, 1200
		topic, producer := e.Topic(partitions), e.Producer()
		l := &ledger{next: map[string]int{}, busy: map[string]bool{}, byMember: map[int]int{}}
		var members []*kloop.Consumer
		var runs []*task
		produced := 0
		// busyUntil keeps a backlog, so that every rebalance meets running handlers.
		busyUntil := func(what string, done func() bool) {
			e.Await(what, func() bool {
				require.False(t, t.Failed())
				var recs []cluster.Record
				for _, total := l.handled(0); produced < total+backlog; produced++ {
					key := produced % keys
					recs = append(recs, cluster.Record{
						Partition: int32(key % partitions), Key: []byte(strconv.Itoa(key)), Value: []byte(strconv.Itoa(produced / keys)),
					})
				}
				producer.Produce(topic, recs...)
				return done()
			})
		}

		for _, joins := range []bool{true, true, true, false, true, false, false} {
			if joins {
				c, id := e.Consumer(strategy, quickHeartbeats), len(runs)
				sub := e.Subscribe(c, topic)
				members = append(members, c)
				runs = append(runs, spawn(e, func(ctx context.Context) error {
					assert.NoError(t, sub.Run(ctx, l.handler(id), kloop.WithWorkers(64), byKey))
					return nil
				}))
				busyUntil("the new member to work", func() bool { n, _ := l.handled(id); return n >= 100 })
			} else {
				closed := closing(e, members[0])
				members = members[1:]
				busyUntil("Close", closed.done.fired)
				require.NoError(t, closed.wait())
			}
			busyUntil("a balanced group", func() bool { return balanced(e, members, partitions) })
		}
		e.Await("the backlog", func() bool { _, total := l.handled(0); return total >= produced || t.Failed() })
		require.NoError(t, members[0].Close())
		for _, running := range runs {
			require.NoError(t, running.wait())
		}
		require.Equal(t, produced, l.total)
		requireAllCommitted(e, topic)
	})
}

// buffering is a member that keeps its records and marks them much later.
type buffering struct {
	*kloop.Consumer
	held     *journal
	heard    calls
	shuffled []kloop.Record
}

// mark marks a third of the first records, with commits between. A record must
// be refused if its partition has been revoked, whoever has it now.
func (b *buffering) mark(ctx context.Context, third int) (refused int, err error) {
	for chunk := range slices.Chunk(b.shuffled[third*len(b.shuffled)/3:(third+1)*len(b.shuffled)/3], 500) {
		gone := b.heard.of("revoked")
		for _, rec := range chunk {
			owned := b.Owns(rec)
			switch err := b.Mark(rec); {
			case errors.Is(err, kloop.ErrNotAssigned) && !b.Owns(rec):
				refused++
			case err != nil || !owned:
				return refused, fmt.Errorf("%d@%d: Owns is %v, and Mark gave %w", rec.Partition, rec.Offset, owned, err)
			case third != 1 && slices.Contains(gone, part(rec.Topic, rec.Partition)):
				return refused, fmt.Errorf("%d@%d was marked after its revocation", rec.Partition, rec.Offset)
			}
		}
		if err := b.Commit(ctx); err != nil && !errors.Is(err, kloop.ErrNotAssigned) {
			return refused, err
		}
	}
	return refused, nil
}

func TestShuffledMarksAcrossRebalancesNeverMoveACommitBack(t *testing.T) {
	eachStrategy(t, func(t *testing.T, e *kit.Env, strategy kloop.Option) {
		const partitions, each = 6, 15000
		topic, seen := e.Topic(partitions), map[int32]int64{}
		var links []*cluster.Link
		newMember := func() *kloop.Consumer {
			links = append(links, e.Link())
			return e.Consumer(strategy, quickHeartbeats, kloop.WithDialer(links[len(links)-1].Dial), kloop.WithAutoCommit(100*time.Millisecond))
		}
		watch := func(what string, done func() bool) {
			e.Await(what, func() bool {
				for p, offset := range e.Committed(e.GroupID, topic) {
					require.GreaterOrEqual(t, offset, seen[p], "the commit of partition %d went back", p)
					seen[p] = offset
				}
				return done()
			})
		}

		var members []*buffering
		var group []*kloop.Consumer
		for range 3 {
			b := &buffering{Consumer: newMember()}
			b.held = handOff(e, b.Consumer, topic, b.heard.listener())
			members, group = append(members, b), append(group, b.Consumer)
		}
		watch("a balanced group", func() bool { return balanced(e, group, partitions) })
		e.Fill(topic, 3*each/partitions)
		for i, b := range members {
			b.shuffled = b.held.await(each)
			require.Len(t, b.shuffled, each)
			rand.New(rand.NewPCG(1, uint64(i))).Shuffle(each, func(i, j int) { b.shuffled[i], b.shuffled[j] = b.shuffled[j], b.shuffled[i] })
			b.heard.forget()
		}
		markAll := func(third int, meanwhile func()) (refused int) {
			counts := make([]int, len(members))
			var tasks []*task
			for i, b := range members {
				tasks = append(tasks, spawn(e, func(ctx context.Context) (err error) {
					counts[i], err = b.mark(ctx, third)
					return err
				}))
			}
			meanwhile()
			for i, marking := range tasks {
				watch("the marks", marking.done.fired)
				require.NoError(t, marking.wait())
				refused += counts[i]
			}
			return refused
		}
		// A guest commits its partitions to their end, far past any stale mark.
		visit := func() *kloop.Consumer {
			guest := newMember()
			loop(e, e.Subscribe(guest, topic), func(context.Context, kloop.Record) error { return nil })
			watch("a guest to catch up", func() bool {
				return balanced(e, append(group[:3:3], guest), partitions) &&
					!slices.ContainsFunc(status(e, guest).Partitions, func(p kloop.PartitionStatus) bool { return p.Committed != 3*each/partitions })
			})
			return guest
		}

		guest := visit()
		require.Positive(t, markAll(0, func() {}))
		markAll(1, func() {
			require.NoError(t, guest.Close())
			require.NoError(t, visit().Close())
		})
		watch("the partitions to come back", func() bool { return balanced(e, group, partitions) })
		require.Positive(t, markAll(2, func() {}))

		watch("everything to be committed", func() bool {
			for _, b := range members {
				_ = b.Mark(slices.DeleteFunc(b.held.all(), func(rec kloop.Record) bool { return rec.Offset != 3*each/partitions-1 })...)
			}
			return assert.ObjectsAreEqual(e.EndOffsets(topic), seen)
		})
		for _, b := range members {
			require.NoError(t, b.Close())
		}
		requireCommitsOnlyRise(t, links)
	})
}

// requireCommitsOnlyRise checks every commit that was sent, which a sample of
// the broker's offsets could miss.
func requireCommitsOnlyRise(t *testing.T, links []*cluster.Link) {
	t.Helper()
	var requests []cluster.Request
	for _, link := range links {
		requests = append(requests, link.Requests()...)
	}
	requests = slices.DeleteFunc(requests, func(r cluster.Request) bool { return r.Key() != kmsg.OffsetCommit })
	slices.SortStableFunc(requests, func(a, b cluster.Request) int { return a.At.Compare(b.At) })
	// Virtual time gives many requests one instant, in which only one client's are ordered.
	type sent struct {
		at     time.Time
		offset int64
	}
	history := map[int32][]sent{}
	for _, req := range requests {
		for _, topic := range req.Body.(*kmsg.OffsetCommitRequest).Topics {
			for _, p := range topic.Partitions {
				for _, earlier := range history[p.Partition] {
					require.False(t, earlier.at.Before(req.At) && earlier.offset > p.Offset,
						"partition %d: %d was sent after %d", p.Partition, p.Offset, earlier.offset)
				}
				history[p.Partition] = append(history[p.Partition], sent{req.At, p.Offset})
			}
		}
	}
	require.NotEmpty(t, history)
}
