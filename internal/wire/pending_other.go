//go:build !unix

package wire

import "net"

// hasNoPendingData assumes that an idle socket is open, because this platform
// has no way to look without waiting.
func hasNoPendingData(net.Conn) bool { return true }
