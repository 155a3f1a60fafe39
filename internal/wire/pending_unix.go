//go:build unix

package wire

import (
	"errors"
	"net"
	"syscall"
)

// hasNoPendingData reports whether an idle socket is open with nothing to read.
// It does not wait. A broker sends nothing unasked, so pending data means that it
// is closing the connection. After false the socket must not be used.
func hasNoPendingData(socket net.Conn) bool {
	tcp, ok := socket.(*net.TCPConn)
	if !ok {
		return true
	}
	raw, err := tcp.SyscallConn()
	if err != nil {
		return false
	}
	var readErr error
	err = raw.Read(func(fd uintptr) bool {
		var b [1]byte
		_, readErr = syscall.Read(int(fd), b[:])
		return true
	})
	return err == nil && errors.Is(readErr, syscall.EAGAIN)
}
