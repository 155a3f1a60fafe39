package properties

import (
	"cmp"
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

	"sasl.oauthbearer.client.id":     clientIDKey,
	"sasl.oauthbearer.client.secret": clientSecretKey,
}

// These keys exist in only one of the two clients, so they tell whose file it is.
var (
	librdkafkaKey = regexp.MustCompile(`^(metadata\.broker\.list|sasl\.(mechanisms|username|password|oauthbearer\.method)|` +
		`ssl\.(ca|certificate|key)\.(location|pem)|socket\.(timeout\.ms|keepalive\.enable|nagle\.disable)|` +
		`fetch\.(message\.max\.bytes|wait\.max\.ms)|enable\.(auto\.offset\.store|partition\.eof|ssl\..+)|` +
		`(queued?|topic\.metadata|api\.version)\..+|message\.(timeout\.ms|max\.bytes)|request\.required\.acks|statistics\.interval\.ms)$`)
	javaKey = regexp.MustCompile(`^(sasl\.jaas\.config|ssl\.truststore\..+|ssl\.keystore\.(type|key)|(key|value)\.(de)?serializer)$`)
)

// table gives out values by key. It remembers which keys were read, and keeps
// the first error. No error holds a value, since any of them could be a password.
type table struct {
	entries    []*entry
	byKey      map[string]*entry // the last entry of each key, by Java's spelling
	librdkafka bool              // the file was written for librdkafka, not for Java
	providers  map[string]provider
	noEffect   map[*entry]string // entries that were read but have no effect, with a remark or ""
	err        error
}

func canonical(key string) string {
	if java, ok := aliases[key]; ok {
		return java
	}
	return key
}

func newTable(entries []*entry) *table {
	t := &table{entries: entries, byKey: map[string]*entry{}, noEffect: map[*entry]string{}}
	for _, e := range entries {
		t.byKey[canonical(e.key)] = e
	}
	hasKey := func(pattern *regexp.Regexp) bool {
		return slices.ContainsFunc(entries, func(e *entry) bool { return pattern.MatchString(e.key) })
	}
	t.librdkafka = hasKey(librdkafkaKey) && !hasKey(javaKey)
	return t
}

// errorf returns an error that names the key and its line.
func (t *table) errorf(key, format string, args ...any) error {
	if e := t.byKey[key]; e != nil {
		key = fmt.Sprintf("%s (%s)", e.key, e.where)
	}
	return fmt.Errorf("%s: %w", key, fmt.Errorf(format, args...))
}

// fail records an error about a key, unless there is an earlier error.
func (t *table) fail(key, format string, args ...any) {
	t.err = cmp.Or(t.err, t.errorf(key, format, args...))
}

// has reports whether a key is set, without counting it as used.
func (t *table) has(key string) bool { return t.byKey[key] != nil && t.byKey[key].value != "" }

// placeholder matches a value that a template left for the user to fill in.
var placeholder = regexp.MustCompile(`^(\{\{.*\}\}|<[A-Za-z][A-Za-z _:-]*>)$`)

// text returns a value as Java reads it, with its variables resolved. An empty
// value counts as unset.
func (t *table) text(key string) string {
	e := t.byKey[key]
	if e == nil {
		return ""
	}
	if e.used {
		return e.value
	}
	e.used = true
	if placeholder.MatchString(e.value) {
		t.fail(key, "it still has a placeholder; put the real value in its place")
	}
	if variable.MatchString(e.value) {
		t.resolveEntry(key, e)
	}
	return e.value
}

// password returns a secret whose key both clients have, as the file's own client reads it.
func (t *table) password(key string) string {
	if t.librdkafka {
		return t.literal(key)
	}
	return t.text(key)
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

// number returns a whole number, or 0 for a key that is not set.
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

// millis returns a number of milliseconds, or nil for a key that is not set.
func (t *table) millis(key string, least int) *time.Duration {
	if t.word(key) == "" {
		return nil
	}
	return new(time.Duration(t.number(key, least)) * time.Millisecond)
}

// choice returns the meaning of one of a few fixed words, or nil for a key that is not set.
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
	return choice(t, key, map[string]bool{"true": true, "false": false, "t": true, "f": false, "1": true, "0": false})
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

// reportUnused lists a key as unused although it was read. The remark, if there
// is one, says when or how far that holds.
func (t *table) reportUnused(key, remark string) {
	if t.has(key) {
		t.noEffect[t.byKey[key]] = remark
	}
}

// unused names the entries that had no effect, in the file's order.
func (t *table) unused() []string {
	var labels []string
	for _, e := range t.entries {
		last := t.byKey[canonical(e.key)]
		remark, noEffect := t.noEffect[e]
		switch {
		case remark != "":
			labels = append(labels, fmt.Sprintf("%s (%s)", e.key, remark))
		case noEffect:
			labels = append(labels, e.key)
		case e.used:
		case last != e && (last.value == e.value || !last.used): // the last entry speaks for both
		case last != e:
			labels = append(labels, fmt.Sprintf("%s (%s, replaced by %s)", e.key, e.where, last.where))
		default:
			labels = append(labels, e.label())
		}
	}
	return labels
}
