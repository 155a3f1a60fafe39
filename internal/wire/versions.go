package wire

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/fault"
)

type versionRange struct{ lowest, highest int16 }

// versions holds what one connection's broker offers.
type versions struct {
	offered    map[int16]versionRange // by API key
	maxRelease sarama.KafkaVersion    // as in Config
}

func (v versions) has(key kmsg.Key, version int16) bool {
	_, err := v.pick(key.Int16(), version, version)
	return err == nil
}

// pick returns the highest version from lowest to highest that may be used.
func (v versions) pick(key, lowest, highest int16) (int16, error) {
	has, offered := v.offered[key]
	limit := highestIn(v.maxRelease, kmsg.Key(key))
	if best := min(highest, has.highest, limit); offered && best >= max(lowest, has.lowest) {
		return best, nil
	}
	name := kmsg.NameForKey(key)
	var text string
	switch {
	case !offered:
		text = fmt.Sprintf("%s v%d needs %s, and this broker does not offer that API", name, lowest, releaseFor(key, lowest))
	case has.highest < lowest:
		text = fmt.Sprintf("%s v%d needs %s, and this broker stops at v%d", name, lowest, releaseFor(key, lowest), has.highest)
	case limit < max(lowest, has.lowest):
		text = fmt.Sprintf("%s v%d is needed, which WithMaxVersion(%v) rules out", name, max(lowest, has.lowest), v.maxRelease)
	default:
		text = fmt.Sprintf("this broker needs %s v%d or later, and kloop stops at v%d; upgrade kloop", name, has.lowest, highest)
	}
	return 0, &rewordedError{"unsupported version: " + text, []error{sarama.ErrUnsupportedVersion}}
}

// oldestRelease is the oldest Kafka that is supported.
const oldestRelease = "2.1"

// history gives, for an API, its highest version in oldestRelease (-1 if it had
// none) and the release that brought each version after that.
var history = map[kmsg.Key]struct {
	base  int16
	later []string
}{
	kmsg.Fetch:                  {10, []string{"2.3", "2.7", "3.1", "3.5", "3.5", "3.7", "3.9", "4.1"}},
	kmsg.ListOffsets:            {4, []string{"2.2", "2.8", "3.0", "3.5", "3.9", "4.0", "4.2"}},
	kmsg.Metadata:               {7, []string{"2.3", "2.4", "2.8", "2.8", "3.1", "4.0"}},
	kmsg.OffsetCommit:           {6, []string{"2.3", "2.4", "3.7", "4.2"}},
	kmsg.OffsetFetch:            {5, []string{"2.4", "2.5", "3.0", "3.7", "4.2"}},
	kmsg.FindCoordinator:        {2, []string{"2.4", "3.0", "3.8", "3.9"}},
	kmsg.JoinGroup:              {3, []string{"2.2", "2.3", "2.4", "2.5", "3.2", "3.2"}},
	kmsg.Heartbeat:              {2, []string{"2.3", "2.4"}},
	kmsg.LeaveGroup:             {2, []string{"2.4", "2.4", "3.2"}},
	kmsg.SyncGroup:              {2, []string{"2.3", "2.4", "2.5"}},
	kmsg.SASLHandshake:          {1, nil},
	kmsg.OffsetForLeaderEpoch:   {2, []string{"2.3", "2.8"}},
	kmsg.SASLAuthenticate:       {0, []string{"2.2", "2.5"}},
	kmsg.ConsumerGroupHeartbeat: {-1, []string{"3.7", "4.0"}},
	kmsg.ConsumerGroupDescribe:  {-1, []string{"3.8", "4.0"}},
	kmsg.DescribeGroups:         {2, []string{"2.3", "2.4", "2.4", "4.0"}},
	kmsg.ApiVersions:            {2, []string{"2.4", "3.9", "4.4"}},
	kmsg.ShareGroupHeartbeat:    {-1, []string{"4.1", "4.1"}},
	kmsg.ShareFetch:             {-1, []string{"4.1", "4.1", "4.2"}},
	kmsg.ShareAcknowledge:       {-1, []string{"4.1", "4.1", "4.2"}},
}

// highestIn returns the highest version of an API in a release, or -1 if the
// release lacks it. A zero release sets no limit.
func highestIn(release sarama.KafkaVersion, key kmsg.Key) int16 {
	h, known := history[key]
	if !known || release == (sarama.KafkaVersion{}) {
		return math.MaxInt16
	}
	highest := h.base
	for _, name := range h.later {
		since, err := sarama.ParseKafkaVersion(name + ".0")
		if err == nil && release.IsAtLeast(since) {
			highest++
		}
	}
	return highest
}

// releaseFor names the Kafka releases that have a version of an API.
func releaseFor(key, version int16) string {
	h, known := history[kmsg.Key(key)]
	i := int(version) - int(h.base) - 1
	switch {
	case !known || i >= len(h.later):
		return "a newer Kafka"
	case i < 0:
		return "Kafka " + oldestRelease + " or later"
	default:
		return "Kafka " + h.later[i] + " or later"
	}
}

func versionsRequest() *kmsg.ApiVersionsRequest {
	req := kmsg.NewPtrApiVersionsRequest()
	req.ClientSoftwareName, req.ClientSoftwareVersion = "kloop", "1"
	return req
}

// negotiate asks the broker for its versions. It is the first exchange on a
// connection, so it is also where a peer that is not Kafka is found out.
func (c *conn) negotiate(maxRelease sarama.KafkaVersion) error {
	req := versionsRequest()
	req.Version = min(3, highestIn(maxRelease, kmsg.ApiVersions)) // v3 is the first to name the client
	payload, err := c.askVersions(req)
	if err == nil && errorCode(payload) == sarama.ErrUnsupportedVersion {
		req.Version = 0 // the refusal has that version's form, and every broker takes it
		payload, err = c.askVersions(req)
	}
	if err != nil {
		return err
	}
	if code := errorCode(payload); code == sarama.ErrUnsupportedVersion {
		return fmt.Errorf("ApiVersions: %w", code)
	}
	decoded, err := decode(req, payload)
	resp, ok := decoded.(*kmsg.ApiVersionsResponse)
	switch {
	case !ok:
		return err
	case resp.ErrorCode != 0:
		return fmt.Errorf("ApiVersions: %w", sarama.KError(resp.ErrorCode))
	case len(resp.ApiKeys) == 0:
		return fmt.Errorf("%w: it offers no API", fault.ErrNotKafka)
	}
	c.versions = versions{make(map[int16]versionRange, len(resp.ApiKeys)), maxRelease}
	for _, api := range resp.ApiKeys {
		c.versions.offered[api.ApiKey] = versionRange{api.MinVersion, api.MaxVersion}
	}
	return nil
}

func (c *conn) askVersions(req *kmsg.ApiVersionsRequest) ([]byte, error) {
	id, err := c.write(req)
	// A peer that has hung up may have said why: a TLS alert, or another protocol's greeting.
	if err != nil && !errors.Is(err, errHungUp) {
		return nil, err
	}
	payload, err := c.frames.read(c.stream, id, MaxSetupReply)
	if errors.Is(err, errTooLarge) {
		err = fmt.Errorf("%w: %w", fault.ErrNotKafka, err)
	}
	return payload, err
}

// errorCode returns the code at the start of an ApiVersions reply of any version.
func errorCode(payload []byte) sarama.KError {
	if len(payload) < 2 {
		return sarama.ErrNoError
	}
	return sarama.KError(binary.BigEndian.Uint16(payload))
}
