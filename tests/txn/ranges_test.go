package txn_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
)

func TestTransactCopiesEveryRecordThoughTheCommitHasFinishedRanges(t *testing.T) {
	run(t, func(t *testing.T, p *pipe) {
		p.narrow()
		earlier := p.Consumer()
		recs := p.Poll(p.Subscribe(earlier, p.in, kloop.WithManualMarks(), kloop.WithFinishedRanges(true)), each)
		require.NoError(t, earlier.Ack(recs[1:]...))
		require.NoError(t, earlier.Close())
		require.NotEmpty(t, p.Commits(p.GroupID, p.in)[0].Metadata)

		c := p.member()
		p.copyAll(c, p.Subscribe(c, p.in), p.producer("copy"), each)
		p.requireCopiedOnce()
		require.Empty(t, p.Commits(p.GroupID, p.in)[0].Metadata)
	})
}
