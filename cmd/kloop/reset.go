package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/kloop/kloop"
)

// reset is a checked "kloop group reset".
type reset struct {
	std        streams
	group      string
	topics     []string
	partitions []int32 // all, if empty
	to         start
	restored   offsets // if not nil, it takes the place of the three above
	savePath   string
	execute    bool
}

// run changes nothing unless it knows the old and the new offset of every partition.
func (r *reset) run(ctx context.Context, a *admin) error {
	p, err := a.progress(ctx, r.group)
	if err != nil {
		return err
	}
	if len(p.members) > 0 {
		return fmt.Errorf("group %s is in use by %s (%s); stop its consumers, then try again.\n"+
			"A member that crashed, or a static one, stays until its session times out",
			r.group, count(len(p.members), "member"), nameMembers(p.members))
	}
	tps, topics, err := r.choose(ctx, a)
	if err != nil {
		return err
	}
	old := offsets{}
	for _, tp := range tps {
		old[tp] = noOffset
		if offset, ok := p.committed[tp]; ok {
			old[tp] = offset
		}
	}
	to, failed := r.targets(ctx, a, tps, old)
	for _, tp := range tps {
		if err := p.failed[tp]; err != nil {
			failed[tp] = err
		}
	}
	if len(failed) > 0 {
		return fmt.Errorf("nothing was changed, because these partitions could not be looked up; leave them out with -p:\n%w", failed.join())
	}

	if err := r.std.write(formatPlan(tps, old, to)); err != nil {
		return err
	}
	if r.savePath != "" {
		if err := saveOffsets(r.savePath, r.group, old); err != nil {
			return fmt.Errorf("nothing was changed: --save: %w", err)
		}
	}
	if !r.execute {
		r.std.note("nothing was changed; pass --execute to move the group")
		return nil
	}
	maps.DeleteFunc(to, func(tp kloop.TopicPartition, offset int64) bool { return offset == noOffset && old[tp] == noOffset })
	return r.apply(ctx, a, p.group, to, topics)
}

// choose returns the partitions to move, in order, all of which exist.
func (r *reset) choose(ctx context.Context, a *admin) (tps []kloop.TopicPartition, topics map[string]topic, err error) {
	wanted := byTopic(slices.Collect(maps.Keys(r.restored)))
	for _, name := range r.topics {
		wanted[name] = r.partitions
	}
	names := slices.Sorted(maps.Keys(wanted))
	topics, err = a.topics(ctx, names)
	if err != nil {
		return nil, nil, err
	}
	for _, name := range names {
		if topics[name].err != nil {
			return nil, nil, topics[name].err
		}
		chosen, err := selectPartitions(name, topics[name].partitions, wanted[name])
		if err != nil {
			return nil, nil, err
		}
		tps = append(tps, chosen...)
	}
	slices.SortFunc(tps, comparePartitions)
	return tps, topics, nil
}

// targets returns the new offset of each partition.
func (r *reset) targets(ctx context.Context, a *admin, tps []kloop.TopicPartition, old offsets) (offsets, failures) {
	switch {
	case r.restored != nil:
		return r.restored, failures{}
	case r.to.kind == atStored:
		return maps.Clone(old), failures{}
	}
	starts, ends, failed := a.logBounds(ctx, tps)
	var atThatTime offsets
	if r.to.kind == atTime && len(failed) == 0 {
		atThatTime, failed = a.listOffsets(ctx, tps, r.to.n)
	}
	to := offsets{}
	for _, tp := range tps {
		offset := starts[tp]
		switch {
		case r.to.kind == atOffset:
			offset = r.to.n
		case r.to.kind == beforeEnd:
			offset = ends[tp] - r.to.n
		case r.to.kind == atTime && atThatTime[tp] < 0: // every record is older
			offset = ends[tp]
		case r.to.kind == atTime:
			offset = atThatTime[tp]
		}
		to[tp] = min(max(offset, starts[tp]), ends[tp])
	}
	return to, failed
}

func (r *reset) apply(ctx context.Context, a *admin, g group, to offsets, topics map[string]topic) error {
	if len(to) == 0 {
		r.std.note("group %s has no offsets there, so nothing was changed", r.group)
		return nil
	}
	failed := a.setOffsets(ctx, g, to, topics)
	if len(failed) == 0 {
		r.std.note("moved %s of group %s", count(len(to), "partition"), r.group)
		return nil
	}
	for tp, err := range failed {
		if slices.ContainsFunc(groupInUse, func(cause error) bool { return errors.Is(err, cause) }) {
			failed[tp] = errors.New("a member has just joined the group; stop it, then try again")
		}
	}
	return fmt.Errorf("moved %d of %s; these were not moved:\n%w", len(to)-len(failed), count(len(to), "partition"), failed.join())
}

// groupInUse holds the ways in which a coordinator refuses to change a group that has members.
var groupInUse = []error{kerr.UnknownMemberID, kerr.IllegalGeneration, kerr.RebalanceInProgress, kerr.NonEmptyGroup, kerr.GroupSubscribedToTopic}

func formatPlan(tps []kloop.TopicPartition, old, to offsets) []byte {
	cell := func(offset int64) string {
		if offset == noOffset {
			return unknown
		}
		return strconv.FormatInt(offset, 10)
	}
	rows := [][]string{{"TOPIC", "PARTITION", "OLD", "NEW", "CHANGE"}}
	for _, tp := range tps {
		change := unknown
		if old[tp] != noOffset && to[tp] != noOffset {
			change = fmt.Sprintf("%+d", to[tp]-old[tp])
		}
		rows = append(rows, []string{tp.Topic, strconv.Itoa(int(tp.Partition)), cell(old[tp]), cell(to[tp]), change})
	}
	return appendTable(nil, rows)
}
