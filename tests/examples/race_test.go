//go:build race

package examples_test

// The examples are built as the test was, which also reuses its build cache.
var buildFlags = []string{"-race"}
