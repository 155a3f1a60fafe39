// Package reading tests topics, positions, fetching and connections through the
// public API.
package reading

import (
	"context"
	"flag"
	"io"
	"log"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"
	"go.uber.org/goleak"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

func TestMain(m *testing.M) {
	// On real Kafka the tests mostly wait, so more of them fit than there are cores.
	if cluster.IsReal() {
		if err := flag.Set("test.parallel", "16"); err != nil {
			log.Fatal(err)
		}
	}
	goleak.VerifyTestMain(m)
}

// env is a cluster and the path to it of the consumer under test, which runs
// through tap and then link.
type env struct {
	*kit.Env
	link *cluster.Link
	tap  *tap
	logs journal[string] // at info level and above
}

func newEnv(k *kit.Env) *env {
	link := k.Link()
	return &env{Env: k, link: link, tap: newTap(k.T, link.Dial)}
}

// inGroup runs a test under both group protocols.
func inGroup(t *testing.T, test func(*testing.T, *env), opts ...cluster.Option) {
	t.Helper()
	kit.Run(t, func(t *testing.T, k *kit.Env) { test(t, newEnv(k)) }, withPatience(opts)...)
}

// inFakeGroup is inGroup on the embedded cluster alone, in virtual time.
func inFakeGroup(t *testing.T, test func(*testing.T, *env), opts ...cluster.Option) {
	t.Helper()
	kit.RunFake(t, func(t *testing.T, k *kit.Env) { test(t, newEnv(k)) }, withPatience(opts)...)
}

// alone runs a test in which the group protocol plays no part.
func alone(t *testing.T, test func(*testing.T, *env), opts ...cluster.Option) {
	t.Helper()
	t.Parallel()
	cluster.Run(t, withEnv(test), withPatience(opts)...)
}

// aloneOnFake is alone on the embedded cluster alone, in virtual time.
func aloneOnFake(t *testing.T, test func(*testing.T, *env), opts ...cluster.Option) {
	t.Helper()
	t.Parallel()
	cluster.RunFake(t, withEnv(test), withPatience(opts)...)
}

func withEnv(test func(*testing.T, *env)) func(*testing.T, *cluster.Cluster) {
	return func(t *testing.T, c *cluster.Cluster) {
		test(t, newEnv(kit.NewEnv(t, c, kloop.ProtocolAuto)))
	}
}

// withPatience ends a test before the default metadata refresh, which would
// otherwise rescue a consumer that has missed its cue.
func withPatience(opts []cluster.Option) []cluster.Option {
	patience := 4 * time.Minute
	if cluster.IsReal() {
		patience = time.Minute
	}
	return append([]cluster.Option{cluster.Patience(patience)}, opts...)
}

// member returns the consumer under test, in the test's group.
func (e *env) member(opts ...kloop.Option) *kloop.Consumer {
	e.T.Helper()
	return e.Consumer(append(e.defaults(), opts...)...)
}

// loner returns the consumer under test, with no group.
func (e *env) loner(opts ...kloop.Option) *kloop.Consumer {
	e.T.Helper()
	return e.connect(e.Brokers(), append(e.defaults(), opts...)...)
}

// connect returns a consumer with just these options, closed with the test.
func (e *env) connect(brokers []string, opts ...kloop.Option) *kloop.Consumer {
	e.T.Helper()
	c, err := kloop.NewConsumer(brokers, append([]kloop.Option{e.logger()}, opts...)...)
	require.NoError(e.T, err)
	e.T.Cleanup(func() { _ = c.Close() })
	return c
}

func (e *env) defaults() []kloop.Option {
	opts := []kloop.Option{kloop.WithDialer(e.tap.dial), e.logger()}
	if cluster.IsReal() {
		opts = append(opts, kloop.WithFetchWait(100*time.Millisecond, 1))
	}
	return opts
}

func (e *env) logger() kloop.Option {
	return kloop.WithLogger(slog.New(slog.NewTextHandler(io.MultiWriter(e.T.Output(), lines{&e.logs}), nil)))
}

type lines struct{ to *journal[string] }

func (l lines) Write(p []byte) (int, error) {
	l.to.add(string(p))
	return len(p), nil
}

// awaitLog waits for a log line that has all the words.
func (e *env) awaitLog(words ...string) {
	e.T.Helper()
	e.Await("a log line with "+strings.Join(words, ", "), func() bool {
		return slices.ContainsFunc(e.logs.all(), func(line string) bool {
			return !slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(line, word) })
		})
	})
}

// filled makes a topic with n records in each partition.
func (e *env) filled(partitions int32, n int) string {
	e.T.Helper()
	topic := e.Topic(partitions)
	e.Fill(topic, n)
	return topic
}

// assign reads partition i of a topic from the ith position.
func (e *env) assign(c *kloop.Consumer, topic string, from []kloop.Position, opts ...kloop.SubscribeOption) *kloop.Subscription {
	e.T.Helper()
	positions := map[kloop.TopicPartition]kloop.Position{}
	for i, position := range from {
		positions[part(topic, int32(i))] = position
	}
	sub, err := c.Assign(e.Context(), positions, opts...)
	require.NoError(e.T, err)
	return sub
}

// assignAll reads every partition of a topic from its start.
func (e *env) assignAll(c *kloop.Consumer, topic string, opts ...kloop.SubscribeOption) *kloop.Subscription {
	e.T.Helper()
	return e.assign(c, topic, slices.Repeat(at(kloop.AtStart()), int(e.Partitions(topic))), opts...)
}

// awaitPartition waits until done accepts the status of an owned partition.
func (e *env) awaitPartition(c *kloop.Consumer, tp kloop.TopicPartition, what string, done func(kloop.PartitionStatus) bool) (found kloop.PartitionStatus) {
	e.T.Helper()
	waiting := true
	defer func() {
		if waiting {
			e.T.Logf("last seen: %+v", found)
		}
	}()
	e.AwaitStatus(c, tp.String()+" "+what, func(s kloop.Status) bool {
		return slices.ContainsFunc(s.Partitions, func(p kloop.PartitionStatus) bool {
			found = p
			return p.TopicPartition == tp && done(p)
		})
	})
	waiting = false
	return found
}

func (e *env) awaitGate(c *kloop.Consumer, tp kloop.TopicPartition, gate kloop.Gate) kloop.PartitionStatus {
	e.T.Helper()
	return e.awaitPartition(c, tp, "at the gate "+string(gate), func(p kloop.PartitionStatus) bool { return p.Gate == gate })
}

func (e *env) awaitPosition(c *kloop.Consumer, tp kloop.TopicPartition, offset int64) {
	e.T.Helper()
	e.awaitPartition(c, tp, "to reach its position", func(p kloop.PartitionStatus) bool { return p.Position == offset })
}

// awaitFetches waits until n more fetches have gone out, which gives whatever
// must not happen its chance to.
func (e *env) awaitFetches(n int) {
	e.T.Helper()
	want := len(e.tap.fetches()) + n
	e.Await("more fetches", func() bool { return len(e.tap.fetches()) >= want })
}

// sent counts the requests of one kind that the consumer has written.
func (e *env) sent(key kmsg.Key) (n int) {
	for _, r := range e.link.Requests() {
		if r.Key() == key {
			n++
		}
	}
	return n
}

// within returns a context that ends after d or with the test.
func (e *env) within(d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(e.Context(), d)
	e.T.Cleanup(cancel)
	return ctx
}

// lead moves a partition to a node of the embedded cluster, with a new leader
// epoch, and returns the node's address.
func (e *env) lead(topic string, partition, node int32) string {
	e.T.Helper()
	require.NoError(e.T, e.Kfake().MoveTopicPartition(topic, partition, node))
	return e.Brokers()[node]
}

// cooperative keeps a classic rebalance from revoking the partitions that stay.
func cooperative() kloop.Option {
	return kloop.WithStrategies(sarama.NewBalanceStrategyCooperativeSticky())
}

func part(topic string, partition int32) kloop.TopicPartition {
	return kloop.TopicPartition{Topic: topic, Partition: partition}
}

func at(positions ...kloop.Position) []kloop.Position { return positions }

// journal is a list that several goroutines share.
type journal[T any] struct {
	mu    sync.Mutex
	items []T
}

func (j *journal[T]) add(items ...T) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.items = append(j.items, items...)
}

func (j *journal[T]) all() []T {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Clone(j.items)
}
