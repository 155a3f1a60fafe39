package job

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"time"
)

// member is a Reader on a goroutine of its own.
type member struct {
	cancel context.CancelFunc
	ended  chan error
}

func start(read Reader, spec Spec, m *Meter) *member {
	ctx, cancel := context.WithCancel(context.Background())
	r := &member{cancel, make(chan error, 1)}
	go func() { r.ended <- read(ctx, spec, m) }()
	return r
}

// await waits for an event that needs the member to be running.
func (r *member) await(event <-chan struct{}) error {
	select {
	case <-event:
		return nil
	case err := <-r.ended:
		return cmp.Or(err, errors.New("the client stopped early"))
	}
}

func (r *member) stop() error {
	r.cancel()
	return <-r.ended
}

// backlog counts everything from before a client is made until its last record,
// so that nothing fetched ahead is free. Quick clients make several passes.
func backlog(read Reader, spec Spec) (res Result, err error) {
	for pass, began := 0, time.Now(); ; pass++ {
		m := newMeter(spec)
		before := used()
		r := start(read, spec.Nth(pass), m)
		if err := r.await(m.finished); err != nil {
			return res, err
		}
		res.Passes = append(res.Passes, m.tally())
		res.CPU += m.end.cpu - before.cpu
		res.Allocs += m.end.allocs - before.allocs
		res.Wall += m.last.Sub(m.first)
		res.Goroutines = max(res.Goroutines, m.goroutines)
		if time.Since(began) >= spec.Duration {
			res.running = r
			res.PeakRSS, err = peakRSS()
			return res, err
		}
		if err := r.stop(); err != nil {
			return res, err
		}
	}
}

func delay(read Reader, spec Spec) (res Result, err error) {
	var mu sync.Mutex
	m := newMeter(spec)
	m.each = func(partition int32, _ int64, value []byte) {
		if took := time.Since(stampOf(value)); m.parts[partition].Records > 1 {
			mu.Lock()
			defer mu.Unlock()
			res.Times = append(res.Times, took)
		}
	}
	r := start(read, spec, m)
	if err := r.await(m.started); err != nil {
		return Result{}, err
	}
	if err := send(Result{Ready: true}); err != nil {
		return Result{}, err
	}
	if err := r.await(m.finished); err != nil {
		return Result{}, err
	}
	res.Passes = []Tally{m.tally()}
	return res, nil
}

// catchUp returns a member that has read the whole topic.
func catchUp(read Reader, spec Spec, res *Result) (*member, error) {
	m := newMeter(spec)
	r := start(read, spec, m)
	if err := r.await(m.finished); err != nil {
		return nil, err
	}
	res.Passes = append(res.Passes, m.tally())
	return r, nil
}

func closing(read Reader, spec Spec) (res Result, err error) {
	for trial := range spec.Trials {
		r, err := catchUp(read, spec.Nth(trial), &res)
		if err != nil {
			return res, err
		}
		// By then a fetch is waiting, and most of its wait is still to come.
		time.Sleep(FetchWait/10 + rand.N(FetchWait/10))
		began := time.Now()
		if err := r.stop(); err != nil {
			return res, err
		}
		res.Times = append(res.Times, time.Since(began))
	}
	return res, nil
}

func idle(read Reader, spec Spec) (res Result, err error) {
	r, err := catchUp(read, spec, &res)
	if err != nil {
		return res, err
	}
	time.Sleep(spec.Settle)
	before := cpuTime()
	time.Sleep(spec.Duration)
	res.CPU, res.Wall = cpuTime()-before, spec.Duration
	return res, r.stop()
}

func stall(read Reader, spec Spec) (res Result, err error) {
	m, holding := newMeter(spec), make(chan struct{})
	hold := sync.OnceFunc(func() { close(holding) })
	m.each = func(int32, int64, []byte) {
		hold()
		select {}
	}
	before := liveHeap()
	if err := start(read, spec, m).await(holding); err != nil {
		return res, err
	}
	peak := before
	for grew := time.Now(); time.Since(grew) < spec.Duration; time.Sleep(spec.Duration / 8) {
		now := liveHeap()
		if now > peak+peak/100 {
			grew = time.Now()
		}
		peak = max(peak, now)
	}
	res.LiveHeap = peak - before
	return res, nil
}
