package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/kloop/kloop"
)

// start is the meaning of -o.
type start struct {
	position kloop.Position
	back     int64 // if positive, so many offsets before the end, in place of position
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
		return start{position: kloop.AtEnd()}, nil
	}
	if digits, ok := strings.CutPrefix(text, "s@"); ok {
		if millis, err := strconv.ParseInt(digits, 10, 64); err == nil && millis >= 0 {
			return start{position: kloop.AtTime(time.UnixMilli(millis))}, nil
		}
	}
	if n, err := strconv.ParseInt(text, 10, 64); err == nil {
		if n < 0 {
			return start{back: -max(n, -math.MaxInt64)}, nil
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
	if s.back == 0 {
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
