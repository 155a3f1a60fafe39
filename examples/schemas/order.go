package main

import (
	"cmp"
	"fmt"

	"github.com/twmb/avro"
	"github.com/twmb/franz-go/pkg/sr"
	"google.golang.org/protobuf/proto"

	"github.com/kloop/kloop/examples/schemas/orderpb"
)

// Order is what this program reads, whichever schema the producer wrote it with.
type Order struct {
	ID       string `avro:"id"`
	Cents    int64  `avro:"cents"`
	Currency string `avro:"currency"`
}

// orderSchema is the Avro reader schema. The default lets it read orders that were
// written before there was a currency.
var orderSchema = avro.MustParse(`{"type": "record", "name": "shop.Order", "fields": [
	{"name": "id", "type": "string"},
	{"name": "cents", "type": "long"},
	{"name": "currency", "type": "string", "default": "EUR"}
]}`)

// decodeFunc decodes a value that was written with one particular schema.
type decodeFunc func(payload []byte) (Order, error)

// avroDecoder fails if what was written with this schema cannot be read as an Order.
func avroDecoder(writer *avro.Schema) (decodeFunc, error) {
	resolved, err := avro.Resolve(writer, orderSchema)
	if err != nil {
		return nil, err
	}
	return func(payload []byte) (Order, error) {
		var order Order
		rest, err := resolved.Decode(payload, &order)
		if err == nil && len(rest) > 0 {
			err = fmt.Errorf("%d bytes follow the order", len(rest))
		}
		return order, err
	}, nil
}

// decodeProtobuf needs no writer schema, since Protobuf skips the fields that it does not know.
func decodeProtobuf(payload []byte) (Order, error) {
	index, payload, err := new(sr.ConfluentHeader).DecodeIndex(payload, 0)
	if err != nil {
		return Order{}, err
	}
	if len(index) != 1 || index[0] != 0 {
		return Order{}, fmt.Errorf("it is message %v of its .proto file, and Order is the first", index)
	}
	var order orderpb.Order
	if err := proto.Unmarshal(payload, &order); err != nil {
		return Order{}, err
	}
	return Order{ID: order.GetId(), Cents: order.GetCents(), Currency: cmp.Or(order.GetCurrency(), "EUR")}, nil
}
