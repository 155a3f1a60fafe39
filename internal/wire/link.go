package wire

import (
	"context"
	"errors"
	"sync"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/internal/fault"
)

type job struct {
	call Call
	done func(Reply)
}

// link is an endpoint's queue and the goroutine that works through it, on one
// connection after another.
type link struct {
	dialer *dialer
	to     Endpoint
	ctx    context.Context
	cancel context.CancelCauseFunc
	wake   chan struct{}
	ended  chan struct{}

	mu    sync.Mutex
	queue []job

	conn *conn // belongs to the goroutine
}

func newLink(d *dialer, to Endpoint) *link {
	l := &link{dialer: d, to: to, wake: make(chan struct{}, 1), ended: make(chan struct{})}
	l.ctx, l.cancel = context.WithCancelCause(context.Background())
	return l
}

func (l *link) push(j job) {
	l.mu.Lock()
	l.queue = append(l.queue, j)
	l.mu.Unlock()
	l.signal()
}

// drop ends the link. Nothing may be pushed afterwards.
func (l *link) drop() {
	l.cancel(ErrDropped)
	l.signal()
}

func (l *link) signal() {
	select {
	case l.wake <- struct{}{}:
	default:
	}
}

// take empties the queue, which goes on in spare.
func (l *link) take(spare []job) []job {
	l.mu.Lock()
	defer l.mu.Unlock()
	jobs := l.queue
	l.queue = spare[:0]
	return jobs
}

// run serves the queue until the link is dropped. It starts after the
// endpoint's previous link has ended, which keeps replies in order across a Drop.
func (l *link) run(previous *link) {
	defer close(l.ended)
	defer l.disconnect()
	if previous != nil {
		<-previous.ended
	}
	var jobs []job
	for range l.wake {
		dropped := l.ctx.Err() != nil // read first, so that no job can follow the last take
		jobs = l.take(jobs)
		l.serve(jobs)
		clear(jobs)
		if dropped {
			return
		}
	}
}

func (l *link) serve(jobs []job) {
	for i, j := range jobs {
		reply, err := l.do(j.call)
		switch {
		case err == nil:
			j.done(reply)
		case l.conn != nil && (errors.Is(err, sarama.ErrUnsupportedVersion) || errors.Is(err, errUnencodable)):
			l.fail(jobs[i:i+1], err)
		case l.conn != nil && errors.Is(err, errTooLarge):
			l.disconnect() // the reply is still unread, but the other calls are not at fault
			l.fail(jobs[i:i+1], err)
		default:
			l.disconnect()
			queued := l.take(nil)
			l.fail(jobs[i:], err)
			l.fail(queued, err)
			return
		}
	}
}

func (l *link) fail(jobs []job, err error) {
	for _, j := range jobs {
		cause := err
		if j.call.Hinted && Permanent(err) {
			cause = errors.New("at the address that a fetch reply gave: " + err.Error())
		}
		j.done(Reply{Err: &fault.Broker{Addr: l.to.Addr, Err: cause}})
	}
}

// do carries out one call. It moves to a new connection only while it is
// certain that no broker has seen the request.
func (l *link) do(call Call) (Reply, error) {
	if l.conn != nil {
		l.conn.waitOutThrottle()
		if l.conn.usable(call.Wait, l.to.Lane) {
			reply, err := l.exchange(call)
			if !errors.Is(err, errUnsent) {
				return reply, err
			}
		}
		l.disconnect()
	}
	if l.ctx.Err() != nil {
		return Reply{}, ErrDropped
	}
	c, err := l.dialer.connect(l.ctx, l.to.Addr)
	if err != nil {
		return Reply{}, l.unlessDropped(err)
	}
	l.conn = c
	reply, err := l.exchange(call)
	if err == nil {
		l.dialer.admitted.Store(l.to.Addr, struct{}{})
	} else if l.dialer.sasl == nil && errors.Is(err, errHungUp) {
		l.disconnect()
		err = l.unlessDropped(l.dialer.explainFirstRequest(l.ctx, l.to.Addr, err))
	}
	return reply, err
}

func (l *link) exchange(call Call) (Reply, error) {
	return l.conn.call(call, l.dialer.cfg.RequestTimeout, l.dialer.cfg.MaxFetchReply)
}

func (l *link) unlessDropped(err error) error {
	if l.ctx.Err() != nil {
		return ErrDropped
	}
	return err
}

func (l *link) disconnect() {
	if l.conn != nil {
		l.conn.close()
		l.conn = nil
	}
}
