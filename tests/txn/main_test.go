// Package txn_test covers Transact and GroupMetadata with sarama's producer.
package txn_test

import (
	"context"
	"flag"
	"maps"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

func TestMain(m *testing.M) {
	_ = flag.Set("test.parallel", "8") // a new default: these tests mostly wait
	goleak.VerifyTestMain(m)
}

// each is how many records a pipe's input starts with in each of its two partitions.
const each = 5

// pipe is an input topic that the test copies to an output topic.
type pipe struct {
	*kit.Env
	in, out string
}

func run(t *testing.T, test func(*testing.T, *pipe)) {
	kit.Run(t, func(t *testing.T, e *kit.Env) { test(t, newPipe(e)) })
}

func newPipe(e *kit.Env) *pipe {
	e.NeedVersion("2.8")
	p := &pipe{Env: e, in: e.Topic(2), out: e.Topic(1)}
	e.Fill(p.in, each)
	return p
}

// narrow replaces the input by one with a single partition.
func (p *pipe) narrow() {
	p.in = p.Topic(1)
	p.Fill(p.in, each)
}

// member returns a consumer that is fit for Transact.
func (p *pipe) member(opts ...kloop.Option) *kloop.Consumer {
	return p.Consumer(append([]kloop.Option{kloop.WithAutoCommit(0), kloop.WithReadCommitted()}, opts...)...)
}

// holding returns a member that has read all the input and finished none of it.
func (p *pipe) holding(opts ...kloop.Option) (*kloop.Consumer, *kloop.Subscription, []kloop.Record) {
	c := p.member(opts...)
	sub := p.Subscribe(c, p.in, kloop.WithManualMarks())
	return c, sub, p.Poll(sub, 2*each)
}

// producer is sarama's, with a way into CommitTxn.
type producer struct {
	sarama.AsyncProducer
	out    string
	commit func() error // if set, it stands in for the next CommitTxn
}

func (p *pipe) producer(id string) *producer {
	cfg := p.SaramaConfig()
	cfg.Net.MaxOpenRequests = 1
	cfg.Producer.RequiredAcks, cfg.Producer.Return.Successes = sarama.WaitForAll, true
	cluster.Transactional(p.GroupID + "-" + id)(cfg)
	async, err := sarama.NewAsyncProducer(p.Brokers(), cfg)
	require.NoError(p.T, err)
	p.T.Cleanup(func() { _ = async.Close() })
	return &producer{AsyncProducer: async, out: p.out}
}

func (p *producer) CommitTxn() error {
	if commit := p.commit; commit != nil {
		p.commit = nil
		return commit()
	}
	return p.AsyncProducer.CommitTxn()
}

// copies returns a produce function for Transact, which ends with then, if given.
func (p *producer) copies(recs []kloop.Record, then ...func() error) func(context.Context) error {
	return func(context.Context) error {
		for _, rec := range recs {
			p.Input() <- &sarama.ProducerMessage{Topic: p.out, Value: sarama.ByteEncoder(rec.Value)}
			select {
			case <-p.Successes():
			case err := <-p.Errors():
				return err
			}
		}
		for _, f := range then {
			return f()
		}
		return nil
	}
}

// copyAll reads n records and copies them in one transaction.
func (p *pipe) copyAll(c *kloop.Consumer, sub *kloop.Subscription, to *producer, n int) {
	p.T.Helper()
	recs := p.Poll(sub, n)
	require.NoError(p.T, c.Transact(p.Context(), to, recs, to.copies(recs)))
}

// requireCopiedOnce requires that all the input is committed, and that a
// read-committed reader finds each of its records in the output once.
func (p *pipe) requireCopiedOnce() {
	p.T.Helper()
	ends := p.EndOffsets(p.in)
	p.Await("the input's offsets to be committed", func() bool { return maps.Equal(ends, p.Committed(p.GroupID, p.in)) })
	var want []string
	for partition, end := range ends {
		for offset := range end {
			want = append(want, string(cluster.Value(partition, offset)))
		}
	}

	// This record is delivered only when every transaction before it has ended.
	const last = "last"
	p.Produce(p.out, cluster.Record{Value: []byte(last)})
	reader := p.member()
	sub, err := reader.Assign(p.Context(), map[kloop.TopicPartition]kloop.Position{{Topic: p.out}: kloop.AtStart()})
	require.NoError(p.T, err)
	var got []string
	for rec, err := range sub.Records(p.Context()) {
		require.NoError(p.T, err)
		if string(rec.Value) == last {
			break
		}
		got = append(got, string(rec.Value))
	}
	require.ElementsMatch(p.T, want, got)
}

// keepPolling reads in the background, so that callbacks run, until the consumer
// is closed. The channel gets the records.
func (p *pipe) keepPolling(c *kloop.Consumer, sub *kloop.Subscription) <-chan kloop.Record {
	records, ended := make(chan kloop.Record, 100*each), make(chan struct{})
	go func() {
		defer close(ended)
		for rec, err := range sub.Records(p.Context()) {
			if err == nil {
				records <- rec
			}
		}
	}()
	p.T.Cleanup(func() {
		_ = c.Close()
		<-ended
	})
	return records
}

func (p *pipe) take(records <-chan kloop.Record, n int) (recs []kloop.Record) {
	p.T.Helper()
	for len(recs) < n {
		select {
		case rec := <-records:
			recs = append(recs, rec)
		case <-p.Context().Done():
			require.FailNow(p.T, "too few records", "got %d of %d", len(recs), n)
		}
	}
	return recs
}

// shortSession makes the group evict a silent member soon. It returns the option
// that tells the member so.
func (p *pipe) shortSession() kloop.Option {
	const session = 4 * time.Second
	if !p.Classic() {
		p.SetSessionTimeout(p.GroupID, session)
	}
	return kloop.WithSessionTimeout(session)
}
