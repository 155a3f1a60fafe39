package saramacompat

import (
	"sync"
	"time"

	"github.com/rcrowley/go-metrics"
)

// meterTick is how often go-metrics expects a moving average to be advanced.
const meterTick = 5 * time.Second

// meter is a metrics.Meter that advances its averages whenever it is used. go-metrics'
// own meter starts a goroutine that never ends, which would fail an application's tests
// under goleak or testing/synctest.
type meter struct {
	mu            sync.Mutex
	count         int64
	start, ticked time.Time
	averages      [3]metrics.EWMA // over 1, 5 and 15 minutes
}

func newMeter() metrics.Meter {
	now := time.Now()
	return &meter{start: now, ticked: now, averages: [3]metrics.EWMA{metrics.NewEWMA1(), metrics.NewEWMA5(), metrics.NewEWMA15()}}
}

// catchUp applies the ticks that are due. The caller holds m.mu.
func (m *meter) catchUp() {
	for time.Since(m.ticked) >= meterTick {
		m.ticked = m.ticked.Add(meterTick)
		for _, average := range m.averages {
			average.Tick()
		}
	}
}

func (m *meter) Mark(n int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.catchUp()
	m.count += n
	for _, average := range m.averages {
		average.Update(n)
	}
}

func (m *meter) Snapshot() metrics.Meter {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.catchUp()
	s := meterSnapshot{count: m.count, rate1: m.averages[0].Rate(), rate5: m.averages[1].Rate(), rate15: m.averages[2].Rate()}
	if age := time.Since(m.start); age > 0 {
		s.mean = float64(m.count) / age.Seconds()
	}
	return s
}

func (m *meter) Count() int64      { return m.Snapshot().Count() }
func (m *meter) Rate1() float64    { return m.Snapshot().Rate1() }
func (m *meter) Rate5() float64    { return m.Snapshot().Rate5() }
func (m *meter) Rate15() float64   { return m.Snapshot().Rate15() }
func (m *meter) RateMean() float64 { return m.Snapshot().RateMean() }
func (m *meter) Stop()             {}

// meterSnapshot is a meter at one moment. Marking it does nothing.
type meterSnapshot struct {
	metrics.NilMeter
	count                      int64
	rate1, rate5, rate15, mean float64
}

func (s meterSnapshot) Count() int64            { return s.count }
func (s meterSnapshot) Rate1() float64          { return s.rate1 }
func (s meterSnapshot) Rate5() float64          { return s.rate5 }
func (s meterSnapshot) Rate15() float64         { return s.rate15 }
func (s meterSnapshot) RateMean() float64       { return s.mean }
func (s meterSnapshot) Snapshot() metrics.Meter { return s }
