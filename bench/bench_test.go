package main

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop/bench/internal/job"
)

func verdictOn(t *testing.T, f *figures, target string) verdict {
	t.Helper()
	for _, v := range f.verdicts() {
		if strings.Contains(v.target, target) {
			return v
		}
	}
	require.FailNow(t, "no such target", target)
	return verdict{}
}

func compare(m metric, ours, theirs series) *figures {
	return &figures{Samples: map[string]series{"100B/kloop/" + string(m): ours, "100B/franz/" + string(m): theirs}}
}

func TestNoTargetIsMetWithoutFigures(t *testing.T) {
	for _, v := range new(figures).verdicts() {
		assert.Equal(t, "not run", v.String(), v.target)
	}
}

func TestRatiosAreOfMedians(t *testing.T) {
	const target = "CPU, 100B: kloop ÷ franz"
	assert.True(t, verdictOn(t, compare(cpuNanos, series{32, 900, 10}, series{100}), target).met)
	assert.False(t, verdictOn(t, compare(cpuNanos, series{34, 35, 10}, series{100}), target).met)
}

func TestBehindMeansBeyondTheNoise(t *testing.T) {
	low, high, wide := series{100, 101, 102}, series{120, 121, 122}, series{90, 121, 122}
	assert.False(t, verdictOn(t, compare(cpuNanos, high, low), "no peer in CPU").met)
	assert.True(t, verdictOn(t, compare(cpuNanos, wide, low), "no peer in CPU").met)
	assert.False(t, verdictOn(t, compare(perSecond, low, high), "no peer in throughput").met)
	assert.True(t, verdictOn(t, compare(perSecond, high, low), "no peer in throughput").met)
}

func TestTheChecksumCatchesWrongRecords(t *testing.T) {
	sum := func(deep bool, values ...string) (tally job.Tally) {
		for offset, value := range values {
			if tally.Add(int64(offset), nil, []byte(value), 0); deep {
				tally.Deepen(nil, []byte(value))
			}
		}
		return tally
	}
	const a, b, damaged = "the first of two values", "another value, the second", "the first oF two values"
	assert.NotEqual(t, sum(false, a, b), sum(false, b, a), "order")
	assert.NotEqual(t, sum(false, a, b), sum(false, a, a), "a repeat")
	assert.NotEqual(t, sum(true, a, b), sum(true, damaged, b), "one byte")

	written := &topic{writer: &writer{shallow: []job.Tally{sum(false, a, b)}}}
	assert.NoError(t, written.verify(job.Result{Passes: []job.Tally{sum(false, a, b)}}, false))
	assert.ErrorContains(t, written.verify(job.Result{Passes: []job.Tally{sum(false, a)}}, false), "read 1 records")
}

func TestThePageShowsTheSavedResults(t *testing.T) {
	r, err := load(pageData)
	require.NoError(t, err)
	doc, err := os.ReadFile(page)
	require.NoError(t, err)
	chart, err := os.ReadFile(pageChart)
	require.NoError(t, err)
	assert.Equal(t, r.page(), string(doc))
	assert.Equal(t, r.chart(), string(chart))
}
