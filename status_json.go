package kloop

import (
	"bytes"
	"encoding"
	"fmt"
	"strconv"
)

// Status has no MarshalJSON, because a struct that embeds it would inherit the
// method and lose its own fields. Its values encode themselves instead.

// MarshalText returns the protocol's name.
func (p Protocol) MarshalText() ([]byte, error) { return []byte(p.String()), nil }

// UnmarshalText accepts a protocol's name or its number.
func (p *Protocol) UnmarshalText(text []byte) error {
	for known := ProtocolAuto; known <= ProtocolClassic; known++ {
		if string(text) == known.String() || string(text) == strconv.Itoa(int(known)) {
			*p = known
			return nil
		}
	}
	return fmt.Errorf("kloop: unknown protocol %q; use auto, consumer or classic", text)
}

// UnmarshalJSON accepts a protocol's name or its number.
func (p *Protocol) UnmarshalJSON(data []byte) error {
	if string(data) == "null" {
		return nil
	}
	return p.UnmarshalText(bytes.Trim(data, `"`))
}

// MarshalText returns the message.
func (e *PartitionError) MarshalText() ([]byte, error) { return []byte(e.Error()), nil }

// MarshalText returns the message.
func (e *TopicError) MarshalText() ([]byte, error) { return []byte(e.Error()), nil }

// MarshalText returns the message.
func (e *BrokerError) MarshalText() ([]byte, error) { return []byte(e.Error()), nil }

// statusError exports an error for a field of Status, so that JSON shows its message.
func statusError(err error) error {
	err = export(err)
	if _, ok := err.(encoding.TextMarshaler); ok || err == nil {
		return err
	}
	return textError{err}
}

type textError struct{ error }

func (e textError) Unwrap() error                { return e.error }
func (e textError) MarshalText() ([]byte, error) { return []byte(e.Error()), nil }
