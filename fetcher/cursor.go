package fetcher

import (
	"math"
	"slices"

	"github.com/kloop/kloop/internal/batch"
	"github.com/kloop/kloop/internal/flow"
)

const (
	// maxEpochs bounds the leader changes that are remembered for a partition.
	maxEpochs = 64
	// fewRecords is the greatest lag of a partition that counts as near its end.
	fewRecords = 100
)

// cursor is a place in a log, with the leader epochs that show whether the log has
// been truncated under it.
type cursor struct {
	offset int64 // the next to fetch; -1 before the partition is placed
	// firstEnd is the first end of the log that was seen, or -1. limit is where
	// fetching stops: at firstEnd under ToEnd, else never.
	firstEnd, limit int64
	// pastLimit is set while the offset is past the limit and not known to be in the log.
	pastLimit bool

	epochs []batch.EpochStart
	// epochUnverified is set if the first of epochs came with the starting position,
	// and no fetched batch has had it.
	epochUnverified bool
	validatedAt     int32 // the leader epoch at which the offset is known to be good
}

// moveTo starts afresh at an offset. epoch is that of the record before it, or -1.
func (c *cursor) moveTo(offset int64, epoch int32) {
	*c = cursor{offset: offset, firstEnd: c.firstEnd, limit: c.limit, pastLimit: offset > c.limit, validatedAt: -1}
	if epoch >= 0 {
		c.epochs = []batch.EpochStart{{Epoch: epoch, Offset: offset - 1}}
		c.epochUnverified = true
	}
}

// advance moves past batches that were fetched under a leader epoch.
func (c *cursor) advance(end int64, starts []batch.EpochStart, leaderEpoch int32) {
	// Those from the offset on came with a buffer that was dropped, and the log may have lost them.
	c.epochs = slices.DeleteFunc(c.epochs, func(e batch.EpochStart) bool { return e.Offset >= c.offset })
	c.offset, c.validatedAt = end, leaderEpoch
	for _, e := range starts {
		n := len(c.epochs)
		if n == 0 || e.Epoch == c.epochs[0].Epoch {
			c.epochUnverified = false
		}
		if n == 0 || e.Epoch != c.epochs[n-1].Epoch && e.Offset >= c.epochs[n-1].Offset {
			c.epochs = append(c.epochs, e)
		}
	}
	if extra := len(c.epochs) - maxEpochs; extra > 0 {
		c.epochs, c.epochUnverified = slices.Delete(c.epochs, 0, extra), false
	}
}

func (c *cursor) setFirstEnd(offset int64, stopThere bool) {
	c.firstEnd = offset
	if stopThere {
		c.limit = offset
	}
}

func (c *cursor) atLimit() bool { return c.offset >= c.limit }

// lag compares the offset with the end of the log, which is -1 if it is not known.
func (c *cursor) lag(end int64) flow.Lag {
	switch {
	case end < 0:
		return flow.Unknown
	case min(end, c.limit)-c.offset > fewRecords:
		return flow.Behind
	case c.offset < min(end, c.limit):
		return flow.NearEnd
	}
	return flow.AtEnd
}

// bytesLeft estimates the size of the rest of the log from that of some offsets.
func (c *cursor) bytesLeft(end int64, bytes int, offsets int64) int {
	if !c.lag(end).IsBehind() {
		return 0
	}
	left := float64(min(end, c.limit)-c.offset) * float64(bytes) / float64(offsets)
	return int(min(math.Ceil(left), math.MaxInt32))
}

func (c *cursor) epochBefore(offset int64) int32 {
	for _, e := range slices.Backward(c.epochs) {
		if e.Offset < offset {
			return e.Epoch
		}
	}
	return -1
}

// needsEpochValidation reports whether the leader has changed since the last batch
// was written, and so may lack it.
func (c *cursor) needsEpochValidation(leaderEpoch int32) bool {
	epoch := c.epochBefore(c.offset)
	return epoch >= 0 && max(epoch, c.validatedAt) < leaderEpoch
}

// epochEnd is where the batches that were fetched go on to an epoch after the
// given one. A leader that answers with an older epoch than it was asked about
// never had those batches, however far its own go on.
func (c *cursor) epochEnd(epoch int32) int64 {
	for i, e := range c.epochs {
		if epoch >= 0 && e.Epoch > epoch && (i > 0 || !c.epochUnverified) {
			return e.Offset
		}
	}
	return c.offset
}
