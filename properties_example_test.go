package kloop_test

import (
	"fmt"
	"log"
	"strings"

	"github.com/kloop/kloop"
)

func ExampleReadProperties() {
	file := strings.NewReader("bootstrap.servers=localhost:9092\nclient.id=billing-1\nacks=all\n")

	props, err := kloop.ReadProperties(file)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("not used:", props.Unused)
	consumer, err := kloop.NewConsumer(props.Brokers, append(props.Options, kloop.WithGroup("billing"))...)
	if err != nil {
		log.Fatal(err)
	}
	defer consumer.Close()
	// Output: not used: [acks]
}
