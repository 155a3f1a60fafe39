package appthread

import (
	"log/slog"
	"time"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/notify"
	"github.com/kloop/kloop/internal/sched"
)

const (
	// watchEvery is how often running handlers and full partitions are looked at.
	watchEvery = time.Second
	// longClaim is when a claim of several records is cut short. It was sized for a
	// handler that has since become slow.
	longClaim = 50 * time.Millisecond
	// logRetriesEvery is the least time between two log lines about retries.
	logRetriesEvery = 30 * time.Second
)

// watch is the pool's one timer, and what it keeps an eye on: waits that end,
// handlers that hang, and partitions that lack room.
type watch struct {
	timer   *time.Timer
	at      time.Duration // 0 while the timer is off
	stopped bool
	lookAt  time.Duration // when the workers and partitions are looked at next, or 0
	// probed is set while the loop's probe waits for a free worker.
	probed bool
}

func (w *watch) stop() {
	w.stopped = true
	if w.timer != nil {
		w.timer.Stop()
	}
}

// wakeAt has tick called at a time, if not sooner.
func (p *pool) wakeAt(at, now time.Duration) {
	w := &p.watch
	if w.stopped || w.at != 0 && w.at <= at {
		return
	}
	w.at = at
	if w.timer == nil {
		w.timer = time.AfterFunc(at-now, p.tick)
	} else {
		w.timer.Reset(at - now)
	}
}

func (p *pool) tick() {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := p.now()
	p.watch.at = 0
	p.sched.Tick(now)
	if p.watch.lookAt > now {
		p.wakeAt(p.watch.lookAt, now)
	} else if p.watch.lookAt != 0 {
		p.watch.lookAt = 0
		p.watchWorkers(now)
		p.watchRoom(now)
	}
	p.resume(now)
	if p.cfg.Workers == 1 {
		p.wakeDispatcher()
	}
}

// watchClaim has the workers looked at when a claim may need it.
func (p *pool) watchClaim(w *worker, now time.Duration) {
	at := now + min(watchEvery, p.reader.client.cfg.MaxPollInterval/4)
	if p.cfg.HandleBatch == nil && len(w.claim.Entries) > 1 && w.position.Load()&interrupted == 0 {
		at = min(at, w.claim.Started+longClaim)
	}
	p.lookBy(at, now)
}

// lookBy has the workers and partitions looked at by a time.
func (p *pool) lookBy(at, now time.Duration) {
	if p.watch.lookAt == 0 || at < p.watch.lookAt {
		p.watch.lookAt = at
	}
	p.wakeAt(p.watch.lookAt, now)
}

// watchRoom lets more records into the full partitions that have room by now. Under
// ByPartition that would gain nothing, since none could pass those that are there.
func (p *pool) watchRoom(now time.Duration) {
	if p.cfg.Order == sched.ByPartition {
		return
	}
	for _, part := range p.partitions.byName {
		if p.sched.LookForRoom(part.work) {
			p.lookBy(now+watchEvery, now)
		}
	}
}

// watchWorkers cuts long claims short, and warns once of each handler that hangs.
func (p *pool) watchWorkers(now time.Duration) {
	var first *worker
	hung := 0
	for _, w := range p.workers.all {
		if w.partition == nil {
			continue
		}
		if now-w.claim.Started >= longClaim && w.since == w.claim.Started {
			position := w.interrupt()
			if position > 0 {
				w.since = now
			}
		}
		if w.hangs(now) && !w.warned {
			w.warned = true
			hung++
			if w.startedBefore(first) {
				first = w
			}
		}
		p.watchClaim(w, now)
	}
	if first != nil {
		rec := &first.current().Task
		p.reader.client.port.Notifier.Warn("a handler has run for longer than the max poll interval",
			slog.String("partition", rec.lease.String()), slog.Int64("offset", rec.Offset),
			slog.Duration("interval", p.reader.client.cfg.MaxPollInterval), slog.Int("handlers", hung))
	}
}

func (w *worker) hangs(now time.Duration) bool {
	return now-w.since > w.reader.client.cfg.MaxPollInterval
}

// deferProbe reports whether every worker is in a handler. The loop's probe is then
// answered when one returns, so hung workers lose their partitions as a hung loop does.
func (p *pool) deferProbe() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.watch.probed = p.workers.busy == p.cfg.Workers
	return p.watch.probed
}

func (p *pool) answerProbe() {
	if p.watch.probed {
		p.watch.probed = false
		p.reader.client.port.Post(events.ReaderAlive{Feed: &p.reader.feed.Feed})
	}
}

// retryLog keeps records that fail again and again from flooding the log.
type retryLog struct {
	failures int // since the last line
	nextAt   time.Duration
}

// add logs a failed attempt that another will follow, unless one was logged lately.
func (l *retryLog) add(log *notify.Notifier, rec *Record, r sched.Result, now time.Duration) {
	l.failures++
	if now < l.nextAt {
		return
	}
	log.Warn("a handler failed; its record is tried again",
		slog.String("partition", rec.lease.String()), slog.Int64("offset", rec.Offset), slog.Int("attempt", r.Failures),
		notify.Err(r.Err), slog.Int("failures", l.failures))
	l.failures, l.nextAt = 0, now+logRetriesEvery
}
