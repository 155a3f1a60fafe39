package share

import (
	"math"
	"time"
)

const (
	// The work that is acquired ahead of the workers lasts three round trips to a
	// broker, within these bounds.
	minAhead = 50 * time.Millisecond
	maxAhead = time.Second
	// maxSpare bounds that work in records. By default a broker locks 2,000
	// records of a partition for the whole group.
	maxSpare = 4000
	// bulkFrom is how many spare records show an application so fast that it can take
	// whole batches, which costs a broker far less. Only then is Poll served ahead.
	bulkFrom = 1000
	// atRisk is the delivery from which a record is never acquired ahead. Each
	// restart that finds it waiting would cost another, and by default it has five.
	atRisk = 3
)

// Load is the state of the application's side.
type Load struct {
	// Workers is 0 under Poll.
	Workers int
	// Idle is how many records could start now.
	Idle int
	// Ready records wait for a worker, and Waiting ones for a retry or a limiter.
	Ready, Waiting int
	// Limited is set if a limiter may keep any record from starting.
	Limited bool
	// MaxInFlight, unless 0, bounds all the records that are held.
	MaxInFlight int
}

// Progress is what the workers have done since they were last asked.
type Progress struct {
	Started, Finished int
	// Busy is the time that the finished records spent with a worker.
	Busy time.Duration
}

// Want is how many records to acquire.
type Want struct {
	Records int
	// Spare is how many are meant to wait for a worker. It is 0 for slow handlers.
	Spare int
}

// Demand works out how many records to acquire. Each acquisition uses up one of
// a record's deliveries and hides it from the other members, so it asks for one
// record for each idle worker. It asks for more only as far as the workers have
// just shown that they will start them within a few round trips.
type Demand struct {
	// Budget bounds the bytes of the spare records.
	Budget int

	recordTime  time.Duration // with a worker, on average
	recordBytes int
	roundTrip   time.Duration
	// recent counts finished records, and fades from its value at recentAt.
	recent   float64
	recentAt time.Time
	started  int
	// careful is set while the records that arrive are at risk.
	careful bool
}

// Acquired notes a fetch's records, and the highest delivery count among them.
func (d *Demand) Acquired(records, bytes, deliveries int) {
	d.recordBytes = bytes / max(records, 1)
	d.careful = deliveries >= atRisk
	if d.careful {
		d.recent, d.started = 0, 0
	}
}

// Fetched notes the round trip of a fetch that did not have to wait for records.
func (d *Demand) Fetched(took time.Duration) { d.roundTrip += (took - d.roundTrip) / 4 }

// Advance notes the workers' progress.
func (d *Demand) Advance(now time.Time, p Progress) {
	if p.Finished > 0 {
		// Believe at once that handlers have slowed down, and gradually that they are faster.
		sample := p.Busy / time.Duration(p.Finished)
		d.recordTime = max(sample, (d.recordTime+sample)/2)
	}
	if !d.careful {
		d.recent, d.recentAt = d.recentCount(now)+float64(p.Finished), now
		d.started = min(d.started+p.Started, math.MaxInt32/2)
	}
}

func (d *Demand) ahead() time.Duration { return min(max(3*d.roundTrip, minAhead), maxAhead) }

func (d *Demand) recentCount(now time.Time) float64 {
	return d.recent * math.Exp(-float64(now.Sub(d.recentAt))/float64(4*d.ahead()))
}

// spare is how many records may wait for a worker. It starts at none, and
// doubles with each round trip for as long as the workers keep up.
func (d *Demand) spare(now time.Time, workers int) int {
	couldStart := float64(workers) * float64(d.ahead()) / float64(max(d.recordTime, 1))
	return min(int(min(couldStart, d.recentCount(now), maxSpare)), d.Budget/max(d.recordBytes, 1))
}

// Want returns how many more records the application's side can take.
func (d *Demand) Want(now time.Time, load Load) Want {
	if load.Workers == 0 {
		spare := d.spare(now, 1)
		if spare < bulkFrom {
			spare = 0
		}
		return Want{Records: max(load.Idle+spare-load.Ready, 0), Spare: spare}
	}
	spare := d.spare(now, load.Workers)
	// A record that waits holds no worker, so others may pass it, but only so many
	// may wait. A limiter must first have let as many through.
	mayWait := load.Workers
	if load.Limited {
		mayWait = min(mayWait, d.started)
	}
	room := mayWait + 1 + spare - load.Ready - load.Waiting
	if load.MaxInFlight > 0 {
		running := load.Workers - load.Idle
		room = load.MaxInFlight - running - load.Ready - load.Waiting
		spare = min(spare, max(load.MaxInFlight-load.Workers-load.Waiting, 0))
		spare = min(spare, bulkFrom-1) // whole batches could pass the bound
	}
	return Want{Records: max(min(load.Idle+spare-load.Ready, room), 0), Spare: spare}
}
