package background

import (
	"log/slog"
	"time"

	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/coordinator"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/notify"
	"github.com/kloop/kloop/internal/wire"
	"github.com/kloop/kloop/membership"
)

// groupDriver acts on what the member and the assignment ask for, and decides
// which request goes to the coordinator next.
type groupDriver struct {
	*state
	report    *reporter
	net       *network
	coord     *coordinator.Client
	commits   *committer
	lifecycle *lifecycle
	lookups   *lookups
	topics    *topicWatch
	// lookupFirst is set after a commit, so that commits and lookups take turns.
	lookupFirst bool
	// offsetsFirst is set when a heartbeat has been answered. From a slow coordinator
	// the next is due by then, so a commit or a lookup would never get a turn.
	offsetsFirst bool
}

// applyMemberOutput runs the member's timers and acts on what it reports.
func (g *groupDriver) applyMemberOutput() {
	g.assignment.Tick(g.now)
	out := g.assignment.TakeOutput()
	if out.Lost != nil {
		g.lifecycle.loseAll(out.Lost)
	}
	if out.Retarget {
		g.reassign, g.again = true, true
	}
	if out.Confirmed {
		g.commits.queue.Confirm()
	}
	if out.Rediscover {
		g.coord.Rediscover()
	}
	if out.JoinLost {
		g.coord.AbortJoin()
	}
	if out.InstanceTaken != nil {
		g.report.log.Warn("the group still has a member with this instance id, which crashed or is still running; "+
			"under KIP-848 this one must wait for that session to end, and under ProtocolClassic it would take over at once",
			slog.String("instance", g.cfg.Member.InstanceID), notify.Err(out.InstanceTaken))
	}
	if out.Report != nil {
		g.report.toAllReaders("group", fault.DeniedBy(g.coord.Addr(), out.Report))
	}
	if leader := g.assignment.rules().leader; leader != nil {
		g.serveLeader(leader, out)
	}
	switch {
	case out.Unsupported && g.closing.called():
	case out.Unsupported && g.cfg.Fallback:
		g.report.log.Debug("using the classic group protocol", notify.Err(out.Fatal))
		g.assignment = newClassicGroup(g.state)
		g.subscriptionsChanged()
	case out.Fatal != nil:
		g.fail(fault.DeniedBy(g.coord.Addr(), out.Fatal))
	}
}

// serveLeader gives a classic member the metadata and the goroutine that it needs.
func (g *groupDriver) serveLeader(leader membership.Leader, out membership.Output) {
	g.topics.setGroupTopics(leader.Watched())
	if out.Refresh {
		g.cluster.RefreshNow()
	}
	if plan := out.Plan; plan != nil {
		g.net.Go(func() {
			result := plan()
			g.net.onLoop(func() { leader.Planned(g.now, result) })
		})
	}
}

// fail ends the membership for good.
func (g *groupDriver) fail(err error) {
	g.fatal = err
	g.lifecycle.loseAll(err)
	g.report.log.Warn("the consumer cannot stay in its group", notify.Err(err))
	for _, sub := range g.subs.list {
		sub.Feed.SetFatal(err)
	}
}

// reconcile revokes and grants partitions until the right ones are owned. Each
// comes and goes by itself; none waits for another.
func (g *groupDriver) reconcile() {
	if !g.reassign {
		return
	}
	g.reassign = false
	todo := g.assignment.plan()
	g.parts.unread = todo.unread
	for _, topic := range todo.maybeDeleted {
		g.topics.holdCommits(topic)
	}
	for _, p := range todo.revoke {
		g.lifecycle.revokeForRebalance(p)
	}
	for _, granted := range todo.grant {
		g.lifecycle.grant(granted)
	}
}

// sendRequests fills the coordinator's free connections. Heartbeats go first.
func (g *groupDriver) sendRequests() {
	g.coord.Tick(g.now, g.assignment.rules().session, g.needsCoordinator())
	g.commits.queue.Tick(g.now, g.coord.Err())
	if g.coord.CanSend(wire.ConnJoin) {
		g.sendMemberRequest(wire.ConnJoin)
	}
	if !g.coord.CanSend(wire.ConnCoordinator) {
		return
	}
	offsetsFirst := g.offsetsFirst
	g.offsetsFirst = false
	if offsetsFirst && g.sendOffsetRequest() {
		return
	}
	if !g.sendMemberRequest(wire.ConnCoordinator) {
		g.sendOffsetRequest()
	}
}

func (g *groupDriver) needsCoordinator() bool {
	inUse := len(g.subs.list) > 0 && g.fatal == nil || !g.assignment.Announced() || len(g.lookups.committed) > 0
	return inUse && g.cfg.Member.Group != ""
}

// sendOffsetRequest sends a commit or a lookup, and reports whether one was due.
func (g *groupDriver) sendOffsetRequest() bool {
	if g.lookupFirst && g.lookups.sendCommitted() {
		g.lookupFirst = false
		return true
	}
	g.lookupFirst = g.commits.send()
	return g.lookupFirst || g.lookups.sendCommitted()
}

// sendMemberRequest sends the member's request, and reports whether one was due.
func (g *groupDriver) sendMemberRequest(conn wire.ConnKind) bool {
	member := g.assignment
	req := member.Next(g.now, conn)
	if req != nil {
		g.coord.Send(g.now, coordinator.Request{Call: req.Call, Kind: conn, Joining: req.Joining}, func(now time.Time, reply wire.Reply) {
			g.offsetsFirst = conn == wire.ConnCoordinator && reply.Err == nil
			member.Handle(now, req, reply)
		})
	}
	g.applyMemberOutput()
	return req != nil
}

func (g *groupDriver) wake(alarm *backoff.Alarm) {
	g.assignment.Wake(alarm)
	g.coord.Wake(alarm)
}
