package assign

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// Offer is the strategies of one join, in order of preference. It never changes.
type Offer struct {
	// Cooperative is true when every strategy supports the cooperative protocol.
	Cooperative bool
	strategies  []Strategy
}

// Subscription is what a member tells its leader about itself.
type Subscription struct {
	Topics []string // sorted
	Rack   string
	// Owned is what the member keeps through the rebalance, as of Generation.
	Owned      Partitions
	Generation int32
	// Previous is the last assignment, received in PreviousGeneration.
	Previous           Assignment
	PreviousGeneration int32
	// UserData is sent for a strategy that has none of its own.
	UserData []byte
}

// Prepare asks the strategies what to offer for the topics. It calls user code
// if any is Custom.
func Prepare(strategies []sarama.BalanceStrategy, topics []string) (*Offer, error) {
	offer, err := describe(strategies)
	if err != nil {
		return nil, err
	}
	for i := range offer.strategies {
		s := &offer.strategies[i]
		hook, ok := s.impl.(sarama.SubscriptionUserDataBalanceStrategy)
		if !ok || s.kind != kindCustom {
			continue
		}
		err := guard(fmt.Sprintf("balance strategy %q: SubscriptionUserData", s.name), func() error {
			// By the hook's contract, an error only means "use the configured data".
			data, err := hook.SubscriptionUserData(slices.Clone(topics))
			s.userData, s.hasUserData = bytes.Clone(data), err == nil
			return nil
		})
		if err != nil {
			return nil, err
		}
	}
	return offer, nil
}

// Names lists the strategies.
func (o *Offer) Names() []string {
	names := make([]string, len(o.strategies))
	for i, s := range o.strategies {
		names[i] = s.name
	}
	return names
}

// Strategy finds a strategy by name.
func (o *Offer) Strategy(name string) (Strategy, bool) {
	for _, s := range o.strategies {
		if s.name == name {
			return s, true
		}
	}
	return Strategy{}, false
}

// Protocols encodes a subscription for each strategy. Equal subscriptions give
// equal bytes, which matters because the coordinator compares them.
func (o *Offer) Protocols(sub Subscription) []kmsg.JoinGroupRequestProtocol {
	meta := kmsg.ConsumerMemberMetadata{Version: subscriptionVersion, Topics: sub.Topics, Generation: sub.Generation}
	if sub.Rack != "" {
		meta.Rack = &sub.Rack
	}
	for topic, indexes := range sub.Owned.sorted() {
		meta.OwnedPartitions = append(meta.OwnedPartitions,
			kmsg.ConsumerMemberMetadataOwnedPartition{Topic: topic, Partitions: indexes})
	}
	protocols := make([]kmsg.JoinGroupRequestProtocol, len(o.strategies))
	for i, s := range o.strategies {
		meta.UserData = s.subscriptionData(sub)
		protocols[i] = kmsg.JoinGroupRequestProtocol{Name: s.name, Metadata: meta.AppendTo(nil)}
	}
	return protocols
}

func (s Strategy) subscriptionData(sub Subscription) []byte {
	switch s.kind {
	case kindSticky:
		// Only a sarama leader sends this data back, so the member makes its own.
		return encodeSticky(sub.Previous.Partitions, sub.PreviousGeneration)
	case kindCooperativeSticky:
		// Java leaders before 3.4 take the generation from here.
		return binary.BigEndian.AppendUint32(nil, uint32(sub.Generation)) //nolint:gosec // the same 32 bits
	case kindCustom:
		if s.hasUserData {
			return s.userData
		}
		// Strategies written for sarama count on AssignmentData coming back.
		if sub.Previous.UserData != nil {
			return sub.Previous.UserData
		}
	case kindRange, kindRoundRobin:
	}
	return sub.UserData
}
