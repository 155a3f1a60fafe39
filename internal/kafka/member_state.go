package kafka

// MemberState is a consumer's place in its group, as a status shows it. The root
// package documents the states.
type MemberState uint8

// The states.
const (
	StateIdle MemberState = iota
	StateJoining
	StateReconciling
	StateStable
	StateLeaving
	StateFailed
)

// String is the state's name in a status.
func (s MemberState) String() string {
	return [...]string{"idle", "joining", "reconciling", "stable", "leaving", "failed"}[s]
}
