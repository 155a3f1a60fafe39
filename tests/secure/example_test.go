package secure_test

import (
	"context"
	"crypto/tls"
	"log"
	"os"
	"strings"

	"github.com/kloop/kloop"
)

// docs/security.md quotes this.
func Example() {
	c, err := kloop.NewConsumer([]string{"kafka.example.com:9093"},
		kloop.WithGroup("billing"),
		kloop.WithTLS(&tls.Config{}), // trusts the system's roots
		kloop.WithSCRAMSHA512("billing", os.Getenv("KAFKA_PASSWORD")))
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
}

// docs/security.md quotes this.
func Example_oauthExtensions() {
	token := func(context.Context) (string, error) {
		text, err := os.ReadFile("/var/run/secrets/kafka/token")
		return strings.TrimSpace(string(text)), err
	}
	c, err := kloop.NewConsumer([]string{"kafka.example.com:9092"},
		kloop.WithTLS(&tls.Config{}),
		kloop.WithOAuthToken(token),
		kloop.WithOAuthExtensions(map[string]string{"logicalCluster": "lkc-abc123", "identityPoolId": "pool-1234"}))
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
}
