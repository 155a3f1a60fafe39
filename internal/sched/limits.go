package sched

import (
	"time"

	"golang.org/x/time/rate"
)

// askAgainAfter is how often a limiter is asked that gives no tokens at all. The
// application may raise its limit at any time.
const askAgainAfter = time.Second

// line is the queues that wait for one limiter. It reserves one token at a time,
// so a long line costs one timer, and a changed limit applies at once.
type line[T any] struct {
	limiter  *rate.Limiter
	turns    turns[T]
	reserved bool
	index    int
}

// limits holds the lines of the limiters that have run out of tokens.
type limits[T any] struct {
	start  time.Time
	lines  map[*rate.Limiter]*line[T]
	tokens heap[*line[T]] // by the time of their next token
}

func (ls *limits[T]) nextToken() (at time.Duration, waits bool) {
	if len(ls.tokens) == 0 {
		return 0, false
	}
	return time.Duration(ls.tokens[0].rank), true
}

// takeToken reports whether q may start. If not, q has joined its limiter's line.
func (ls *limits[T]) takeToken(q *queue[T], now time.Duration) bool {
	limiter := q.first().Limiter
	if limiter == nil {
		return true
	}
	l := ls.lines[limiter]
	if l == nil {
		if limiter.AllowN(ls.start.Add(now), 1) {
			return true
		}
		l = &line[T]{limiter: limiter, turns: turns[T]{groups: map[*Partition[T]]*group[T]{}}}
		ls.lines[limiter] = l
		ls.reserve(l, now)
	}
	g := l.turns.groups[q.partition]
	if g == nil {
		g = &group[T]{partition: q.partition}
		l.turns.groups[q.partition] = g
	}
	q.enter(&g.queues, q.first().Offset)
	l.turns.offer(g)
	return false
}

// reserve asks for the line's next token.
func (ls *limits[T]) reserve(l *line[T], now time.Duration) {
	at, wait := ls.start.Add(now), askAgainAfter
	if l.limiter.Limit() > 0 {
		r := l.limiter.ReserveN(at, 1)
		l.reserved = r.OK()
		if r.OK() {
			wait = r.DelayFrom(at)
		}
	} else {
		// With no refill, a reservation would never come due.
		l.reserved = l.limiter.AllowN(at, 1)
	}
	ls.tokens.push(l, int64(After(now, wait)), &l.index)
}

// next returns a queue whose token has come, or nil.
func (ls *limits[T]) next(now time.Duration) (q *queue[T]) {
	for q == nil && len(ls.tokens) > 0 && ls.tokens[0].rank <= int64(now) {
		l := ls.tokens[0].item
		ls.tokens.remove(0)
		if l.reserved {
			q = l.turns.take()
		}
		if l.turns.peek() == nil {
			delete(ls.lines, l.limiter)
		} else {
			ls.reserve(l, now)
		}
	}
	return q
}

// After returns the time that lies wait after now. It does not overflow.
func After(now, wait time.Duration) time.Duration {
	const century = 100 * 365 * 24 * time.Hour
	return now + min(max(wait, 0), century)
}
