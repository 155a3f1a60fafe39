package secure_test

import (
	"crypto/tls"
	"log"
	"os"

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
