// Package sim runs whole consumers against kfake in virtual time, and gives what
// they did to the checker in tests/history.
//
// A seed chooses the protocol, the members, their readers and calls, and the
// faults. Half of the seeds also have a theme: transactions, truncations or reads
// to the end. Most add extras, such as Assign, saramacompat, Run's options, slow
// links or stale brokers. Then the faults stop, and the group must settle and
// close cleanly.
//
//	go test -race ./tests/sim                                 # the quick set
//	KLOOP_SEEDS=1-10000 go test -race -timeout 2h ./tests/sim # any range
//	KLOOP_SEEDS=17,40-45 go test -count 20 ./tests/sim        # chase a failure
//
// A failure prints its seed and its history; -v adds how often each state and
// fault was reached. Go's scheduler and kfake's choices are not seeded, so a seed
// may need several runs to fail again.
package sim
