// Package replay tests the loop and its state machines on one goroutine. A seed
// chooses the order of replies, callbacks, calls and timeouts, and so replays
// exactly, which whole consumers under Go's scheduler do not.
//
// KLOOP_SEEDS=1-1000 chooses the seeds.
package replay
