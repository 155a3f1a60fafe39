package offsets

import (
	"errors"
	"slices"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/ranges"
)

// WithoutRanges returns a checkpoint as the application may see it.
func WithoutRanges(point kafka.Checkpoint) kafka.Checkpoint {
	if ranges.HasPrefix(point.Metadata) {
		point.Metadata = ""
	}
	return point
}

// refusedForRanges reports whether an item may succeed once the finished ranges are
// left out. The second error means that the request as a whole is larger than a batch
// of the offsets topic may be, so it also hits partitions that have no ranges.
func (c *Commit) refusedForRanges(it item, err error) bool {
	if errors.Is(err, sarama.ErrOffsetMetadataTooLarge) {
		return it.hasRanges()
	}
	return errors.Is(err, sarama.ErrInvalidCommitOffsetSize) && slices.ContainsFunc(c.items, item.hasRanges)
}

func (it item) hasRanges() bool { return ranges.HasPrefix(it.point.Metadata) }

// dropRanges has the item's offset sent again without ranges. The broker does not say
// what its limit is, so later commits try half the length.
func (it item) dropRanges() {
	e := it.entry
	if it.hasRanges() {
		e.RangesLimit = min(e.RangesLimit, len(it.point.Metadata)/2)
	}
	e.want, e.Done = WithoutRanges(e.want), WithoutRanges(e.Done)
}
