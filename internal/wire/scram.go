package wire

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/IBM/sarama"
	"github.com/xdg-go/scram"
)

// SCRAM returns a generator of clients for SCRAM-SHA-256 or SCRAM-SHA-512. For
// any other mechanism its clients fail in Begin.
func SCRAM(mechanism sarama.SASLMechanism) func() sarama.SCRAMClient {
	return func() sarama.SCRAMClient { return &scramClient{mechanism: mechanism} }
}

type scramClient struct {
	mechanism    sarama.SASLMechanism
	conversation *scram.ClientConversation
}

func (c *scramClient) Begin(user, password, authzID string) error {
	var hash scram.HashGeneratorFcn
	switch c.mechanism {
	case sarama.SASLTypeSCRAMSHA256:
		hash = scram.SHA256
	case sarama.SASLTypeSCRAMSHA512:
		hash = scram.SHA512
	default:
		return fmt.Errorf("%q is not a SCRAM mechanism", c.mechanism)
	}
	// Kafka hashes the password as it is, without SASLprep.
	client, err := hash.NewClientUnprepped(user, password, authzID)
	if err != nil {
		return err
	}
	c.conversation = client.NewConversation()
	return nil
}

func (c *scramClient) Step(challenge string) (string, error) {
	if c.conversation == nil {
		return "", errors.New("SCRAM: Step before Begin")
	}
	for field := range strings.SplitSeq(challenge, ",") {
		if count, ok := strings.CutPrefix(field, "i="); ok {
			if n, err := strconv.Atoi(count); err != nil || n > MaxSCRAMIterations {
				return "", fmt.Errorf("the broker's SCRAM iteration count is not a number up to %d", MaxSCRAMIterations)
			}
		}
	}
	return c.conversation.Step(challenge)
}

func (c *scramClient) Done() bool { return c.conversation != nil && c.conversation.Done() }
