package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"sync/atomic"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/klooptest"
)

const customers, webhooksEach = 100, 5

// demo dispatches the webhooks of 100 customers, after one for an endpoint that is
// down and one for an endpoint that is gone.
func demo(ctx context.Context) error {
	var delivered atomic.Int64
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/down":
			w.WriteHeader(http.StatusServiceUnavailable)
		case "/gone":
			w.WriteHeader(http.StatusGone)
		default:
			delivered.Add(1)
		}
	}))
	defer server.Close()

	cluster := klooptest.NewCluster(program{}, klooptest.WithLoopback())
	endpoints := writeWebhooks(cluster, server.URL)
	cfg := sarama.NewConfig()
	cfg.Producer.RequiredAcks, cfg.Producer.Return.Successes = sarama.WaitForAll, true
	producer, err := sarama.NewSyncProducer(cluster.Brokers(), cfg)
	if err != nil {
		return err
	}
	defer producer.Close()

	c := cluster.Consumer(kloop.WithGroup("dispatcher"), kloop.WithLogger(slog.Default()))
	sub, err := c.Subscribe(ctx, []string{"webhooks"}, kloop.WithReadToEnd())
	if err == nil {
		err = dispatch(ctx, sub, endpoints, producer)
	}
	if err := errors.Join(err, c.Close()); err != nil {
		return err
	}

	fmt.Println("delivered:", delivered.Load())
	for _, rec := range cluster.Records("webhooks-dead") {
		headers := map[string][]byte{}
		for _, h := range rec.Headers {
			headers[h.Key] = h.Value
		}
		fmt.Printf("dead letter: %s, attempt %s: %s\n", rec.Key, headers["__dlq.errors.delivery.count"], headers["__dlq.errors.message"])
	}
	return nil
}

// writeWebhooks fills the topic, and returns each customer's endpoint.
func writeWebhooks(cluster *klooptest.Cluster, server string) map[string]string {
	cluster.CreateTopic("webhooks", 1)
	cluster.CreateTopic("webhooks-dead", 1)
	keys := []string{"down", "gone"}
	for i := range customers * webhooksEach {
		keys = append(keys, fmt.Sprint("customer-", i%customers))
	}
	endpoints := map[string]string{}
	var recs []kloop.Record
	for _, key := range keys {
		endpoints[key] = server + "/" + key
		recs = append(recs, kloop.Record{Topic: "webhooks", Key: []byte(key), Value: []byte(`{"event":"paid"}`)})
	}
	cluster.ProduceRecords(recs...)
	return endpoints
}

// program stands in for a test's *testing.T. The cluster ends with the process.
type program struct{}

func (program) Helper()                           {}
func (program) Cleanup(func())                    {}
func (program) Fatalf(format string, args ...any) { log.Fatalf(format, args...) }
