package shareloop

import (
	"fmt"
	"time"

	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/share"
)

// failingFor is how long something may fail before the consumer is not ready.
const failingFor = 10 * time.Second

// Status is a snapshot. The root package documents its fields.
type Status struct {
	Reason        string
	State         kafka.MemberState
	MemberID      string
	Epoch         int32
	Coordinator   string
	LastHeartbeat time.Time
	LastError     error
	MissingTopics []string
	Partitions    []share.PartitionStatus
}

func (l *loop) status(now time.Time) Status {
	g, member := l.group, l.group.member.Status()
	s := Status{
		MemberID: l.cfg.Share.MemberID, Epoch: member.Epoch, Coordinator: g.coord.Addr(),
		LastHeartbeat: member.LastHeartbeat, LastError: l.log.last,
		MissingTopics: g.missingTopics(), Partitions: l.sessions.Status(),
	}
	switch {
	case l.closing != nil:
		s.State, s.Reason = kafka.StateLeaving, "the consumer is closing"
	case member.Failed:
		s.State, s.Reason = kafka.StateFailed, member.Err.Error()
	case len(g.topics) == 0:
		s.State, s.Reason = kafka.StateIdle, "there is no subscription"
	case g.away:
		s.State, s.Reason = kafka.StateIdle, "nothing was read within the max poll interval"
	case member.Epoch == 0:
		s.State, s.Reason = kafka.StateJoining, "the consumer is not in its group"
	case !g.member.Joined():
		s.State, s.Reason = kafka.StateReconciling, l.trouble(now, s)
	default:
		s.State, s.Reason = kafka.StateStable, l.trouble(now, s)
	}
	return s
}

// trouble says what keeps a member of the group from being ready, or "".
func (l *loop) trouble(now time.Time, s Status) string {
	if f := l.group.member.Status().Failure; f.Err != nil && now.Sub(f.Since) > failingFor {
		return f.Err.Error()
	}
	if silence := l.group.coord.Silence(now); silence > failingFor {
		return fmt.Sprintf("the coordinator has not answered for %v", silence.Round(time.Second))
	}
	if err := l.group.refusedTopic(l.group.topics); err != nil {
		return err.Error()
	}
	for _, p := range s.Partitions {
		// A broker is not tried again while no worker is free, so only further errors show that one lasts.
		if p.Latest.Sub(p.Since) > failingFor {
			return p.Err.Error()
		}
	}
	return ""
}
