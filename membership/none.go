package membership

import (
	"time"

	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/wire"
)

// None is the Member of a consumer that joins no group. Its commits carry no
// member id. The zero value is ready.
type None struct{ state State }

//revive:disable:exported Each method implements Member.

func (*None) Subscribe(Subscription)                 {}
func (*None) Announced() bool                        { return true }
func (*None) Target() Set                            { return nil }
func (*None) Hold(Partition)                         {}
func (*None) Release(Partition)                      {}
func (*None) Tick(time.Time)                         {}
func (*None) Next(time.Time, wire.ConnKind) *Request { return nil }
func (*None) Handle(time.Time, *Request, wire.Reply) {}
func (*None) Wake(*backoff.Alarm)                    {}
func (*None) TakeOutput() Output                     { return Output{} }
func (*None) Identity() (Identity, bool)             { return Identity{Epoch: -1}, true }
func (*None) CheckMembership(Identity)               {}
func (*None) Settled(time.Time) bool                 { return true }
func (n *None) Close(kafka.LeaveMode)                { n.state = StateClosed }
func (n *None) Status() Status                       { return Status{State: n.state} }
