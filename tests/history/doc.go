// Package history records what consumers and brokers did, and checks the record
// against kloop's rules. It imports nothing of kloop, so the simulation, the
// driver of the loop and the runs on a real cluster all share it.
//
// One process records into a [Log]. Separate processes each use a [Writer], and
// [Merge] orders their files by time:
//
//	checker := history.NewChecker(history.Config{SettleWithin: time.Minute})
//	for e, err := range history.Merge(files...) {
//		require.NoError(t, err)
//		checker.Add(e)
//	}
//	require.Empty(t, checker.Finish())
//
// The checker streams, and keeps ranges of offsets, so its memory does not grow
// with the number of deliveries.
//
// # What to record
//
// The least that is useful is Produced; Call and Return around each read and
// each callback, OnGap included; Deliver and Done; and Impaired, Recovered and
// Killed around faults. Every other kind turns on more checks. Record a cause
// before it can take effect, and an effect after it has happened; each [Kind]
// says which it is. All members belong to one group and reset to the earliest
// offset.
package history
