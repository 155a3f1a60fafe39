//go:build !unix

package wire

import "net"

// quiet assumes that an idle socket is open: this platform has no way to look
// without waiting.
func quiet(net.Conn) bool { return true }
