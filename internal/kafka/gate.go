package kafka

// Gate is a reason for not fetching a partition. The root package documents them.
type Gate uint8

// The gates.
const (
	GateOpen Gate = iota
	GateAnnouncing
	GatePositioning
	GateGap
	GateNoLeader
	GateError
	GatePaused
	GateBackPressure
	GateBufferFull
	GateThrottled
	GateAtEnd
	GateStopped
	GateRevoking
)

var gateNames = [...]string{
	GateOpen: "", GateAnnouncing: "announcing", GatePositioning: "positioning", GateGap: "gap",
	GateNoLeader: "no-leader", GateError: "error", GatePaused: "paused", GateBackPressure: "back-pressure",
	GateBufferFull: "buffer-full", GateThrottled: "throttled", GateAtEnd: "at-end", GateStopped: "stopped",
	GateRevoking: "revoking",
}

// String is the gate's name in a status.
func (g Gate) String() string { return gateNames[g] }
