package reading

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

// named makes topics of one partition with two records.
func (e *env) named(topics ...string) {
	for _, topic := range topics {
		e.CreateTopic(topic, 1)
		e.Fill(topic, 2)
	}
}

func (e *env) pattern(c *kloop.Consumer, re string, opts ...kloop.SubscribeOption) *kloop.Subscription {
	e.T.Helper()
	sub, err := c.SubscribePattern(e.Context(), re, opts...)
	require.NoError(e.T, err)
	return sub
}

func TestAPatternMatchesWholeNamesOnly(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		orders, refunds := e.Name("orders"), e.Name("refunds")
		e.named(orders+"-v2", "old-"+orders, refunds+"-v2", "old-"+refunds, orders, refunds)
		c := e.member()
		r := e.read(e.pattern(c, orders+"|"+refunds))
		r.expect(orders, offsets{0: span(0, 2)})
		r.expect(refunds, offsets{0: span(0, 2)})

		owned, err := c.Assignment(e.Context())
		require.NoError(t, err)
		require.Equal(t, []kloop.TopicPartition{part(orders, 0), part(refunds, 0)}, owned)
		require.Equal(t, 2, e.AwaitStable(e.GroupID, 1).Assigned(), "what the member holds, nobody else can read")
		require.Len(t, r.recs.all(), 4)
	})
}

func TestAPatternFollowsTopicsAsTheyComeAndGo(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		base := e.Name("events")
		var w witness
		c := e.member()
		r := e.read(e.pattern(c, base+`\.[a-z]+`, w.listen()))
		e.AwaitStable(e.GroupID, 1)

		e.named(base+".9", base+".eu", base+".us")
		r.expect(base+".eu", offsets{0: span(0, 2)})
		r.expect(base+".us", offsets{0: span(0, 2)})
		e.DeleteTopic(base + ".eu")
		e.Await("the revocation", func() bool { return slices.Contains(w.revoked.all(), part(base+".eu", 0)) })
		e.Fill(base+".us", 1)
		r.expect(base+".us", offsets{0: {2}})
		require.Len(t, r.recs.all(), 5)
	})
}

func TestATopicGoesToItsNameAndElseToTheOldestPattern(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		base := e.Name("t")
		byName, byOlder, byNewer := base+"-a1", base+"-a2", base+"-b1"
		e.named(byName, byOlder, byNewer)
		c := e.member()
		named := e.Subscribe(c, byName)
		older := e.pattern(c, base+"-a.")
		first, second, third := e.read(named), e.read(older), e.read(e.pattern(c, base+"-.*"))
		first.expect(byName, offsets{0: span(0, 2)})
		second.expect(byOlder, offsets{0: span(0, 2)})
		third.expect(byNewer, offsets{0: span(0, 2)})

		require.NoError(t, named.Unsubscribe(e.Context()))
		e.Fill(byName, 1)
		second.expect(byName, offsets{0: {2}})
		require.NoError(t, older.Unsubscribe(e.Context()))
		e.Fill(byOlder, 1)
		third.expect(byOlder, offsets{0: {2}})
		require.Empty(t, third.fresh(byName))
	})
}

func TestNamingATopicTakesItFromAPattern(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 2)
		var w witness
		c := e.member()
		byPattern := e.read(e.pattern(c, topic+".*", w.listen()))
		byPattern.expect(topic, offsets{0: span(0, 2)})

		byName := e.read(e.Subscribe(c, topic))
		e.Await("the revocation", func() bool { return len(w.revoked.all()) == 1 })
		e.Fill(topic, 2)
		byName.expect(topic, offsets{0: span(2, 4)})
		require.Empty(t, byPattern.fresh(topic))

		_, err := c.Subscribe(e.Context(), []string{topic})
		require.ErrorContains(t, err, topic)
	})
}

func TestTheFlagsOfOnePatternDoNotReachAnother(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		base := e.Name("t")
		e.named(base+"-LOOSE", base+"-STRICT", base+"-strict")
		c := e.member()
		loose, strict := e.read(e.pattern(c, "(?i)"+base+"-loose")), e.read(e.pattern(c, "^"+base+"-strict$"))
		loose.expect(base+"-LOOSE", offsets{0: span(0, 2)})
		strict.expect(base+"-strict", offsets{0: span(0, 2)})
		require.Equal(t, 2, e.AwaitGroup(e.GroupID, func(g cluster.Group) bool { return g.Assigned() >= 2 }).Assigned())
	})
}

func TestADeletedTopicOfAPatternIsRevokedWithNoCommit(t *testing.T) {
	inFakeGroup(t, func(t *testing.T, e *env) {
		topic, c := e.filled(1, 3), e.member(kloop.WithAutoCommit(time.Hour))
		sub, err := c.SubscribePattern(e.Context(), topic)
		require.NoError(t, err)
		e.read(sub).expect(topic, offsets{0: span(0, 3)})
		require.NoError(t, c.Pause(e.Context(), part(topic, 0))) // so that no fetch finds it gone
		time.Sleep(time.Second)
		e.DeleteTopic(topic)
		e.AwaitStatus(c, "the topic to go", func(s kloop.Status) bool { return len(s.Partitions) == 0 })
		require.NoError(t, c.Close())
		require.Zero(t, e.sent(kmsg.OffsetCommit))
	})
}
