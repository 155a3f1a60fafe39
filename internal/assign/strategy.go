// Package assign is the client's share of the classic group protocol: the
// metadata that members exchange, and the running of sarama's balance strategies.
//
// Whatever calls a user's strategy turns its panic into an error, and says so.
// Such a call may block, so it does not belong on the background loop.
package assign

import (
	"fmt"
	"reflect"

	"github.com/IBM/sarama"
)

// kind tells sarama's own strategies, whose behaviour is known, from a user's.
type kind uint8

const (
	kindCustom kind = iota
	kindRange
	kindRoundRobin
	kindSticky
	kindCooperativeSticky
)

// kindOf goes by type, since a user's strategy may borrow a built-in's name.
func kindOf(s sarama.BalanceStrategy) kind {
	switch reflect.TypeOf(s) {
	case reflect.TypeOf(sarama.NewBalanceStrategyRange()):
		return kindRange
	case reflect.TypeOf(sarama.NewBalanceStrategyRoundRobin()):
		return kindRoundRobin
	case reflect.TypeOf(sarama.NewBalanceStrategySticky()):
		return kindSticky
	case reflect.TypeOf(sarama.NewBalanceStrategyCooperativeSticky()):
		return kindCooperativeSticky
	default:
		return kindCustom
	}
}

// Default returns cooperative-sticky, then range: between them they suit a
// default Java, sarama or franz-go group.
func Default() []sarama.BalanceStrategy {
	return []sarama.BalanceStrategy{sarama.NewBalanceStrategyCooperativeSticky(), sarama.NewBalanceStrategyRange()}
}

// Custom reports whether any of the strategies is a user's own. It calls none.
func Custom(strategies []sarama.BalanceStrategy) bool {
	for _, s := range strategies {
		if kindOf(s) == kindCustom {
			return true
		}
	}
	return false
}

// Server returns the broker's assignor that stands in for the strategies under
// KIP-848; "" is the broker's default. Range keeps its name, because programs
// rely on its co-partitioning. Nothing stands in for a user's own strategy, so
// then classicOnly is true.
func Server(strategies []sarama.BalanceStrategy) (assignor string, classicOnly bool) {
	if Custom(strategies) {
		return "", true
	}
	if len(strategies) > 0 && kindOf(strategies[0]) == kindRange {
		return sarama.RangeBalanceStrategyName, false
	}
	return "", false
}

// Check refuses strategies that cannot be offered together: a nil one, an empty
// or repeated name, or no rebalance protocol in common. It calls user code.
func Check(strategies []sarama.BalanceStrategy) error {
	_, err := describe(strategies)
	return err
}

// Strategy is a balance strategy with what it has said about itself.
type Strategy struct {
	impl               sarama.BalanceStrategy
	kind               kind
	name               string
	eager, cooperative bool
	// userData is what SubscriptionUserData gave, if hasUserData.
	userData    []byte
	hasUserData bool
}

// Name is the name by which the group knows the strategy.
func (s Strategy) Name() string { return s.name }

// Listens reports whether Notify has anything to do.
func (s Strategy) Listens() bool {
	_, ok := s.impl.(sarama.OnAssignmentBalanceStrategy)
	return ok && s.kind == kindCustom
}

// Notify tells a strategy that listens what its member was given. It calls user code.
func (s Strategy) Notify(a Assignment, generation int32) error {
	hook, ok := s.impl.(sarama.OnAssignmentBalanceStrategy)
	if !ok || s.kind != kindCustom {
		return nil
	}
	return guard(fmt.Sprintf("balance strategy %q: OnAssignment", s.name), func() error {
		hook.OnAssignment(a.toSarama(), generation)
		return nil
	})
}

func describe(strategies []sarama.BalanceStrategy) (*Offer, error) {
	offer := &Offer{Cooperative: true}
	eager := true
	for i, impl := range strategies {
		s := Strategy{impl: impl, kind: kindOf(impl)}
		if v := reflect.ValueOf(impl); impl == nil || v.Kind() == reflect.Pointer && v.IsNil() {
			return nil, fmt.Errorf("balance strategy %d is nil", i)
		}
		if err := guard(fmt.Sprintf("balance strategy %d", i), s.readDeclarations); err != nil {
			return nil, err
		}
		if s.name == "" {
			return nil, fmt.Errorf("balance strategy %d has an empty name", i)
		}
		if _, repeated := offer.Strategy(s.name); repeated {
			return nil, fmt.Errorf("balance strategy %q is given twice", s.name)
		}
		offer.strategies = append(offer.strategies, s)
		offer.Cooperative = offer.Cooperative && s.cooperative
		eager = eager && s.eager
	}
	if !eager && !offer.Cooperative {
		return nil, fmt.Errorf("balance strategies %q have no rebalance protocol in common", offer.Names())
	}
	return offer, nil
}

func (s *Strategy) readDeclarations() error {
	s.name = s.impl.Name()
	declared, ok := s.impl.(sarama.RebalanceProtocolBalanceStrategy)
	if !ok {
		s.eager = true
		return nil
	}
	for _, protocol := range declared.SupportedProtocols() {
		switch protocol {
		case sarama.RebalanceProtocolEager:
			s.eager = true
		case sarama.RebalanceProtocolCooperative:
			s.cooperative = true
		default:
			return fmt.Errorf("unknown rebalance protocol %d", protocol)
		}
	}
	return nil
}

// guard runs strategy code, and names it in its error or panic.
func guard(what string, run func() error) (err error) {
	defer func() {
		if r := recover(); r != nil {
			err = fmt.Errorf("%s: panic: %v", what, r)
		}
	}()
	if err := run(); err != nil {
		return fmt.Errorf("%s: %w", what, err)
	}
	return nil
}
