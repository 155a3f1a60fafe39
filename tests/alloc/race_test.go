//go:build race

package alloc_test

// Under the race detector, sync.Pool drops a quarter of what it is given.
const poolsKeep = false
