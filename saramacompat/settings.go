package saramacompat

import (
	"slices"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop"
)

// kloop's defaults. A sarama config may ask for fresher metadata, or a longer rebalance.
const (
	kloopMetadataAge     = 15 * time.Second
	kloopMaxPollInterval = 5 * time.Minute // it also bounds a revocation
)

// settings is a copy of a sarama config, with the kloop options that follow from it.
type settings struct {
	sarama.Config
	options     []kloop.Option
	cooperative bool
	metrics     *registry
}

// newSettings makes the settings that groups and plain consumers have in common.
func newSettings(groupID string, config *sarama.Config) (*settings, error) {
	if config == nil {
		config = sarama.NewConfig()
	}
	s := &settings{Config: *config}
	if err := s.Validate(); err != nil {
		return nil, err
	}
	s.Consumer.Interceptors = slices.Clone(s.Consumer.Interceptors)
	s.metrics = newRegistry(s.MetricRegistry, groupID)
	return s, nil
}

func (s *settings) add(opts ...kloop.Option) { s.options = append(s.options, opts...) }

// addConfig passes the config on to kloop. Options that are added later win over it.
func (s *settings) addConfig() {
	s.add(kloop.WithSarama(&s.Config), kloop.WithHooks(s.metrics.hooks()))
	every := s.Metadata.RefreshFrequency
	if every >= time.Millisecond && every < kloopMetadataAge {
		s.add(kloop.WithMetadataMaxAge(every))
	}
}

func newGroupSettings(groupID string, config *sarama.Config, extra []kloop.Option) (*settings, error) {
	s, err := newSettings(groupID, config)
	if err != nil {
		return nil, err
	}
	group := &s.Consumer.Group
	strategies := group.Rebalance.GroupStrategies
	if old := group.Rebalance.Strategy; old != nil { //nolint:staticcheck // Deprecated, but sarama still lets it win.
		strategies = []sarama.BalanceStrategy{old}
	}
	s.cooperative = !slices.ContainsFunc(strategies, eagerOnly)
	reset := kloop.ResetLatest
	if s.Consumer.Offsets.Initial == sarama.OffsetOldest {
		reset = kloop.ResetEarliest
	}

	s.addConfig()
	if group.Rebalance.Timeout > kloopMaxPollInterval {
		s.add(kloop.WithMaxPollInterval(group.Rebalance.Timeout))
	}
	if group.InstanceId != "" {
		// With sarama, a static member that crashes gets its place back at once. Under
		// KIP-848 the broker would make it wait for its old session to time out.
		s.add(kloop.WithProtocol(kloop.ProtocolClassic))
	}
	s.add(kloop.WithOffsetRefresh(s.Consumer.Offsets.AutoCommit.Enable))
	s.add(extra...)
	s.add(kloop.WithGroup(groupID), kloop.WithStrategies(strategies...), kloop.WithOffsetReset(reset))
	// Sessions commit their own marks, which have metadata and can move backwards.
	s.add(kloop.WithAutoCommit(0))
	return s, nil
}

func eagerOnly(strategy sarama.BalanceStrategy) bool {
	declared, ok := strategy.(sarama.RebalanceProtocolBalanceStrategy)
	return !ok || !slices.Contains(declared.SupportedProtocols(), sarama.RebalanceProtocolCooperative)
}

// initial is the position that Consumer.Offsets.Initial stands for.
func (s *settings) initial() kloop.Position {
	if s.Consumer.Offsets.Initial == sarama.OffsetOldest {
		return kloop.AtStart()
	}
	return kloop.AtEnd()
}

func (s *settings) newConsumer(addrs []string) (*kloop.Consumer, error) {
	consumer, err := kloop.NewConsumer(addrs, s.options...)
	if err != nil {
		return nil, sarama.ConfigurationError(err.Error())
	}
	return consumer, nil
}

// checkOptions lets a constructor refuse bad options before the brokers are known.
// The consumer that it makes never connects.
func (s *settings) checkOptions() error {
	consumer, err := s.newConsumer([]string{"localhost"})
	if err != nil {
		return err
	}
	return consumer.Close()
}
