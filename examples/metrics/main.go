// Metrics reads a topic, and serves Prometheus metrics at /metrics and a readiness
// probe at /readyz. It listens on loopback unless -listen says otherwise.
//
//	KAFKA_BROKERS=localhost:9092 go run -C examples/metrics . -topic orders
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/sdk/metric"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/kloopotel"
)

var (
	group  = flag.String("group", "metrics", "the consumer group")
	topic  = flag.String("topic", "orders", "the topic to read")
	listen = flag.String("listen", "127.0.0.1:9464", "the address for /metrics and /readyz")
)

func main() {
	flag.Parse()
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	exporter, err := prometheus.New()
	if err != nil {
		return err
	}
	provider := metric.NewMeterProvider(metric.WithReader(exporter))
	tel, err := kloopotel.New(kloopotel.Config{Group: *group, MeterProvider: provider})
	if err != nil {
		return err
	}
	c, err := kloop.NewConsumer([]string{os.Getenv("KAFKA_BROKERS")}, kloop.WithGroup(*group), kloop.WithHooks(tel.Hooks()))
	if err != nil {
		return err
	}
	defer c.Close()
	if _, err := tel.Observe(c); err != nil {
		return err
	}

	// The signal calls Close. Passing it to Run would cancel the handler.
	signalled, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(signalled, func() {
		stop() // a second signal kills the process
		_ = c.Close()
	})

	server, err := serve(c)
	if err != nil {
		return err
	}
	defer server.Close()

	sub, err := c.Subscribe(ctx, []string{*topic})
	if err == nil {
		err = sub.Run(ctx, tel.Handler(handle))
	}
	return errors.Join(err, c.Close())
}

func serve(c *kloop.Consumer) (*http.Server, error) {
	listener, err := net.Listen("tcp", *listen)
	if err != nil {
		return nil, err
	}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.Handler())
	mux.Handle("GET /readyz", readiness(c))
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 5 * time.Second}
	go func() {
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			log.Print(err)
		}
	}()
	log.Printf("serving on http://%s", listener.Addr())
	return server, nil
}

// readiness answers at once even when every broker is gone: Status makes no request.
func readiness(c *kloop.Consumer) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		switch status, err := c.Status(r.Context()); {
		case err != nil:
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
		case !status.Ready:
			http.Error(w, status.Reason, http.StatusServiceUnavailable)
		default:
			fmt.Fprintln(w, "ready")
		}
	}
}

func handle(_ context.Context, rec kloop.Record) error {
	_, err := fmt.Printf("%d@%d %q\n", rec.Partition, rec.Offset, rec.Value)
	return err
}
