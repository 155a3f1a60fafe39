package kloop

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/kloop/kloop/internal/properties"
)

// Properties is what [ReadProperties] found. It holds no secret in printable form.
type Properties struct {
	// Brokers is bootstrap.servers, or nil if that is not set.
	Brokers []string
	// Options is every other setting. Append your own to override them. What the
	// file leaves out keeps kloop's default, not Java's or librdkafka's.
	Options []Option
	// Group is group.id, which Options also sets.
	Group string
	// Unused names the keys that have no effect, for a log. A remark in
	// parentheses may follow a key. Text that does not look like a setting may be
	// part of a password, so it is given as "line 7".
	Unused []string
}

// ReadProperties reads a client.properties file, as written for Kafka's Java
// client or for librdkafka. Each override is key=value, with no escapes, and
// wins over the file. Certificates and keys that the settings name are read too,
// relative to the working directory.
//
// A bad value, or a security setting that cannot be honoured, gives an error
// that names the key. No error shows a value. If the file's login needs code, as
// AWS_MSK_IAM does, append that option to Options; without it, [NewConsumer]
// returns an error that says which option to add.
func ReadProperties(r io.Reader, overrides ...string) (Properties, error) {
	if r == nil {
		return Properties{}, errors.New("kloop: properties: the reader is nil")
	}
	s, err := properties.Read(r, overrides)
	if err != nil {
		return Properties{}, fmt.Errorf("kloop: properties: %w", err)
	}
	return Properties{Brokers: s.Brokers, Options: propertyOptions(s), Group: s.Group, Unused: s.Unused}, nil
}

func propertyOptions(s properties.Settings) []Option {
	var opts []Option
	opts = appendIfSet(opts, s.TLS, WithTLS)
	opts = appendIfSet(opts, s.SASL, func(login *properties.SASL) Option {
		return withPassword("properties", login.Mechanism, login.User, login.Password)
	})
	opts = appendIfSet(opts, s.OAuth, func(source *properties.ClientCredentials) Option {
		return WithOAuthToken(source.Token)
	})
	if len(s.Extensions) > 0 {
		opts = append(opts, WithOAuthExtensions(s.Extensions))
	}
	opts = appendIfSet(opts, s.MissingLogin, requireLogin)
	opts = appendIfSet(opts, s.Group, WithGroup)
	opts = appendIfSet(opts, s.InstanceID, WithInstanceID)
	opts = appendIfSet(opts, s.ClientID, WithClientID)
	opts = appendIfSet(opts, s.Rack, WithRack)
	opts = appendIfSet(opts, s.ServerAssignor, WithServerAssignor)
	opts = appendIfSet(opts, s.PollRecords, WithMaxPollRecords)
	if len(s.Strategies) > 0 {
		opts = append(opts, WithStrategies(s.Strategies...))
	}
	opts = appendIfGiven(opts, s.Classic, func(classic bool) Option {
		return WithProtocol(map[bool]Protocol{true: ProtocolClassic, false: ProtocolConsumer}[classic])
	})
	opts = appendIfGiven(opts, s.Reset, func(reset properties.Reset) Option {
		return WithOffsetReset(map[properties.Reset]OffsetReset{
			properties.ResetEarliest: ResetEarliest, properties.ResetLatest: ResetLatest, properties.ResetNone: ResetNone,
		}[reset])
	})
	opts = appendIfGiven(opts, s.ResetAge, WithResetByAge)
	opts = appendIfGiven(opts, s.AutoCommit, WithAutoCommit)
	opts = appendIfGiven(opts, s.Session, withFileSessionTimeout)
	opts = appendIfGiven(opts, s.Heartbeat, WithHeartbeatInterval)
	opts = appendIfGiven(opts, s.MaxPollInterval, WithMaxPollInterval)
	opts = appendIfGiven(opts, s.MetadataMaxAge, WithMetadataMaxAge)

	// The public options cannot set these one at a time, or turn ReadCommitted off.
	return append(opts, Option{func(c *config) error {
		fetch, link := &c.loop.Fetch, &c.loop.Wire
		setIfGiven(&fetch.ReadCommitted, s.ReadCommitted)
		setIfGiven(&link.DialTimeout, s.DialTimeout)
		setIfGiven(&link.RequestTimeout, s.RequestTimeout)
		if s.FetchWait != nil {
			fetch.MaxWait = max(*s.FetchWait, time.Millisecond)
		}
		fetch.MinBytes = cmp.Or(s.FetchMin, fetch.MinBytes)
		fetch.MaxBytes = cmp.Or(s.FetchMax, fetch.MaxBytes)
		fetch.PartitionBytes = cmp.Or(s.PartitionMax, fetch.PartitionBytes)
		return nil
	}})
}

// withFileSessionTimeout never raises the session timeout under KIP-848. The
// broker would still evict the member at its own timeout, and two members would
// read the same records until this one noticed.
func withFileSessionTimeout(d time.Duration) Option {
	return Option{func(c *config) error {
		err := WithSessionTimeout(d).apply(c)
		c.loop.ConsumerSession = min(d, properties.BrokerSession)
		return err
	}}
}

func appendIfSet[T comparable](opts []Option, value T, option func(T) Option) []Option {
	var zero T
	if value == zero {
		return opts
	}
	return append(opts, option(value))
}

func appendIfGiven[T any](opts []Option, value *T, option func(T) Option) []Option {
	if value == nil {
		return opts
	}
	return append(opts, option(*value))
}

func setIfGiven[T any](field, value *T) {
	if value != nil {
		*field = *value
	}
}
