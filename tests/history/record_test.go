package history_test

import (
	"bytes"
	"io"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	h "github.com/kloop/kloop/tests/history"
)

func TestFilesMergeByTimeAndDropATornLine(t *testing.T) {
	want := []h.Event{
		{At: 1, Kind: h.Call, Member: "a", Op: h.OnAssigned, G: 7, Partitions: only},
		{At: 2, Kind: h.Deliver, Member: "b", Partition: p0, Offset: 3, End: 9, Order: h.ByKey, Key: "k"},
		{At: 3, Kind: h.Killed, Member: "b"},
		{At: 4, Kind: h.Return, Member: "a", G: 7, Err: "two\nlines"},
	}
	var a, b bytes.Buffer
	writers := map[string]*h.Writer{"a": h.NewWriter(&a), "b": h.NewWriter(&b)}
	for _, e := range want {
		writers[e.Member].Record(e)
		require.NoError(t, writers[e.Member].Err())
	}
	b.WriteString(`{"at":5,"kind":"deli`)

	var got []h.Event
	for e, err := range h.Merge(&b, strings.NewReader(""), &a) {
		require.NoError(t, err)
		got = append(got, e)
	}
	require.Equal(t, want, got)
}

func TestADamagedFileEndsTheMerge(t *testing.T) {
	for _, text := range []string{"{\"at\":2}\nnonsense\n", "{\"at\":2}\n{\"at\":1}\n"} {
		var last error
		for _, err := range h.Merge(strings.NewReader(text)) {
			last = err
		}
		require.ErrorContains(t, last, "history 0, line 2")
	}
}

func TestAWriterKeepsItsFailure(t *testing.T) {
	r, file := io.Pipe()
	require.NoError(t, r.Close())
	w := h.NewWriter(file)
	w.Record(h.Event{Kind: h.Calm})
	require.ErrorIs(t, w.Err(), io.ErrClosedPipe)
}

func TestTimesRiseWhileTheClockStandsStill(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log h.Log
		first := log.Record(h.Event{Kind: h.Calm})
		require.Greater(t, log.Record(h.Event{Kind: h.Settled}), first)
		require.Len(t, log.Events(), 2)
	})
}
