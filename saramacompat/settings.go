package saramacompat

import (
	"slices"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop"
)

// kloop's defaults, which a sarama config may need to outdo.
const (
	kloopMetadataAge     = 15 * time.Second
	kloopMaxPollInterval = 5 * time.Minute // it also bounds a revocation
)

// settings is a copy of a sarama config, with what follows from it.
type settings struct {
	sarama.Config
	options     []kloop.Option
	cooperative bool
	initial     kloop.Position
}

func newSettings(groupID string, config *sarama.Config, extra []kloop.Option) (*settings, error) {
	if config == nil {
		config = sarama.NewConfig()
	}
	s := &settings{Config: *config, initial: kloop.AtEnd()}
	if err := s.Validate(); err != nil {
		return nil, err
	}
	s.Consumer.Interceptors = slices.Clone(s.Consumer.Interceptors)

	strategies := s.Consumer.Group.Rebalance.GroupStrategies
	if old := s.Consumer.Group.Rebalance.Strategy; old != nil { //nolint:staticcheck // Deprecated, but sarama still lets it win.
		strategies = []sarama.BalanceStrategy{old}
	}
	s.cooperative = !slices.ContainsFunc(strategies, eagerOnly)

	reset := kloop.ResetLatest
	if s.Consumer.Offsets.Initial == sarama.OffsetOldest {
		reset, s.initial = kloop.ResetEarliest, kloop.AtStart()
	}
	s.options = []kloop.Option{kloop.WithSarama(&s.Config)}
	if every := s.Metadata.RefreshFrequency; every >= time.Millisecond && every < kloopMetadataAge {
		s.options = append(s.options, kloop.WithMetadataMaxAge(every))
	}
	if timeout := s.Consumer.Group.Rebalance.Timeout; timeout > kloopMaxPollInterval {
		s.options = append(s.options, kloop.WithMaxPollInterval(timeout))
	}
	// Sessions commit their own marks, which have metadata and can move backwards.
	s.options = slices.Concat(s.options, extra, []kloop.Option{
		kloop.WithGroup(groupID), kloop.WithStrategies(strategies...), kloop.WithOffsetReset(reset), kloop.WithAutoCommit(0),
	})
	return s, nil
}

func eagerOnly(strategy sarama.BalanceStrategy) bool {
	declared, ok := strategy.(sarama.RebalanceProtocolBalanceStrategy)
	return !ok || !slices.Contains(declared.SupportedProtocols(), sarama.RebalanceProtocolCooperative)
}
