package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/kloop/kloop"
)

// start is the meaning of -o.
type start struct {
	position kloop.Position
	// fromEnd puts back, a number of offsets before the end, in place of position.
	fromEnd  bool
	back     int64
	stored   bool
	absolute bool
}

func parseStart(typed string, inGroup bool) (start, error) {
	text := strings.ToLower(strings.TrimSpace(typed))
	switch {
	case inGroup && (text == "" || text == "stored"):
		return start{position: kloop.AtCommitted(), stored: true}, nil
	case text == "stored":
		return start{}, errors.New("-o stored needs a group; pass -G")
	case text == "" || text == "beginning":
		return start{position: kloop.AtStart()}, nil
	case text == "end" || text == "-0":
		return start{fromEnd: true}, nil
	}
	if digits, ok := strings.CutPrefix(text, "s@"); ok {
		if millis, err := strconv.ParseInt(digits, 10, 64); err == nil && millis >= 0 {
			return start{position: kloop.AtTime(time.UnixMilli(millis))}, nil
		}
	}
	if n, err := strconv.ParseInt(text, 10, 64); err == nil {
		if n < 0 {
			return start{fromEnd: true, back: -max(n, -math.MaxInt64)}, nil
		}
		return start{position: kloop.AtOffset(n), absolute: true}, nil
	}
	if t, err := time.Parse(time.RFC3339, strings.ToUpper(strings.Replace(text, " ", "t", 1))); err == nil {
		return start{position: kloop.AtTime(t)}, nil
	}
	return start{}, fmt.Errorf("-o %q is not beginning, end, stored, an offset, s@ and milliseconds, "+
		"or a time with its zone, such as 2026-01-01T00:00:00Z", typed)
}

// positions says where each partition starts.
func (s start) positions(ctx context.Context, consumer *kloop.Consumer, tps []kloop.TopicPartition) (map[kloop.TopicPartition]kloop.Position, error) {
	from := make(map[kloop.TopicPartition]kloop.Position, len(tps))
	if !s.fromEnd {
		for _, tp := range tps {
			from[tp] = s.position
		}
		return from, nil
	}
	firsts, err := consumer.Offsets(ctx, kloop.AtStart(), tps...)
	if err != nil {
		return nil, err
	}
	ends, err := consumer.Offsets(ctx, kloop.AtEnd(), tps...)
	if err != nil {
		return nil, err
	}
	for _, tp := range tps {
		from[tp] = kloop.AtOffset(max(ends[tp]-s.back, firsts[tp]))
	}
	return from, nil
}

// placing applies -o in a group. A Seek commits nothing, so it is made again each
// time that a partition is assigned, until a record of it has been read.
type placing struct {
	seen map[kloop.TopicPartition]bool
	due  map[kloop.TopicPartition]kloop.Position
}

func (p *placing) apply(ctx context.Context, consumer *kloop.Consumer, s start, tps []kloop.TopicPartition) error {
	if p.seen == nil {
		p.seen, p.due = map[kloop.TopicPartition]bool{}, map[kloop.TopicPartition]kloop.Position{}
	}
	from, err := s.positions(ctx, consumer, slices.DeleteFunc(slices.Clone(tps), func(tp kloop.TopicPartition) bool { return p.seen[tp] }))
	if err != nil {
		return err
	}
	maps.Copy(p.due, from)
	for _, tp := range tps {
		p.seen[tp] = true
		if position, due := p.due[tp]; due {
			if err := consumer.Seek(ctx, tp, position); err != nil {
				return err
			}
		}
	}
	return nil
}

func (p *placing) reached(recs []kloop.Record) {
	for i := 0; i < len(recs) && len(p.due) > 0; i++ {
		delete(p.due, kloop.TopicPartition{Topic: recs[i].Topic, Partition: recs[i].Partition})
	}
}
