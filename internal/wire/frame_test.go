package wire

import (
	"bytes"
	"io"
	"math"
	"net"
	"runtime"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/fault"
)

func pattern(n int) []byte {
	b := make([]byte, n)
	for i := range b {
		b[i] = byte(i % 251)
	}
	return b
}

func TestAFetchReplyComesBackUnparsedAfterItsHeader(t *testing.T) {
	for version, header := range map[int16][]byte{11: nil, 12: {2, 0, 1, 'a', 9, 0}} {
		for _, size := range []int{0, 100, headBytes - prefixBytes, headBytes, 1 << 20} {
			body := pattern(size)
			payload := append(bytes.Clone(header), body...)
			c := loopback(t, scripted(func(r request) {
				r.write(frame(int32(idBytes+len(payload)), r.id, payload...))
			})).client(t, Config{})
			call := fetch(0)
			call.MaxVersion = version
			r := c.do(call)
			require.NoError(t, r.Err)
			require.Nil(t, r.Resp)
			require.Equal(t, version, r.Version)
			require.True(t, bytes.Equal(body, r.Body), "size %d", size)
			r.Buf.Release()
		}
	}
}

func TestAReplyIsWholeHoweverItsBytesArrive(t *testing.T) {
	for _, size := range []int{0, 1, headBytes, replyChunk, 3*replyChunk + 1} {
		for _, split := range []func(io.Reader) io.Reader{iotest.OneByteReader, iotest.HalfReader, iotest.DataErrReader} {
			want := pattern(size)
			got, err := new(frameReader).read(split(bytes.NewReader(frame(int32(idBytes+size), 7, want...))), 7, MaxReply)
			require.NoError(t, err)
			require.True(t, bytes.Equal(want, got))
		}
	}
}

func TestABadReplyIsRefusedCheaply(t *testing.T) {
	huge := []byte{0xff, 0xff, 0xff, 0xff, 0x07}
	framed := func(payload ...byte) func(int32) []byte {
		return func(id int32) []byte { return frame(int32(idBytes+len(payload)), id, payload...) }
	}
	for name, tc := range map[string]struct {
		reply func(id int32) []byte
		is    error
		says  string
	}{
		"wrong id":        {func(id int32) []byte { return frame(4, id+1) }, fault.ErrNotKafka, "correlation id"},
		"negative length": {func(id int32) []byte { return frame(-1, id) }, fault.ErrNotKafka, "length of -1"},
		"short length":    {func(id int32) []byte { return frame(3, id) }, fault.ErrNotKafka, "length of 3"},
		"huge length":     {func(id int32) []byte { return frame(math.MaxInt32, id) }, errTooLarge, "the limit is"},
		"trailing bytes":  {func(id int32) []byte { return frame(4, id, 1) }, fault.ErrNotKafka, "more bytes"},
		"unkept promise":  {func(id int32) []byte { return frame(MaxReply, id, 1) }, io.EOF, "cut short"},
		"header tags":     {framed(huge...), fault.ErrNotKafka, "header"},
		"array count":     {framed(append([]byte{0, 0, 0, 0, 0}, huge...)...), fault.ErrNotKafka, "malformed"},
		"body tags":       {framed(append([]byte{0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 1}, huge...)...), fault.ErrNotKafka, "malformed"},
	} {
		t.Run(name, func(t *testing.T) {
			c := piped(scripted(func(r request) { r.write(tc.reply(r.id)); r.hangUp() })).client(t, Config{})
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			r := c.do(metadata())
			runtime.ReadMemStats(&after)
			requireFailure(t, r, tc.is, name != "unkept promise", tc.says)
			require.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(2<<20))
		})
	}
}

func TestAFetchReplyOverTheLimitFailsAlone(t *testing.T) {
	c := loopback(t, scripted(func(r request) {
		if r.Key() == kmsg.Fetch.Int16() {
			r.write(frame(1001, r.id, 0))
			return
		}
		r.ok()
	})).client(t, Config{MaxFetchReply: 1000})
	big, next := c.start(fetch(0)), c.start(metadata())
	requireFailure(t, <-big, nil, true, "1001 bytes, and the limit is 1000")
	require.NoError(t, (<-next).Err)
}

// FuzzReply reads arbitrary bytes as the reply to any request of a consumer.
func FuzzReply(f *testing.F) {
	keys := []kmsg.Key{
		kmsg.Fetch, kmsg.ListOffsets, kmsg.Metadata, kmsg.OffsetCommit, kmsg.OffsetFetch, kmsg.FindCoordinator,
		kmsg.JoinGroup, kmsg.Heartbeat, kmsg.LeaveGroup, kmsg.SyncGroup, kmsg.DescribeGroups, kmsg.SASLHandshake,
		kmsg.ApiVersions, kmsg.OffsetForLeaderEpoch, kmsg.SASLAuthenticate, kmsg.ConsumerGroupHeartbeat,
	}
	const id, limit = 1, 1 << 16
	for i, key := range keys {
		for _, version := range []int16{0, key.Request().MaxVersion()} {
			resp := key.Response()
			resp.SetVersion(version)
			f.Add(uint8(i), uint8(version), appendReply(nil, id, resp)[prefixBytes:], true)
			f.Add(uint8(i), uint8(version), appendReply(nil, id, resp), false)
		}
	}
	f.Add(uint8(0), uint8(0), []byte("HTTP/1.1 400 Bad Request\r\n"), false)
	f.Add(uint8(0), uint8(0), []byte{0x15, 3, 3, 0, 2, 2, 0x50}, false)
	f.Fuzz(func(t *testing.T, key, version uint8, data []byte, addPrefix bool) {
		req := keys[int(key)%len(keys)].Request()
		req.SetVersion(int16(version) % (req.MaxVersion() + 1))
		if addPrefix {
			data = frame(int32(idBytes+len(data)), id, data...)
		}
		var frames frameReader
		if buf, body, err := frames.readPooled(bytes.NewReader(data), id, req.IsFlexible(), limit); err == nil {
			require.True(t, bytes.Contains(data, body))
			buf.Release()
		}
		payload, err := frames.read(bytes.NewReader(data), id, limit)
		if err != nil {
			return
		}
		require.True(t, bytes.HasPrefix(data[prefixBytes:], payload))
		if resp, err := decode(req, payload); err != nil {
			require.ErrorIs(t, err, fault.ErrNotKafka)
		} else {
			require.IsType(t, req.ResponseKind(), resp)
		}
	})
}

// fetchLoop returns a fetch round trip to a server that allocates nothing.
func fetchLoop(t testing.TB, size int) func() {
	reply := frame(int32(idBytes+size), 0, make([]byte, size)...)
	c := loopback(t, scripted(func(first request) {
		first.write(frame(idBytes+1, first.id, 0))
		echoFetches(first.conn, reply)
	})).client(t, Config{})
	call, replies := fetch(0), make(chan Reply, 1)
	done := func(r Reply) { replies <- r }
	return func() {
		c.Send(Endpoint{Addr: c.to.Addr, Kind: ConnFetch}, call, done)
		r := <-replies
		if r.Err != nil {
			t.Fatal(r.Err)
		}
		r.Buf.Release()
	}
}

func echoFetches(conn net.Conn, reply []byte) {
	in := make([]byte, 1024)
	for {
		if _, err := conn.Read(in); err != nil {
			return
		}
		copy(reply[lengthBytes:prefixBytes], in[8:])
		_, _ = conn.Write(reply)
	}
}

func TestAFetchRoundTripAllocatesNothing(t *testing.T) {
	// Whole allocations a run, so the buffers that a race build's pools drop round away.
	require.Zero(t, testing.AllocsPerRun(500, fetchLoop(t, 20<<10)))
}

func BenchmarkFetchRoundTrip(b *testing.B) {
	for name, size := range map[string]int{"200B": 200, "1MiB": 1 << 20} {
		b.Run(name, func(b *testing.B) {
			roundTrip := fetchLoop(b, size)
			b.ReportAllocs()
			b.SetBytes(int64(size))
			for b.Loop() {
				roundTrip()
			}
		})
	}
}
