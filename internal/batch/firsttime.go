package batch

import "time"

// FirstTimestamp returns the timestamp in the header of the batch that data starts
// with. It is zero if there is none, and for the formats before Kafka 0.11.
func FirstTimestamp(data []byte) time.Time {
	switch {
	case len(data) < recordsAt || data[magicAt] != magicV2:
		return time.Time{}
	case data[attributesAt+1]&logAppendTimeBit != 0:
		return timestamp(int64At(data, maxTimeAt))
	}
	return timestamp(int64At(data, firstTimeAt))
}
