package metadata

import (
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/wire"
)

// script drives a Cluster whose seeds and brokers are a:1, b:1 and c:1.
type script struct {
	*Cluster
	t   *testing.T
	now time.Time
}

func newScript(t *testing.T) *script {
	s := &script{New([]string{"a:1", "b:1", "c:1"}), t, time.Unix(1e9, 0)}
	s.MaxAge = time.Hour
	s.Want([]string{"orders"}, false)
	return s
}

// expect moves time on to the next request, which must go to addr.
func (s *script) expect(addr string) *Request {
	s.t.Helper()
	req := s.Next(s.now)
	if req == nil {
		alarm := backoff.Alarm{Now: s.now}
		s.Wake(&alarm)
		s.now = alarm.At
		req = s.Next(s.now)
	}
	require.NotNil(s.t, req)
	require.Equal(s.t, addr, req.Addr)
	return req
}

func (s *script) answer(req *Request) ([]string, error) {
	resp := new(kmsg.MetadataResponse)
	for node, host := range []string{"a", "b", "c"} {
		resp.Brokers = append(resp.Brokers, kmsg.MetadataResponseBroker{NodeID: int32(node), Host: host, Port: 1})
	}
	return s.Handle(s.now, req, wire.Reply{Resp: resp})
}

func (s *script) succeed(req *Request) {
	s.t.Helper()
	_, err := s.answer(req)
	require.NoError(s.t, err)
}

func TestTheFirstSeedToAnswerWinsAndTheSlowerOnesAreDropped(t *testing.T) {
	s := newScript(t)
	a, b := s.expect("a:1"), s.expect("b:1")
	require.Equal(t, stagger, b.Sent.Sub(a.Sent))

	gone, err := s.answer(b)
	require.NoError(t, err)
	require.Equal(t, []string{"a:1"}, gone)
	_, err = s.answer(a)
	require.ErrorIs(t, err, ErrSuperseded)
	require.Equal(t, "b:1", s.Via())
}

func TestWhileOneSeedIsSilentThoseThatFailAreAskedOnce(t *testing.T) {
	s := newScript(t)
	s.expect("a:1")
	for _, addr := range []string{"b:1", "c:1"} {
		_, err := s.Handle(s.now, s.expect(addr), wire.Reply{Err: io.EOF})
		require.ErrorIs(t, err, io.EOF)
	}
	require.Nil(t, s.Next(s.now.Add(time.Minute)))
}

func TestABrokerThatHasWorkedGetsMoreTimeAndOnlyOneOtherIsAsked(t *testing.T) {
	s := newScript(t)
	s.succeed(s.expect("a:1"))
	s.RefreshNow()
	a, b := s.expect("a:1"), s.expect("b:1")
	require.Equal(t, staggerWorking, b.Sent.Sub(a.Sent))
	require.Nil(t, s.Next(s.now.Add(time.Minute)))
}

func TestOnlyAnswersThatCureNothingLeadToAnotherBroker(t *testing.T) {
	s := newScript(t)
	for range 5 {
		s.succeed(s.expect("a:1")) // by age
	}
	s.Refresh()
	req := s.expect("a:1")
	s.Refresh()
	s.succeed(req)
	s.Refresh()

	second := s.expect("b:1")
	require.True(t, second.Tentative, "its failure needs no decision")
	require.Equal(t, "a:1", s.Via(), "until another has answered")
	s.succeed(s.expect("c:1")) // b is silent
	require.Equal(t, "c:1", s.Via())
}
