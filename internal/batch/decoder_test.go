package batch

import (
	"bytes"
	"encoding/binary"
	"flag"
	"fmt"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"
	"pgregory.net/rapid"

	"github.com/kloop/kloop/internal/buffer"
	"github.com/kloop/kloop/internal/fault"
)

func drawRecords(t *rapid.T, next int64) []Record {
	field := rapid.OneOf(rapid.Just([]byte(nil)), rapid.Just([]byte{}), rapid.SliceOfN(rapid.Byte(), 1, 20),
		rapid.Map(rapid.IntRange(50, 10_000), func(n int) []byte { return prose(1, n) }))
	recs := make([]Record, rapid.IntRange(1, 5).Draw(t, "records"))
	for i := range recs {
		next += rapid.Int64Range(0, 200).Draw(t, "gap")
		r := Record{Offset: next, LeaderEpoch: testEpoch, Key: field.Draw(t, "key"), Value: field.Draw(t, "value")}
		if ms := rapid.OneOf(rapid.Int64Range(-2000, 1<<50), rapid.Just[int64](-1)).Draw(t, "millis"); ms != -1 {
			r.Timestamp = time.UnixMilli(ms)
		}
		for range rapid.IntRange(0, 3).Draw(t, "headers") {
			r.Headers = append(r.Headers, Header{rapid.StringN(0, 3, -1).Draw(t, "name"), field.Draw(t, "header")})
		}
		recs[i] = r
		next++
	}
	return recs
}

func TestWhatWasWrittenIsReadInAnyMixOfFormatsAndCodecs(t *testing.T) {
	if flag.Lookup("rapid.seed").Value.String() == "0" {
		require.NoError(t, flag.Set("rapid.seed", "1"))
	}
	rapid.Check(t, func(t *rapid.T) {
		var (
			data []byte
			want []Record
		)
		end := rapid.Int64Range(0, 1<<62).Draw(t, "start")
		from := end + rapid.Int64Range(0, 300).Draw(t, "skip")
		for range rapid.IntRange(1, 4).Draw(t, "batches") {
			recs, p := drawRecords(t, end), rapid.SampledFrom(packers).Draw(t, "codec")
			end = recs[len(recs)-1].Offset + 1
			if magic := rapid.SampledFrom([]int8{2, 1, 0}).Draw(t, "magic"); magic == 2 {
				data, want = append(data, v2(p, recs)...), append(want, recs...)
			} else {
				data, want = append(data, oldSet(magic, 0, p, recs)...), append(want, asOld(magic, recs)...)
			}
		}
		want = slices.DeleteFunc(want, func(r Record) bool { return r.Offset < from })

		got, passed, err := decode(&Scratch{Reuse: rapid.Bool().Draw(t, "reuse")}, data, from)
		require.NoError(t, err)
		require.Equal(t, end, passed)
		require.Len(t, got, len(want))
		for i := range want {
			require.Equal(t, want[i], got[i]) // tells nil from empty
		}
		part := Partition{Data: data}
		part.measure(nil)
		require.Equal(t, end, part.Span.End)
	})
}

func withHeaders(recs []Record) []Record {
	for i := range recs {
		recs[i].Headers = []Header{{"trace", fmt.Append(nil, i)}, {"source", []byte("billing")}, {"retry", nil}}
	}
	return recs
}

func TestAppendingToARecordHarmsNoOther(t *testing.T) {
	want := withHeaders(sample(0, 1, 2))
	got, _, err := decode(&Scratch{}, v2(plain, want), 0)
	require.NoError(t, err)
	for _, r := range got {
		require.Equal(t, len(r.Key), cap(r.Key))
		require.Equal(t, len(r.Value), cap(r.Value))
		require.Equal(t, len(r.Headers), cap(r.Headers))
		require.Equal(t, len(r.Headers[0].Value), cap(r.Headers[0].Value))
	}
	require.Equal(t, want, got)
}

func TestLogAppendTimeReplacesEveryTimestamp(t *testing.T) {
	recs := sample(3, 4, 9)
	appendTime := func(k *kmsg.RecordBatch) { k.Attributes |= 0x08 }
	for _, data := range [][]byte{v2(plain, recs, appendTime), oldSet(1, 0x08, gzipped, recs)} {
		got, _, err := decode(&Scratch{}, data, 0)
		require.NoError(t, err)
		require.Len(t, got, 3)
		for _, r := range got {
			require.Equal(t, recs[2].Timestamp, r.Timestamp)
		}
	}
}

func TestPassedCoversWhatHoldsNoRecords(t *testing.T) {
	tail := func(k *kmsg.RecordBatch) { k.LastOffsetDelta = 9 }
	data := slices.Concat(v2(plain, sample(0, 1), tail), v2(plain, sample(10, 14), emptied), marker(15, 1, commit))
	var (
		d Decoder
		s Scratch
		r Record
	)
	d.Init(data, nil, nil)
	require.False(t, d.Next(&s, &r))
	require.True(t, must(d.NextBatch(&s, 0)))
	require.True(t, d.Next(&s, &r))
	require.True(t, d.Next(&s, &r))
	require.Zero(t, d.Passed())
	require.False(t, d.Next(&s, &r))
	require.EqualValues(t, 10, d.Passed())
	require.False(t, must(d.NextBatch(&s, 2)))
	require.EqualValues(t, 16, d.Passed())
}

func TestReadCommittedDeliversOnlyCommittedData(t *testing.T) {
	txn := func(producer int64, offsets ...int64) []byte {
		return v2(rawSnappy, sample(offsets...), inTransaction(producer))
	}
	cycle := slices.Concat(txn(1, 0, 1), marker(2, 1, commit), txn(1, 3), txn(1, 4), marker(5, 1, abort), txn(1, 6), marker(7, 1, commit))
	for name, c := range map[string]struct {
		data      []byte
		aborted   []Aborted
		from, end int64
		want      []int64
	}{
		"commit, abort, commit":   {cycle, []Aborted{{1, 3}}, 0, 8, []int64{0, 1, 6}},
		"a marker below from":     {cycle, []Aborted{{1, 3}}, 6, 8, []int64{6}},
		"a start on a marker":     {slices.Concat(marker(5, 1, abort), txn(1, 6)), []Aborted{{1, 3}}, 5, 7, []int64{6}},
		"an end on a marker":      {slices.Concat(txn(1, 4), marker(5, 1, abort)), []Aborted{{1, 3}}, 4, 6, nil},
		"a compacted marker":      {slices.Concat(marker(2, 1, abort, emptied), txn(2, 3)), []Aborted{{1, 0}}, 0, 4, []int64{3}},
		"data outside of any txn": {v2(plain, sample(4), func(k *kmsg.RecordBatch) { k.ProducerID = 1 }), []Aborted{{1, 3}}, 0, 5, []int64{4}},
		"an unsorted list": {
			slices.Concat(txn(1, 0), txn(2, 1), txn(3, 2), marker(3, 2, abort), txn(2, 4), marker(5, 2, commit),
				txn(1, 6), marker(7, 1, abort), txn(2, 8), marker(9, 2, abort)),
			[]Aborted{{2, 8}, {2, 1}, {1, 0}}, 0, 10, []int64{2, 4},
		},
	} {
		t.Run(name, func(t *testing.T) {
			got, passed, err := decode(&Scratch{ReadCommitted: true}, c.data, c.from, c.aborted...)
			require.NoError(t, err)
			require.Equal(t, sample(c.want...), got)
			require.Equal(t, c.end, passed)
		})
	}
	got, _, err := decode(&Scratch{}, cycle, 0, Aborted{1, 3})
	require.NoError(t, err)
	require.Equal(t, sample(0, 1, 3, 4, 6), got, "read uncommitted")
}

func TestReleaseBatchResumesInTheSameBatchWithTransactionsIntact(t *testing.T) {
	eachMode(t, packers, func(t *testing.T, p packer, s *Scratch) {
		s.ReadCommitted = true
		data := slices.Concat(v2(p, sample(0), inTransaction(1)), v2(p, sample(1, 2, 3), inTransaction(2)),
			v2(p, sample(4), inTransaction(1)), marker(5, 1, abort), v2(p, sample(6, 7), inTransaction(1)))
		var (
			d    Decoder
			r    Record
			got  []Record
			from int64
		)
		d.Init(data, nil, []Aborted{{1, 0}})
		for must(d.NextBatch(s, from)) {
			require.Equal(t, p.codec != codecNone, d.Inflated() > 0)
			require.True(t, d.Next(s, &r))
			got, from = append(got, clone(r)), r.Offset+1
			d.ReleaseBatch()
			require.Zero(t, d.Inflated())
			require.False(t, d.Next(s, &r))
		}
		require.Equal(t, sample(1, 2, 3, 6, 7), got)
		require.EqualValues(t, 8, d.Passed())
	})
}

func TestReusedRecordsLastWhileTheirBackingIsHeld(t *testing.T) {
	for _, p := range packers {
		want := withHeaders(sample(0, 1, 2, 3))
		buf := pooled(slices.Concat(v2(p, want[:2]), v2(p, want[2:])))
		var (
			d    Decoder
			r    Record
			got  []Record
			held []*buffer.Buf
		)
		s := &Scratch{Reuse: true}
		d.Init(buf.B, buf, nil)
		for must(d.NextBatch(s, 0)) {
			d.Backing().Retain()
			held = append(held, d.Backing())
			for d.Next(s, &r) {
				got = append(got, r)
			}
		}
		buf.Release()
		require.Equal(t, want, got, p.name)
		for _, b := range held {
			b.Release()
		}
		require.Equal(t, buffer.Checked, !bytes.Equal(want[0].Value, got[0].Value), "%s: overwritten", p.name)
		require.Equal(t, "trace", got[0].Headers[0].Key)
	}
}

func TestAReplyEscapesOnlyIfRecordsPointIntoIt(t *testing.T) {
	if !buffer.Checked {
		t.Skip("only race builds show a release")
	}
	for _, p := range packers {
		data := slices.Concat(v2(p, sample(0)), marker(1, 1, abort))
		buf := pooled(data)
		var d Decoder
		d.Init(buf.B, buf, []Aborted{{1, 0}})
		s := &Scratch{ReadCommitted: true}
		require.True(t, must(d.NextBatch(s, 0)))
		require.False(t, must(d.NextBatch(s, 1)))
		kept := buf.B
		buf.Release()
		require.Equal(t, p.codec == codecNone, bytes.Equal(data, kept), p.name)
	}
}

func TestInternedKeysAreBounded(t *testing.T) {
	recs := sample(0)
	for i := range 3 * maxInternedKeys {
		recs[0].Headers = append(recs[0].Headers, Header{Key: fmt.Sprintf("%0*d", i%(2*maxInternedKeyLen), i)})
	}
	var s Scratch
	got, _, err := decode(&s, v2(plain, recs), 0)
	require.NoError(t, err)
	require.Equal(t, recs, got)
	require.LessOrEqual(t, len(s.keys), maxInternedKeys)
}

func TestDamageIsReportedAfterTheSoundRecordsAndNeverPassed(t *testing.T) {
	flip := func(b []byte) []byte { b[len(b)-2] ^= 1; return b }
	record := func(body ...byte) []byte {
		return v2(plain, sample(10), payload(append(binary.AppendVarint(nil, int64(len(body))), body...)))
	}
	with := func(e edit) []byte { return v2(plain, sample(10, 12), e) }
	wrapper := func(magic int8, inner ...[]byte) []byte {
		return oldMessage(magic, int8(codecSnappy), Record{Offset: 10, Value: rawSnappy.pack(slices.Concat(inner...))})
	}
	inner := func(magic int8, offset int64) []byte { return oldMessage(magic, 0, Record{Offset: offset}) }
	for name, c := range map[string]struct {
		data  []byte
		sound int
		says  string
	}{
		"data CRC":           {flip(v2(plain, sample(10))), 0, "at offset 10: its CRC"},
		"control CRC":        {flip(marker(10, 2, commit)), 0, "CRC"},
		"aborted CRC":        {flip(v2(plain, sample(10), inTransaction(1))), 0, "CRC"},
		"old CRC":            {flip(oldSet(1, 0, plain, sample(10))), 0, "CRC"},
		"inner CRC":          {wrapper(1, flip(oldSet(1, 0, plain, sample(0)))), 0, "CRC"},
		"marker":             {marker(10, 1, abort, payload([]byte{12, 0, 0, 0, 1, 1, 0})), 0, "marker"},
		"cut short":          {v2(plain, sample(10))[:70], 0, "cut short"},
		"magic":              {with(func(k *kmsg.RecordBatch) { k.Magic = 3 }), 0, "format 3"},
		"codec":              {with(func(k *kmsg.RecordBatch) { k.Attributes = 5 }), 0, "compression type 5"},
		"overlap":            {v2(plain, sample(5)), 0, "at least 6"},
		"negative offset":    {with(func(k *kmsg.RecordBatch) { k.FirstOffset = -9 }), 0, "at least 6"},
		"overflow":           {with(func(k *kmsg.RecordBatch) { k.FirstOffset = math.MaxInt64 - 2 }), 0, "out of range"},
		"negative count":     {with(func(k *kmsg.RecordBatch) { k.NumRecords = -1 }), 0, "claims -1 records"},
		"too high a count":   {with(func(k *kmsg.RecordBatch) { k.NumRecords = 3 }), 2, "offset 13 has a bad length"},
		"too low a count":    {with(func(k *kmsg.RecordBatch) { k.NumRecords = 1 }), 1, "follow its last record"},
		"offset past range":  {with(func(k *kmsg.RecordBatch) { k.LastOffsetDelta = 1 }), 1, "bad offset"},
		"repeated offset":    {v2(plain, sample(10, 11, 11, 14)), 2, "bad offset"},
		"negative delta":     {record(0, 0, 1, 1, 1, 0), 0, "bad offset"},
		"key length":         {record(0, 0, 0, 3, 1, 0), 0, "bad key"},
		"value length":       {record(0, 0, 0, 1, 4, 0), 0, "bad value"},
		"header count":       {record(0, 0, 0, 1, 1, 0xfe, 0xff, 0xff, 0xff, 0x0f), 0, "bad header count"},
		"null header key":    {record(0, 0, 0, 1, 1, 2, 1, 1), 0, "bad header key"},
		"header value":       {record(0, 0, 0, 1, 1, 2, 0, 2), 0, "bad header value"},
		"bytes after record": {record(0, 0, 0, 1, 1, 0, 0), 0, "bad length"},
		"empty wrapper":      {wrapper(1), 0, "empty"},
		"nested wrapper":     {wrapper(1, wrapper(1, inner(1, 0))), 0, "is compressed"},
		"mixed wrapper":      {wrapper(1, inner(0, 0)), 0, "another format"},
		"inner order":        {wrapper(1, inner(1, 1), inner(1, 1)), 0, "1 follows 1"},
		"inner overlap":      {wrapper(1, inner(1, 0), inner(1, 5)), 0, "out of range"},
		"inner past wrapper": {wrapper(0, inner(0, 11)), 0, "out of range"},
	} {
		t.Run(name, func(t *testing.T) {
			got, passed, err := decode(&Scratch{ReadCommitted: true}, append(v2(plain, sample(5)), c.data...), 0, Aborted{1, 10})
			require.ErrorIs(t, err, fault.ErrCorrupt)
			require.ErrorContains(t, err, c.says)
			require.Len(t, got, 1+c.sound)
			require.EqualValues(t, 6, passed)
		})
	}
}

func TestTooManyHeadersIsALimitAndNotCorruption(t *testing.T) {
	crowded := sample(10)
	crowded[0].Headers = make([]Header, MaxHeaders+1)
	got, _, err := decode(&Scratch{}, v2(plain, crowded), 0)
	require.Empty(t, got)
	require.ErrorIs(t, err, fault.ErrBatchTooLarge)
	require.ErrorContains(t, err, "65537 headers, and kloop's limit is 65536")
}

func TestAnErrorIsFinal(t *testing.T) {
	var (
		d Decoder
		s Scratch
	)
	d.Init(slices.Concat(v2(plain, sample(0), payload([]byte{1})), v2(plain, sample(1))), nil, nil)
	require.True(t, must(d.NextBatch(&s, 0)))
	require.False(t, d.Next(&s, &Record{}))
	for range 3 {
		_, err := d.NextBatch(&s, 0)
		require.ErrorIs(t, err, fault.ErrCorrupt)
		d.ReleaseBatch()
	}
	require.Zero(t, d.Passed())
}
