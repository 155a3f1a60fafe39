package background

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cockroachdb/datadriven"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/feed"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/lease"
	"github.com/kloop/kloop/internal/notify"
)

// TestScripts runs the files in testdata. Each command is followed by what the loop
// does in the next second: its requests, the callbacks that it queues for a reader,
// each partition's phase, and its answers. Run with -rewrite to record a change.
//
// The application:
//
//	subscribe TOPIC, stop TOPIC, unsubscribe TOPIC, close
//	begin-callback TOPIC, end-callback TOPIC [fail], callback TOPIC [fail]
//	read TOPIC/N      take the partition's next record, and hold it
//	mark TOPIC/N@N    mark a record that was read
//	seek TOPIC/N@N, pause TOPIC/N, resume TOPIC/N, commit, status
//
// The cluster, in which each topic has three partitions with offsets 0 to 9:
//
//	assign TOPIC/N... replace the member's assignment
//	stored TOPIC/N@N... set committed offsets; trim TOPIC/N@N... sets the log's start
//	hold REQUEST, release REQUEST  keep replies back
//	evict, advance DURATION
//
// The group uses KIP-848. Periodic commits are off, so only the last commit shows.
func TestScripts(t *testing.T) {
	datadriven.Walk(t, "testdata", func(t *testing.T, path string) {
		datadriven.RunTest(t, path, newScript().run)
	})
}

type script struct {
	*scriptedBroker
	port    *events.Port
	loop    *Loop
	readers map[string]*scriptedReader // by topic
	// watches print an answer once it has come, and then report true.
	watches []func() bool
	phases  map[kafka.TopicPartition]phase
}

// scriptedReader is the application's side of one subscription.
type scriptedReader struct {
	*feed.Reader
	leases  map[kafka.TopicPartition]*lease.Progress
	records map[string]*lease.Progress // the lease under which each was last read
	queued  []*feed.Callback
	running *feed.Callback
}

var (
	phaseNames    = []string{"granted", "in OnAssigned", "active", "due for OnRevoked", "in OnRevoked", "releasing", "committing", "gone"}
	callbackNames = []string{"OnAssigned", "OnRevoked", "OnLost", "OnGap"}
)

func newScript() *script {
	cfg := DefaultConfig()
	cfg.Seeds, cfg.Logger = []string{"broker:9092"}, slog.New(slog.DiscardHandler)
	cfg.Member.Group, cfg.Member.MemberID = "g", "m"
	cfg.AutoCommit, cfg.OffsetRefresh = 24*time.Hour, new(false)
	s := &script{
		scriptedBroker: newScriptedBroker(), port: events.NewPort(notify.New(cfg.Logger, nil)),
		readers: map[string]*scriptedReader{}, phases: map[kafka.TopicPartition]phase{},
	}
	s.loop = NewLoop(cfg, s.port, s.scriptedBroker)
	return s
}

// place parses TOPIC/N or TOPIC/N@OFFSET.
func place(text string) (tp kafka.TopicPartition, offset int64) {
	_, _ = fmt.Sscan(strings.NewReplacer("/", " ", "@", " ").Replace(text), &tp.Topic, &tp.Partition, &offset)
	return tp, offset
}

func (s *script) run(t *testing.T, d *datadriven.TestData) string {
	s.out = nil
	var args []string
	for _, arg := range d.CmdArgs {
		args = append(args, arg.Key)
	}
	span := time.Second
	switch {
	case d.Cmd == "advance":
		var err error
		span, err = time.ParseDuration(args[0])
		require.NoError(t, err)
	case !s.applicationCommand(d.Cmd, append(args, "", "")) && !s.command(d.Cmd, args):
		d.Fatalf(t, "unknown command %s", d.Cmd)
	}
	s.play(t, span)
	return strings.Join(s.out, "\n")
}

func (s *script) applicationCommand(name string, args []string) (known bool) {
	tp, offset := place(args[0])
	r := s.readers[tp.Topic]
	switch name {
	case "subscribe":
		s.subscribe(tp.Topic)
	case "stop":
		s.port.Post(events.Stop{Reply: s.reply("Stop"), Feed: &r.Feed})
	case "unsubscribe":
		s.port.Post(events.Unsubscribe{Reply: events.NewReply[time.Time](nil), Feed: &r.Feed})
	case "close":
		s.port.Post(events.LeaveOnClose{Reply: events.NewReply[time.Time](nil)})
	case "begin-callback":
		s.beginCallback(r)
	case "callback":
		s.beginCallback(r)
		fallthrough
	case "end-callback":
		done := events.CallbackDone{Callback: r.running}
		if args[1] == "fail" {
			done.Err = errors.New("it failed")
		}
		s.port.Post(done)
	case "read":
		s.read(r, tp)
	case "mark":
		if l := r.records[args[0]]; !l.Mark(offset + 1) {
			s.printf("Mark returns: %v", l.Err())
		}
	case "seek":
		s.port.Post(events.Seek{Reply: s.reply("Seek"), Partition: tp, To: kafka.Position{Kind: kafka.AtOffset, Offset: offset, Epoch: -1}})
	case "pause", "resume":
		s.port.Post(events.Pause{Reply: s.reply("The call"), Partitions: []kafka.TopicPartition{tp}, Paused: name == "pause"})
	case "commit":
		s.port.Post(events.Commit{Reply: s.reply("Commit")})
	case "status":
		for _, p := range (status{s.loop.state, s.loop.report, s.loop.group.coord}).snapshot().Partitions {
			s.printf("%v: position %d, done %d, gate %q", p.TopicPartition, p.Position, p.Done, p.Gate)
		}
	default:
		return false
	}
	return true
}

func (s *script) reply(call string) events.Reply[events.None] {
	reply := events.NewReply[events.None](nil)
	s.watches = append(s.watches, func() bool {
		answered := len(reply.C) > 0
		if answered {
			s.printf("%s returns: %v", call, (<-reply.C).Err)
		}
		return answered
	})
	return reply
}

func (s *script) subscribe(topic string) {
	writer, reader := feed.New(lease.Owner{Subscription: uint64(len(s.readers))}, &s.port.Changed)
	reader.Enter()
	s.readers[topic] = &scriptedReader{Reader: reader, leases: map[kafka.TopicPartition]*lease.Progress{}, records: map[string]*lease.Progress{}}
	s.port.Post(events.Subscribe{
		Reply: s.reply("Subscribe"), Selection: events.Selection{Topics: []string{topic}}, Feed: writer, HasRevoked: true, HasOnLost: true, CaughtUp: make(chan struct{}),
	})
	s.watches = append(s.watches, func() bool {
		if reader.Result.IsSet() {
			s.printf("the subscription to %s has ended: %v", topic, reader.Result.Err())
		}
		return reader.Result.IsSet()
	})
}

func describe(cb *feed.Callback) string {
	if cb.Kind == feed.OnGap {
		return fmt.Sprintf("OnGap %v from %d to %d", cb.Gap.TopicPartition, cb.Gap.From, cb.Gap.To)
	}
	return fmt.Sprint(callbackNames[cb.Kind], " ", cb.Partitions)
}

func (s *script) beginCallback(r *scriptedReader) {
	r.running, r.queued = r.queued[0], r.queued[1:]
	r.Claim(r.running)
	s.printf("the reader runs %s", describe(r.running))
}

func (s *script) read(r *scriptedReader, tp kafka.TopicPartition) {
	for l := r.NextArrival(); l != nil; l = r.NextArrival() {
		r.leases[l.TopicPartition] = l
	}
	l := r.leases[tp]
	for l != nil && l.Gate() == 0 && r.Head(l) != nil {
		chunk := r.Head(l)
		offset := max(chunk.From, l.Taken())
		if offset < chunk.End && chunk.Buf != nil {
			l.Take(offset + 1)
			name := fmt.Sprintf("%v@%d", tp, offset)
			r.records[name] = l
			s.printf("the reader holds %s", name)
			return
		}
		r.Finish(chunk)
		s.port.Post(events.ChunkRead{Chunk: chunk})
	}
	s.printf("there is no record")
}

// play lets time pass. The broker answers whatever is not held.
func (s *script) play(t *testing.T, span time.Duration) {
	for end := s.now.Add(span); !s.port.Result.IsSet(); {
		next := s.loop.Turn(s.now)
		require.NotEqual(t, s.now, next, "the turn reached its bound")
		if s.loop.Finished() {
			s.loop.Exit()
		}
		s.observe()
		if s.answerOne() {
			continue
		}
		if !s.now.Before(end) {
			return
		}
		s.now = backoff.Earlier(backoff.Earlier(next, s.nextReply()), end)
	}
}

func (s *script) observe() {
	before := s.phases
	s.phases = map[kafka.TopicPartition]phase{}
	for _, p := range s.loop.parts.all() {
		s.phases[p.TopicPartition] = p.phase
	}
	all := maps.Clone(s.phases)
	for tp := range before {
		if _, owned := all[tp]; !owned {
			all[tp] = phaseGone
		}
	}
	for _, tp := range slices.SortedFunc(maps.Keys(all), kafka.TopicPartition.Compare) {
		if was, known := before[tp]; !known || was != all[tp] {
			s.printf("%v is %s", tp, phaseNames[all[tp]])
		}
	}
	for _, topic := range slices.Sorted(maps.Keys(s.readers)) {
		s.observeReader(s.readers[topic])
	}
	s.printRequests()
	s.watches = slices.DeleteFunc(s.watches, func(printed func() bool) bool { return printed() })
	if s.port.Result.IsSet() {
		s.printf("the loop has ended, and Close returns")
	}
}

func (s *script) observeReader(r *scriptedReader) {
	if r.TakeState().Probed {
		s.port.Post(events.ReaderAlive{Feed: &r.Feed})
	}
	queued := r.Callbacks()
	for _, cb := range r.queued {
		if !slices.Contains(queued, cb) {
			s.printf("withdraw %s", describe(cb))
		}
	}
	for _, cb := range queued {
		if !slices.Contains(r.queued, cb) {
			s.printf("queue %s for the reader", describe(cb))
		}
	}
	r.queued = queued
}

func TestAnEventThatTheLoopDoesNotKnowFailsItsCaller(t *testing.T) {
	type unknown struct{ events.Reply[events.None] }
	s := newScript()
	s.port.Post(unknown{s.reply("The call")})
	s.play(t, 0)
	require.Equal(t, []string{"The call returns: kloop: internal error: the loop does not know the event background.unknown"}, s.out)
}

func TestThePositionInATopicThatIsLongGoneIsForgotten(t *testing.T) {
	s := newScript()
	for _, line := range []string{"subscribe t", "subscribe u", "assign t/0 u/0", "callback t", "callback u", "assign", "callback t", "callback u", "unsubscribe t"} {
		words := append(strings.Fields(line), "")
		require.True(t, s.applicationCommand(words[0], words[1:]) || s.command(words[0], words[1:len(words)-1]))
		s.play(t, time.Second)
	}
	require.Len(t, s.loop.parts.released, 2)
	s.play(t, forgetAfter+defaultMetadataAge)
	require.Equal(t, []kafka.TopicPartition{{Topic: "u"}}, slices.Collect(maps.Keys(s.loop.parts.released)), "u is still subscribed to")
}
