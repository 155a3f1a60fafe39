package job

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"
)

// aftermath is how long a rebalance is watched after the last partition moved.
const aftermath = 2 * FetchWait

// Move describes what happened when a second member joined a group.
type Move struct {
	// Gap is the longest time between the old owner's last record of a partition
	// and the new owner's first.
	Gap time.Duration
	// Joining is the time from the new member's start until it had them all.
	Joining time.Duration
	// Quiet and Staying are the longest delays from produce to delivery in the
	// partitions that stayed: before the join, and from then on.
	Quiet, Staying time.Duration
	// Repeated counts the records that both members got.
	Repeated int64
}

type delivery struct {
	offset       int64
	produced, at time.Time
}

// journal is what one member got, by partition.
type journal struct {
	mu   sync.Mutex
	got  map[int32][]delivery
	full chan struct{} // closed once it has records of its share of partitions
}

func join(read Reader, spec Spec, share int) (*journal, error) {
	j := &journal{got: map[int32][]delivery{}, full: make(chan struct{})}
	m := newMeter(spec)
	m.each = func(partition int32, offset int64, value []byte) {
		now := time.Now()
		j.mu.Lock()
		defer j.mu.Unlock()
		j.got[partition] = append(j.got[partition], delivery{offset, stampOf(value), now})
		if len(j.got) == share && len(j.got[partition]) == 1 {
			close(j.full)
		}
	}
	return j, start(read, spec, m).await(j.full)
}

// handover runs its trials side by side, since they mostly wait. The members
// stay until the process ends, so that no close disturbs another trial.
func handover(read Reader, spec Spec) (Result, error) {
	moves, errs := make([]Move, spec.Trials), make([]error, spec.Trials)
	var trials sync.WaitGroup
	for i := range spec.Trials {
		// Random within the trial's own slice of the interval, so that a few
		// trials cover all of it.
		slice := spec.Heartbeat / time.Duration(spec.Trials)
		wait := spec.Settle + time.Duration(i)*slice + rand.N(slice)
		trials.Go(func() { moves[i], errs[i] = move(read, spec.Nth(i), wait) })
	}
	trials.Wait()
	return Result{Moves: moves}, errors.Join(errs...)
}

func move(read Reader, spec Spec, wait time.Duration) (mv Move, err error) {
	old, err := join(read, spec, len(spec.Counts))
	if err != nil {
		return mv, err
	}
	quietFrom := time.Now().Add(spec.Settle / 4)
	time.Sleep(wait)
	joined := time.Now()
	heir, err := join(read, spec, len(spec.Counts)/2)
	if err != nil {
		return mv, err
	}
	mv.Joining = time.Since(joined)
	time.Sleep(aftermath)

	old.mu.Lock()
	defer old.mu.Unlock()
	heir.mu.Lock()
	defer heir.mu.Unlock()
	for partition, got := range old.got {
		last := got[len(got)-1]
		if taken := heir.got[partition]; taken != nil {
			if taken[0].offset > last.offset+1 {
				return mv, fmt.Errorf("partition %d went from offset %d to %d in the handover", partition, last.offset, taken[0].offset)
			}
			mv.Gap = max(mv.Gap, taken[0].at.Sub(last.at))
			mv.Repeated += last.offset + 1 - taken[0].offset
			continue
		}
		for _, d := range got {
			if took := d.at.Sub(d.produced); d.at.After(joined) {
				mv.Staying = max(mv.Staying, took)
			} else if d.produced.After(quietFrom) {
				mv.Quiet = max(mv.Quiet, took)
			}
		}
		// A partition that has stopped shows no late record, only silence.
		if silence := time.Since(last.at); silence > aftermath/2 {
			mv.Staying = max(mv.Staying, silence)
		}
	}
	return mv, nil
}
