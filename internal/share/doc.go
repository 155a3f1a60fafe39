// Package share is the share group protocol (KIP-932), as three state machines:
//
//   - [Member] heartbeats, and learns which partitions to fetch.
//   - [Sessions] fetches from their leaders, keeps the locks on what it acquired,
//     and sends acknowledgements.
//   - [Demand] says how many records to acquire.
//
// None has a goroutine, lock, clock or socket. Package shareloop drives them.
package share
