package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/twmb/avro"
	"github.com/twmb/franz-go/pkg/sr"

	"github.com/kloop/kloop"
)

// schemaID names a schema in the registry, by number or else by GUID.
type schemaID struct {
	number int
	guid   string
}

// decoder turns records into orders, and asks the registry about each schema once. It
// is safe from any goroutine.
type decoder struct {
	registry *sr.Client

	mu    sync.Mutex
	known map[schemaID]decodeFunc
}

func newDecoder(registry *sr.Client) *decoder {
	return &decoder{registry: registry, known: map[schemaID]decodeFunc{}}
}

// decode returns a [kloop.Permanent] error if the record is at fault, and an ordinary
// error if the registry is.
func (d *decoder) decode(ctx context.Context, rec kloop.Record) (Order, error) {
	id, payload, err := splitValue(rec)
	if err != nil {
		return Order{}, kloop.Permanent(fmt.Errorf("the record names no schema: %w", err))
	}
	decodePayload, err := d.decoderFor(ctx, id)
	if err != nil {
		return Order{}, err
	}
	order, err := decodePayload(payload)
	if err != nil {
		return Order{}, kloop.Permanent(fmt.Errorf("the value does not match its schema: %w", err))
	}
	return order, nil
}

// splitValue finds the schema's id. Newer serializers can put it in a header, and older
// ones put it in front of the value. A Protobuf message index follows it in either place.
func splitValue(rec kloop.Record) (id schemaID, payload []byte, err error) {
	framed := rec.Value
	for _, header := range rec.Headers {
		if header.Key == "__value_schema_id" {
			framed = slices.Concat(header.Value, rec.Value)
		}
	}
	id.number, id.guid, payload, err = new(sr.ConfluentHeader).DecodeIDOrGUID(framed)
	return id, payload, err
}

func (d *decoder) decoderFor(ctx context.Context, id schemaID) (decodeFunc, error) {
	d.mu.Lock()
	decodePayload := d.known[id]
	d.mu.Unlock()
	if decodePayload != nil {
		return decodePayload, nil
	}
	schema, err := d.fetch(ctx, id)
	if err != nil {
		return nil, err
	}
	decodePayload, err = d.compile(ctx, schema)
	if err != nil {
		return nil, err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.known[id] = decodePayload
	return decodePayload, nil
}

func (d *decoder) fetch(ctx context.Context, id schemaID) (schema sr.Schema, err error) {
	if id.guid == "" {
		schema, err = d.registry.SchemaByID(ctx, id.number)
	} else {
		var found sr.SubjectSchema
		found, err = d.registry.SchemaByGUID(ctx, id.guid)
		schema = found.Schema
	}
	// Only this answer blames the record. A timeout, a bad password or a proxy's 404 does not.
	refusal, answered := errors.AsType[*sr.ResponseError](err)
	if answered && refusal.ErrorCode == sr.ErrSchemaNotFound.Code {
		return schema, kloop.Permanent(fmt.Errorf("the registry does not have the record's schema: %w", err))
	}
	if err != nil {
		return schema, fmt.Errorf("ask the schema registry: %w", err)
	}
	return schema, nil
}

func (d *decoder) compile(ctx context.Context, schema sr.Schema) (decodeFunc, error) {
	switch schema.Type {
	case sr.TypeProtobuf:
		return decodeProtobuf, nil
	case sr.TypeAvro:
		writer, err := d.parseAvro(ctx, schema, new(avro.SchemaCache), map[sr.SchemaReference]bool{})
		if err != nil {
			return nil, err
		}
		decodePayload, err := avroDecoder(writer)
		if err != nil {
			return nil, kloop.Permanent(fmt.Errorf("the record's schema cannot be read as an order: %w", err))
		}
		return decodePayload, nil
	default:
		return nil, kloop.Permanent(fmt.Errorf("the record's schema is %v, and this program reads Avro and Protobuf", schema.Type))
	}
}

// parseAvro parses a schema after those that it refers to.
func (d *decoder) parseAvro(ctx context.Context, schema sr.Schema, types *avro.SchemaCache, seen map[sr.SchemaReference]bool) (*avro.Schema, error) {
	for _, ref := range schema.References {
		if seen[ref] {
			continue
		}
		seen[ref] = true
		referenced, err := d.registry.SchemaByVersion(ctx, ref.Subject, ref.Version)
		if err != nil {
			return nil, fmt.Errorf("ask the schema registry for %q: %w", ref.Subject, err)
		}
		if _, err := d.parseAvro(ctx, referenced.Schema, types, seen); err != nil {
			return nil, err
		}
	}
	parsed, err := types.Parse(schema.Schema)
	if err != nil {
		return nil, kloop.Permanent(fmt.Errorf("the record's schema is not valid Avro: %w", err))
	}
	return parsed, nil
}
