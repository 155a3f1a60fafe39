package saramacompat

import (
	"context"
	"slices"
	"time"

	"github.com/IBM/sarama"
)

// clientCheckInterval is how often a sarama client is asked whether it has been closed.
// It has no other way to tell.
const clientCheckInterval = time.Second

// brokerList returns the addresses with which a new kloop consumer starts.
type brokerList func() ([]string, error)

func fixedBrokers(addrs []string) brokerList {
	addrs = slices.Clone(addrs)
	return func() ([]string, error) { return addrs, nil }
}

// brokersOf lists the brokers in a client's metadata, since a client does not reveal
// the addresses that it was given.
func brokersOf(client sarama.Client) brokerList {
	return func() (addrs []string, err error) {
		if len(client.Brokers()) == 0 { // as when Metadata.Full is off
			err = client.RefreshMetadata()
		}
		for _, broker := range client.Brokers() {
			addrs = append(addrs, broker.Addr())
		}
		if len(addrs) == 0 {
			return nil, joinErrors(sarama.ErrOutOfBrokers, err)
		}
		return addrs, nil // an error about some topic does not matter here
	}
}

func checkClient(client sarama.Client) error {
	switch {
	case client == nil:
		return sarama.ConfigurationError("client must not be nil")
	case client.Closed():
		return sarama.ErrClosedClient
	}
	return nil
}

// awaitClosed waits until the client is closed or ctx ends, and reports whether it is closed.
func awaitClosed(ctx context.Context, client sarama.Client) bool {
	for sleep(ctx, clientCheckInterval) == nil {
		if client.Closed() {
			return true
		}
	}
	return false
}
