package lease

import (
	"cmp"
	"slices"
	"time"
)

// maxSamples bounds a timeline. Beyond it every second sample is dropped.
const maxSamples = 512

// Sample says that the records from Offset on were written at about Time.
type Sample struct {
	Offset int64
	Time   time.Time
}

// timeline holds samples of the timestamps of the records that are not done, by offset.
type timeline []Sample

// find returns the index of the last sample at or before an offset, or -1.
func (t timeline) find(offset int64) int {
	i, found := slices.BinarySearchFunc(t, offset, func(s Sample, offset int64) int { return cmp.Compare(s.Offset, offset) })
	if found {
		return i
	}
	return i - 1
}

func (t *timeline) add(s Sample, done int64) {
	if len(*t) == cap(*t) {
		*t = slices.Delete(*t, 0, max(t.find(done), 0))
	}
	if len(*t) >= maxSamples {
		for i := range len(*t) / 2 {
			(*t)[i] = (*t)[2*i]
		}
		*t = (*t)[:len(*t)/2]
	}
	i := t.find(s.Offset)
	if i >= 0 && (*t)[i].Offset == s.Offset {
		(*t)[i] = s
	} else {
		*t = slices.Insert(*t, i+1, s)
	}
}

func (l *Lease) addSample(s Sample) {
	if s.Time.IsZero() {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.timeline.add(s, l.marks.Load()&^endedBit)
}

// SampleAt returns the last sample at or before an offset. Its Time is zero if there is none.
func (l *Lease) SampleAt(offset int64) Sample {
	l.mu.Lock()
	defer l.mu.Unlock()
	if i := l.timeline.find(offset); i >= 0 {
		return l.timeline[i]
	}
	return Sample{Offset: -1}
}

// Fetched notes the timestamp of data that the reader has yet to open.
func (c *Control) Fetched(s Sample) { c.addSample(s) }

// Saw is told the timestamp of each record that the reader takes. It keeps only one
// that differs from the last by a second or a hundredth of its age, so most
// records cost a comparison.
func (p *Progress) Saw(offset int64, written time.Time) {
	second := written.Unix()
	if second < p.Cursor.SampledFrom || second > p.Cursor.SampledTo {
		p.sample(offset, written)
	}
}

func (p *Progress) sample(offset int64, written time.Time) {
	slack := max(int64(time.Since(written).Seconds())/100, 0)
	p.Cursor.SampledFrom, p.Cursor.SampledTo = written.Unix()-slack, written.Unix()+slack
	p.addSample(Sample{offset, written})
}
