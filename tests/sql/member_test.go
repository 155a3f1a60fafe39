package sql_test

import (
	"context"
	"database/sql"
	"encoding/json"
	"io"
	"os"
	"time"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/kloopsql"
)

const (
	memberVariable = "KLOOP_SQL_MEMBER"
	// session is short, so that a stopped member is soon out of its group.
	session = 2 * time.Second
)

// memberSpec tells a process of the fault run what to do.
type memberSpec struct {
	Brokers      []string
	Topic, Group string
	Protocol     kloop.Protocol
	Dialect      kloopsql.Dialect
	DSN          string
	Workers      int
}

// runMember runs a sink until stdin ends.
func runMember(text string) error {
	var spec memberSpec
	if err := json.Unmarshal([]byte(text), &spec); err != nil {
		return err
	}
	db, err := sql.Open(drivers[spec.Dialect], spec.DSN)
	if err != nil {
		return err
	}
	defer db.Close()
	c, err := kloop.NewConsumer(spec.Brokers, kloop.WithGroup(spec.Group), kloop.WithProtocol(spec.Protocol),
		kloop.WithSessionTimeout(session), kloop.WithHeartbeatInterval(session/8))
	if err != nil {
		return err
	}
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		_ = c.Close() // under faults, the last commit to Kafka may fail
	}()
	// The pause lets most faults find a transaction open.
	handle := func(ctx context.Context, tx *sql.Tx, recs []kloop.Record) error {
		defer time.Sleep(10 * time.Millisecond)
		return insert(ctx, tx, recs)
	}
	return kloopsql.Sink(context.Background(), c, db, spec.Dialect, []string{spec.Topic}, handle,
		kloopsql.WithWorkers(spec.Workers), kloopsql.WithBatch(20, 0), kloopsql.WithIdleTimeout(session/2))
}
