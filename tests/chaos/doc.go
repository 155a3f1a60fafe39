// Package chaos puts faults into three real Kafka nodes and into consumers that
// run as processes of their own, and checks the recorded history. One group for
// each protocol reads the same topics at once. Start it with tests/chaos/run.
package chaos
