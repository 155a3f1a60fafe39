package properties

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestSettingsOfTheOtherGroupProtocolAreReported(t *testing.T) {
	const classicKeys = "session.timeout.ms=300000\nheartbeat.interval.ms=1000\npartition.assignment.strategy=roundrobin\n"
	for text, want := range map[string][]string{
		classicKeys + "group.protocol=classic":  nil,
		classicKeys + "group.protocol=consumer": {"session.timeout.ms", "heartbeat.interval.ms", "partition.assignment.strategy"},
		classicKeys: {
			"session.timeout.ms (unless the group protocol is classic)",
			"heartbeat.interval.ms (unless the group protocol is classic)",
			"partition.assignment.strategy (unless the group protocol is classic)",
		},
		"group.protocol=consumer\nsession.timeout.ms=10000\npartition.assignment.strategy=range":      nil,
		"group.protocol=consumer\ngroup.remote.assignor=uniform\npartition.assignment.strategy=range": {"partition.assignment.strategy"},
		"group.protocol=classic\ngroup.remote.assignor=uniform":                                       {"group.remote.assignor"},
	} {
		require.Equal(t, want, must(read(text)).Unused, text)
	}
}

func TestLibrdkafkasRequestTimeoutIsAProducersSetting(t *testing.T) {
	require.Equal(t, new(5*time.Second), must(read("request.timeout.ms=5000")).RequestTimeout)
	for text, want := range map[string]*time.Duration{
		"metadata.broker.list=host\nrequest.timeout.ms=5000":                   nil,
		plain + "sasl.username=u\nsasl.password=p\nrequest.timeout.ms=5000":    nil,
		"socket.timeout.ms=60000\nrequest.timeout.ms=5000":                     new(time.Minute),
		jaas + "password=p;\nrequest.timeout.ms=5000\nsocket.timeout.ms=60000": new(time.Minute),
	} {
		s := must(read(text))
		require.Equal(t, want, s.RequestTimeout, text)
		require.Equal(t, []string{"request.timeout.ms"}, s.Unused, text)
	}
}

func TestACommitIntervalOfZeroMeansWhatItsClientMeans(t *testing.T) {
	java, err := read("auto.commit.interval.ms=0")
	require.NoError(t, err)
	require.Equal(t, 100*time.Millisecond, *java.AutoCommit)
	librdkafka := must(read("metadata.broker.list=host\nenable.auto.commit=t\nauto.commit.interval.ms=0"))
	require.Greater(t, *librdkafka.AutoCommit, 7*24*time.Hour, "no timer, but still on for revocations and Close")
}

func TestJAASCommentsAreSkipped(t *testing.T) {
	for _, line := range []string{
		`/* prod */ PlainLoginModule /**/ required /* password="old" */ username="u" password="a/*b*/c//d" /** x **/; // done`,
		`PlainLoginModule required username="u" password="a/*b*/c//d"; // password="old"`,
	} {
		s, err := read(plain + "sasl.jaas.config=" + line)
		require.NoError(t, err, line)
		require.Equal(t, &SASL{"PLAIN", "u", "a/*b*/c//d"}, s.SASL)
	}
}

func TestASurrogatePairIsOneCharacter(t *testing.T) {
	require.Equal(t, `a😀é\uD83D\uDE00`, must(read(`client.id=a\uD83D\ude00\u00e9\\uD83D\\uDE00`)).ClientID)
}
