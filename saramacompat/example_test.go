package saramacompat_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/saramacompat"
)

type printer struct{}

func (printer) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (printer) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (printer) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for msg := range claim.Messages() {
		fmt.Printf("%s\n", msg.Value)
		session.MarkMessage(msg, "")
	}
	return nil
}

func ExampleNewConsumerGroup() {
	brokers, config := []string{"localhost:9092"}, sarama.NewConfig()
	group, err := saramacompat.NewConsumerGroup(brokers, "billing", config) // was sarama.NewConsumerGroup
	if err != nil {
		log.Fatal(err)
	}
	for err == nil {
		err = group.Consume(context.Background(), []string{"orders"}, printer{})
	}
	log.Print(errors.Join(err, group.Close()))
}

func ExampleNewConsumerGroupWith() {
	brokers, config := []string{"localhost:9092"}, sarama.NewConfig()
	group, err := saramacompat.NewConsumerGroupWith(brokers, "billing", config, kloop.WithProtocol(kloop.ProtocolClassic))
	if err != nil {
		log.Fatal(err)
	}
	defer group.Close()
}
