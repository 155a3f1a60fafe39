package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/kloop/kloop"
)

// encoder appends a record, or a part of one, to out.
type encoder func(out []byte, rec *kloop.Record) []byte

// style is how a format writes the bytes of a record.
type style struct {
	escape bool // for a terminal
	nulls  bool // write NULL for a null or empty key or value, as kcat does
}

// formatEncoder compiles a format string in kcat's notation.
func (s style) formatEncoder(format string) (encoder, error) {
	if format == "" {
		return nil, errors.New("the format is empty")
	}
	var parts []encoder
	for format != "" {
		text, rest, err := cutLiteral(format)
		if err != nil {
			return nil, err
		}
		if len(text) > 0 {
			parts = append(parts, func(out []byte, _ *kloop.Record) []byte { return append(out, text...) })
		}
		if rest == "" {
			break
		}
		verb, size := utf8.DecodeRuneInString(rest[1:])
		field := s.field(verb)
		if field == nil {
			return nil, fmt.Errorf("the format has %q, which is not one of %s", rest[:1+size], "%s %S %R %k %K %h %t %p %o %T %%")
		}
		parts, format = append(parts, field), rest[1+size:]
	}
	return func(out []byte, rec *kloop.Record) []byte {
		for _, part := range parts {
			out = part(out, rec)
		}
		return out
	}, nil
}

// cutLiteral decodes format up to its first %.
func cutLiteral(format string) (text []byte, rest string, err error) {
	const letters, meanings = `nrt\`, "\n\r\t\\"
	for format != "" && format[0] != '%' {
		b, size := format[0], 1
		if b == '\\' && len(format) > 1 {
			if i := strings.IndexByte(letters, format[1]); i >= 0 {
				b, size = meanings[i], 2
			} else if format[1] == 'x' {
				n, err := strconv.ParseUint(format[2:min(4, len(format))], 16, 8)
				if err != nil || len(format) < 4 {
					return nil, "", errors.New(`in a format or delimiter, \x takes two hexadecimal digits`)
				}
				b, size = byte(n), 4
			} else {
				r, _ := utf8.DecodeRuneInString(format[1:])
				return nil, "", fmt.Errorf(`a format or delimiter has \%c, which is not one of \n \r \t \\ \xNN`, r)
			}
		}
		text, format = append(text, b), format[size:]
	}
	return text, format, nil
}

// field returns the encoder for a verb such as %s, or nil if there is none.
func (s style) field(verb rune) encoder {
	number := func(get func(*kloop.Record) int64) encoder {
		return func(out []byte, rec *kloop.Record) []byte { return strconv.AppendInt(out, get(rec), 10) }
	}
	switch verb {
	case 's':
		return func(out []byte, rec *kloop.Record) []byte { return s.appendNullable(out, rec.Value) }
	case 'k':
		return func(out []byte, rec *kloop.Record) []byte { return s.appendNullable(out, rec.Key) }
	case 'S':
		return number(func(rec *kloop.Record) int64 { return length(rec.Value) })
	case 'K':
		return number(func(rec *kloop.Record) int64 { return length(rec.Key) })
	case 'R':
		return func(out []byte, rec *kloop.Record) []byte {
			return s.appendData(out, binary.BigEndian.AppendUint32(nil, uint32(length(rec.Value))))
		}
	case 'h':
		return s.appendHeaders
	case 't':
		return func(out []byte, rec *kloop.Record) []byte { return append(out, rec.Topic...) }
	case 'p':
		return number(func(rec *kloop.Record) int64 { return int64(rec.Partition) })
	case 'o':
		return number(func(rec *kloop.Record) int64 { return rec.Offset })
	case 'T':
		return number(millis)
	case '%':
		return func(out []byte, _ *kloop.Record) []byte { return append(out, '%') }
	}
	return nil
}

func length(data []byte) int64 {
	if data == nil {
		return -1
	}
	return int64(len(data))
}

func millis(rec *kloop.Record) int64 {
	if rec.Timestamp.IsZero() {
		return -1
	}
	return rec.Timestamp.UnixMilli()
}

func (s style) appendHeaders(out []byte, rec *kloop.Record) []byte {
	for i, h := range rec.Headers {
		if i > 0 {
			out = append(out, ',')
		}
		out = s.appendData(append(s.appendData(out, []byte(h.Key)), '='), h.Value)
		if h.Value == nil { // as in kcat, with or without -Z
			out = append(out, "NULL"...)
		}
	}
	return out
}

func (s style) appendNullable(out, data []byte) []byte {
	if len(data) == 0 && s.nulls {
		return append(out, "NULL"...)
	}
	return s.appendData(out, data)
}

func (s style) appendData(out, data []byte) []byte {
	if s.escape {
		return appendEscaped(out, data)
	}
	return append(out, data...)
}

// isTerminalControl reports whether a terminal may act on r rather than show it.
func isTerminalControl(r rune) bool {
	return unicode.IsControl(r) || unicode.In(r, unicode.Bidi_Control, unicode.Zl, unicode.Zp)
}

// appendEscaped appends data with Go's escapes for control characters and for
// bytes that are not UTF-8.
func appendEscaped(out, data []byte) []byte {
	for len(data) > 0 {
		r, size := utf8.DecodeRune(data)
		switch {
		case r == utf8.RuneError && size == 1:
			out = fmt.Appendf(out, `\x%02x`, data[0])
		case isTerminalControl(r):
			out = append(out, strings.Trim(strconv.QuoteRuneToASCII(r), "'")...)
		default:
			out = append(out, data[:size]...)
		}
		data = data[size:]
	}
	return out
}
