package sched

// group is the queues of one partition that compete for a worker or for a token.
// The one with the oldest record goes first, which keeps holes few.
type group[T any] struct {
	partition *Partition[T]
	queues    heap[*queue[T]] // by the offset of their first record
	listed    bool
	next      *group[T]
}

func (g *group[T]) canStart() bool {
	return len(g.queues) > 0 && g.partition.mayStart(g.queues[0].rank)
}

// turns serves groups in rotation. A group that had nothing to start at its last
// turn goes first when it comes back, so a quiet partition never waits for a round.
type turns[T any] struct {
	idle, busy list[T]
	// groups is set for a limiter's line, whose groups exist only while they are listed.
	groups map[*Partition[T]]*group[T]
}

func (t *turns[T]) offer(g *group[T]) {
	if !g.listed {
		g.listed = true
		t.idle.push(g)
	}
}

// peek returns the group whose turn it is, or nil if none can start.
func (t *turns[T]) peek() *group[T] {
	for l := t.front(); l.first != nil; l = t.front() {
		if l.first.canStart() {
			return l.first
		}
		g := l.pop()
		g.listed = false
		delete(t.groups, g.partition)
	}
	return nil
}

// take returns the queue whose turn it is, or nil.
func (t *turns[T]) take() *queue[T] {
	g := t.peek()
	if g == nil {
		return nil
	}
	t.busy.push(t.front().pop())
	q := g.queues[0].item
	q.leave()
	return q
}

func (t *turns[T]) front() *list[T] {
	if t.idle.first != nil {
		return &t.idle
	}
	return &t.busy
}

// list is a first-in, first-out list of groups.
type list[T any] struct{ first, last *group[T] }

func (l *list[T]) push(g *group[T]) {
	if l.first == nil {
		l.first = g
	} else {
		l.last.next = g
	}
	l.last = g
}

func (l *list[T]) pop() *group[T] {
	g := l.first
	l.first, g.next = g.next, nil
	return g
}
