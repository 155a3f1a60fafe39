// Package kloop is a Kafka consumer that is safe to shut down and to rebalance.
//
// Make a [Consumer], call [Consumer.Subscribe], and read the [Subscription]
// with Records, Batches, Poll or Run:
//
//	c, err := kloop.NewConsumer(brokers, kloop.WithGroup("billing"))
//	...
//	defer c.Close()
//	sub, err := c.Subscribe(ctx, []string{"orders"})
//	...
//	for rec, err := range sub.Records(ctx) { ... }
//
// # Goroutines
//
// One background goroutine owns the subscription, the assignment, every
// fetch position and what gets committed. Methods ask it for changes by sending
// it events. The reader shares two things with it directly, because they are
// touched for every record: the queue of fetched data, and which records are
// taken and done.
//
// Every method may be called from any goroutine, also inside a loop body, a
// handler or a [Listener] callback. Callbacks run on the subscription's reader,
// between records, and never on a goroutine of this package.
//
// # What is committed
//
// Only records that are done. By default a record is done when the loop body
// has finished with it and goes on, when a Run handler returns nil, or when
// Poll is called again. With [WithManualMarks], only [Consumer.Mark],
// [Consumer.Ack] and [Consumer.Commit] make it so. Delivery is at least once:
// after a crash, what was not committed is read again.
//
// # Errors
//
// What a retry can cure is retried and logged. What needs a decision reaches
// the reader as a [*PartitionError], [*TopicError] or [*BrokerError], or as a
// group error. Errors from a broker match sarama's values with [errors.Is].
package kloop
