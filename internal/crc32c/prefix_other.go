//go:build !amd64 || purego

package crc32c

func prefix([]byte) (crc uint32, n int) { return 0, 0 }
