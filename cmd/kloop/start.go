package main

import (
	"context"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/kloop/kloop"
)

// start is the meaning of -o or --to.
type start struct {
	kind startKind
	n    int64
}

type startKind int

const (
	atBeginning startKind = iota
	atStored
	atOffset  // n is the offset
	beforeEnd // n is how many offsets before the end
	atTime    // n is the milliseconds since 1970
)

func parseStart(flag, typed string) (start, error) {
	text := strings.ToLower(strings.TrimSpace(typed))
	switch text {
	case "stored":
		return start{kind: atStored}, nil
	case "beginning":
		return start{kind: atBeginning}, nil
	case "end", "-0":
		return start{kind: beforeEnd}, nil
	}
	if digits, ok := strings.CutPrefix(text, "s@"); ok {
		if millis, err := strconv.ParseInt(digits, 10, 64); err == nil && millis >= 0 {
			return start{atTime, millis}, nil
		}
	}
	if n, err := strconv.ParseInt(text, 10, 64); err == nil {
		if n < 0 {
			return start{beforeEnd, -max(n, -math.MaxInt64)}, nil
		}
		return start{atOffset, n}, nil
	}
	if t, err := time.Parse(time.RFC3339, strings.ToUpper(strings.Replace(text, " ", "t", 1))); err == nil {
		return start{atTime, max(t.UnixMilli(), 0)}, nil
	}
	return start{}, usagef("%s %q is not beginning, end, stored, an offset, s@ and milliseconds, "+
		"or a time with its zone, such as 2026-01-01T00:00:00Z", flag, typed)
}

// positions says where each partition starts.
func (s start) positions(ctx context.Context, consumer *kloop.Consumer, tps []kloop.TopicPartition) (map[kloop.TopicPartition]kloop.Position, error) {
	var position kloop.Position
	switch s.kind {
	case atBeginning:
		position = kloop.AtStart()
	case atStored:
		position = kloop.AtCommitted()
	case atOffset:
		position = kloop.AtOffset(s.n)
	case atTime:
		position = kloop.AtTime(time.UnixMilli(s.n))
	case beforeEnd:
		return s.positionsBeforeEnd(ctx, consumer, tps)
	}
	from := make(map[kloop.TopicPartition]kloop.Position, len(tps))
	for _, tp := range tps {
		from[tp] = position
	}
	return from, nil
}

func (s start) positionsBeforeEnd(ctx context.Context, consumer *kloop.Consumer, tps []kloop.TopicPartition) (map[kloop.TopicPartition]kloop.Position, error) {
	firsts, err := consumer.Offsets(ctx, kloop.AtStart(), tps...)
	if err != nil {
		return nil, err
	}
	ends, err := consumer.Offsets(ctx, kloop.AtEnd(), tps...)
	if err != nil {
		return nil, err
	}
	from := make(map[kloop.TopicPartition]kloop.Position, len(tps))
	for _, tp := range tps {
		from[tp] = kloop.AtOffset(max(ends[tp]-s.n, firsts[tp]))
	}
	return from, nil
}

// groupSeeks applies -o in a group. A Seek commits nothing, so it is made again each
// time that a partition is assigned, until a record of it has been read.
type groupSeeks struct {
	seen    map[kloop.TopicPartition]bool
	pending map[kloop.TopicPartition]kloop.Position
}

func (p *groupSeeks) apply(ctx context.Context, consumer *kloop.Consumer, s start, tps []kloop.TopicPartition) error {
	if p.seen == nil {
		p.seen, p.pending = map[kloop.TopicPartition]bool{}, map[kloop.TopicPartition]kloop.Position{}
	}
	from, err := s.positions(ctx, consumer, slices.DeleteFunc(slices.Clone(tps), func(tp kloop.TopicPartition) bool { return p.seen[tp] }))
	if err != nil {
		return err
	}
	maps.Copy(p.pending, from)
	for _, tp := range tps {
		p.seen[tp] = true
		if position, ok := p.pending[tp]; ok {
			if err := consumer.Seek(ctx, tp, position); err != nil {
				return err
			}
		}
	}
	return nil
}

// forget drops the seeks of the partitions that these records come from.
func (p *groupSeeks) forget(recs []kloop.Record) {
	for i := 0; i < len(recs) && len(p.pending) > 0; i++ {
		delete(p.pending, kloop.TopicPartition{Topic: recs[i].Topic, Partition: recs[i].Partition})
	}
}
