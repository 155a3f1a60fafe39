package fetcher

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cockroachdb/datadriven"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop/internal/flow"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/metadata"
	"github.com/kloop/kloop/internal/offsets"
)

// TestScripts runs the files in testdata. There is one topic, t, and P is one or more of its
// partitions. After each command the fetcher has a turn, and the script prints its
// output. Requests wait until the script answers them. R picks the oldest of a kind:
// lookup, fetch (on a main connection), extra (a fetch on an extra one) or dial (of an extra one).
//
//	log P [start=N] [end=N] [leader=N] [epoch=N]   change a log, and tell the fetcher of its leader
//	add P [from=N] [epoch=N]                       by default from the committed offset
//	start P | pause P | resume P | remove P | seek P N
//	committed P N [epoch=N]                        answer the lookup; -1 is none
//	answer R... [error=CODE] [throttle=D] [empty]  answer from the logs, with two records at most for each
//	fail R                                         the request's connection breaks
//	read P                                         the reader finishes the oldest delivery
//	rewind P N                                     drop the buffer, and fetch again from N
//	accept-gap P
//	wait D
//	gates                                          print each partition's state
//	close                                          end the sessions
//
// Run it with -rewrite to update the outputs.
func TestScripts(t *testing.T) {
	datadriven.Walk(t, "testdata", func(t *testing.T, path string) {
		s := newScript()
		datadriven.RunTest(t, path, func(t *testing.T, d *datadriven.TestData) string {
			s.t, s.d, s.out = t, d, nil
			s.run()
			s.turn()
			return strings.Join(s.out, "\n")
		})
	})
}

type script struct {
	t   *testing.T
	d   *datadriven.TestData
	out []string
	now time.Time

	fetcher    *Fetcher
	quota      *flow.Quota
	kafka      scriptedKafka
	parts      map[int32]*Partition
	committed  map[int32]Asked
	deliveries map[int32][]uint64
	requests   []waitingRequest
}

type waitingRequest struct {
	kind   string
	answer func(answerOptions)
}

func newScript() *script {
	cluster := metadata.New([]string{"seed:9092"})
	f := New(Config{Budget: 64 << 20, MinBytes: 1, MaxWait: 500 * time.Millisecond}, cluster)
	return &script{
		now: time.Unix(1e9, 0), fetcher: f, quota: f.AddQuota(), kafka: newScriptedKafka(cluster),
		parts: map[int32]*Partition{}, committed: map[int32]Asked{}, deliveries: map[int32][]uint64{},
	}
}

func (s *script) printf(format string, args ...any) {
	s.out = append(s.out, fmt.Sprintf(format, args...))
}

func (s *script) number(text string) int64 {
	n, err := strconv.ParseInt(strings.TrimPrefix(text, "t/"), 10, 64)
	require.NoError(s.t, err)
	return n
}

func (s *script) arg(i int) int64 { return s.number(s.d.CmdArgs[i].Key) }

func (s *script) option(key string, otherwise int64) int64 {
	s.d.MaybeScanArgs(s.t, key, &otherwise)
	return otherwise
}

func (s *script) run() {
	switch s.d.Cmd {
	case "wait":
		d, err := time.ParseDuration(s.d.CmdArgs[0].Key)
		require.NoError(s.t, err)
		s.now = s.now.Add(d)
	case "answer", "fail":
		s.answer()
	case "gates":
		for _, i := range slices.Sorted(maps.Keys(s.parts)) {
			p := s.parts[i]
			s.printf("%v: position %d, end %d, gate %q", p.TopicPartition, p.Position(), p.End, p.Gate(s.now))
		}
	case "close":
		for _, req := range s.fetcher.CloseSessions(s.now) {
			s.printf("%s", describe(req))
		}
	default:
		for _, arg := range s.d.CmdArgs {
			if strings.HasPrefix(arg.Key, topic+"/") {
				s.runOn(int32(s.number(arg.Key)))
			}
		}
	}
}

func (s *script) runOn(i int32) {
	p := s.parts[i]
	switch s.d.Cmd {
	case "log":
		s.kafka.change(i, s.option)
		require.NoError(s.t, s.kafka.sendMetadata(s.now))
		s.fetcher.Reroute()
	case "add":
		from := kafka.Position{Kind: kafka.AtCommitted}
		if s.d.HasArg("from") {
			from = kafka.Position{Kind: kafka.AtOffset, Offset: s.option("from", 0), Epoch: int32(s.option("epoch", -1))}
		}
		s.parts[i] = s.fetcher.Add(Spec{TopicPartition: kafka.TopicPartition{Topic: topic, Partition: i}, TopicID: topicID, Quota: s.quota, From: from})
	case "start":
		p.Start()
	case "pause", "resume":
		p.SetPaused(s.d.Cmd == "pause")
	case "remove":
		s.fetcher.Remove(p)
		delete(s.parts, i)
	case "seek":
		p.Seek(kafka.Position{Kind: kafka.AtOffset, Offset: s.arg(1), Epoch: -1})
		delete(s.deliveries, i)
	case "rewind":
		p.Rewind(s.arg(1))
		delete(s.deliveries, i)
	case "committed":
		found := offsets.Found{}
		found.Offset, found.Epoch = s.arg(1), int32(s.option("epoch", -1))
		s.fetcher.Committed(s.now, s.committed[i], found)
	case "read":
		p.Release(s.now, s.deliveries[i][0])
		s.deliveries[i] = s.deliveries[i][1:]
	case "accept-gap":
		p.AcceptGap(s.now)
	default:
		s.d.Fatalf(s.t, "unknown command %q", s.d.Cmd)
	}
}

func (s *script) answer() {
	opts := answerOptions{code: int16(s.option("error", 0)), empty: s.d.HasArg("empty")}
	s.d.MaybeScanArgs(s.t, "throttle", &opts.throttle)
	if s.d.Cmd == "fail" {
		opts.err = io.EOF
	}
	for _, arg := range s.d.CmdArgs {
		if len(arg.Vals) == 0 && arg.Key != "empty" {
			s.answerOldest(arg.Key, opts)
			s.turn()
		}
	}
}

func (s *script) answerOldest(kind string, opts answerOptions) {
	i := slices.IndexFunc(s.requests, func(r waitingRequest) bool { return r.kind == kind })
	if i < 0 {
		s.printf("no %s is waiting", kind)
		return
	}
	answer := s.requests[i].answer
	s.requests = slices.Delete(s.requests, i, i+1)
	answer(opts)
}

func (s *script) send(kind string, req Request, answer func(answerOptions)) {
	s.requests = append(s.requests, waitingRequest{kind, answer})
	s.printf("%s", describe(req))
}

func (s *script) turn() {
	s.fetcher.Tick(s.now)
	out := s.fetcher.TakeOutput()
	for _, placed := range out.Placed {
		s.printf("%v starts at %d", placed.Partition.TopicPartition, placed.Offset)
	}
	for _, d := range out.Deliveries {
		s.deliveries[d.Partition.Partition] = append(s.deliveries[d.Partition.Partition], d.ID)
		s.printf("deliver %v from %d to %d", d.Partition.TopicPartition, d.From, d.End)
	}
	for _, p := range out.Gaps {
		gap, _ := p.Gap()
		s.printf("gap in %v from %d to %d: %v", gap.TopicPartition, gap.From, gap.To, gap.Cause)
	}
	for _, failure := range out.Failures {
		s.printf("%v fails: %v", failure.Partition.TopicPartition, failure.Err)
	}
	for _, err := range out.Throttles {
		s.printf("%v", err)
	}
	for _, to := range out.Unused {
		s.printf("close %s", describeEndpoint(to))
	}
	for _, asked := range s.fetcher.WantsCommitted(s.now) {
		s.committed[asked.Partition.Partition] = asked
		s.printf("look up the committed offset of %v", asked.Partition.TopicPartition)
	}
	for _, dial := range out.Dials {
		kind := "dial"
		if !dial.Extra {
			kind = "main dial"
		}
		s.send(kind, dial.Request, func(opts answerOptions) { s.fetcher.HandleDial(s.now, dial, opts.err) })
	}
	for _, l := range out.Lookups {
		s.send("lookup", l.Request, func(opts answerOptions) { s.fetcher.HandleLookup(s.now, l, s.kafka.lookUp(l.Req, opts)) })
	}
	for _, f := range out.Fetches {
		kind := "extra"
		if f.conn == f.broker.main {
			kind = "fetch"
		}
		s.send(kind, f.Request, func(opts answerOptions) { s.fetcher.HandleFetch(s.now, f, s.kafka.fetch(f.Request, opts)) })
	}
}

func TestNothingIsKeptOfTopicsAndBrokersThatHaveGone(t *testing.T) {
	s := newScript()
	s.t = t
	for node := range int64(100) {
		s.kafka.topicID = kafka.TopicID{1, byte(node)}
		s.kafka.change(0, func(key string, otherwise int64) int64 { return map[string]int64{"leader": node}[key] })
		require.NoError(t, s.kafka.sendMetadata(s.now))
		s.fetcher.Reroute()
		p := s.fetcher.Add(Spec{
			TopicPartition: kafka.TopicPartition{Topic: topic}, TopicID: s.kafka.topicID, Quota: s.quota,
			From: kafka.Position{Kind: kafka.AtOffset, Epoch: -1},
		})
		p.Start()
		s.turn()
		s.fetcher.Remove(p)
		require.Len(t, s.requests, 1)
		s.answerOldest("fetch", answerOptions{})
		s.turn()
	}
	require.Len(t, s.fetcher.brokers.all, 1)
	require.Empty(t, s.fetcher.brokers.topics)
	require.Empty(t, s.fetcher.brokers.windows)
}
