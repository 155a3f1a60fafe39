package kloop

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
)

const (
	maxTopicLength = 249
	// maxStringLength is the longest string that the protocol can carry.
	maxStringLength = math.MaxInt16
)

var (
	errNilContext   = errors.New("kloop: ctx is nil; pass context.Background() if there is none")
	errZeroConsumer = errors.New("kloop: the Consumer was not made by NewConsumer")
)

func (c *Consumer) made() bool { return c != nil && c.client != nil }

// check vets the arguments that most calls share.
func (c *Consumer) check(ctx context.Context, tps ...TopicPartition) error {
	switch {
	case !c.made():
		return errZeroConsumer
	case ctx == nil:
		return errNilContext
	}
	for _, tp := range tps {
		if err := tp.check(); err != nil {
			return err
		}
	}
	return nil
}

func (s *Subscription) check(ctx context.Context) error {
	switch {
	case s == nil || s.sub == nil:
		return errors.New("kloop: the Subscription was not made by Subscribe, SubscribePattern or Assign")
	case ctx == nil:
		return errNilContext
	}
	return nil
}

func (tp TopicPartition) check() error {
	if tp.Partition < 0 {
		return fmt.Errorf("kloop: partition %v: the number is negative", tp)
	}
	return checkTopic(tp.Topic)
}

func checkTopic(topic string) error {
	illegal := func(r rune) bool {
		return (r < 'a' || r > 'z') && (r < 'A' || r > 'Z') && (r < '0' || r > '9') && !strings.ContainsRune("._-", r)
	}
	switch {
	case topic == "":
		return errors.New("kloop: a topic name is empty")
	case len(topic) > maxTopicLength:
		return fmt.Errorf("kloop: topic %.40q...: the name is longer than %d characters", topic, maxTopicLength)
	case topic == "." || topic == "..":
		return fmt.Errorf("kloop: topic %q: Kafka does not allow this name", topic)
	case strings.ContainsFunc(topic, illegal):
		return fmt.Errorf("kloop: topic %q: a name has only ASCII letters, digits, '.', '_' and '-'", topic)
	}
	return nil
}
