package shareloop

import (
	"time"

	"github.com/kloop/kloop/appthread"
	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/share"
)

// Subscribe replaces the topics, which are sorted.
type Subscribe struct {
	events.Reply[events.None]
	Topics []string
}

// Acknowledge queues acknowledgements. The answer names the records that are not locked.
type Acknowledge struct {
	events.Reply[events.None]
	Spans []share.Span
	Ack   share.AckType
}

// Flush is answered once the brokers have answered every acknowledgement so far.
type Flush struct{ events.Reply[events.None] }

// GetStatus asks for a snapshot.
type GetStatus struct{ events.Reply[Status] }

// Close starts the close sequence, or shortens it. Its result is the port's.
type Close struct {
	events.Message
	// Deadline is zero for none but the close timeout.
	Deadline time.Time
	// Grace is how long the application may take to acknowledge polled records.
	Grace time.Duration
}

// Wake makes the loop take a turn, in which it collects the reader's report.
type Wake struct{ events.Message }

// SpanOf returns the span of one delivered record.
func SpanOf(rec *appthread.Record) share.Span {
	return share.Span{
		TopicPartition: kafka.TopicPartition{Topic: rec.Topic, Partition: rec.Partition},
		Acquisition:    share.Acquisition(rec.Acquisition()), First: rec.Offset, Last: rec.Offset,
	}
}

// Reader is the application's side, as the loop sees it. No method blocks or runs
// the application's code.
type Reader interface {
	// Deliver hands over the records of one acquisition.
	Deliver(now time.Time, recs []appthread.Record)
	// Lose takes back records whose locks are gone, and ends their handlers' contexts.
	Lose(spans []share.Span)
	// Settle says that the application has acknowledged records by itself.
	Settle(spans []share.Span)
	// SetTopics releases the records of other topics that have not started, now and later.
	SetTopics(topics []string)
	// Report gives the next read an error. SetFatal gives it to every read, unless it is nil.
	Report(err error)
	SetFatal(err error)
	// Abandon ends the contexts of the handlers that still run, and returns their records.
	Abandon() []share.Span
	// Collect returns what has happened since it was last called.
	Collect(now time.Time) Report
	// WakeAt asks to be woken when no more than this many records wait for a worker.
	WakeAt(ready int)
}

// Ack is an acknowledgement that a reader has decided on.
type Ack struct {
	share.Span
	Type share.AckType
}

// Report is the state of a [Reader], and its news.
type Report struct {
	Load     share.Load
	Progress share.Progress
	// Started records have been given to the application.
	Started []share.Span
	Acks    []Ack
	// TooLate are for records that were finished after their locks were lost.
	TooLate []Ack
	// Running counts the handlers that have not returned.
	Running int
	// Polled is set from a Poll that returned records until the next one.
	Polled bool
	// Ran is set if the latest reader was a Run.
	Ran bool
	// Due is when to collect again, or zero.
	Due time.Time
}
