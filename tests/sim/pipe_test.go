package sim

import (
	"context"
	"io"
	"net"
	"sync"
	"syscall"
	"time"
)

// frame is a request or reply on its way.
type frame struct {
	data []byte
	due  time.Time
	// request says that it is owed a reply.
	request bool
	// arrive runs just before the frame can be read.
	arrive func()
}

// stream is one direction of a connection. Frames arrive in order, each no
// sooner than it is due.
type stream struct {
	mu     sync.Mutex
	frames []frame
	ended  bool
	// owed counts the requests that a broker has read and not answered. Like Kafka,
	// it notices a hang-up only after those. Otherwise kfake would keep a member
	// for ever whose connection closed during its JoinGroup.
	owed int
	wake chan struct{}
}

func newStream() *stream { return &stream{wake: make(chan struct{}, 1)} }

func (s *stream) change(f func()) {
	s.mu.Lock()
	f()
	s.mu.Unlock()
	select {
	case s.wake <- struct{}{}:
	default:
	}
}

func (s *stream) send(f frame) (sent bool) {
	s.change(func() {
		if sent = !s.ended; sent {
			s.frames = append(s.frames, f)
		}
	})
	return sent
}

// end lets the frames on their way arrive, and abort loses them.
func (s *stream) end()   { s.change(func() { s.ended = true }) }
func (s *stream) abort() { s.change(func() { s.ended, s.frames = true, nil }) }

func (s *stream) Read(p []byte) (int, error) {
	for {
		n, wait, err := s.take(p)
		switch {
		case n > 0 || err != nil || len(p) == 0:
			return n, err
		case wait > 0:
			timer := time.NewTimer(wait)
			select {
			case <-s.wake:
			case <-timer.C:
			}
			timer.Stop()
		default:
			<-s.wake
		}
	}
}

func (s *stream) take(p []byte) (n int, wait time.Duration, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.frames) == 0 {
		if s.ended && s.owed == 0 {
			err = io.EOF
		}
		return 0, 0, err
	}
	f := &s.frames[0]
	if wait = time.Until(f.due); wait > 0 {
		return 0, wait, nil
	}
	if f.arrive != nil {
		f.arrive()
		f.arrive = nil
	}
	n = copy(p, f.data)
	if f.data = f.data[n:]; len(f.data) == 0 {
		s.owed += when(f.request, 1)
		s.frames = s.frames[1:]
	}
	return n, 0, nil
}

// socket is one end of a connection. Both kloop and kfake write a frame at a
// time, and neither needs deadlines.
type socket struct {
	*stream
	addr  address
	write func(frame []byte) (sent bool)
	close func()
}

func (s *socket) Write(p []byte) (int, error) {
	if !s.write(append([]byte(nil), p...)) {
		return 0, syscall.EPIPE
	}
	return len(p), nil
}

func (s *socket) Close() error                     { s.close(); return nil }
func (s *socket) LocalAddr() net.Addr              { return s.addr }
func (s *socket) RemoteAddr() net.Addr             { return s.addr }
func (s *socket) SetDeadline(time.Time) error      { return nil }
func (s *socket) SetReadDeadline(time.Time) error  { return nil }
func (s *socket) SetWriteDeadline(time.Time) error { return nil }

type address string

func (a address) Network() string { return "sim" }
func (a address) String() string  { return string(a) }

// port is a broker's listener. It exists only in memory.
type port struct {
	addr    address
	sockets chan net.Conn
	closed  context.Context
	close   context.CancelFunc
}

func (p *port) Accept() (net.Conn, error) {
	select {
	case s := <-p.sockets:
		return s, nil
	case <-p.closed.Done():
		return nil, net.ErrClosed
	}
}

func (p *port) Close() error   { p.close(); return nil }
func (p *port) Addr() net.Addr { return p.addr }
