// Package shareloop is the one goroutine that owns a share consumer's state: its
// topics, its membership, its locks and its close. It drives the machines of
// package share, and never blocks, decodes records or runs the application's code.
package shareloop

import (
	"log/slog"
	"slices"
	"time"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/coordinator"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/metadata"
	"github.com/kloop/kloop/internal/notify"
	"github.com/kloop/kloop/internal/share"
	"github.com/kloop/kloop/internal/wire"
)

// Config is fixed for the life of a loop. The root package documents the settings.
type Config struct {
	Seeds []string
	Wire  wire.Config
	Share share.Config

	Budget, MaxBatch int
	CloseTimeout     time.Duration
	MetadataMaxAge   time.Duration

	Logger *slog.Logger
	Hooks  []notify.Hooks
	// OnExit is called before the connections are closed.
	OnExit func()
}

type loop struct {
	cfg    Config
	port   *events.Port
	net    *network
	reader Reader
	log    *reporter

	group    *group
	sessions *share.Sessions
	demand   share.Demand
	flushes  flushes
	closing  *closing // nil until Close
	report   Report   // the reader's latest
}

// Start runs a loop on a goroutine of its own, until it gets [Close].
func Start(cfg Config, port *events.Port, reader Reader) {
	l := &loop{
		cfg: cfg, port: port, reader: reader,
		log:      &reporter{log: port.Notifier, reader: reader, loggedAt: map[string]time.Time{}},
		sessions: share.NewSessions(cfg.Share),
		demand:   share.Demand{Budget: cfg.Budget},
	}
	cluster := metadata.New(cfg.Seeds)
	cluster.MaxAge = cfg.MetadataMaxAge
	l.net = &network{pool: wire.NewPool(cfg.Wire), port: port, cluster: cluster, maxBatch: cfg.MaxBatch, decoders: map[string]*decoder{}}
	l.group = &group{
		net: l.net, log: l.log, reader: reader, cluster: cluster,
		member: share.NewMember(cfg.Share.Identity), maxAway: cfg.Share.MaxHold,
	}
	l.group.coord = coordinator.New(coordinator.Config{
		Group: cfg.Share.Group, Network: l.net, Cluster: cluster, Warn: l.log.warn, Refused: l.group.refused,
	})
	go l.run()
}

func (l *loop) run() {
	timer := time.NewTimer(time.Hour)
	defer timer.Stop()
	var inbox []events.Event
	for {
		inbox = l.port.Take(inbox)
		now := time.Now()
		l.turn(now, inbox)
		if l.closing != nil && l.closing.stage == closed {
			break
		}
		if at := l.wakeAt(now); !at.IsZero() {
			timer.Reset(time.Until(at))
		}
		select {
		case <-l.port.Wait(false):
		case <-timer.C:
		}
	}
	l.cfg.OnExit()
	l.net.pool.Close()
	l.port.Shut()
	l.port.Notifier.Close()
	l.port.Result.Set(l.closing.failed.err())
}

// turn handles the events, and then does all that is due.
func (l *loop) turn(now time.Time, inbox []events.Event) {
	l.log.now = now
	// Locks that have run out are gone before anything can acknowledge them. The
	// reader comes next, so that a Flush covers every handler that returned before it.
	l.sessions.Tick(now)
	l.applyOutput()
	l.collect(now)
	for _, e := range inbox {
		l.dispatch(now, e)
	}
	if targets, changed := l.group.takeTargets(); changed {
		l.sessions.Assign(now, targets)
	}
	l.sessions.Tick(now)
	l.applyOutput()
	l.collect(now)

	l.advanceClose(now)
	l.group.tick(now)
	l.sendRequests(now)
	l.flushes.answer(l.sessions)
}

func (l *loop) dispatch(now time.Time, e events.Event) {
	switch e := e.(type) {
	case completion:
		e.apply(now)
	case Subscribe:
		l.group.calls = append(l.group.calls, &subscribeCall{Subscribe: e})
	case Acknowledge:
		e.Done(l.acknowledge(now, e))
	case Flush:
		l.flushes.add(e, l.sessions.Flush(now))
	case GetStatus:
		e.Send(l.status(now), nil)
	case Close:
		l.beginClose(now, e)
	}
}

// collect takes the reader's news.
func (l *loop) collect(now time.Time) {
	l.report = l.reader.Collect(now)
	l.demand.Advance(now, l.report.Progress)
	if l.report.Load.Idle > 0 || l.report.Progress.Started > 0 {
		l.group.readerSeen(now)
	}
	for _, span := range l.report.Started {
		l.sessions.Start(now, span)
	}
	for _, ack := range l.report.Acks {
		if missing := l.sessions.Acknowledge(now, ack.Span, ack.Type); missing.Records > 0 {
			l.noteFailure(missing)
		}
	}
	for _, ack := range l.report.TooLate {
		l.noteFailure(ack.Failed(ack.Type, fault.ErrLockLost))
	}
}

func (l *loop) sendRequests(now time.Time) {
	var want share.Want
	if l.closing == nil {
		want = l.demand.Want(now, l.report.Load)
	}
	l.reader.WakeAt(want.Spare / 2)
	for _, req := range l.sessions.Next(now, want) {
		l.net.sendShare(req, func(now time.Time, reply share.Reply, deliveries []delivery) {
			if req.Prompt && len(deliveries) > 0 {
				l.demand.Fetched(now.Sub(req.Sent))
			}
			l.sessions.Handle(now, req, reply)
			l.deliver(now, deliveries, l.applyOutput())
		})
	}
}

// deliver gives the reader those of a reply's records that the sessions have taken on.
func (l *loop) deliver(now time.Time, deliveries []delivery, acquired []share.Acquisition) {
	var records, bytes, highest int
	for _, d := range deliveries {
		if len(d.records) == 0 || !slices.Contains(acquired, d.acquisition) {
			continue
		}
		records, bytes, highest = records+len(d.records), bytes+d.bytes, max(highest, d.deliveries)
		l.port.Notifier.Records(SpanOf(&d.records[0]).TopicPartition, len(d.records), d.bytes)
		l.reader.Deliver(now, d.records)
	}
	if records > 0 {
		l.demand.Acquired(records, bytes, highest)
	}
}

// applyOutput passes on the sessions' news, and returns what they have acquired.
func (l *loop) applyOutput() []share.Acquisition {
	out := l.sessions.TakeOutput()
	if len(out.Lost) > 0 {
		l.reader.Lose(out.Lost)
	}
	for _, result := range out.Results {
		l.onResult(result)
	}
	for _, addr := range out.Drop {
		l.net.dropShare(addr)
	}
	for _, err := range out.Warnings {
		l.log.warn("a share request failed", err)
	}
	for _, err := range out.Errors {
		l.log.report(err)
	}
	if out.StaleMetadata {
		l.group.cluster.Refresh()
	}
	return out.Acquired
}

// wakeAt computes the one timer from the state.
func (l *loop) wakeAt(now time.Time) time.Time {
	alarm := backoff.Alarm{Now: now}
	alarm.Add(l.report.Due)
	l.group.wake(&alarm)
	l.sessions.Wake(&alarm)
	if l.closing != nil {
		l.closing.wake(&alarm)
	}
	return alarm.At
}
