package properties

import (
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/internal/assign"
)

// BrokerSession is a broker's default session timeout under KIP-848. A client
// cannot raise it, so a file's session.timeout.ms counts there only if it is lower.
const BrokerSession = 45 * time.Second

// consumer reads every setting that is not about the connection's security.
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
		RequestTimeout:  t.requestTimeout(),
		FetchWait:       t.millis("fetch.max.wait.ms", 0),
		PollRecords:     t.number("max.poll.records", 1),
		FetchMin:        t.number("fetch.min.bytes", 0),
		FetchMax:        t.number("fetch.max.bytes", 1),
		PartitionMax:    t.number("max.partition.fetch.bytes", 1),
	}
	if lower := strings.ToLower(s.ServerAssignor); lower == "uniform" || lower == "range" {
		s.ServerAssignor = lower
	}
	s.AutoCommit = t.autoCommit()
	s.Reset, s.ResetAge = t.reset()
	t.reportOtherProtocol(&s)
	return s
}

// reportOtherProtocol lists as unused what only the other group protocol has.
// If the file names no protocol, KIP-848 is used wherever the broker offers it.
func (t *table) reportOtherProtocol(s *Settings) {
	if s.Classic != nil && *s.Classic {
		t.reportUnused("group.remote.assignor", "")
		return
	}
	var remark string
	if s.Classic == nil {
		remark = "unless the group protocol is classic"
	}
	if s.Session != nil && *s.Session > BrokerSession {
		t.reportUnused("session.timeout.ms", remark)
	}
	t.reportUnused("heartbeat.interval.ms", remark)
	if assignor, _ := assign.Server(s.Strategies); assignor == "" || s.ServerAssignor != "" {
		t.reportUnused("partition.assignment.strategy", remark)
	}
}

// requestTimeout skips librdkafka's request.timeout.ms, which is for producers.
func (t *table) requestTimeout() *time.Duration {
	if t.librdkafka || t.has("socket.timeout.ms") {
		return t.millis("socket.timeout.ms", 1)
	}
	return t.millis("request.timeout.ms", 1)
}

func (t *table) autoCommit() *time.Duration {
	if on := t.flag("enable.auto.commit"); on != nil && !*on {
		return new(time.Duration(0))
	}
	interval := t.millis("auto.commit.interval.ms", 0)
	switch {
	case interval == nil || *interval > 0:
		return interval
	case t.librdkafka:
		// With 0, librdkafka has no timer, but still commits when it gives up a partition.
		return new(math.MaxInt32 * time.Millisecond)
	default:
		// With 0, Java commits at every poll. kloop commits by a timer, so use a short one.
		return new(100 * time.Millisecond)
	}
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
