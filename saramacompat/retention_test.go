package saramacompat_test

import (
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

func TestWithSaramasDefaultsAQuietPartitionsOffsetDoesNotExpire(t *testing.T) {
	t.Parallel()
	tenMinuteRetention := cluster.Kfake(kfake.BrokerConfigs(map[string]string{
		"offset.retention.ms": "600000", "offsets.retention.check.interval.ms": "10000",
	}))
	cluster.RunFake(t, func(t *testing.T, c *cluster.Cluster) {
		e := newEnv(t, c, "consumer", false)
		e.config = sarama.NewConfig()
		topic := e.Topic(1)
		before := &handler{each: func(s session, _ claim, msg *message) error {
			s.MarkMessage(msg, "note")
			return nil
		}}
		r := e.start(before, topic, kloop.WithDialer(e.Dial))
		e.awaitClaims(before, 1)
		e.Fill(topic, 5)
		e.awaitCommitted(topic, offsets{0: 5})
		stored := e.Commits(e.groupID, topic)
		require.Equal(t, "note", stored[0].Metadata)
		time.Sleep(11 * time.Minute)
		require.NoError(t, r.stop())

		e.Fill(topic, 2)
		time.Sleep(70 * time.Second)
		require.Equal(t, stored, e.Commits(e.groupID, topic))
		after := &handler{}
		e.start(after, topic, kloop.WithDialer(e.Dial))
		e.awaitRead(after, 0, 2)
		require.Equal(t, span(5, 7), after.offsets(0))
	}, tenMinuteRetention)
}

func TestWithoutAutoCommitOffsetsAreRefreshedOnlyOnRequest(t *testing.T) {
	for name, opts := range map[string][]kloop.Option{"by default": nil, "on request": {kloop.WithOffsetRefresh(true)}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cluster.RunFake(t, func(t *testing.T, c *cluster.Cluster) {
				e := newEnv(t, c, "default", false)
				e.config = sarama.NewConfig()
				e.config.Consumer.Offsets.AutoCommit.Enable = false
				topic, link := e.filled(1, 5), e.Link()
				e.SetCommitted(e.groupID, topic, offsets{0: 2})
				e.start(&handler{}, topic, append(opts, kloop.WithDialer(link.Dial))...)
				time.Sleep(90 * time.Second)
				commits := cluster.Sent[*kmsg.OffsetCommitRequest](link.Requests())
				require.Equal(t, opts != nil, len(commits) > 0)
				require.Equal(t, offsets{0: 2}, e.Committed(e.groupID, topic), "marks are not committed")
			})
		})
	}
}
