package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/kloop/kloop"
)

// ageTimeout bounds reading the records that give the lag in time.
const ageTimeout = 10 * time.Second

// lagReport is one measurement of a group. It is also the JSON that --json writes.
type lagReport struct {
	group
	Time       time.Time      `json:"time"`
	Members    int            `json:"members"`
	Partitions []partitionLag `json:"partitions"`
	Total      lag            `json:"total"`

	// incomplete says which offsets could not be looked up, and noAges which records could not be read.
	incomplete, noAges error
}

type partitionLag struct {
	Topic     string   `json:"topic"`
	Partition int32    `json:"partition"`
	Owners    []member `json:"owners"` // a share group may have several
	Committed *int64   `json:"committed"`
	End       *int64   `json:"end"`
	lag
}

// lag is how far behind a partition or a whole group is. A nil field is not known.
type lag struct {
	Records *int64 `json:"lag"`
	// Seconds is the age of the oldest record that is not committed.
	Seconds *float64 `json:"lag_seconds"`

	// Only --watch sets these. Rate is the records committed each second.
	Rate           *float64 `json:"rate,omitempty"`
	CatchUpSeconds *float64 `json:"catch_up_seconds,omitempty"`
}

func (p partitionLag) key() kloop.TopicPartition {
	return kloop.TopicPartition{Topic: p.Topic, Partition: p.Partition}
}

// measureLag covers every partition of each topic in which the group has an offset or an assignment.
func (a *admin) measureLag(ctx context.Context, name string) (*lagReport, error) {
	// The committed offsets are read before the ends, so that none is past its end.
	p, err := a.progress(ctx, name)
	if err != nil {
		return nil, err
	}
	report := &lagReport{group: p.group, Time: time.Now(), Members: len(p.members), Partitions: []partitionLag{}}
	owners := map[kloop.TopicPartition][]member{}
	for _, m := range p.members {
		for _, tp := range m.partitions {
			owners[tp] = append(owners[tp], m)
		}
	}
	used := byTopic(slices.AppendSeq(slices.Collect(maps.Keys(owners)), maps.Keys(p.committed)))
	delete(used, "") // a topic that has just been deleted has only an id
	names := slices.Sorted(maps.Keys(used))
	topics, err := a.topics(ctx, names)
	if err != nil {
		return nil, err
	}
	var tps []kloop.TopicPartition
	for _, name := range names {
		tps = append(tps, topics[name].partitions...)
		report.incomplete = errors.Join(report.incomplete, topics[name].err)
	}
	starts, ends, failed := a.logBounds(ctx, tps)
	report.incomplete = errors.Join(report.incomplete, p.failed.join(), failed.join())

	behind := map[kloop.TopicPartition]kloop.Position{}
	for _, tp := range tps {
		row := partitionLag{
			Topic: tp.Topic, Partition: tp.Partition, Owners: append([]member{}, owners[tp]...),
			Committed: p.committed.get(tp), End: ends.get(tp),
		}
		if row.Committed != nil && row.End != nil {
			// Records that retention has deleted will never be read, so they do not count.
			next := max(*row.Committed, starts[tp])
			row.Records = cmp.Or(p.shareLag.get(tp), new(max(*row.End-next, 0)))
			if *row.Records > 0 {
				behind[tp] = kloop.AtOffset(next)
			} else {
				row.Seconds = new(0.0)
			}
		}
		report.Partitions = append(report.Partitions, row)
	}
	ages, err := a.ages(ctx, behind)
	if err != nil {
		report.noAges = fmt.Errorf("the lag in time is not known everywhere: %w", err)
	}
	report.addAgesAndTotal(ages)
	return report, ctx.Err()
}

// addAgesAndTotal sums the lag in records, and takes the greatest lag in time.
func (r *lagReport) addAgesAndTotal(ages map[kloop.TopicPartition]time.Duration) {
	for i := range r.Partitions {
		row := &r.Partitions[i]
		if age, ok := ages[row.key()]; ok {
			row.Seconds = new(age.Round(time.Millisecond).Seconds())
		}
		if row.Records != nil {
			r.Total.Records = new(orZero(r.Total.Records) + *row.Records)
		}
		if row.Seconds != nil {
			r.Total.Seconds = new(max(orZero(r.Total.Seconds), *row.Seconds))
		}
	}
	if r.noAges != nil {
		r.Total.Seconds = nil
	}
}

// ages reads the first record at each position, and returns how old it is. After
// an error it returns the ages that it has.
func (a *admin) ages(ctx context.Context, from map[kloop.TopicPartition]kloop.Position) (map[kloop.TopicPartition]time.Duration, error) {
	ages := map[kloop.TopicPartition]time.Duration{}
	if len(from) == 0 {
		return ages, nil
	}
	reading, cancel := context.WithTimeout(ctx, ageTimeout)
	defer cancel()
	sub, err := a.consumer.Assign(reading, from, kloop.WithReadToEnd())
	if err != nil {
		return ages, err
	}
	defer func() { _ = sub.Unsubscribe(ctx) }() // there is nothing to commit

	unread := maps.Clone(from)
	for rec, err := range sub.Records(reading) {
		if err != nil {
			return ages, err
		}
		tp := kloop.TopicPartition{Topic: rec.Topic, Partition: rec.Partition}
		if _, first := unread[tp]; !first {
			continue
		}
		delete(unread, tp)
		if !rec.Timestamp.IsZero() {
			ages[tp] = max(time.Since(rec.Timestamp), 0)
		}
		if len(unread) == 0 {
			break
		}
		if err := a.consumer.Seek(reading, tp, kloop.AtEnd()); err != nil {
			return ages, err
		}
	}
	for tp := range unread {
		ages[tp] = 0 // only transaction markers are left
	}
	return ages, nil
}
