//go:build !race

package alloc_test

const poolsKeep = true
