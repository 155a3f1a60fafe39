package wire

import (
	"net"
	"sync"
	"time"
)

// timedSocket times out on silence. Every read that brings bytes restarts its
// timer, so a large reply on a slow link may take as long as it needs.
type timedSocket struct {
	net.Conn
	timer *time.Timer

	mu       sync.Mutex
	timeout  time.Duration
	lastRead time.Time
}

func newTimedSocket(conn net.Conn, timeout time.Duration, onTimeout func()) *timedSocket {
	return &timedSocket{Conn: conn, timer: time.AfterFunc(timeout, onTimeout), timeout: timeout, lastRead: time.Now()}
}

func (s *timedSocket) Read(p []byte) (int, error) {
	n, err := s.Conn.Read(p)
	if n > 0 {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.lastRead = time.Now()
		s.timer.Reset(s.timeout)
	}
	return n, err
}

func (s *timedSocket) startTimer(timeout time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.timeout = timeout
	s.timer.Reset(timeout)
}

// silence returns how long ago the last byte arrived.
func (s *timedSocket) silence() time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	return time.Since(s.lastRead)
}
