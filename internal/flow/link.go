package flow

import (
	"slices"
	"time"
)

const (
	// MaxConnections bounds the fetch connections to one broker.
	MaxConnections = 4
	// fetchTime is how long a fetch should take at most. On a slow link, a longer one
	// would hold up heartbeats and the records of other partitions.
	fetchTime = 2 * time.Second
	// minFetchBytes is the least to which a slow link shrinks a fetch.
	minFetchBytes = 16 << 10
	// A link is near if a fetch of nearFetchBytes would last nearRoundTrips, and still run at
	// nearRate bytes a second. Larger fetches would then cost memory and gain nothing. The
	// rate rules out a broker that is close by but has slow storage.
	nearRoundTrips = 8
	nearRate       = 50 << 20
	nearFetchBytes = 8 << 20
	// readerWaitLasts is how long more connections are wanted after the reader last
	// had to wait for the link.
	readerWaitLasts = 5 * time.Second
	// throttleLasts is how long after a throttle the broker's quota counts as reached.
	throttleLasts = 10 * time.Second
)

// Link is what is known of the way to one broker.
type Link struct {
	// Connections is how many can carry grants. The caller keeps it up to date.
	Connections int
	// ThrottledUntil is the end of the last pause that the broker asked for. The caller sets it.
	ThrottledUntil time.Time

	queues          map[*Quota]*[priorities]queue
	behind, unknown int // open windows, by lag
	batch           int // the mean size of a batch in the last chunk
	// smallBacklogs counts the partitions in a row whose first chunk was small, and was all that they had.
	smallBacklogs int

	limit int // the size of a fetch that takes about the target time
	// took is how long the last fetch took, and latency the last small one.
	took, latency time.Duration
	// roundTrip is the quickest of the recent requests for no records, made at roundTripAt.
	roundTrip   time.Duration
	roundTripAt time.Time
	near        bool

	inFlight       int // grants
	grantedAt      time.Time
	readerWaitedAt time.Time
}

// NewLink returns a link of which nothing is known.
func NewLink() *Link {
	return &Link{Connections: 1, queues: map[*Quota]*[priorities]queue{}, limit: maxFetchBytes}
}

// AddLink starts to count a broker that has partitions.
func (c *Controller) AddLink(l *Link) { c.links = append(c.links, l) }

// RemoveLink gives a broker's part of the budget to the others.
func (c *Controller) RemoveLink(l *Link) {
	c.links = slices.DeleteFunc(c.links, func(other *Link) bool { return other == l })
	clear(l.queues)
}

// MeasureRoundTrip takes the time of a request that the broker answers at once.
func (l *Link) MeasureRoundTrip(now time.Time, took time.Duration) {
	if took < l.roundTrip || now.Sub(l.roundTripAt) > time.Minute {
		l.roundTrip, l.roundTripAt = took, now
	}
}

// Measure takes the size of a reply that had records, how long it took, and how much
// of that time the broker may have spent waiting for records.
func (l *Link) Measure(bytes int, took, wait time.Duration) {
	if bytes >= startBytes/2 {
		l.near = l.isNear(bytes, took)
	}
	if wait > 0 && took <= wait {
		return
	}
	took -= wait
	l.took = max(took, time.Microsecond)
	if bytes <= 2*minFetchBytes {
		l.latency = took
	}
	possible := int(min(float64(bytes)*float64(l.target())/float64(l.took), maxFetchBytes))
	if took > l.target() {
		l.limit = max(possible, minFetchBytes)
	} else {
		l.limit = max(possible, l.limit)
	}
}

func (l *Link) isNear(bytes int, took time.Duration) bool {
	if l.roundTripAt.IsZero() || float64(bytes) < nearRate*took.Seconds() {
		return false
	}
	least := nearRoundTrips * l.roundTrip
	if l.near {
		least /= 4 // or each quick reply would change the verdict
	}
	return (took-l.roundTrip)*nearFetchBytes/time.Duration(bytes) >= least
}

func (l *Link) noteFirstChunk(data Data) {
	l.smallBacklogs++
	if data.Left > 0 || data.Bytes > minTurnBytes {
		l.smallBacklogs = 0
	}
}

// fetchBytes is the most that one fetch should ask for.
func (l *Link) fetchBytes() int {
	if l.near {
		return min(l.limit, nearFetchBytes)
	}
	return l.limit
}

// windowBytes is the most that one partition should ask for. On a near link, those
// that are behind need only fill one fetch together.
func (l *Link) windowBytes() int {
	if l.near {
		return max(nearFetchBytes/max(l.behind+l.unknown, 1), startBytes)
	}
	return maxFetchBytes
}

// target is how long a fetch may take. Where even a small one is slow, as with
// remote storage, shrinking would not help.
func (l *Link) target() time.Duration { return max(fetchTime, 4*l.latency) }

// saturated reports whether a second fetch at a time would gain nothing, because
// one alone takes too long or the broker's quota has been reached.
func (l *Link) saturated(now time.Time) bool {
	return l.took > 2*l.target() || now.Sub(l.ThrottledUntil) < throttleLasts
}

// WantedConnections is how many connections the partitions that are behind could use.
func (l *Link) WantedConnections(now time.Time) int {
	if l.saturated(now) || now.Sub(l.readerWaitedAt) > readerWaitLasts {
		return min(l.behind, 1)
	}
	if l.near {
		return min(l.behind, 2)
	}
	return min(l.behind, MaxConnections)
}

// Busy reports whether a grant is in flight.
func (l *Link) Busy() bool { return l.inFlight > 0 }

// NextGrantAt spreads a link's fetches over the time that one takes. Sent together
// they would also end together, and leave the link idle for a round trip.
func (l *Link) NextGrantAt() time.Time {
	if l.inFlight == 0 {
		return time.Time{}
	}
	return l.grantedAt.Add(min(l.took, l.target()) / time.Duration(l.Connections+1))
}

func (l *Link) takesGrant(now time.Time) bool {
	return l.inFlight == 0 || !l.saturated(now) && !now.Before(l.NextGrantAt())
}
