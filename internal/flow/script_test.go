package flow

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cockroachdb/datadriven"
	"github.com/stretchr/testify/require"
)

// TestScripts runs the files in testdata. Sizes are in KiB. After each command, every
// partition is opened again, and the script prints the modes that have changed.
//
//	budget N [partition-cap=N] [fetch-cap=N]   start afresh
//	add P... [link=L] [quota=Q] [behind]       open partitions
//	connections L N                            so many can carry grants
//	round-trip L D                             a lookup took so long
//	poll L                                     print the sizes of a long poll
//	grant                                      print the grants that can be given now
//	reply G [batch=N] [cut-off=N] [left=N]     answer grant G in full
//	records P N [batch=N] [behind]             a long poll brings records
//	read P...                                  the reader finishes each one's oldest chunk
//	close P | drop P                           shut the gate; drop the buffer
//	wait D                                     let time pass
//	state                                      print the memory in use
//
// Run it with -rewrite to update the outputs.
func TestScripts(t *testing.T) {
	datadriven.Walk(t, "testdata", func(t *testing.T, path string) {
		s := &script{}
		datadriven.RunTest(t, path, func(t *testing.T, d *datadriven.TestData) string {
			s.t, s.d, s.out = t, d, nil
			s.run()
			s.reopen()
			return strings.Join(s.out, "\n")
		})
	})
}

type script struct {
	t   *testing.T
	d   *datadriven.TestData
	out []string

	*Controller
	now         time.Time
	quotaByName map[string]*Quota
	linkNames   []string // in the order of Controller.links
	parts       []*scriptedPartition
	grants      []sentGrant
}

type scriptedPartition struct {
	name            string
	window          *Window
	link            *Link
	lag             Lag
	mode            Mode
	closed, granted bool
	chunks          []uint64
}

type sentGrant struct {
	*Grant
	at time.Time
}

func (s *script) printf(format string, args ...any) {
	s.out = append(s.out, fmt.Sprintf(format, args...))
}

func (s *script) word(i int) string { return s.d.CmdArgs[i].Key }

func (s *script) number(text string) int {
	n, err := strconv.Atoi(text)
	require.NoError(s.t, err)
	return n
}

func (s *script) duration(text string) time.Duration {
	d, err := time.ParseDuration(text)
	require.NoError(s.t, err)
	return d
}

func (s *script) option(key, otherwise string) string {
	s.d.MaybeScanArgs(s.t, key, &otherwise)
	return otherwise
}

func (s *script) size(key, otherwise string) int { return s.number(s.option(key, otherwise)) << 10 }

func (s *script) link(name string) *Link {
	if !slices.Contains(s.linkNames, name) {
		s.linkNames = append(s.linkNames, name)
		s.AddLink(NewLink())
	}
	return s.links[slices.Index(s.linkNames, name)]
}

func (s *script) partition(match func(*scriptedPartition) bool) *scriptedPartition {
	i := slices.IndexFunc(s.parts, match)
	require.GreaterOrEqual(s.t, i, 0, "no such partition")
	return s.parts[i]
}

func (s *script) named(name string) *scriptedPartition {
	return s.partition(func(p *scriptedPartition) bool { return p.name == name })
}

func (s *script) owner(w *Window) *scriptedPartition {
	return s.partition(func(p *scriptedPartition) bool { return p.window == w })
}

func (s *script) run() {
	switch s.d.Cmd {
	case "budget":
		cfg := Config{Budget: s.number(s.word(0)) << 10, PartitionBytes: s.size("partition-cap", "0"), FetchBytes: s.size("fetch-cap", "0")}
		*s = script{t: s.t, d: s.d, Controller: New(cfg), now: time.Unix(1e9, 0), quotaByName: map[string]*Quota{}}
	case "add":
		s.add()
	case "connections":
		s.link(s.word(0)).Connections = s.number(s.word(1))
	case "poll":
		s.poll(s.link(s.word(0)))
	case "grant":
		s.grant()
	case "reply":
		s.reply(s.grants[s.number(s.word(0))-1])
	case "records":
		s.fill(s.named(s.word(0)), s.number(s.word(1))<<10, s.d.HasArg("behind"))
	case "read":
		for _, arg := range s.d.CmdArgs {
			p := s.named(arg.Key)
			p.window.Release(s.now, p.chunks[0])
			p.chunks = p.chunks[1:]
		}
	case "close":
		s.named(s.word(0)).closed = true
	case "drop":
		p := s.named(s.word(0))
		p.window.Drop()
		p.chunks = nil
	case "wait":
		s.now = s.now.Add(s.duration(s.word(0)))
	case "round-trip":
		s.link(s.word(0)).MeasureRoundTrip(s.now, s.duration(s.word(1)))
	case "state":
		s.state()
	default:
		s.d.Fatalf(s.t, "unknown command %q", s.d.Cmd)
	}
}

func (s *script) add() {
	quota, link := s.option("quota", "q"), s.link(s.option("link", "a"))
	if s.quotaByName[quota] == nil {
		s.quotaByName[quota] = s.AddQuota()
	}
	lag := AtEnd
	if s.d.HasArg("behind") {
		lag = Behind
	}
	for _, arg := range s.d.CmdArgs {
		if len(arg.Vals) == 0 && arg.Key != "behind" {
			s.parts = append(s.parts, &scriptedPartition{name: arg.Key, window: s.quotaByName[quota].NewWindow(), link: link, lag: lag})
		}
	}
}

func (s *script) reopen() {
	s.Review()
	for _, p := range s.parts {
		was := p.mode
		if p.closed {
			p.window.Close()
			p.mode = Closed
		} else if !p.granted {
			p.mode = p.window.Open(p.link, p.lag)
		}
		if p.mode != was {
			s.printf("%s %s", p.name, [...]string{Closed: "is closed", Wait: "waits for the reader", Poll: "is polled", CatchUp: "queues for a grant"}[p.mode])
		}
	}
}

func (s *script) poll(l *Link) {
	s.printf("in all %d", s.FetchBytes(l, nil, true)>>10)
	for _, p := range s.parts {
		if p.link == l && p.mode == Poll {
			s.printf("%s %d", p.name, p.window.PollBytes()>>10)
		}
	}
}

func (s *script) grant() {
	for {
		g := s.Next(s.now, slices.DeleteFunc(slices.Clone(s.links), func(l *Link) bool { return l.inFlight >= l.Connections }))
		if g == nil {
			break
		}
		s.grants = append(s.grants, sentGrant{g, s.now})
		var parts []string
		for _, part := range g.Parts {
			p := s.owner(part.Window)
			p.granted = true
			parts = append(parts, fmt.Sprintf("%s %d", p.name, part.Bytes>>10))
		}
		s.printf("grant %d on %s: %s", len(s.grants), s.linkNames[slices.Index(s.links, g.Link)], strings.Join(parts, ", "))
	}
	if len(s.out) == 0 {
		s.printf("none")
	}
}

func (s *script) reply(g sentGrant) {
	g.Done()
	g.Link.Measure(g.Bytes, s.now.Sub(g.at), 0)
	for _, part := range g.Parts {
		p := s.owner(part.Window)
		p.granted = false
		s.fill(p, part.Bytes, true)
	}
}

// fill gives a partition as many whole batches as fit, and at least one.
func (s *script) fill(p *scriptedPartition, bytes int, behind bool) {
	batch := s.size("batch", "1")
	data := Data{Batches: max(bytes/batch, 1), CutOff: s.size("cut-off", "0")}
	data.Bytes = data.Batches * batch
	p.lag = AtEnd
	if behind {
		p.lag, data.Left = Behind, s.size("left", "1000000")
	}
	p.chunks = append(p.chunks, p.window.Fill(s.now, data, &Memory{Bytes: data.Bytes}))
}

func (s *script) state() {
	s.printf("used %d", s.Used()>>10)
	if slices.ContainsFunc(s.quotas, (*Quota).Starved) {
		s.printf("a partition is starved")
	}
	for i, l := range s.links {
		s.printf("connections wanted on %s: %d", s.linkNames[i], l.WantedConnections(s.now))
	}
}

func TestAReplyIsChargedUntilItsLastChunkIsReleased(t *testing.T) {
	c, now := New(Config{Budget: 1 << 20}), time.Now()
	one, two := c.AddQuota(), c.AddQuota()
	a, b := one.NewWindow(), two.NewWindow()
	reply := &Memory{Bytes: 600 << 10}
	first, second := a.Fill(now, Data{Bytes: 1}, reply), b.Fill(now, Data{Bytes: 1}, reply)
	require.Equal(t, reply.Bytes+2*chunkOverhead, c.Used())

	a.Release(now, first)
	a.Release(now, first)
	require.Equal(t, reply.Bytes+chunkOverhead, c.Used())
	require.False(t, one.Overdrawn())
	require.True(t, two.Overdrawn())

	b.Drop()
	b.Release(now, second)
	require.Zero(t, c.Used())
}
