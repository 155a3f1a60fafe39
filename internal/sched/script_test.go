package sched_test

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cockroachdb/datadriven"
	"github.com/stretchr/testify/require"
	"golang.org/x/time/rate"

	"github.com/kloop/kloop/internal/sched"
)

// TestScripts runs the files in testdata. A record is written as p:3 for offset 3
// of partition p, and a claim is named after its first record.
//
//	new [order=key|none] [workers=N] [max-in-flight=N] [count-waiting] [budget=N] [batch=N]
//	limiter name=L rate=N burst=N   makes a limiter, or changes it
//	add p=P [keys=aab | n=N] [from=N] [bytes=N] [due=D] [limiter=L] [more]
//	next                            one worker asks for a claim
//	next all                        workers ask until there is none
//	work n=N [each=D]               one worker takes and finishes N claims
//	done c=P:N [finished=N] [retry=D] [split]
//	sleep for=D
//	state p=P is=open|held|draining
//	idle p=P, room p=P, reset p=P, remove p=P, skip p=P offset=N, exhausted, wants
//
// After each command come the scheduler's calls back, and its deadline if that has changed.
func TestScripts(t *testing.T) {
	datadriven.Walk(t, "testdata", func(t *testing.T, path string) {
		var s *script
		datadriven.RunTest(t, path, func(t *testing.T, d *datadriven.TestData) string {
			if d.Cmd == "new" {
				s = newScript(t, d)
			}
			return s.run(t, d)
		})
	})
}

type script struct {
	*sched.Scheduler[string]
	now, deadline time.Duration
	partitions    map[string]*sched.Partition[string]
	ends          map[string]int
	claims        map[string]*sched.Claim[string]
	limiters      map[string]*rate.Limiter
	out, copied   []string
}

var start = time.Unix(1e9, 0)

func arg[T any](t *testing.T, d *datadriven.TestData, name string, value T) T {
	t.Helper()
	d.MaybeScanArgs(t, name, &value)
	return value
}

func duration(t *testing.T, d *datadriven.TestData, name string) time.Duration {
	t.Helper()
	value, err := time.ParseDuration(arg(t, d, name, "0s"))
	require.NoError(t, err)
	return value
}

func newScript(t *testing.T, d *datadriven.TestData) *script {
	t.Helper()
	s := &script{
		partitions: map[string]*sched.Partition[string]{}, ends: map[string]int{},
		claims: map[string]*sched.Claim[string]{}, limiters: map[string]*rate.Limiter{},
	}
	s.Scheduler = sched.New(sched.Config[string]{
		Start:   start,
		Order:   map[string]sched.Order{"key": sched.ByKey, "none": sched.Unordered}[arg(t, d, "order", "")],
		Workers: arg(t, d, "workers", 1), BatchSize: arg(t, d, "batch", 0), Budget: arg(t, d, "budget", 1<<20),
		MaxInFlight: arg(t, d, "max-in-flight", 1024), CountWaiting: d.HasArg("count-waiting"),
		Copy: func(name *string) { s.copied = append(s.copied, *name) },
	})
	return s
}

func (s *script) printf(format string, args ...any) {
	s.out = append(s.out, fmt.Sprintf(format, args...))
}

func (s *script) partition(name string) *sched.Partition[string] {
	if s.partitions[name] == nil {
		s.partitions[name] = sched.NewPartition[string](func() { s.printf("%s has room again", name) })
	}
	return s.partitions[name]
}

func (s *script) run(t *testing.T, d *datadriven.TestData) string {
	t.Helper()
	s.out, s.copied = nil, nil
	s.command(t, d, s.partition(arg(t, d, "p", "")))
	if len(s.copied) > 0 && d.Cmd != "remove" {
		slices.SortFunc(s.copied, func(a, b string) int { return strings.Compare(fmt.Sprintf("%12s", a), fmt.Sprintf("%12s", b)) })
		s.printf("copied %s", brief(s.copied))
	}
	deadline, _ := s.Deadline(s.now)
	if deadline != s.deadline && deadline > s.now {
		s.printf("wake at %v", deadline)
	}
	s.deadline = deadline
	if len(s.out) == 0 {
		return "ok"
	}
	return strings.Join(s.out, "\n")
}

func (s *script) command(t *testing.T, d *datadriven.TestData, p *sched.Partition[string]) {
	t.Helper()
	switch d.Cmd {
	case "new":
	case "limiter":
		name, limit, burst := arg(t, d, "name", ""), rate.Limit(arg(t, d, "rate", 0)), arg(t, d, "burst", 1)
		if s.limiters[name] == nil {
			s.limiters[name] = rate.NewLimiter(limit, burst)
		}
		s.limiters[name].SetLimitAt(start.Add(s.now), limit)
	case "add":
		s.add(t, d)
	case "next":
		for s.next() != "" && d.HasArg("all") {
		}
	case "work":
		for range arg(t, d, "n", 1) {
			name := s.next()
			n := len(s.claims[name].Entries)
			s.now += time.Duration(n) * duration(t, d, "each")
			s.Done(s.claims[name], sched.Result{Finished: n}, s.now)
		}
	case "done":
		s.done(t, d)
	case "sleep":
		s.now += duration(t, d, "for")
		s.Tick(s.now)
	case "state":
		s.SetState(p, map[string]sched.State{"held": sched.Held, "draining": sched.Draining}[arg(t, d, "is", "")], s.now)
	case "idle":
		s.printf("%t", p.Idle())
	case "room":
		records, bytes := s.Room(p, s.now)
		s.printf("%d records, %d bytes", records, bytes)
	case "reset":
		s.Reset(p, s.now)
	case "remove":
		s.printf("removed %s", brief(s.Remove(p, s.now)))
	case "skip":
		_, found := s.Skip(p, arg(t, d, "offset", int64(0)), s.now)
		s.printf("found: %t", found)
	case "exhausted":
		s.SetExhausted(true, s.now)
	case "wants":
		s.printf("%t", s.WantsRecords())
	default:
		d.Fatalf(t, "unknown command %q", d.Cmd)
	}
}

func (s *script) add(t *testing.T, d *datadriven.TestData) {
	t.Helper()
	name := arg(t, d, "p", "")
	s.ends[name] = arg(t, d, "from", s.ends[name])
	var entries []sched.Entry[string]
	for _, key := range arg(t, d, "keys", strings.Repeat("k", arg(t, d, "n", 1))) {
		e := sched.Entry[string]{
			Task: name + ":" + strconv.Itoa(s.ends[name]), Offset: int64(s.ends[name]),
			Bytes: arg(t, d, "bytes", 1), Due: duration(t, d, "due"), Limiter: s.limiters[arg(t, d, "limiter", "")],
		}
		if d.HasArg("keys") {
			e.Key = uint64(key)
		}
		entries = append(entries, e)
		s.ends[name]++
	}
	s.Add(s.partition(name), entries, s.now)
	if !d.HasArg("more") {
		s.CaughtUp(s.partition(name), s.now)
	}
}

// next returns the name of a new claim, or "".
func (s *script) next() string {
	c := new(sched.Claim[string])
	if !s.Next(c, s.now) {
		s.printf("nothing")
		return ""
	}
	var names []string
	for _, e := range c.Entries {
		names = append(names, e.Task)
	}
	if c.Failures > 0 {
		s.printf("start %s, attempt %d", brief(names), c.Failures+1)
	} else {
		s.printf("start %s", brief(names))
	}
	s.claims[names[0]] = c
	return names[0]
}

func (s *script) done(t *testing.T, d *datadriven.TestData) {
	t.Helper()
	c := s.claims[arg(t, d, "c", "")]
	require.NotNil(t, c, "the claims are %v", slices.Collect(maps.Keys(s.claims)))
	r := sched.Result{Finished: arg(t, d, "finished", len(c.Entries))}
	switch {
	case d.HasArg("split"):
		r = sched.Result{Split: true}
	case d.HasArg("retry"):
		r = sched.Result{Finished: arg(t, d, "finished", 0), Failures: 1, Err: errors.New("failed"), Wait: duration(t, d, "retry")}
		if r.Finished == 0 {
			r.Failures += c.Failures
		}
	}
	s.Done(c, r, s.now)
}

func brief(names []string) string {
	if len(names) > 4 {
		return fmt.Sprintf("%s ... %s (%d)", names[0], names[len(names)-1], len(names))
	}
	return strings.Join(names, " ")
}
