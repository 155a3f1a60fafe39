package main

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"unicode/utf8"

	"github.com/kloop/kloop"
)

// envelope has kcat's field names. An encoding is "base64" or absent.
type envelope struct {
	Topic           string    `json:"topic"`
	Partition       int32     `json:"partition"`
	Offset          int64     `json:"offset"`
	Timestamp       int64     `json:"ts"`
	Headers         []*string `json:"headers,omitempty"` // name, value, name, value, ...
	HeadersEncoding string    `json:"headers_encoding,omitempty"`
	Key             *string   `json:"key"`
	KeyEncoding     string    `json:"key_encoding,omitempty"`
	Payload         *string   `json:"payload"`
	PayloadEncoding string    `json:"payload_encoding,omitempty"`
}

// jsonEncoder writes a record as one line of JSON.
func jsonEncoder(terminal bool) encoder {
	return func(out []byte, rec *kloop.Record) []byte { return appendJSON(out, newEnvelope(rec), terminal) }
}

// appendJSON appends a value as one line of JSON.
func appendJSON[T *envelope | *lagReport | group](out []byte, value T, terminal bool) []byte {
	buffer := bytes.NewBuffer(out)
	enc := json.NewEncoder(buffer)
	enc.SetEscapeHTML(false)
	_ = enc.Encode(value) // these types always encode, and writing to memory cannot fail
	if !terminal {
		return buffer.Bytes()
	}
	// JSON itself escapes only the control characters below U+0020.
	line := string(buffer.Bytes()[len(out):])
	for _, r := range line {
		if r != '\n' && isTerminalControl(r) {
			out = fmt.Appendf(out, `\u%04x`, r)
		} else {
			out = utf8.AppendRune(out, r)
		}
	}
	return out
}

func newEnvelope(rec *kloop.Record) *envelope {
	e := &envelope{Topic: rec.Topic, Partition: rec.Partition, Offset: rec.Offset, Timestamp: millis(rec)}
	e.KeyEncoding, e.PayloadEncoding = encodingFor(rec.Key), encodingFor(rec.Value)
	e.Key, e.Payload = jsonText(rec.Key, e.KeyEncoding), jsonText(rec.Value, e.PayloadEncoding)
	var headers [][]byte
	for _, h := range rec.Headers {
		headers = append(headers, []byte(h.Key), h.Value)
	}
	e.HeadersEncoding = encodingFor(headers...)
	for _, data := range headers {
		e.Headers = append(e.Headers, jsonText(data, e.HeadersEncoding))
	}
	return e
}

func encodingFor(fields ...[]byte) string {
	for _, data := range fields {
		if !utf8.Valid(data) {
			return "base64"
		}
	}
	return ""
}

func jsonText(data []byte, encoding string) *string {
	switch {
	case data == nil:
		return nil
	case encoding == "":
		return new(string(data))
	default:
		return new(base64.StdEncoding.EncodeToString(data))
	}
}
