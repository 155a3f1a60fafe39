package batch

// The layout of a message in formats v0 and v1.
const (
	messageAttributesAt = 17
	messageTimeAt       = 18 // v1 only; the key starts here in v0
	messageKeyAtV1      = 26
	minMessageV0        = 26
)

// message is a message in format v0 or v1: one record, or a wrapper whose
// value is more messages, compressed.
type message struct {
	size           int
	offset, millis int64
	magic          byte
	attributes     byte
	key, value     []byte
}

// read parses the message that b starts with, and reports whether it is whole
// and well formed.
func (m *message) read(b []byte) bool {
	if len(b) < minMessageV0 {
		return false
	}
	length := int(int32At(b, lengthAt))
	if length < minMessageV0-prefixSize || length > len(b)-prefixSize {
		return false
	}
	m.size, m.offset, m.millis = prefixSize+length, int64At(b, 0), noTimestamp
	m.magic, m.attributes = b[magicAt], b[messageAttributesAt]
	rest := b[messageTimeAt:m.size]
	if m.magic == magicV1 {
		m.millis, rest = int64At(b, messageTimeAt), b[messageKeyAtV1:m.size]
	}
	var keyOK, valueOK bool
	m.key, rest, keyOK = nullableBytes(rest)
	m.value, rest, valueOK = nullableBytes(rest)
	return keyOK && valueOK && len(rest) == 0
}

func nullableBytes(b []byte) (field, rest []byte, ok bool) {
	if len(b) < 4 {
		return nil, nil, false
	}
	n, b := int(int32At(b, 0)), b[4:]
	if n < 0 || n > len(b) {
		return nil, b, n == -1
	}
	return b[:n:n], b[n:], true
}

// openMessage opens an old message as a batch.
func (d *Decoder) openMessage(s *Scratch, b []byte) error {
	var m message
	if !m.read(b) {
		return corruptf(d.base, "the lengths in its v%d message do not add up", b[magicAt])
	}
	d.millis, d.appendTime = m.millis, m.attributes&logAppendTimeBit != 0
	c := codec(m.attributes & codecMask)
	if c == codecNone {
		d.records, d.left, d.base = b, 1, 0
		return nil
	}
	if err := d.inflate(s, c, m.magic, m.value); err != nil {
		return err
	}
	return d.unwrap(&m)
}

// unwrap checks all the messages inside a wrapper before any is read, since in
// v1 their offsets are relative and only the last one anchors them.
func (d *Decoder) unwrap(wrapper *message) error {
	var m message
	first, last, count := int64(0), int64(-1), int32(0)
	for b := d.records; len(b) > 0; b = b[m.size:] {
		switch {
		case !m.read(b):
			return corruptf(wrapper.offset, "inner message %d is malformed", count)
		case m.magic != wrapper.magic || codec(m.attributes&codecMask) != codecNone:
			return corruptf(wrapper.offset, "inner message %d is compressed or of another format", count)
		case m.offset <= last:
			return corruptf(wrapper.offset, "inner offset %d follows %d", m.offset, last)
		}
		if err := checkCRC(b[:m.size], wrapper.offset); err != nil {
			return err
		}
		if count == 0 {
			first = m.offset
		}
		last = m.offset
		count++
	}
	if count == 0 {
		return corruptf(wrapper.offset, "its compressed message is empty")
	}
	d.base = 0
	if wrapper.magic == magicV1 {
		d.base = wrapper.offset - last
	}
	if last > wrapper.offset || d.base+first < d.floor {
		return corruptf(wrapper.offset, "its inner offsets %d to %d are out of range", first, last)
	}
	d.left = count
	return nil
}

// nextMessage is Next for old formats.
func (d *Decoder) nextMessage(r *Record) bool {
	var m message
	for d.left > 0 && m.read(d.records[d.pos:]) {
		d.pos += m.size
		d.left--
		offset := d.base + m.offset
		if offset < d.from {
			continue
		}
		if d.appendTime {
			m.millis = d.millis
		}
		r.Offset, r.LeaderEpoch, r.Timestamp = offset, noEpoch, timestamp(m.millis)
		r.Key, r.Value, r.Headers = m.key, m.value, nil
		return true
	}
	d.finish()
	return false
}
