package appthread

import (
	"bytes"
	"runtime"
)

// goroutineID tells a Close inside a loop body from one made elsewhere. The
// first must not wait for the reader, and the second must.
type goroutineID uint64

// currentGoroutine reads the id from the first line of a stack trace,
// "goroutine 18 [running]:". That takes microseconds, so it is never done for
// each record.
func currentGoroutine() goroutineID {
	var buf [40]byte
	line := bytes.TrimPrefix(buf[:runtime.Stack(buf[:], false)], []byte("goroutine "))
	var id goroutineID
	for _, c := range line {
		if c < '0' || c > '9' {
			break
		}
		id = id*10 + goroutineID(c-'0')
	}
	return id
}
