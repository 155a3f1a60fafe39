package reading

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
)

// bookmarkAfter reads a filled partition 0, and returns the bookmark of a record.
func (e *env) bookmarkAfter(topic string, offset int) kloop.Bookmark {
	c := e.loner()
	b := e.Poll(e.assignAll(c, topic), offset+1)[offset].Bookmark()
	require.NoError(e.T, c.Close())
	return b
}

// refill deletes a topic of one partition, and makes it again with n records.
func (e *env) refill(topic string, n int) {
	e.DeleteTopic(topic)
	e.CreateTopic(topic, 1)
	e.Fill(topic, n)
}

func TestABookmarkResumesJustAfterItsRecord(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		e.NeedVersion("2.8")
		topic := e.filled(1, 10)
		b := e.bookmarkAfter(topic, 3)
		require.Equal(t, kloop.Bookmark{Offset: 4, TopicID: e.TopicID(topic)}, b)

		var w witness
		recs := e.read(e.assign(e.loner(), topic, at(kloop.AtBookmark(b)), w.listen())).expect(topic, offsets{0: span(4, 10)})
		w.requireGaps(t)
		require.Equal(t, kloop.Bookmark{Offset: 10, TopicID: b.TopicID}, recs[5].Clone().Bookmark())
	})
}

func TestABookmarkOfARecreatedTopicIsAGapToItsStart(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		e.NeedVersion("2.8")
		topic := e.filled(1, 10)
		b := e.bookmarkAfter(topic, 3)
		e.refill(topic, 10)

		var w witness
		recs := e.read(e.assign(e.loner(), topic, at(kloop.AtBookmark(b)), w.listen())).expect(topic, offsets{0: span(0, 10)})
		w.requireGaps(t, gap(topic, 0, 4, 0, kloop.ErrTopicRecreated))
		require.Equal(t, e.TopicID(topic), recs[0].Bookmark().TopicID)
	})
}

func TestASeekToABookmarkOfARecreatedTopicIgnoresTheResetPolicy(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		e.NeedVersion("2.8")
		topic := e.filled(1, 10)
		b := e.bookmarkAfter(topic, 8)
		e.refill(topic, 3)

		var w witness
		c := e.member(kloop.WithOffsetReset(kloop.ResetLatest))
		e.read(e.Subscribe(c, topic, kloop.WithListener(kloop.Listener{
			OnAssigned: func(ctx context.Context, tps []kloop.TopicPartition) error {
				return c.Seek(ctx, tps[0], kloop.AtBookmark(b))
			},
			OnGap: func(_ context.Context, g kloop.Gap) error {
				w.gaps.add(g)
				return nil
			},
		}))).expect(topic, offsets{0: span(0, 3)})
		w.requireGaps(t, gap(topic, 0, 9, 0, kloop.ErrTopicRecreated))
	})
}

func TestABookmarkThatIsNewerThanTheMetadataIsNoGap(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		e.NeedVersion("2.8")
		topic, c := e.filled(1, 10), e.loner()
		var w witness
		var b kloop.Bookmark
		sub := e.assign(c, topic, at(kloop.AtStart()), kloop.WithListener(kloop.Listener{
			OnAssigned: func(ctx context.Context, tps []kloop.TopicPartition) error {
				return c.Seek(ctx, tps[0], kloop.AtBookmark(b))
			},
			OnGap: func(_ context.Context, g kloop.Gap) error {
				w.gaps.add(g)
				return nil
			},
		}))
		e.refill(topic, 10)
		b = e.bookmarkAfter(topic, 3)

		e.read(sub).expect(topic, offsets{0: span(4, 10)})
		w.requireGaps(t)
	})
}

func TestABookmarkPastATruncationIsAGap(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		e.NeedVersion("2.3")
		topic := e.filled(1, 10)
		b := e.bookmarkAfter(topic, 8)
		e.truncateAtNextLeader(topic)

		var w witness
		e.read(e.assign(e.loner(), topic, at(kloop.AtBookmark(b)), w.listen())).expect(topic, offsets{0: span(6, 10)})
		w.requireGaps(t, gap(topic, 0, 9, 6, kloop.ErrTruncated))
	})
}
