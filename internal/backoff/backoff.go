// Package backoff spaces out retries. It has no clock: callers pass the time.
package backoff

import "time"

const (
	first   = 50 * time.Millisecond
	ceiling = 2 * time.Second
)

// Timer tells when the next try is due. The zero value is due at once.
type Timer struct {
	at    time.Time
	delay time.Duration
}

// Fail schedules the next try: 50 ms at first, doubling to 2 s. Up to a fifth
// is added as jitter, taken from now so that a simulated run replays exactly.
func (t *Timer) Fail(now time.Time) {
	t.delay = min(max(2*t.delay, first), ceiling)
	noise := uint64(now.UnixNano()) * 0x9E3779B97F4A7C15 >> 56
	t.at = now.Add(t.delay + t.delay/5*time.Duration(noise)/256)
}

// Hold puts the next try off until at.
func (t *Timer) Hold(at time.Time) { t.at = at }

// Reset makes the next try due at once.
func (t *Timer) Reset() { *t = Timer{} }

// Due reports whether a try may be made.
func (t *Timer) Due(now time.Time) bool { return !now.Before(t.at) }

// At is when the next try is due; zero means at once.
func (t *Timer) At() time.Time { return t.at }

// Alarm collects the earliest of the times that lie ahead. A time that is
// already due is ignored: whatever could act on it has, so waking for it
// again would spin.
type Alarm struct {
	Now time.Time
	At  time.Time // zero if nothing is ahead
}

// Add offers a time.
func (a *Alarm) Add(t time.Time) {
	if t.After(a.Now) && (a.At.IsZero() || t.Before(a.At)) {
		a.At = t
	}
}

// Earlier returns the earlier of two times. A zero time stands for never.
func Earlier(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

// Later returns the later of two times.
func Later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}
