// Package properties reads a client.properties file, in the spellings of Kafka's
// Java client and of librdkafka.
package properties

import (
	"crypto/tls"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/internal/wire"
)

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
	OAuth   *ClientCredentials
	// Extensions go with an OAUTHBEARER token, wherever that comes from.
	Extensions map[string]string
	// MissingLogin is set if the file asks for a login that it cannot supply. It
	// names the option that can.
	MissingLogin error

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
	entries, err := parse(r)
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
	t.readProviders()
	s := t.consumer()
	s.Brokers = t.brokers()
	t.security(&s)
	if t.err != nil {
		return Settings{}, t.err
	}
	s.Unused = t.unused()
	return s, nil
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
