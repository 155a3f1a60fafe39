package fetcher

import (
	"time"

	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/metadata"
	"github.com/kloop/kloop/internal/wire"
)

// endInterval is how often the ends of partitions that are held back are looked up.
const endInterval = 2 * time.Second

// endWatch keeps End, and so the lag, up to date while no fetch reply does.
type endWatch struct {
	cluster       *metadata.Cluster
	agenda        *agenda
	readCommitted bool

	at     time.Time      // of the next look; zero while every partition is polled
	asking map[int32]bool // by node
}

func watchesEnd(now time.Time, p *Partition) bool {
	switch {
	case p.route.broker == nil || p.route.leader.Node < 0:
		return false
	case p.need == needPoll:
		return p.End < 0 || now.Sub(p.route.broker.link.ThrottledUntil) < endInterval
	}
	return p.need == needResume || p.need == needReader || p.need == needCatchUp || p.stage == stageGap
}

// notice takes a partition whose need has been assessed.
func (w *endWatch) notice(now time.Time, p *Partition) {
	if watchesEnd(now, p) {
		w.schedule(now)
	}
}

func (w *endWatch) schedule(now time.Time) {
	if w.at.IsZero() {
		w.at = now.Add(endInterval)
	}
}

func (w *endWatch) plan(alarm *backoff.Alarm, parts []*Partition) {
	if !w.at.IsZero() && !alarm.Now.Before(w.at) {
		w.at = time.Time{}
		w.look(alarm.Now, parts)
	}
	alarm.Add(w.at)
}

func (w *endWatch) look(now time.Time, parts []*Partition) {
	var due lookups
	for _, p := range parts {
		if !watchesEnd(now, p) {
			continue
		}
		w.schedule(now)
		if p.waitsForRoom() {
			p.forgetPassingFailure()
		}
		node := p.route.leader.Node
		if !p.state.has(endReported) && !w.asking[node] {
			due.add(lookupKind{node: node, question: askEndForLag, readCommitted: w.readCommitted}, p)
		}
		p.state &^= endReported
	}
	for _, l := range due {
		w.asking[l.kind.node] = true
	}
	due.send(now, w.cluster, &w.agenda.out)
}

// handle takes the answers. A failure is no partition's, as none was to be fetched.
func (w *endWatch) handle(now time.Time, l *Lookup, reply wire.Reply) {
	delete(w.asking, l.kind.node)
	if reply.Err != nil {
		w.cluster.Suspect(l.To.Addr)
	}
	all := answers(reply.Resp)
	for _, a := range l.asked {
		p := a.Partition
		got, answered := all[p.TopicPartition]
		switch {
		case !a.Stands() || p.state.has(endReported):
		case !answered || got.err != nil:
			w.cluster.Refresh()
		case got.offset >= 0 && got.offset != p.End:
			p.setEnd(now, got.offset)
			p.touch()
		}
	}
}
