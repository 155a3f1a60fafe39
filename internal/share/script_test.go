package share

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/cockroachdb/datadriven"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/kloop/kloop/internal/backoff"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var start = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)

// script is what the scripts of all machines share: a clock, which "wait D"
// moves, and a transcript.
type script struct {
	t   *testing.T
	d   *datadriven.TestData
	now time.Time
	out strings.Builder
}

// runScripts runs each file of a directory with a machine of its own.
func runScripts(t *testing.T, dir string, newMachine func(*script) (command func())) {
	datadriven.Walk(t, dir, func(t *testing.T, path string) {
		s := &script{t: t, now: start}
		command := newMachine(s)
		datadriven.RunTest(t, path, func(_ *testing.T, d *datadriven.TestData) string {
			s.d = d
			s.out.Reset()
			if d.Cmd == "wait" {
				s.now = s.now.Add(s.parseDuration(d.CmdArgs[0].Key))
			}
			command()
			return s.out.String()
		})
	})
}

func (s *script) printf(format string, args ...any) { fmt.Fprintf(&s.out, format+"\n", args...) }

func (s *script) text(key string) string {
	arg, _ := s.d.Arg(key)
	return strings.Join(arg.Vals, ",")
}

func (s *script) parseInt(text string) int {
	n, err := strconv.Atoi(text)
	require.NoError(s.t, err, s.d.Pos)
	return n
}

func (s *script) number(key string) int {
	if !s.d.HasArg(key) {
		return 0
	}
	return s.parseInt(s.text(key))
}

func (s *script) parseDuration(text string) time.Duration {
	d, err := time.ParseDuration(text)
	require.NoError(s.t, err, s.d.Pos)
	return d
}

func (s *script) printAlarm(wake func(*backoff.Alarm)) {
	alarm := backoff.Alarm{Now: s.now}
	wake(&alarm)
	s.printf("wake in %v", alarm.At.Sub(s.now))
}

var codes = map[string]sarama.KError{
	"NOT_COORDINATOR":              sarama.ErrNotCoordinatorForConsumer,
	"COORDINATOR_NOT_AVAILABLE":    sarama.ErrConsumerCoordinatorNotAvailable,
	"FENCED_MEMBER_EPOCH":          sarama.ErrFencedMemberEpoch,
	"GROUP_ID_NOT_FOUND":           sarama.ErrGroupIDNotFound,
	"GROUP_MAX_SIZE_REACHED":       sarama.ErrGroupMaxSizeReached,
	"UNSUPPORTED_VERSION":          sarama.ErrUnsupportedVersion,
	"TOPIC_AUTHORIZATION_FAILED":   sarama.ErrTopicAuthorizationFailed,
	"INVALID_RECORD_STATE":         sarama.ErrInvalidRecordState,
	"NOT_LEADER_OR_FOLLOWER":       sarama.ErrNotLeaderForPartition,
	"SHARE_SESSION_NOT_FOUND":      sarama.ErrShareSessionNotFound,
	"COORDINATOR_LOAD_IN_PROGRESS": sarama.ErrOffsetsLoadInProgress,
}

func (s *script) code(name string) sarama.KError {
	require.Contains(s.t, codes, name, s.d.Pos)
	return codes[name]
}

// describe gives an error with the protocol's name for its code.
func describe(err error) string {
	text := err.Error()
	for name, code := range codes {
		text = strings.ReplaceAll(text, code.Error(), name)
	}
	return text
}
