//go:build unix

package chaos

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/history"
)

const (
	session     = 10 * time.Second // as tests/chaos/run sets it on the brokers
	usageFormat = "heap %d goroutines %d"
	// readError begins the note about an error that reached a reader.
	readError = "read error: "
)

// TestMain turns the test binary into a member when the test starts it again.
func TestMain(m *testing.M) {
	if name := os.Getenv("CHAOS_MEMBER"); name != "" {
		if err := (&member{name: name, log: history.NewWriter(os.Stdout)}).run(); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		return
	}
	goleak.VerifyTestMain(m)
}

// member is a consumer that writes its history to stdout, and closes when stdin ends.
type member struct {
	name string
	log  *history.Writer
}

// goroutineKey carries a caller's number in the history to its callbacks.
type goroutineKey struct{}

func (m *member) record(e history.Event) {
	e.Member, e.Sub = m.name, "sub"
	m.log.Record(e)
}

// call records e around f.
func (m *member) call(ctx context.Context, e history.Event, f func() error) error {
	e.Kind = history.Call
	e.G, _ = ctx.Value(goroutineKey{}).(int64)
	m.record(e)
	err := f()
	end := history.Event{Kind: history.Return, G: e.G, Overdue: ctx.Err() != nil}
	if err != nil {
		end.Err = err.Error()
	}
	m.record(end)
	return err
}

func (m *member) listener() kloop.Listener {
	nothing := func() error { return nil }
	note := func(op history.Op) func(context.Context, []kloop.TopicPartition) error {
		return func(ctx context.Context, tps []kloop.TopicPartition) error {
			e := history.Event{Op: op, Ranges: true}
			for _, tp := range tps {
				e.Partitions = append(e.Partitions, history.Partition{Topic: tp.Topic, Index: tp.Partition})
			}
			return m.call(ctx, e, nothing)
		}
	}
	return kloop.Listener{
		OnAssigned: note(history.OnAssigned), OnRevoked: note(history.OnRevoked), OnLost: note(history.OnLost),
		OnGap: func(ctx context.Context, g kloop.Gap) error {
			p := history.Partition{Topic: g.Topic, Index: g.Partition}
			return m.call(ctx, history.Event{Op: history.OnGap, Partition: p, Offset: g.From, End: g.To, Text: g.Cause.Error()}, nothing)
		},
	}
}

func (m *member) handle(_ context.Context, rec kloop.Record) error {
	return m.attempt(history.Event{}, []kloop.Record{rec}, func() error { return nil })
}

func (m *member) run() error {
	protocol := kloop.ProtocolConsumer
	if os.Getenv("CHAOS_GROUP") == kloop.ProtocolClassic.String() {
		protocol = kloop.ProtocolClassic
	}
	c, err := kloop.NewConsumer([]string{os.Getenv("KAFKA_BROKERS_PROXY")},
		kloop.WithGroup(os.Getenv("CHAOS_GROUP")), kloop.WithProtocol(protocol), kloop.WithAutoCommit(time.Second),
		kloop.WithSessionTimeout(session), kloop.WithHeartbeatInterval(time.Second), kloop.WithMaxPollInterval(time.Minute))
	if err != nil {
		return err
	}
	reader := context.WithValue(context.Background(), goroutineKey{}, int64(1))
	closer := context.WithValue(context.Background(), goroutineKey{}, int64(2))
	closed := make(chan struct{})
	go func() {
		defer close(closed)
		_, _ = io.Copy(io.Discard, os.Stdin)
		// Under faults the last commit may fail. The history shows whether it might.
		_ = m.call(closer, history.Event{Op: history.Close}, func() error { return c.CloseContext(closer) })
	}()
	go m.reportUsage(closed)
	operator, dismiss := context.WithCancel(context.WithValue(context.Background(), goroutineKey{}, int64(3)))
	defer dismiss()
	var skipping sync.WaitGroup
	skipping.Go(func() { m.skipStuck(operator, c) })

	if err := m.read(reader, c); err != nil && !errors.Is(err, kloop.ErrClosed) {
		return err
	}
	<-closed
	dismiss()
	skipping.Wait()
	m.record(history.Event{Kind: history.Closed})
	if err := goleak.Find(); err != nil {
		m.record(history.Event{Kind: history.Leaked, Text: err.Error()})
	}
	return m.log.Err()
}

func (m *member) read(ctx context.Context, c *kloop.Consumer) error {
	topics := strings.Split(os.Getenv("CHAOS_TOPICS"), ",")
	sub, err := c.Subscribe(ctx, topics, kloop.WithListener(m.listener()))
	for tries := 0; err != nil && !errors.Is(err, kloop.ErrClosed) && tries < 1000; tries++ {
		sub, err = c.Subscribe(ctx, topics, kloop.WithListener(m.listener()))
	}
	if err != nil {
		return err
	}
	return m.call(ctx, history.Event{Op: history.Read}, func() error {
		switch reader(os.Getenv("CHAOS_READER")) {
		case plainRun:
			return sub.Run(ctx, m.handle, kloop.WithWorkers(4))
		case keyedRun:
			return m.runByKey(ctx, sub)
		case runBatches:
			return m.runBatches(ctx, sub)
		case recordsLoop:
		}
		for rec, err := range sub.Records(ctx) {
			if err == nil {
				err = m.handle(ctx, rec)
			}
			if err != nil && !errors.Is(err, kloop.ErrClosed) {
				m.record(history.Event{Kind: history.Note, Text: readError + err.Error()})
			}
		}
		return nil
	})
}

func (m *member) reportUsage(closed <-chan struct{}) {
	tick := time.NewTicker(5 * time.Second)
	defer tick.Stop()
	for {
		select {
		case <-closed:
			return
		case <-tick.C:
			var stats runtime.MemStats
			runtime.GC()
			runtime.GC() // the second empties the pools
			runtime.ReadMemStats(&stats)
			m.record(history.Event{Kind: history.Note, Text: fmt.Sprintf(usageFormat, stats.HeapAlloc, runtime.NumGoroutine())})
		}
	}
}
