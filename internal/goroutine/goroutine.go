// Package goroutine identifies the calling goroutine. A Close inside a loop body
// must not wait for the reader, and one made elsewhere must; only the caller's
// identity tells them apart.
package goroutine

import (
	"bytes"
	"runtime"
	"strconv"
)

// ID is a goroutine's number. It is never 0.
type ID uint64

// Current reads the id from the first line of a stack trace, "goroutine 18
// [running]:". That takes microseconds, so do not call it for each record.
func Current() ID {
	var buf [40]byte
	line := bytes.TrimPrefix(buf[:runtime.Stack(buf[:], false)], []byte("goroutine "))
	digits, _, _ := bytes.Cut(line, []byte(" "))
	id, _ := strconv.ParseUint(string(digits), 10, 64) // the runtime always prints a number here
	return ID(id)
}
