// Sqlsink counts the orders of each item in SQLite, exactly once. A count is not
// idempotent, so any record that was written twice would show.
//
// With no KAFKA_BROKERS it runs on an embedded cluster, and crashes on the way.
//
//	go run -C examples/sqlsink .
//	KAFKA_BROKERS=localhost:9092 go run -C examples/sqlsink . -db /tmp/orders.db
package main

import (
	"context"
	"database/sql"
	"errors"
	"flag"
	"log"
	"os"
	"os/signal"
	"syscall"

	_ "modernc.org/sqlite"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/kloopsql"
)

var (
	group = flag.String("group", "sqlsink", "the consumer group")
	topic = flag.String("topic", "orders", "the topic to read; each value names an item")
	file  = flag.String("db", "orders.db", "the SQLite file, when KAFKA_BROKERS is set")
)

func main() {
	flag.Parse()
	program := run
	if os.Getenv("KAFKA_BROKERS") == "" {
		program = demo
	}
	if err := program(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	db, err := open(*file)
	if err != nil {
		return err
	}
	defer db.Close()
	c, err := kloop.NewConsumer([]string{os.Getenv("KAFKA_BROKERS")}, kloop.WithGroup(*group))
	if err != nil {
		return err
	}
	signalled, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(signalled, func() { _ = c.Close() }) // Sink finishes its transaction, and returns nil
	return errors.Join(countOrders(ctx, c, db), c.Close())
}

func countOrders(ctx context.Context, c *kloop.Consumer, db *sql.DB) error {
	return kloopsql.Sink(ctx, c, db, kloopsql.SQLite, []string{*topic},
		func(ctx context.Context, tx *sql.Tx, recs []kloop.Record) error {
			for _, rec := range recs {
				_, err := tx.ExecContext(ctx,
					`INSERT INTO totals VALUES (?, 1) ON CONFLICT (item) DO UPDATE SET orders = orders + 1`, string(rec.Value))
				if err != nil {
					return err
				}
			}
			return nil
		})
}

func open(file string) (*sql.DB, error) {
	db, err := sql.Open("sqlite", file)
	if err != nil {
		return nil, err
	}
	db.SetMaxOpenConns(1) // SQLite has one writer at a time
	if _, err := db.Exec(`CREATE TABLE IF NOT EXISTS totals (item TEXT PRIMARY KEY, orders INTEGER NOT NULL)`); err != nil {
		return nil, errors.Join(err, db.Close())
	}
	return db, nil
}
