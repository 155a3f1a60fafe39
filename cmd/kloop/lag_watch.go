package main

import (
	"math"
	"time"

	"github.com/kloop/kloop"
)

// rateWindow is how far back --watch looks. It spans many commits, which come
// seconds apart and would make a rate between two measurements jump.
const rateWindow = time.Minute

// lagHistory holds the measurements of the last rateWindow, oldest first.
type lagHistory []*lagReport

// add sets the rates and the times to catch up in a new report.
func (h *lagHistory) add(report *lagReport) {
	*h = append(*h, report)
	for len(*h) > 2 && report.Time.Sub((*h)[0].Time) > rateWindow {
		*h = (*h)[1:]
	}
	oldest := (*h)[0]
	elapsed := report.Time.Sub(oldest.Time).Seconds()
	if elapsed <= 0 {
		return
	}
	before := map[kloop.TopicPartition]partitionLag{}
	for _, row := range oldest.Partitions {
		before[row.key()] = row
	}

	var allWritten, allGained int64
	measured := false
	for i := range report.Partitions {
		row := &report.Partitions[i]
		old := before[row.key()]
		if row.Records == nil || old.Records == nil {
			continue
		}
		written, gained := *row.End-*old.End, *old.Records-*row.Records
		row.setRate(written, gained, elapsed)
		allWritten, allGained, measured = allWritten+written, allGained+gained, true
	}
	if measured {
		report.Total.setRate(allWritten, allGained, elapsed)
	}
}

// setRate takes the records written in so many seconds, and how much the lag shrank meanwhile.
func (l *lag) setRate(written, gained int64, seconds float64) {
	l.Rate = new(math.Round(float64(max(written+gained, 0))/seconds*10) / 10)
	switch {
	case *l.Records == 0:
		l.CatchUpSeconds = new(0.0)
	case gained > 0:
		l.CatchUpSeconds = new(math.Ceil(float64(*l.Records) / float64(gained) * seconds))
	}
}
