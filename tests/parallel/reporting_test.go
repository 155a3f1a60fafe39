package parallel_test

import (
	"encoding/json"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/kit"
)

func TestASlowHookLosesNoCounts(t *testing.T) {
	const n = 5000 // more than the calls that may wait for a hook
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		// Hooks run one at a time, and Close waits for them, so these need no lock.
		var taken, refused int
		release := newSignal(e)
		c := e.Consumer(kloop.WithMaxPollRecords(1), kloop.WithHooks(kloop.Hooks{
			OnRecords:     func(_ kloop.TopicPartition, records, _ int) { release.block(); taken += records },
			OnRefusedMark: func(_ kloop.TopicPartition, records int) { refused += records },
		}))
		topic := filled(e, 1, n)
		recs := e.Poll(e.Subscribe(c, topic, manual), n)
		require.NoError(t, c.Seek(e.Context(), part(topic, 0), kloop.AtEnd()))
		for _, rec := range recs {
			require.ErrorIs(t, c.Mark(rec), kloop.ErrSeeked)
		}
		release.fire()
		require.NoError(t, c.Close())
		require.Equal(t, []int{n, n}, []int{taken, refused})
	})
}

func TestStatusAsJSONHasNamesAndMessages(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c := e.Topic(1), e.Consumer(kloop.WithOffsetReset(kloop.ResetNone))
		_, err := e.Subscribe(c, topic).Poll(e.Context())
		require.ErrorIs(t, err, kloop.ErrNoOffset)
		s := status(e, c)
		require.ErrorIs(t, s.Partitions[0].Err, kloop.ErrNoOffset)

		// A health page often embeds the Status beside fields of its own.
		text, err := json.Marshal(struct {
			kloop.Status
			Version string
		}{s, "v1"})
		require.NoError(t, err)
		var got struct {
			Protocol, LastError, Version string
			Partitions                   []struct{ Topic, Err string }
		}
		require.NoError(t, json.Unmarshal(text, &got), "%s", text)
		require.Equal(t, []string{e.Protocol.String(), s.LastError.Error(), "v1"}, []string{got.Protocol, got.LastError, got.Version})
		require.Equal(t, []struct{ Topic, Err string }{{topic, s.Partitions[0].Err.Error()}}, got.Partitions)
	})
}

func TestProtocolIsReadFromJSONByNameOrNumber(t *testing.T) {
	for _, want := range []kloop.Protocol{kloop.ProtocolAuto, kloop.ProtocolConsumer, kloop.ProtocolClassic} {
		for _, text := range []string{fmt.Sprintf("%q", want), fmt.Sprintf("%d", want)} {
			got := kloop.Protocol(-1)
			require.NoError(t, json.Unmarshal([]byte(text), &got))
			require.Equal(t, want, got)
		}
	}
	require.ErrorContains(t, json.Unmarshal([]byte(`"eager"`), new(kloop.Protocol)), `"eager"`)
}
