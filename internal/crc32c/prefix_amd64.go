//go:build !purego

package crc32c

import "golang.org/x/sys/cpu"

const (
	// stride is what fold takes in one step.
	stride = 256
	// Below leastFolded, fold's last step costs more than it saves.
	leastFolded = 4 * stride
	// mostFolded bounds a call of fold, which cannot be preempted.
	mostFolded = 1 << 20
)

var canFold = cpu.X86.HasAVX512F && cpu.X86.HasAVX512VPCLMULQDQ && cpu.X86.HasSSE42

// prefix returns the checksum of the first n bytes of b.
func prefix(b []byte) (crc uint32, n int) {
	for canFold && len(b)-n >= leastFolded {
		end := n + min(len(b)-n, mostFolded)&^(stride-1)
		crc, n = ^fold(^crc, b[n:end]), end
	}
	return crc, n
}

// fold advances the CRC register over b, whose length is a positive multiple of
// stride.
//
//go:noescape
func fold(register uint32, b []byte) uint32
