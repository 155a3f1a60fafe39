package kloop

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/internal/attempt"
)

// maxDeadLetterMessage bounds an error's text, so that it does not make a record too large to write.
const maxDeadLetterMessage = 4096

// Sender is the part of [sarama.SyncProducer] that [DeadLetter] needs.
type Sender interface {
	SendMessage(*sarama.ProducerMessage) (partition int32, offset int64, err error)
}

// DeadLetter returns a function for [WithOnFailure] that writes the record to
// topic, with its key, value and headers. It adds the headers that Kafka's own dead
// letters have, all as text: __dlq.errors.topic, .partition, .offset, .group,
// .delivery.count (the attempts, or in a share group the deliveries) and .message
// (the error, cut at 4,096 bytes). They replace those of an earlier failure.
//
// If the write fails, Run ends with that error and the record is not done; a
// share consumer releases the record and goes on. Give the producer
// RequiredAcks = WaitForAll, or a dead letter can be lost.
func DeadLetter(p Sender, topic string) func(context.Context, Record, error) error {
	misuse := checkTopic(topic)
	if p == nil {
		misuse = errors.New("the Sender is nil")
	}
	if misuse != nil {
		return invalidDeadLetter{misuse}.decide
	}
	return func(ctx context.Context, rec Record, cause error) error {
		if _, _, err := p.SendMessage(deadLetterMessage(ctx, topic, rec, cause)); err != nil {
			return fmt.Errorf("write the dead letter to %s: %w; the handler's error was: %w", topic, err, cause)
		}
		return nil
	}
}

func deadLetterMessage(ctx context.Context, topic string, rec Record, cause error) *sarama.ProducerMessage {
	rec = rec.Clone() // a Sender may keep the message
	msg := &sarama.ProducerMessage{Topic: topic}
	if rec.Key != nil {
		msg.Key = sarama.ByteEncoder(rec.Key)
	}
	if rec.Value != nil {
		msg.Value = sarama.ByteEncoder(rec.Value)
	}
	text := fmt.Sprint(cause)
	text = strings.ToValidUTF8(text[:min(len(text), maxDeadLetterMessage)], "")
	added := []Header{
		{"__dlq.errors.topic", []byte(rec.Topic)},
		{"__dlq.errors.partition", strconv.AppendInt(nil, int64(rec.Partition), 10)},
		{"__dlq.errors.offset", strconv.AppendInt(nil, rec.Offset, 10)},
		{"__dlq.errors.group", []byte(attempt.Group(ctx))},
		{"__dlq.errors.delivery.count", strconv.AppendInt(nil, int64(cmp.Or(rec.Deliveries(), Attempt(ctx), 1)), 10)},
		{"__dlq.errors.message", []byte(text)},
	}
	kept := slices.DeleteFunc(rec.Headers, func(h Header) bool {
		return slices.ContainsFunc(added, func(a Header) bool { return a.Key == h.Key })
	})
	for _, h := range slices.Concat(kept, added) {
		msg.Headers = append(msg.Headers, sarama.RecordHeader{Key: []byte(h.Key), Value: h.Value})
	}
	return msg
}

// invalidDeadLetter is what DeadLetter makes of bad arguments, since it returns no error.
type invalidDeadLetter struct{ err error }

func (d invalidDeadLetter) decide(context.Context, Record, error) error {
	return errors.New("DeadLetter: " + strings.TrimPrefix(d.err.Error(), "kloop: "))
}

// checkDeadLetter lets Run refuse a DeadLetter with bad arguments before it reads a
// record. Go compares functions only by their code, which is enough here.
func checkDeadLetter(decide func(context.Context, Record, error) error) error {
	if reflect.ValueOf(decide).Pointer() == reflect.ValueOf(invalidDeadLetter{}.decide).Pointer() {
		return decide(context.Background(), Record{}, nil)
	}
	return nil
}
