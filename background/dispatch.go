package background

import (
	"fmt"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/feed"
)

// dispatch gives an event to the part that handles it.
func (l *Loop) dispatch(e events.Event) {
	switch e := e.(type) {
	case completion:
		e.apply()
		l.group.applyMemberOutput()
	case events.ChunkRead:
		l.fetching.onChunkRead(e.Chunk)
	case events.CapacityAvailable:
		l.fetching.onCapacityAvailable(e)
	case events.Unreadable:
		l.fetching.onUnreadable(e)
	case events.CallbackDone:
		l.onCallbackDone(e)
	case events.ReaderAlive:
		l.readers.onReaderAlive(e)
	case events.Subscribe:
		l.subscriber.onSubscribe(e)
	case events.Stop:
		l.subscriber.onStop(e)
		e.Done(nil)
	case events.WatchCatchUp:
		l.catchUp.onWatch(e)
		e.Done(nil)
	case events.Unsubscribe:
		l.catchUp.checkBeforeEnd()
		e.Send(l.subscriber.onUnsubscribe(e), nil)
	case events.LeaveOnClose:
		l.catchUp.checkBeforeEnd()
		e.Send(l.onLeaveOnClose(e), nil)
	case events.Hurry:
		l.onHurry()
	case events.Commit:
		l.commits.onCommit(e)
	case events.CommitOffsets:
		l.commits.onCommitOffsets(e)
	case events.Seek:
		e.Done(l.positions.onSeek(e))
	case events.Pause:
		e.Done(l.positions.onPause(e))
	case events.Leases:
		e.Send(l.parts.leases(e.Partitions))
	case events.Committed:
		l.lookups.onCommitted(e)
	case events.Partitions:
		l.lookups.onPartitions(e)
	case events.Offsets:
		l.lookups.onOffsets(e)
	case events.GroupMetadata:
		l.commits.onGroupMetadata(e)
	case events.BeginTxn:
		e.Done(l.positions.onBeginTxn(e))
	case events.EndTxn:
		l.positions.onEndTxn(e)
		e.Done(nil)
	case events.GetStatus: // answered at the end of the turn
	case interface{ Done(error) }:
		e.Done(fmt.Errorf("kloop: internal error: the loop does not know the event %T", e))
	default:
		l.report.warn("the loop does not know an event", fmt.Errorf("internal error: %T", e))
	}
}

func (l *Loop) onCallbackDone(e events.CallbackDone) {
	if e.Err != nil {
		l.report.warn("a listener's callback failed", e.Err)
	}
	c := l.subs.findCall(e.Callback)
	if c == nil {
		return
	}
	c.forget()
	if c.Kind == feed.OnGap {
		l.positions.onGapAnswered(c, e.Err)
	} else {
		l.lifecycle.onCallbackDone(c, e.Err)
	}
}
