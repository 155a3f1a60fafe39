// Cache keeps the latest value of each key of a topic in memory, and serves it over
// HTTP. It is ready only once it has read all that the topic held when it started.
//
//	KAFKA_BROKERS=localhost:9092 go run ./examples/cache -topic prices
//	curl localhost:8080/ready localhost:8080/keys/tea
package main

import (
	"context"
	"errors"
	"flag"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"github.com/kloop/kloop"
)

var (
	topic  = flag.String("topic", "prices", "the topic to read")
	listen = flag.String("listen", "localhost:8080", "the address to serve on")
)

func main() {
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx)
	stop()
	if err != nil && !errors.Is(err, context.Canceled) {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	c, err := kloop.NewConsumer([]string{os.Getenv("KAFKA_BROKERS")}, kloop.WithReadCommitted())
	if err != nil {
		return err
	}
	defer c.Close()
	listener, err := net.Listen("tcp", *listen)
	if err != nil {
		return err
	}
	log.Printf("serving on %s", listener.Addr())
	mux := http.NewServeMux()
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 5 * time.Second}
	defer server.Close()
	go func() { _ = server.Serve(listener) }()

	var cache sync.Map
	mux.HandleFunc("GET /keys/{key...}", func(w http.ResponseWriter, r *http.Request) {
		value, found := cache.Load(r.PathValue("key"))
		if !found {
			http.NotFound(w, r)
			return
		}
		w.Header().Set("Content-Type", "application/octet-stream")
		_, _ = w.Write(value.([]byte))
	})

	sub, err := c.AssignTopic(ctx, *topic, kloop.AtStart())
	if err != nil {
		return err
	}
	mux.HandleFunc("GET /ready", func(w http.ResponseWriter, _ *http.Request) {
		select {
		case <-sub.CaughtUp():
		default:
			http.Error(w, "still loading", http.StatusServiceUnavailable)
		}
	})
	return sub.Run(ctx, func(_ context.Context, rec kloop.Record) error {
		if rec.Value == nil {
			cache.Delete(string(rec.Key))
		} else {
			cache.Store(string(rec.Key), rec.Clone().Value)
		}
		return nil
	})
}
