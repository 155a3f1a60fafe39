package properties

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"regexp"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	javaprops "github.com/magiconair/properties"
	"golang.org/x/text/encoding/charmap"
	"golang.org/x/text/encoding/unicode/utf32"
	"golang.org/x/text/transform"

	textunicode "golang.org/x/text/encoding/unicode"
)

// maxFile bounds a properties file, and each file that it names.
const maxFile = 4 << 20

// entry is one key and its value.
type entry struct {
	spelling string // the key as it was written
	key      string // the same in lower case, with dots for underscores
	value    string // as Java reads it
	raw      string // with its backslashes, as librdkafka reads it
	where    string // such as "line 3"
	used     bool
}

// parse reads a properties file and returns its entries, in order.
func parse(r io.Reader) ([]*entry, error) {
	data, err := readBounded(r)
	if err != nil {
		return nil, err
	}
	text, err := decode(data)
	if err != nil {
		return nil, err
	}
	return split(text)
}

func readBounded(r io.Reader) ([]byte, error) {
	data, err := io.ReadAll(io.LimitReader(r, maxFile+1))
	if len(data) > maxFile {
		return nil, fmt.Errorf("the file is larger than %d MiB", maxFile>>20)
	}
	return data, err
}

func readFile(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return readBounded(file)
}

// unreadable words a failure to read a file. It leaves out the path, because no
// error may show a setting's value.
func unreadable(err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	return fmt.Errorf("cannot read the file that it names: %w", err)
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

// blank reports whether r is a space or an invisible character, such as a
// byte-order mark, that editors and web pages leave in text.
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
			line = ""
			if i+1 < len(lines) {
				i++
				line = trim(lines[i])
			}
		}
		joined.WriteString(line)
		line = trim(joined.String())
		if line == "" {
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

// continued reports whether a line ends in a backslash that is not itself escaped.
func continued(line string) bool { return (len(line)-len(strings.TrimRight(line, `\`)))%2 == 1 }

// anyEscape matches a UTF-16 surrogate pair, or else one escape.
var anyEscape = regexp.MustCompile(`\\(?:u[dD][89abAB][[:xdigit:]]{2}\\u[dD][c-fC-F][[:xdigit:]]{2}|u[[:xdigit:]]{4}|.)`)

// fixEscape rewrites the two escapes that the library would get wrong: a \u with
// no digits, as in C:\users, and a character that takes a surrogate pair.
func fixEscape(escape string) string {
	switch {
	case escape == `\u`:
		return `\\u`
	case len(escape) == len(`\uD83D\uDE00`):
		high, _ := strconv.ParseUint(escape[2:6], 16, 16)
		low, _ := strconv.ParseUint(escape[8:], 16, 16)
		return string(utf16.DecodeRune(rune(high), rune(low)))
	}
	return escape
}

func parseLine(line string) (*entry, error) {
	if line[0] == '=' || line[0] == ':' {
		return nil, errors.New("there is a value but no key")
	}
	key, value, err := load(anyEscape.ReplaceAllStringFunc(line, fixEscape))
	if err != nil {
		return nil, err
	}
	_, raw, err := load(strings.ReplaceAll(line, `\`, `\\`))
	return &entry{spelling: key, key: normalKey(key), value: trim(value), raw: trim(raw)}, err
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
		rest, opens := strings.CutPrefix(s, pair[0])
		inner, closes := strings.CutSuffix(rest, pair[1])
		if opens && closes {
			return trim(inner)
		}
	}
	return s
}
