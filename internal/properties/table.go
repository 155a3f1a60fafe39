package properties

import (
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

// aliases maps librdkafka's spellings to Java's.
var aliases = map[string]string{
	"metadata.broker.list":    "bootstrap.servers",
	"sasl.mechanisms":         "sasl.mechanism",
	"fetch.message.max.bytes": "max.partition.fetch.bytes",
	"fetch.wait.max.ms":       "fetch.max.wait.ms",
	"socket.timeout.ms":       "request.timeout.ms",
}

// table hands out values by key. It notes which were asked for, and keeps the
// first error. No error holds a value, as any of them could be a password.
type table struct {
	entries []*entry
	byKey   map[string]*entry // the last of each
	err     error
}

func canonical(key string) string {
	if java, ok := aliases[key]; ok {
		return java
	}
	return key
}

func newTable(entries []*entry) *table {
	t := &table{entries: entries, byKey: map[string]*entry{}}
	for _, e := range entries {
		t.byKey[canonical(e.key)] = e
	}
	return t
}

func (t *table) fail(key, format string, args ...any) {
	if e := t.byKey[key]; e != nil {
		key = fmt.Sprintf("%s (%s)", e.key, e.where)
	}
	if t.err == nil {
		t.err = fmt.Errorf("%s: %w", key, fmt.Errorf(format, args...))
	}
}

func (t *table) has(key string) bool { return t.byKey[key] != nil && t.byKey[key].value != "" }

var placeholder = regexp.MustCompile(`^(\{\{.*\}\}|<[A-Za-z][A-Za-z _:-]*>|\$\{.+\})$`)

func (t *table) refusePlaceholder(key, value string) {
	if placeholder.MatchString(value) {
		t.fail(key, "it still has a placeholder; put the real value in its place")
	}
}

// text returns a value as Java reads it. An empty value counts as unset.
func (t *table) text(key string) string {
	e := t.byKey[key]
	if e == nil {
		return ""
	}
	e.used = true
	t.refusePlaceholder(key, e.value)
	return e.value
}

// literal returns a value as librdkafka reads it: a backslash is no escape.
func (t *table) literal(key string) string {
	if t.text(key) == "" {
		return ""
	}
	return t.byKey[key].raw
}

var trailingComment = regexp.MustCompile(`(^|\s)#.*$`)

// bare drops a comment and quotes from a value that cannot hold either.
func bare(value string) string { return unquote(trim(trailingComment.ReplaceAllString(value, ""))) }

// word returns a value in which letter case means nothing, in lower case.
func (t *table) word(key string) string { return strings.ToLower(bare(t.text(key))) }

// name returns a value that is taken letter for letter. Other clients would keep
// a comment or quotes as part of it, which is seldom what was meant.
func (t *table) name(key string) string {
	value := t.text(key)
	if bare(value) != value {
		t.fail(key, "quotes or a comment would become part of the value; remove them")
	}
	return value
}

func (t *table) list(key string) []string {
	return strings.FieldsFunc(t.word(key), func(r rune) bool { return r == ',' || blank(r) })
}

// number returns 0 for a key that is not set.
func (t *table) number(key string, least int) int {
	word := t.word(key)
	if word == "" {
		return 0
	}
	n, err := strconv.ParseInt(word, 10, 32)
	if err != nil || int(n) < least {
		t.fail(key, "it must be a whole number from %d to %d, in digits alone", least, math.MaxInt32)
	}
	return int(n)
}

// millis returns nil for a key that is not set.
func (t *table) millis(key string, least int) *time.Duration {
	if t.word(key) == "" {
		return nil
	}
	return new(time.Duration(t.number(key, least)) * time.Millisecond)
}

// choice returns nil for a key that is not set.
func choice[T any](t *table, key string, meanings map[string]T) *T {
	word := t.word(key)
	if word == "" {
		return nil
	}
	meaning, ok := meanings[word]
	if !ok {
		t.fail(key, "it must be one of %s", strings.Join(slices.Sorted(maps.Keys(meanings)), ", "))
		return nil
	}
	return &meaning
}

func (t *table) flag(key string) *bool {
	return choice(t, key, map[string]bool{"true": true, "false": false, "1": true, "0": false})
}

var keyShape = regexp.MustCompile(`^([a-z][a-z0-9-]*(\.[a-z0-9-]+)+|acks|retries|debug)$`)

// label names an entry in a message. What does not look like a setting may be a
// piece of a password on a line of its own, so only its place is given.
func (e *entry) label() string {
	if e.value == "" || len(e.key) > 80 || !keyShape.MatchString(e.key) {
		return e.where
	}
	return e.key
}

func (t *table) unused() []string {
	var labels []string
	for _, e := range t.entries {
		last := t.byKey[canonical(e.key)]
		switch {
		case e.used, last != e && (last.value == e.value || !last.used):
		case last != e:
			labels = append(labels, fmt.Sprintf("%s (%s, replaced by %s)", e.key, e.where, last.where))
		default:
			labels = append(labels, e.label())
		}
	}
	return labels
}
