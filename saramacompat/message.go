package saramacompat

import (
	"context"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop"
)

// setMessage fills in a new message from a record.
func setMessage(msg *sarama.ConsumerMessage, rec *kloop.Record) {
	msg.Topic, msg.Partition, msg.Offset = rec.Topic, rec.Partition, rec.Offset
	msg.Key, msg.Value, msg.Timestamp = rec.Key, rec.Value, rec.Timestamp
	msg.Headers = make([]*sarama.RecordHeader, len(rec.Headers))
	if len(rec.Headers) == 0 {
		return
	}
	// All headers share one allocation, and all their keys another.
	keyBytes := 0
	for _, h := range rec.Headers {
		keyBytes += len(h.Key)
	}
	headers, keys := make([]sarama.RecordHeader, len(rec.Headers)), make([]byte, keyBytes)
	for i, h := range rec.Headers {
		n := copy(keys, h.Key)
		headers[i] = sarama.RecordHeader{Key: keys[:n:n], Value: h.Value}
		msg.Headers[i], keys = &headers[i], keys[n:]
	}
}

// sendMessage passes a message through the interceptors and sends it to out. It returns
// false if ctx ends first.
func sendMessage(ctx context.Context, out chan<- *sarama.ConsumerMessage, msg *sarama.ConsumerMessage, interceptors []sarama.ConsumerInterceptor) bool {
	if ctx.Err() != nil {
		return false
	}
	for _, interceptor := range interceptors {
		intercept(interceptor, msg)
	}
	select {
	case out <- msg: // far cheaper than the select with two cases below
		return true
	default:
	}
	select {
	case out <- msg:
		return true
	case <-ctx.Done():
		return false
	}
}

func intercept(interceptor sarama.ConsumerInterceptor, msg *sarama.ConsumerMessage) {
	defer func() {
		if p := recover(); p != nil {
			sarama.Logger.Printf("saramacompat: the consumer interceptor %T panicked: %v\n", interceptor, p)
		}
	}()
	interceptor.OnConsume(msg)
}
