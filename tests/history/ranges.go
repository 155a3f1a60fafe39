package history

import (
	"encoding/base64"
	"encoding/binary"
	"slices"
	"strings"
)

// surelyFit is a number of ranges for which a commit's metadata always has room.
const surelyFit = 500

// inheritance is a tenure's part in the rules on finished ranges.
type inheritance struct {
	ranges bool
	// finishedBefore was done when the tenure began, and mustSkip is the part of it
	// that was certainly committed.
	finishedBefore, mustSkip spans
	// voided says that a leader's answer or a late commit may have cost it the ranges.
	voided bool
	leases int
}

// listedIn returns the finished ranges in a commit's metadata, if they were made for
// its offset. It follows docs/finished-ranges.md, and shares no code with kloop.
func listedIn(e *Event) (listed spans) {
	const baseAt, listAt, checksumSize = 20, 32, 4
	text, found := strings.CutPrefix(e.Metadata, "kloop-ranges:1:")
	b, err := base64.RawURLEncoding.DecodeString(text)
	if !found || err != nil || len(b) < listAt+checksumSize || int64(binary.BigEndian.Uint64(b[baseAt:])) != e.Offset {
		return nil
	}
	at := e.Offset
	for b = b[listAt : len(b)-checksumSize]; len(b) > 0; {
		gap, n := binary.Uvarint(b)
		length, m := binary.Uvarint(b[max(n, 0):])
		if n <= 0 || m <= 0 {
			return nil
		}
		r := span{at + int64(gap), at + int64(gap+length)}
		listed.add(r)
		at, b = r.to, b[n+m:]
	}
	return listed
}

// checkListed checks a commit's ranges against what is done.
func (c *Checker) checkListed(p *partition, e *Event) {
	for _, r := range listedIn(e) {
		if first, found := p.produced.firstOutside(r, p.finished); found {
			c.fail(NothingLost, e, "the commit lists record %d as finished, which is not done", first)
			return
		}
	}
}

// maySkip reports whether a record may be left out because an earlier owner has
// finished it. Only a lease that starts at the committed offset does that.
func (t *tenure) maySkip(offset int64) bool {
	_, finished := t.finishedBefore.first(span{offset, offset + 1})
	return finished && t.leases == 1
}

// mayLackRanges reports whether something has happened that lets a tenure drop its ranges.
func (t *tenure) mayLackRanges() bool {
	return !t.ranges || t.rewound || t.voided || len(t.gaps) > 0
}

// inherit notes, at a change of owner, what the new one may skip and what it must.
func (c *Checker) inherit(p *partition, t *tenure, e *Event) {
	if !t.ranges {
		return
	}
	t.finishedBefore = slices.Clone(p.finished)
	if t.member.impairedSince(e.At) {
		return
	}
	if p.trusted && len(p.holders) == 0 {
		t.mustSkip = slices.Clone(p.listed)
	}
	old := p.last
	if old == nil || !c.endedGracefully(old) || old.mayLackRanges() {
		return
	}
	finished := slices.Clone(old.mustSkip)
	if old.lease != nil && old.lease.era == p.era {
		finished = append(finished, old.lease.done...)
	}
	for _, r := range finished {
		t.mustSkip.add(r)
	}
	if len(t.mustSkip) > surelyFit {
		t.mustSkip = nil
	}
}

// checkNotRedone checks a delivery against the ranges that its tenure has inherited.
func (c *Checker) checkNotRedone(t *tenure, e *Event) {
	if again, found := t.mustSkip.first(e.span()); found && !t.mayLackRanges() {
		c.fail(DoneOnce, e, "record %d was finished when the partition changed hands", again)
	}
}

// epochEnd excuses a member whose leader has not vouched for all that was delivered.
func (c *Checker) epochEnd(e *Event) {
	t := c.member(e.Member).seat(e.Partition).tenure
	if t != nil && e.Offset < c.partition(e.Partition).seen.end() {
		t.voided = true
	}
}
