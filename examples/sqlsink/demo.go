package main

import (
	"context"
	"database/sql"
	"fmt"
	"log"
	"log/slog"
	"slices"
	"time"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/klooptest"
)

// demo writes 2,000 orders, with a crash after the first half.
func demo(ctx context.Context) error {
	db, err := open(":memory:")
	if err != nil {
		return err
	}
	defer db.Close()
	cluster := klooptest.NewCluster(program{})
	cluster.CreateTopic(*topic, 1)
	orders := slices.Repeat([]string{"tea", "tea", "tea", "milk"}, 250)
	quiet := kloop.WithLogger(slog.New(slog.DiscardHandler))
	ended := make(chan error, 1)

	cluster.Produce(*topic, 0, orders...)
	first := cluster.Consumer(kloop.WithGroup(*group), kloop.WithAutoCommit(time.Hour), quiet)
	go func() { ended <- countOrders(ctx, first, db) }()
	for counted := 0; counted < len(orders); time.Sleep(10 * time.Millisecond) {
		if err := db.QueryRow(`SELECT TOTAL(orders) FROM totals`).Scan(&counted); err != nil {
			return err
		}
	}
	cluster.Crash(first)
	if err := <-ended; err != nil {
		return err
	}
	fmt.Printf("crashed after %d orders, of which Kafka knows %d as done\n", len(orders), max(cluster.Committed(*group, *topic, 0), 0))
	cluster.Evict(*group)

	cluster.Produce(*topic, 0, orders...)
	second := cluster.Consumer(kloop.WithGroup(*group), quiet)
	go func() { ended <- countOrders(ctx, second, db) }()
	cluster.AwaitCommitted(*group, *topic, 0, int64(2*len(orders)))
	if err := second.Close(); err != nil {
		return err
	}
	if err := <-ended; err != nil {
		return err
	}
	fmt.Printf("after %d orders:\n", 2*len(orders))
	return printTotals(db)
}

func printTotals(db *sql.DB) error {
	rows, err := db.Query(`SELECT item, orders FROM totals ORDER BY item`)
	if err != nil {
		return err
	}
	defer rows.Close()
	for rows.Next() {
		var item string
		var orders int
		if err := rows.Scan(&item, &orders); err != nil {
			return err
		}
		fmt.Println(item, orders)
	}
	return rows.Err()
}

// program stands in for a test's *testing.T. The cluster ends with the process.
type program struct{}

func (program) Helper()                           {}
func (program) Cleanup(func())                    {}
func (program) Fatalf(format string, args ...any) { log.Fatalf(format, args...) }
