package properties

import (
	"bytes"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"

	javaprops "github.com/magiconair/properties"
	"golang.org/x/text/encoding/charmap"
	"golang.org/x/text/encoding/unicode/utf32"
	"golang.org/x/text/transform"

	textunicode "golang.org/x/text/encoding/unicode"
)

// entry is one key and its value.
type entry struct {
	key   string // in lower case, as it was spelled
	value string
	raw   string // the value with its backslashes, as librdkafka reads it
	where string // such as "line 3"
	used  bool
}

// decode turns a file into UTF-8 with plain line ends.
func decode(data []byte) (string, error) {
	var from transform.Transformer
	switch {
	case bytes.HasPrefix(data, []byte("\xff\xfe\x00\x00")), bytes.HasPrefix(data, []byte("\x00\x00\xfe\xff")):
		from = utf32.UTF32(utf32.BigEndian, utf32.ExpectBOM).NewDecoder()
	case bytes.HasPrefix(data, []byte("\xff\xfe")), bytes.HasPrefix(data, []byte("\xfe\xff")):
		from = textunicode.UTF16(textunicode.BigEndian, textunicode.ExpectBOM).NewDecoder()
	case utf8.Valid(data):
		from = transform.Nop
	default: // Java's own ISO-8859-1, as Windows extends it
		from = charmap.Windows1252.NewDecoder()
	}
	text, _, err := transform.String(from, string(data))
	if err != nil || strings.ContainsRune(text, 0) {
		return "", errors.New("the file is not text; save it as UTF-8")
	}
	return strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(text), nil
}

// blank includes what editors and web pages leave unseen, such as a byte-order mark.
func blank(r rune) bool {
	return unicode.IsSpace(r) || unicode.IsControl(r) || unicode.Is(unicode.Cf, r)
}

func trim(s string) string { return strings.TrimFunc(s, blank) }

// split returns a file's entries. Lines are joined here and parsed one by one,
// since the library gives no line numbers and trips on spaces after a backslash.
func split(text string) ([]*entry, error) {
	var entries []*entry
	lines := strings.Split(text, "\n")
	for i := 0; i < len(lines); i++ {
		where, line := fmt.Sprintf("line %d", i+1), trim(lines[i])
		if line == "" || line[0] == '#' || line[0] == '!' {
			continue
		}
		var joined strings.Builder
		for continued(line) {
			joined.WriteString(line[:len(line)-1])
			if line = ""; i+1 < len(lines) {
				i++
				line = trim(lines[i])
			}
		}
		joined.WriteString(line)
		if line = trim(joined.String()); line == "" {
			continue
		}
		e, err := parseLine(line)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", where, err)
		}
		e.where = where
		entries = append(entries, e)
	}
	return entries, nil
}

func continued(line string) bool { return (len(line)-len(strings.TrimRight(line, `\`)))%2 == 1 }

// anyEscape matches a lone \u too, which is no escape, as in C:\users.
var anyEscape = regexp.MustCompile(`\\(?:u[0-9a-fA-F]{4}|.)`)

func parseLine(line string) (*entry, error) {
	if line[0] == '=' || line[0] == ':' {
		return nil, errors.New("there is a value but no key")
	}
	escaped := anyEscape.ReplaceAllStringFunc(line, func(escape string) string {
		if escape == `\u` {
			return `\\u`
		}
		return escape
	})
	key, value, err := load(escaped)
	if err != nil {
		return nil, err
	}
	_, raw, err := load(strings.ReplaceAll(line, `\`, `\\`))
	return &entry{key: normalKey(key), value: trim(value), raw: trim(raw)}, err
}

func load(line string) (key, value string, err error) {
	loader := javaprops.Loader{Encoding: javaprops.UTF8, DisableExpansion: true}
	parsed, err := loader.LoadBytes([]byte(line))
	if err != nil || parsed.Len() != 1 { // the library's message may quote the value
		return "", "", errors.New("it is not key=value")
	}
	key = parsed.Keys()[0]
	value, _ = parsed.Get(key)
	return key, value, nil
}

func normalKey(key string) string {
	return strings.ToLower(strings.ReplaceAll(unquote(trim(key)), "_", "."))
}

func unquote(s string) string {
	for _, pair := range [][2]string{{`"`, `"`}, {`'`, `'`}, {"“", "”"}, {"‘", "’"}} {
		if inner, ok := strings.CutPrefix(s, pair[0]); ok {
			if inner, ok = strings.CutSuffix(inner, pair[1]); ok {
				return trim(inner)
			}
		}
	}
	return s
}
