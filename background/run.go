package background

import (
	"time"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/notify"
	"github.com/kloop/kloop/internal/wire"
)

// Start runs a loop on a goroutine of its own, until it gets LeaveOnClose.
func Start(cfg Config) *events.Port {
	port := events.NewPort(notify.New(cfg.Logger, cfg.Hooks))
	io := poolIO{wire.NewPool(cfg.Wire)}
	go run(NewLoop(cfg, port, io), io.Pool)
	return port
}

type poolIO struct{ *wire.Pool }

func (poolIO) Go(job func()) { go job() }

// run is all that the goroutine adds to the loop: a clock and a place to sleep.
func run(l *Loop, pool *wire.Pool) {
	timer := time.NewTimer(time.Hour)
	defer timer.Stop()
	var set time.Time
	for {
		wakeAt := l.Turn(time.Now())
		if l.Finished() {
			break
		}
		if wakeAt != set && !wakeAt.IsZero() {
			timer.Reset(time.Until(wakeAt))
			set = wakeAt
		}
		select {
		case <-l.Wait():
		case <-timer.C:
			set = time.Time{}
		}
	}
	if l.cfg.OnExit != nil {
		l.cfg.OnExit()
	}
	pool.Close()
	l.Exit()
}

// Wait returns the channel that says when events call for another Turn.
func (l *Loop) Wait() <-chan struct{} { return l.port.Wait(l.fetching.waitsForReader()) }
