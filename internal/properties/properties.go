// Package properties reads a client.properties file, in the spellings of Kafka's
// Java client and of librdkafka.
package properties

import (
	"crypto/tls"
	"fmt"
	"io"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/internal/wire"
)

// maxFile bounds a properties file, and each certificate or key file it names.
const maxFile = 4 << 20

// Reset is a reset policy.
type Reset int

// The reset policies.
const (
	ResetEarliest Reset = iota
	ResetLatest
	ResetNone
)

// Settings is what a file says. A field is zero where it says nothing.
type Settings struct {
	Brokers []string
	TLS     *tls.Config
	SASL    *SASL

	Group, InstanceID, ClientID, Rack, ServerAssignor string
	Classic, ReadCommitted                            *bool
	Strategies                                        []sarama.BalanceStrategy
	Reset                                             *Reset
	ResetAge                                          *time.Duration
	AutoCommit                                        *time.Duration // 0 is off

	Session, Heartbeat, MaxPollInterval, MetadataMaxAge *time.Duration
	DialTimeout, RequestTimeout, FetchWait              *time.Duration
	PollRecords, FetchMin, FetchMax, PartitionMax       int

	// Unused names what had no effect, in the file's order.
	Unused []string
}

// Read parses a file, then overrides of the form key=value.
func Read(r io.Reader, overrides []string) (Settings, error) {
	data, err := readBounded(r)
	if err != nil {
		return Settings{}, err
	}
	text, err := decode(data)
	if err != nil {
		return Settings{}, err
	}
	entries, err := split(text)
	if err != nil {
		return Settings{}, err
	}
	for i, override := range overrides {
		where := fmt.Sprintf("override %d", i+1)
		key, value, ok := strings.Cut(override, "=")
		if !ok || trim(key) == "" {
			return Settings{}, fmt.Errorf("%s is not key=value", where)
		}
		entries = append(entries, &entry{key: normalKey(key), value: trim(value), raw: trim(value), where: where})
	}

	t := newTable(entries)
	s := t.consumer()
	s.Brokers = t.brokers()
	s.TLS, s.SASL = t.security()
	if t.err != nil {
		return Settings{}, t.err
	}
	s.Unused = t.unused()
	return s, nil
}

func readBounded(r io.Reader) ([]byte, error) {
	data, err := io.ReadAll(io.LimitReader(r, maxFile+1))
	if len(data) > maxFile {
		return nil, fmt.Errorf("the file is larger than %d MiB", maxFile>>20)
	}
	return data, err
}

func (t *table) brokers() []string {
	const key = "bootstrap.servers"
	typed := t.list(key)
	if len(typed) == 0 {
		return nil
	}
	addrs, err := wire.ParseBrokers(typed)
	if err != nil {
		t.fail(key, "it must be a list of host:port, separated by commas")
	}
	if _, wantsTLS := wire.TLSScheme(typed); wantsTLS && !strings.HasSuffix(t.word("security.protocol"), "ssl") {
		t.fail(key, "it names a TLS listener, but security.protocol is not SSL or SASL_SSL")
	}
	return addrs
}

func (t *table) consumer() Settings {
	s := Settings{
		Group:           t.name("group.id"),
		InstanceID:      t.name("group.instance.id"),
		ClientID:        t.name("client.id"),
		Rack:            t.name("client.rack"),
		ServerAssignor:  t.name("group.remote.assignor"),
		Classic:         choice(t, "group.protocol", map[string]bool{"classic": true, "consumer": false}),
		ReadCommitted:   choice(t, "isolation.level", map[string]bool{"read_committed": true, "read_uncommitted": false}),
		Strategies:      t.strategies(),
		Session:         t.millis("session.timeout.ms", 1),
		Heartbeat:       t.millis("heartbeat.interval.ms", 1),
		MaxPollInterval: t.millis("max.poll.interval.ms", 1),
		MetadataMaxAge:  t.millis("metadata.max.age.ms", 1),
		DialTimeout:     t.millis("socket.connection.setup.timeout.ms", 1),
		RequestTimeout:  t.millis("request.timeout.ms", 1),
		FetchWait:       t.millis("fetch.max.wait.ms", 0),
		PollRecords:     t.number("max.poll.records", 1),
		FetchMin:        t.number("fetch.min.bytes", 0),
		FetchMax:        t.number("fetch.max.bytes", 1),
		PartitionMax:    t.number("max.partition.fetch.bytes", 1),
	}
	if lower := strings.ToLower(s.ServerAssignor); lower == "uniform" || lower == "range" {
		s.ServerAssignor = lower
	}
	if on := t.flag("enable.auto.commit"); on != nil && !*on {
		s.AutoCommit = new(time.Duration(0))
	} else {
		s.AutoCommit = t.millis("auto.commit.interval.ms", 1)
	}
	s.Reset, s.ResetAge = t.reset()
	return s
}

// isoDuration is the part of ISO 8601 that java.time.Duration takes.
var isoDuration = regexp.MustCompile(`^p(?:(\d{1,5})d)?(?:t((?:\d+h)?(?:\d+m)?(?:\d+(?:\.\d+)?s)?))?$`)

func (t *table) reset() (*Reset, *time.Duration) {
	const key = "auto.offset.reset"
	iso, ok := strings.CutPrefix(t.word(key), "by_duration:")
	if !ok {
		return choice(t, key, map[string]Reset{
			"earliest": ResetEarliest, "smallest": ResetEarliest, "beginning": ResetEarliest,
			"latest": ResetLatest, "largest": ResetLatest, "end": ResetLatest,
			"none": ResetNone, "error": ResetNone,
		}), nil
	}
	if m := isoDuration.FindStringSubmatch(trim(iso)); m != nil && m[1]+m[2] != "" {
		days, _ := strconv.Atoi("0" + m[1])
		if age, err := time.ParseDuration(fmt.Sprintf("%dh%s", 24*days, m[2])); err == nil {
			return nil, &age
		}
	}
	t.fail(key, "by_duration takes an ISO 8601 duration, such as P7D or PT1H30M")
	return nil, nil
}

func (t *table) strategies() (strategies []sarama.BalanceStrategy) {
	const key = "partition.assignment.strategy"
	for _, name := range t.list(key) {
		switch strings.TrimPrefix(name, "org.apache.kafka.clients.consumer.") {
		case "range", "rangeassignor":
			strategies = append(strategies, sarama.NewBalanceStrategyRange())
		case "roundrobin", "roundrobinassignor":
			strategies = append(strategies, sarama.NewBalanceStrategyRoundRobin())
		case "sticky", "stickyassignor":
			strategies = append(strategies, sarama.NewBalanceStrategySticky())
		case "cooperative-sticky", "cooperativestickyassignor":
			strategies = append(strategies, sarama.NewBalanceStrategyCooperativeSticky())
		default:
			t.fail(key, "it must list range, roundrobin, sticky or cooperative-sticky, or Java's classes for them")
		}
	}
	return strategies
}
