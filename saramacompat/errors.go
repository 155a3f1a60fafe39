package saramacompat

import (
	"errors"
	"slices"
	"sync"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop"
)

// reporter is the group's Errors channel. It never blocks: as in sarama, an error
// that finds the channel full is dropped.
type reporter struct {
	out     chan error
	enabled bool // Consumer.Return.Errors

	mu    sync.Mutex
	muted bool
}

func newReporter(cfg *settings) *reporter {
	return &reporter{out: make(chan error, cfg.ChannelBufferSize), enabled: cfg.Consumer.Return.Errors}
}

// report passes on an error from kloop, as one ConsumerError for each partition that it names.
func (r *reporter) report(err error) {
	pe, named := errors.AsType[*kloop.PartitionError](err)
	several, joined := err.(interface{ Unwrap() []error })
	switch {
	case named && joined:
		for _, one := range several.Unwrap() {
			r.report(one)
		}
	case named:
		r.reportFor(pe.TopicPartition, pe.Err)
	case err != nil:
		r.send(err)
	}
}

func (r *reporter) reportFor(tp kloop.TopicPartition, err error) {
	if _, named := errors.AsType[*sarama.ConsumerError](err); !named {
		err = &sarama.ConsumerError{Topic: tp.Topic, Partition: tp.Partition, Err: err}
	}
	r.send(err)
}

// send puts an error in the channel, or logs it if Consumer.Return.Errors is off.
func (r *reporter) send(err error) {
	if !r.enabled {
		sarama.Logger.Println(err)
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.muted {
		select {
		case r.out <- err:
		default:
		}
	}
}

// mute drops all later errors.
func (r *reporter) mute() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.muted = true
}

// close closes the muted channel, and returns the last error that nobody read.
func (r *reporter) close() (last error) {
	close(r.out)
	for err := range r.out {
		last = err
	}
	return last
}

// joinErrors is errors.Join, except that a single error stays comparable with ==.
func joinErrors(errs ...error) error {
	errs = slices.DeleteFunc(errs, func(err error) bool { return err == nil })
	if len(errs) == 1 {
		return errs[0]
	}
	return errors.Join(errs...)
}
