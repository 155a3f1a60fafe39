// Command kfake is the benchmark's embedded broker. It prints its address, and
// serves until its standard input is closed.
package main

import (
	"crypto/tls"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"strconv"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"
)

func main() {
	keyFile := flag.String("tls", "", "serve TLS with the key and certificate in this `file`")
	heartbeat := flag.Duration("heartbeat", 5*time.Second, "the KIP-848 heartbeat interval")
	flag.Parse()
	opts := []kfake.Opt{kfake.NumBrokers(1), kfake.BrokerConfigs(map[string]string{
		"group.consumer.heartbeat.interval.ms": strconv.FormatInt(heartbeat.Milliseconds(), 10),
	})}
	if *keyFile != "" {
		cert, err := tls.LoadX509KeyPair(*keyFile, *keyFile)
		if err != nil {
			log.Fatal(err)
		}
		opts = append(opts, kfake.TLS(&tls.Config{Certificates: []tls.Certificate{cert}}))
	}
	cluster, err := kfake.NewCluster(opts...)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(cluster.ListenAddrs()[0])
	_, _ = io.Copy(io.Discard, os.Stdin)
}
