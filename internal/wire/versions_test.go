package wire

import (
	"testing"
	"testing/synctest"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"
)

func TestTheHighestCommonVersionIsUsed(t *testing.T) {
	for release, want := range map[string]int16{"2.1": 7, "2.3": 8, "2.8": 11, "4.0": 12} {
		synctest.Test(t, func(t *testing.T) {
			r := virtualCluster(t, kfake.MaxVersions(kversion.FromString(release))).client(t, Config{}).do(metadata())
			require.NoError(t, r.Err)
			require.Equal(t, want, r.Version)
			require.Len(t, r.Resp.(*kmsg.MetadataResponse).Brokers, 1)
		})
	}
}

func TestAMissingVersionFailsOnlyItsOwnCall(t *testing.T) {
	c := loopbackCluster(t, kfake.MaxVersions(kversion.V2_8_0())).client(t, Config{})
	absent := c.start(Call{Req: kmsg.NewPtrConsumerGroupHeartbeatRequest(), MinVersion: 1, MaxVersion: 1})
	old := c.start(Call{Req: kmsg.NewPtrFetchRequest(), MinVersion: 13, MaxVersion: 17})
	retired := c.start(Call{Req: kmsg.NewPtrFetchRequest(), MaxVersion: 1})
	good := c.start(metadata())
	requireFailure(t, <-absent, sarama.ErrUnsupportedVersion, true, "ConsumerGroupHeartbeat v1 needs Kafka 4.0 or later")
	requireFailure(t, <-old, sarama.ErrUnsupportedVersion, true, "Fetch v13 needs Kafka 3.1 or later, and this broker stops at v12")
	requireFailure(t, <-retired, sarama.ErrUnsupportedVersion, true, "needs Fetch v4 or later")
	require.NoError(t, (<-good).Err)
	require.EqualValues(t, 1, c.dials.Load())
}

func TestTheReleaseNamedIsTheFirstWithThatVersion(t *testing.T) {
	releases := []string{
		"2.1", "2.2", "2.3", "2.4", "2.5", "2.6", "2.7", "2.8", "3.0", "3.1", "3.2", "3.3", "3.4", "3.5", "3.6", "3.7",
		"3.8", "3.9", "4.0", "4.1", "4.2",
	}
	for key := range history {
		var version int16
		for _, release := range releases {
			highest, ok := kversion.FromString(release).LookupMaxKeyVersion(key.Int16())
			limit, err := sarama.ParseKafkaVersion(release + ".0")
			require.NoError(t, err)
			assert.Equal(t, highest, highestIn(limit, key), "%s in %s", key.Name(), release)
			for ; ok && version <= highest; version++ {
				assert.Equal(t, "Kafka "+release+" or later", releaseFor(key.Int16(), version), "%s v%d", key.Name(), version)
			}
		}
	}
}
