package main

import (
	"context"
	"net/http"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/twmb/avro"
	"github.com/twmb/franz-go/pkg/sr"
	"github.com/twmb/franz-go/pkg/sr/srfake"
	"go.uber.org/goleak"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/examples/schemas/orderpb"
	"github.com/kloop/kloop/tests/cluster"
)

func TestMain(m *testing.M) {
	// sarama's producer starts a meter that never ends.
	goleak.VerifyTestMain(m, goleak.IgnoreAnyFunction("github.com/rcrowley/go-metrics.(*meterArbiter).tick"))
}

const (
	olderOrder = `{"type": "record", "name": "shop.Order", "fields": [
		{"name": "id", "type": "string"}, {"name": "cents", "type": "int"}]}`
	address    = `{"type": "record", "name": "shop.Address", "fields": [{"name": "city", "type": "string"}]}`
	newerOrder = `{"type": "record", "name": "shop.Order", "fields": [
		{"name": "to", "type": "shop.Address"}, {"name": "currency", "type": "string"},
		{"name": "id", "type": "string"}, {"name": "cents", "type": "long"}]}`
	orderWithoutID = `{"type": "record", "name": "shop.Order", "fields": [{"name": "cents", "type": "long"}]}`
)

// shop is a cluster and a registry, with the example reading from them.
type shop struct {
	*cluster.Cluster
	t        *testing.T
	cfg      config
	registry *srfake.Registry
	orders   chan Order
}

func newShop(t *testing.T) *shop {
	t.Parallel()
	c, registry := cluster.New(t), srfake.New()
	t.Cleanup(registry.Close)
	cfg := config{brokers: c.Brokers(), registry: registry.URL(), group: c.Name("group"), topic: c.Topic(1), dead: c.Topic(1)}
	return &shop{Cluster: c, t: t, cfg: cfg, registry: registry, orders: make(chan Order, 100)}
}

// start runs the example until stop is called.
func (s *shop) start() (stop func()) {
	ctx, cancel := context.WithCancel(s.Context())
	ended := make(chan error, 1)
	go func() {
		ended <- run(ctx, s.cfg, func(_ context.Context, order Order) error {
			s.orders <- order
			return nil
		})
	}()
	s.t.Cleanup(cancel)
	return func() {
		cancel()
		require.NoError(s.t, <-ended)
	}
}

// register returns the prefix for values of a schema.
func (s *shop) register(subject string, schema sr.Schema, index ...int) []byte {
	id, _, err := s.registry.RegisterSchema(subject, schema)
	require.NoError(s.t, err)
	prefix, err := new(sr.ConfluentHeader).AppendEncode(nil, id, index)
	require.NoError(s.t, err)
	return prefix
}

// encodeAvro encodes a value with the last of the schemas, which may refer to the others.
func (s *shop) encodeAvro(value map[string]any, schemas ...string) []byte {
	var types avro.SchemaCache
	var schema *avro.Schema
	var err error
	for _, text := range schemas {
		schema, err = types.Parse(text)
		require.NoError(s.t, err)
	}
	payload, err := schema.Encode(value)
	require.NoError(s.t, err)
	return payload
}

func (s *shop) olderOrder(id string) []byte {
	prefix := s.register("older", sr.Schema{Schema: olderOrder})
	return slices.Concat(prefix, s.encodeAvro(map[string]any{"id": id, "cents": 100}, olderOrder))
}

// produce writes values with one key, so that they are handled in order.
func (s *shop) produce(values ...[]byte) {
	for _, value := range values {
		s.Produce(s.cfg.topic, cluster.Record{Key: []byte("k"), Value: value})
	}
}

func (s *shop) expect(orders ...Order) {
	s.t.Helper()
	for _, want := range orders {
		select {
		case got := <-s.orders:
			require.Equal(s.t, want, got)
		case <-s.Context().Done():
			s.t.Fatalf("%v did not come", want)
		}
	}
}

func (s *shop) deadLetters() (letters []kloop.Record) {
	c, err := kloop.NewConsumer(s.Brokers())
	require.NoError(s.t, err)
	defer c.Close()
	sub, err := c.Assign(s.Context(), map[kloop.TopicPartition]kloop.Position{{Topic: s.cfg.dead}: kloop.AtStart()}, kloop.WithReadToEnd())
	require.NoError(s.t, err)
	for rec, err := range sub.Records(s.Context()) {
		require.NoError(s.t, err)
		letters = append(letters, rec)
	}
	return letters
}

func TestOlderAndNewerSchemasDecodeIntoOneStruct(t *testing.T) {
	s := newShop(t)
	s.register("address", sr.Schema{Schema: address})
	newer := s.register("newer", sr.Schema{Schema: newerOrder, References: []sr.SchemaReference{{Name: "shop.Address", Subject: "address", Version: 1}}})
	newerPayload := s.encodeAvro(map[string]any{"to": map[string]any{"city": "Oslo"}, "currency": "NOK", "id": "b", "cents": 200}, address, newerOrder)

	protobuf := s.register("protobuf", sr.Schema{Type: sr.TypeProtobuf, Schema: `syntax = "proto3"; message Order { string id = 1; }`}, 0)
	message, err := proto.Marshal(&orderpb.Order{Id: "c", Cents: 300})
	require.NoError(t, err)
	unknownField := protowire.AppendString(protowire.AppendTag(nil, 9, protowire.BytesType), "added later")
	s.produce(s.olderOrder("a"), nil, slices.Concat(newer, newerPayload), slices.Concat(protobuf, message, unknownField))

	registered, _ := s.registry.GetSchema("newer", 1)
	guid, err := new(sr.ConfluentHeader).AppendEncodeGUID(nil, registered.GUID, nil)
	require.NoError(t, err)
	s.Produce(s.cfg.topic, cluster.Record{Key: []byte("k"), Value: newerPayload, Headers: []cluster.Header{{Key: "__value_schema_id", Value: guid}}})

	stop := s.start()
	s.expect(Order{"a", 100, "EUR"}, Order{"b", 200, "NOK"}, Order{"c", 300, "EUR"}, Order{"b", 200, "NOK"})
	stop()
	require.Equal(t, map[int32]int64{0: 5}, s.Committed(s.cfg.group, s.cfg.topic))
	require.Empty(t, s.deadLetters())
}

func TestARecordThatCannotBeDecodedBecomesADeadLetterThatSaysWhy(t *testing.T) {
	s := newShop(t)
	good := s.olderOrder("a")
	protobuf := sr.Schema{Type: sr.TypeProtobuf, Schema: `syntax = "proto3"; message Order {} message Refund {}`}
	bad := []struct {
		value []byte
		cause string
	}{
		{[]byte(`{"id": "plain JSON"}`), "names no schema"},
		{[]byte{0, 0, 0, 9, 9, 2}, "does not have the record's schema"},
		{good[:len(good)-1], "does not match its schema"},
		{slices.Concat(good, []byte{1}), "1 bytes follow the order"},
		{s.register("no-id", sr.Schema{Schema: orderWithoutID}), "cannot be read as an order"},
		{s.register("json", sr.Schema{Type: sr.TypeJSON, Schema: `{"type": "object"}`}), "schema is JSON"},
		{s.register("protobuf", protobuf, 1), "message [1] of its .proto file"},
		{append(s.register("protobuf", protobuf, 0), 0xff), "does not match its schema"},
	}
	for _, record := range bad {
		s.produce(record.value)
	}
	s.produce(good)

	stop := s.start()
	s.expect(Order{"a", 100, "EUR"})
	stop()
	letters := s.deadLetters()
	require.Len(t, letters, len(bad))
	for i, letter := range letters {
		require.Equal(t, bad[i].value, letter.Value)
		headers := map[string]string{}
		for _, h := range letter.Headers {
			headers[h.Key] = string(h.Value)
		}
		require.Contains(t, headers["__dlq.errors.message"], bad[i].cause)
		require.Equal(t, "1", headers["__dlq.errors.delivery.count"])
	}
}

func TestAFailingRegistryIsRetriedAndMakesNoDeadLetter(t *testing.T) {
	s := newShop(t)
	s.produce(s.olderOrder("a"), s.olderOrder("b"))
	var requests atomic.Int32
	s.registry.Intercept(func(w http.ResponseWriter, _ *http.Request) bool {
		switch requests.Add(1) {
		case 1:
			panic(http.ErrAbortHandler) // hangs up
		case 2:
			w.WriteHeader(http.StatusServiceUnavailable)
		case 3:
			w.WriteHeader(http.StatusUnauthorized)
		case 4:
			w.WriteHeader(http.StatusNotFound) // from a proxy, with no error code
		default:
			return false
		}
		return true
	})

	stop := s.start()
	s.expect(Order{"a", 100, "EUR"}, Order{"b", 100, "EUR"})
	stop()
	require.EqualValues(t, 5, requests.Load(), "the second order needs no request")
	require.Empty(t, s.deadLetters())
}

func TestShuttingDownWhileTheRegistryIsDownKeepsTheRecord(t *testing.T) {
	s := newShop(t)
	s.produce(s.olderOrder("a"))
	var asked atomic.Bool
	s.registry.Intercept(func(w http.ResponseWriter, _ *http.Request) bool {
		asked.Store(true)
		w.WriteHeader(http.StatusServiceUnavailable)
		return true
	})
	stop := s.start()
	s.Await("a request to the registry", asked.Load)
	stop()

	s.registry.ClearInterceptors()
	stop = s.start()
	s.expect(Order{"a", 100, "EUR"})
	stop()
	require.Empty(t, s.deadLetters())
}
