package reading

import (
	"strings"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

const password = "correct-horse"

// logins has an option for each mechanism. Each has a user of the same name.
var logins = map[string]func(user, password string) kloop.Option{
	"PLAIN": kloop.WithSASLPlain, "SCRAM-SHA-256": kloop.WithSCRAMSHA256, "SCRAM-SHA-512": kloop.WithSCRAMSHA512,
}

func withUsers() []cluster.Option {
	opts := []cluster.Option{cluster.SASL()}
	for mechanism := range logins {
		opts = append(opts, cluster.Kfake(kfake.Superuser(mechanism, mechanism, password)))
	}
	return opts
}

func (e *env) requireBrokerError(err, cause error) {
	e.T.Helper()
	require.ErrorIs(e.T, err, cause)
	var typed *kloop.BrokerError
	require.ErrorAs(e.T, err, &typed)
	require.Contains(e.T, e.Brokers(), typed.Addr)
	require.ErrorContains(e.T, err, typed.Addr)
	require.NotContains(e.T, err.Error()+strings.Join(e.logs.all(), ""), password)
}

func TestWrongCredentialsFailSubscribeWithoutTheSecret(t *testing.T) {
	for mechanism, login := range logins {
		t.Run(mechanism, func(t *testing.T) {
			inFakeGroup(t, func(t *testing.T, e *env) {
				topic := e.filled(1, 1)
				_, err := e.member(login(mechanism, "in"+password)).Subscribe(e.within(5*time.Second), []string{topic})
				e.requireBrokerError(err, kloop.ErrAuthentication)
				dials := e.link.Dials()
				time.Sleep(time.Minute)
				require.Equal(t, dials, e.link.Dials(), "a failed Subscribe goes on trying to log in")

				e.read(e.Subscribe(e.member(login(mechanism, password)), topic)).expect(topic, offsets{0: {0}})
			}, withUsers()...)
		})
	}
}

func TestMissingCredentialsFailSubscribe(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		_, err := e.member().Subscribe(e.within(5*time.Second), []string{"orders"})
		e.requireBrokerError(err, kloop.ErrAuthentication)
		require.ErrorContains(t, err, "SASL")
	}, withUsers()...)
}

// requireSteadyErrors requires the reader to hear of cause, in the next minute
// too, but not in a flood.
func (r *reader) requireSteadyErrors(cause error) {
	t := r.e.T
	t.Helper()
	start := time.Now()
	require.ErrorIs(t, r.firstError(), cause)
	require.Less(t, time.Since(start), 10*time.Second)
	r.e.requireCalm()
	errs := r.errs.all()
	for _, err := range errs {
		require.ErrorIs(t, err, cause)
	}
	require.Greater(t, len(errs), 1)
	require.Less(t, len(errs), 150)
	require.True(t, r.running())
}

func TestCredentialsWithdrawnWhileRunningReachTheReaderUntilTheyReturn(t *testing.T) {
	inFakeGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 1)
		c := e.member(kloop.WithSASLPlain("PLAIN", password))
		r := e.readPastErrors(e.Subscribe(c, topic))
		require.NoError(t, c.Commit(e.Context(), r.expect(topic, offsets{0: {0}})...))

		restore := rewrite(e.tap, func(resp *kmsg.SASLAuthenticateResponse) { resp.ErrorCode = kerr.SaslAuthenticationFailed.Code })
		e.link.Cut()
		r.requireSteadyErrors(kloop.ErrAuthentication)
		e.requireBrokerError(r.firstError(), sarama.ErrSASLAuthenticationFailed)

		restore()
		e.Fill(topic, 1)
		r.expect(topic, offsets{0: {1}})
		e.AwaitStatus(c, "readiness", func(s kloop.Status) bool { return s.Ready })
	}, withUsers()...)
}

func TestReadWithdrawnWhileRunningReachesTheReaderUntilItReturns(t *testing.T) {
	for name, keys := range map[string][]kmsg.Key{
		"READ":              {kmsg.Fetch},
		"READ and DESCRIBE": {kmsg.Fetch, kmsg.Metadata, kmsg.ListOffsets, kmsg.OffsetForLeaderEpoch},
	} {
		t.Run(name, func(t *testing.T) {
			inFakeGroup(t, func(t *testing.T, e *env) {
				denied, allowed := e.filled(1, 2), e.filled(1, 2)
				var w witness
				c := e.member(kloop.WithMetadataMaxAge(10 * time.Second))
				r, other := e.readPastErrors(e.Subscribe(c, denied, w.listen())), e.read(e.Subscribe(c, allowed))
				r.expect(denied, offsets{0: {0, 1}})
				other.expect(allowed, offsets{0: {0, 1}})

				fault := e.Kfake().Fault(kfake.Fault{Keys: keys, Topic: denied, Err: kerr.TopicAuthorizationFailed, Count: -1})
				r.requireSteadyErrors(sarama.ErrTopicAuthorizationFailed)
				requirePartitionError(t, r.firstError(), part(denied, 0), sarama.ErrTopicAuthorizationFailed)
				status, err := c.Status(e.Context())
				require.NoError(t, err)
				require.False(t, status.Ready)
				e.Fill(allowed, 1)
				other.expect(allowed, offsets{0: {2}})

				fault.Remove()
				e.Fill(denied, 1)
				r.expect(denied, offsets{0: {2}})
				w.requireGaps(t)
				e.AwaitStatus(c, "readiness", func(s kloop.Status) bool { return s.Ready })
			})
		})
	}
}

func TestARefusalOnTheWayToAPositionReachesTheReaderAndResetsNothing(t *testing.T) {
	for _, key := range []kmsg.Key{kmsg.OffsetFetch, kmsg.ListOffsets} {
		t.Run(key.Name(), func(t *testing.T) {
			inFakeGroup(t, func(t *testing.T, e *env) {
				topic := e.filled(2, 4)
				e.SetCommitted(e.GroupID, topic, map[int32]int64{1: 3})
				fault := e.Kfake().Fault(kfake.Fault{Keys: []kmsg.Key{key}, Topic: topic, Err: kerr.TopicAuthorizationFailed, Count: -1})
				r := e.readPastErrors(e.Subscribe(e.member(), topic))
				r.requireSteadyErrors(sarama.ErrTopicAuthorizationFailed)
				require.ErrorContains(t, r.firstError(), topic)
				fault.Remove()
				r.expect(topic, offsets{0: span(0, 4), 1: {3}})
			})
		})
	}
}

func TestATopicThatMayNotBeDescribedIsAnErrorAndNotAMissingTopic(t *testing.T) {
	inFakeGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 1)
		e.Kfake().Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Metadata}, Topic: topic, Err: kerr.TopicAuthorizationFailed, Count: -1})
		ctx := e.within(10 * time.Second)
		sub, err := e.member().Subscribe(ctx, []string{topic})
		if err == nil {
			_, err = sub.Poll(ctx)
		}
		require.ErrorIs(t, err, sarama.ErrTopicAuthorizationFailed)
		var typed *kloop.TopicError
		require.ErrorAs(t, err, &typed)
		require.Equal(t, topic, typed.Topic)
	})
}
