package kloop

import (
	"encoding/base64"
	"fmt"
	"strconv"
	"strings"

	"github.com/kloop/kloop/internal/kafka"
)

// bookmarkVersion begins the text form of a Bookmark.
const bookmarkVersion = "v1"

// Bookmark is where to resume a partition, for offsets that are stored outside Kafka.
// Unlike a bare offset, it shows whether the log is still the one that was read.
// Store its fields, or its text.
type Bookmark struct {
	Offset      int64    // the next one to read
	LeaderEpoch int32    // of the record before it; -1 if unknown
	TopicID     [16]byte // zero if unknown, as before Kafka 2.8
}

// Bookmark returns the place just after r. For a Record that the application made,
// the topic's id is unknown.
func (r Record) Bookmark() Bookmark {
	return Bookmark{Offset: r.Offset + 1, LeaderEpoch: r.LeaderEpoch, TopicID: r.receipt.TopicID()}
}

// AtBookmark resumes at b. If the log has been truncated before b since it was made, or
// the topic has been deleted and made again, OnGap hears of it before any record is read.
func AtBookmark(b Bookmark) Position {
	return Position{kafka.Position{Kind: kafka.AtOffset, Offset: b.Offset, Epoch: max(b.LeaderEpoch, -1), TopicID: b.TopicID}}
}

// String returns the text form, such as "v1:42:3:AQIDBAUGBwgJCgsMDQ4PEA": a version,
// the offset, the leader epoch, and the topic's id as Kafka's tools print it.
func (b Bookmark) String() string {
	return fmt.Sprintf("%s:%d:%d:%s", bookmarkVersion, b.Offset, b.LeaderEpoch, base64.RawURLEncoding.EncodeToString(b.TopicID[:]))
}

// MarshalText returns the text of String.
func (b Bookmark) MarshalText() ([]byte, error) { return []byte(b.String()), nil }

// UnmarshalText reads the text of String, and ignores white space around it. After an
// error b is unchanged.
func (b *Bookmark) UnmarshalText(text []byte) error {
	bad := func(cause string) error { return fmt.Errorf("kloop: bookmark %.80q: %s", text, cause) }
	fields := strings.Split(strings.TrimSpace(string(text)), ":")
	if len(fields) != 4 || fields[0] != bookmarkVersion {
		return bad("the form that this release knows is " + bookmarkVersion + ":offset:leader epoch:topic id")
	}
	offset, err := strconv.ParseInt(fields[1], 10, 64)
	if err != nil {
		return bad("the offset is not a 64-bit number")
	}
	epoch, err := strconv.ParseInt(fields[2], 10, 32)
	if err != nil {
		return bad("the leader epoch is not a 32-bit number")
	}
	id, err := base64.RawURLEncoding.DecodeString(fields[3])
	if err != nil || len(id) != len(b.TopicID) {
		return bad("the topic id is not 22 characters of URL-safe base64")
	}
	*b = Bookmark{Offset: offset, LeaderEpoch: int32(epoch), TopicID: [16]byte(id)}
	return nil
}
