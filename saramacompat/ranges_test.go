package saramacompat_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
)

func TestTheDropInNeitherSkipsNorKeepsFinishedRanges(t *testing.T) {
	ours(t, func(t *testing.T, e *env) {
		e.NeedVersion("2.8")
		topic := e.filled(1, 3)
		c, err := kloop.NewConsumer(e.Brokers(), kloop.WithGroup(e.groupID), kloop.WithDialer(e.Dial), kloop.WithProtocol(kloop.ProtocolClassic))
		require.NoError(t, err)
		sub, err := c.Subscribe(e.Context(), []string{topic}, kloop.WithManualMarks(), kloop.WithFinishedRanges(true))
		require.NoError(t, err)
		for rec, err := range sub.Records(e.Context()) {
			require.NoError(t, err)
			if rec.Offset == 2 {
				require.NoError(t, c.Ack(rec))
				break
			}
		}
		require.NoError(t, c.Close())
		require.True(t, strings.HasPrefix(e.Commits(e.groupID, topic)[0].Metadata, "kloop-ranges:"))

		h := new(handler)
		r := e.start(h, topic)
		e.awaitCommitted(topic, offsets{0: 3})
		require.NoError(t, r.stop())
		require.Equal(t, span(0, 3), h.offsets(0))
		require.Empty(t, e.Commits(e.groupID, topic)[0].Metadata)
	})
}
