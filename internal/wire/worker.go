package wire

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/fault"
)

type job struct {
	call Call
	done func(Reply)
}

// worker is an endpoint's queue of calls and the goroutine that sends them. It
// replaces its connection when that fails.
type worker struct {
	dialer *dialer
	to     Endpoint
	peer   *peer
	ctx    context.Context
	cancel context.CancelCauseFunc
	wake   chan struct{}
	ended  chan struct{}

	mu    sync.Mutex
	queue []job

	conn *conn // belongs to the goroutine
}

func newWorker(d *dialer, to Endpoint) *worker {
	w := &worker{dialer: d, to: to, peer: d.peer(to.Addr), wake: make(chan struct{}, 1), ended: make(chan struct{})}
	w.ctx, w.cancel = context.WithCancelCause(context.Background())
	return w
}

func (w *worker) push(j job) {
	w.mu.Lock()
	w.queue = append(w.queue, j)
	w.mu.Unlock()
	w.signal()
}

// drop ends the worker. Nothing may be pushed afterwards.
func (w *worker) drop() {
	w.cancel(ErrDropped)
	w.signal()
}

func (w *worker) signal() {
	select {
	case w.wake <- struct{}{}:
	default:
	}
}

// take empties the queue, which goes on in spare.
func (w *worker) take(spare []job) []job {
	w.mu.Lock()
	defer w.mu.Unlock()
	jobs := w.queue
	w.queue = spare[:0]
	return jobs
}

// run serves the queue until the worker is dropped. It starts after the
// endpoint's previous worker has ended, which keeps replies in order across a Drop.
func (w *worker) run(previous *worker) {
	defer close(w.ended)
	defer w.disconnect()
	if previous != nil {
		<-previous.ended
	}
	var jobs []job
	for range w.wake {
		dropped := w.ctx.Err() != nil // read first, so that no job can follow the last take
		jobs = w.take(jobs)
		w.serve(jobs)
		clear(jobs)
		if dropped {
			return
		}
	}
}

func (w *worker) serve(jobs []job) {
	for i, j := range jobs {
		reply, err := w.do(j.call)
		switch {
		case err == nil:
			j.done(reply)
		case w.conn != nil && (errors.Is(err, sarama.ErrUnsupportedVersion) || errors.Is(err, errUnencodable)):
			w.fail(jobs[i:i+1], err)
		case w.conn != nil && errors.Is(err, errTooLarge):
			w.disconnect() // the reply is still unread, but the other calls are not at fault
			w.fail(jobs[i:i+1], err)
		default:
			w.disconnect()
			var outdated []*conn
			if errors.Is(err, sarama.ErrRebootstrapRequired) {
				outdated = w.dialer.allConns() // listed before the caller hears, and dials again
			}
			w.fail(slices.Concat(jobs[i:], w.take(nil)), err)
			for _, c := range outdated {
				c.cancel(ErrDropped)
			}
			return
		}
	}
}

func (w *worker) fail(jobs []job, err error) {
	for _, j := range jobs {
		cause := err
		if j.call.Tentative {
			cause = temporary{err}
		}
		j.done(Reply{Err: &fault.Broker{Addr: w.to.Addr, Err: cause}})
	}
}

// do carries out one call. It moves to a new connection only while it is
// certain that no broker has seen the request.
func (w *worker) do(call Call) (Reply, error) {
	if w.conn != nil {
		sleep(w.conn.ctx, time.Until(w.conn.throttledUntil))
		if w.conn.usable(call.Wait, w.to.Kind) {
			reply, err := w.exchange(call)
			if !errors.Is(err, errUnsent) {
				return reply, err
			}
		}
		w.disconnect()
	}
	c, err := w.dialer.connect(w.ctx, w.to.Addr)
	if err != nil {
		return Reply{}, w.unlessDropped(err)
	}
	w.conn = c
	reply, err := w.exchange(call)
	if w.dialer.sasl == nil && errors.Is(err, errHungUp) {
		w.disconnect()
		err = w.unlessDropped(w.dialer.explainFirstRequest(w.ctx, w.to.Addr, err))
	}
	return reply, err
}

// exchange sends a call, after making sure that the connection leads to the
// right cluster. A Metadata reply shows that by itself.
func (w *worker) exchange(call Call) (Reply, error) {
	if call.Req != nil && call.Req.Key() == kmsg.Metadata.Int16() {
		return w.sendAndVerify(call)
	}
	if !w.conn.verified {
		if check := w.dialer.identity.checkRequest(w.conn, w.to.Addr); check != nil {
			if _, err := w.sendAndVerify(*check); err != nil {
				return Reply{}, err
			}
		}
	}
	if call.Req == nil {
		return Reply{}, nil
	}
	return w.send(call)
}

func (w *worker) sendAndVerify(call Call) (Reply, error) {
	reply, err := w.send(call)
	if err == nil {
		err = w.dialer.identity.judge(w.to.Addr, reply.Resp)
	}
	w.conn.verified = err == nil
	return reply, err
}

// send makes one request, and shares what came of it with the other connections.
func (w *worker) send(call Call) (Reply, error) {
	d, key, start := w.dialer, call.Req.Key(), time.Now()
	reply, err := w.conn.call(call, d.cfg.RequestTimeout, d.cfg.MaxFetchReply)
	_, everAnswered := d.answered.Load(key)
	if err == nil {
		w.peer.gaveReply.Store(true)
		if !everAnswered {
			d.answered.Store(key, nil)
		}
		return reply, nil
	}
	silence := min(time.Since(start), w.conn.socket.silence())
	gaveUp := errors.Is(err, ErrDropped) && silence-call.Wait >= overdueAfter
	switch {
	case gaveUp, errors.Is(err, os.ErrDeadlineExceeded):
		w.peer.closeSilent(silence / 2)
	case !everAnswered && errors.Is(err, errHungUp):
		err = fmt.Errorf("%w; if a proxy on the way does not know that version, set WithMaxVersion to an older Kafka", err)
	}
	return Reply{}, err
}

func (w *worker) unlessDropped(err error) error {
	if w.ctx.Err() != nil {
		return ErrDropped
	}
	return err
}

func (w *worker) disconnect() {
	if w.conn != nil {
		w.conn.close()
		w.conn = nil
	}
}
