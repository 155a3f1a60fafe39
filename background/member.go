package background

import (
	"slices"

	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/notify"
	"github.com/kloop/kloop/membership"
)

func (l *Loop) newMember() {
	cfg := l.cfg.Member
	if l.classic {
		l.member = membership.NewClassic(cfg)
		return
	}
	cfg.SessionTimeout = l.cfg.ConsumerSession
	l.member = membership.NewConsumer(cfg)
}

// hearMember runs the member's timers and acts on its news.
func (l *Loop) hearMember() {
	if l.member == nil {
		return
	}
	l.member.Tick(l.now)
	news := l.member.TakeNews()
	if news.Lost != nil {
		l.lose(news.Lost)
	}
	if news.Retarget {
		l.reassign, l.again = true, true
	}
	if news.Confirmed {
		l.commits.Confirm()
	}
	if news.Rediscover {
		l.coord.stale = true
	}
	if news.Report != nil {
		l.reportAll("group", fault.DeniedBy(l.coord.addr, news.Report))
	}
	if leader, ok := l.member.(membership.Leader); ok {
		l.serveLeader(leader, news)
	}
	switch {
	case news.Unsupported && l.closing != nil:
	case news.Unsupported && l.cfg.Fallback:
		l.log.Debug("using the classic group protocol", notify.Err(news.Fatal))
		l.classic = true
		l.newMember()
		l.subscriptionsChanged()
	case news.Fatal != nil:
		l.fail(fault.DeniedBy(l.coord.addr, news.Fatal))
	}
}

// serveLeader gives a classic member the metadata and the goroutine that it needs.
func (l *Loop) serveLeader(leader membership.Leader, news membership.News) {
	if watched := leader.Watched(); !slices.Equal(watched, l.watched) {
		l.watched = slices.Clone(watched)
		l.wantMetadata()
	}
	if news.Refresh {
		l.cluster.RefreshNow()
	}
	if plan := news.Plan; plan != nil {
		l.io.Go(func() {
			result := plan()
			l.complete(func() { leader.Planned(l.now, result) })
		})
	}
}

// fail ends the membership for good.
func (l *Loop) fail(err error) {
	l.fatal = err
	l.lose(err)
	l.log.Warn("the consumer cannot stay in its group", notify.Err(err))
	for _, sub := range l.subs {
		sub.Feed.SetFatal(err)
	}
}
