package kloop

import (
	"fmt"

	"github.com/IBM/sarama"
)

// WithMaxVersion limits requests to the versions that a Kafka release has, such
// as sarama.V3_6_0_0. By default kloop uses the newest that each broker offers.
//
// Use it behind a proxy that passes on a broker's offer, and then hangs up on
// requests that it does not know. Features of later releases are then off: below
// 4.0, [ProtocolAuto] uses the classic protocol.
func WithMaxVersion(release sarama.KafkaVersion) Option {
	return Option{func(c *config) error {
		if !release.IsAtLeast(sarama.V2_1_0_0) {
			return fmt.Errorf("WithMaxVersion: kloop needs Kafka 2.1 or later, not %v", release)
		}
		c.loop.Wire.MaxRelease = release
		return nil
	}}
}
