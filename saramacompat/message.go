package saramacompat

import (
	"context"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop"
)

// toMessages converts records. The messages share one allocation, and so do their headers.
func toMessages(recs []kloop.Record) []sarama.ConsumerMessage {
	headerCount := 0
	for i := range recs {
		headerCount += len(recs[i].Headers)
	}
	msgs := make([]sarama.ConsumerMessage, len(recs))
	headers := make([]sarama.RecordHeader, headerCount)
	pointers := make([]*sarama.RecordHeader, headerCount)
	for i := range recs {
		rec, msg := &recs[i], &msgs[i]
		msg.Topic, msg.Partition, msg.Offset = rec.Topic, rec.Partition, rec.Offset
		msg.Key, msg.Value, msg.Timestamp = rec.Key, rec.Value, rec.Timestamp

		n := len(rec.Headers)
		for j, h := range rec.Headers {
			headers[j] = sarama.RecordHeader{Key: []byte(h.Key), Value: h.Value}
			pointers[j] = &headers[j]
		}
		msg.Headers = pointers[:n:n] // the capacity keeps an append from reaching the next message's
		headers, pointers = headers[n:], pointers[n:]
	}
	return msgs
}

// sendMessages passes each message through the interceptors and sends it to out. It
// returns false if ctx ends first.
func sendMessages(ctx context.Context, out chan<- *sarama.ConsumerMessage, msgs []sarama.ConsumerMessage, interceptors []sarama.ConsumerInterceptor) bool {
	for i := range msgs {
		if ctx.Err() != nil {
			return false
		}
		msg := &msgs[i]
		for _, interceptor := range interceptors {
			intercept(interceptor, msg)
		}
		select {
		case out <- msg: // far cheaper than the select with two cases below
			continue
		default:
		}
		select {
		case out <- msg:
		case <-ctx.Done():
			return false
		}
	}
	return true
}

func intercept(interceptor sarama.ConsumerInterceptor, msg *sarama.ConsumerMessage) {
	defer func() {
		if p := recover(); p != nil {
			sarama.Logger.Printf("saramacompat: the consumer interceptor %T panicked: %v\n", interceptor, p)
		}
	}()
	interceptor.OnConsume(msg)
}
