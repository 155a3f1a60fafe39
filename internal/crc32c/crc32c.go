// Package crc32c computes the checksum of record batches. It is the largest
// cost in reading them that is not the kernel's, so where the processor can
// multiply 512 bits at once, this package does that instead of hash/crc32.
package crc32c

import "hash/crc32"

var table = crc32.MakeTable(crc32.Castagnoli)

// Checksum returns the CRC-32C of b.
func Checksum(b []byte) uint32 {
	crc, n := prefix(b)
	return crc32.Update(crc, table, b[n:])
}
