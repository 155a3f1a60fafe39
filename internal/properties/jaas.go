package properties

import (
	"cmp"
	"regexp"
	"strconv"
	"strings"
)

const jaasKey = "sasl.jaas.config"

// The grammar is: module flag name=value ... ;
// jaasGap is what may stand between its words: spaces and Java's comments.
const jaasGap = `(?:[\s\p{Z}\p{Cf}]|/\*(?:[^*]|\*+[^*/])*\*+/|//.*(?:\n|$))*`

var (
	jaasHead   = regexp.MustCompile(`(?i)^` + jaasGap + `([\w.$]+)` + jaasGap + `\b(?:required|requisite|sufficient|optional)\b`)
	jaasOption = regexp.MustCompile(`^` + jaasGap + `([\w.-]+)` + jaasGap + `=\s*("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[^\s"';“”‘’]+)`)
	jaasEnd    = regexp.MustCompile(`^` + jaasGap + `;?` + jaasGap + `(?:#.*)?$`)
	jaasEscape = regexp.MustCompile(`\\([0-3][0-7]{2}|[0-7]{1,2}|.)`)
)

const jaasForm = `it must have the form: ...PlainLoginModule required username="..." password="..."; ` +
	`with straight quotes, and a \ at the end of each line but the last`

// jaas returns the login module of the JAAS line, without its package, and the
// module's options as a table. The caller must pass that table's error on.
func (t *table) jaas() (module string, options *table) {
	if !t.has(jaasKey) {
		return "", newTable(nil)
	}
	rest := unquote(t.text(jaasKey))
	head := jaasHead.FindStringSubmatch(rest)
	if head == nil {
		t.fail(jaasKey, jaasForm)
		return "", newTable(nil)
	}
	rest = rest[len(head[0]):]
	where := "in " + jaasKey + ", " + t.byKey[jaasKey].where
	var entries []*entry
	for option := jaasOption.FindStringSubmatch(rest); option != nil; option = jaasOption.FindStringSubmatch(rest) {
		name, value := option[1], jaasValue(option[2])
		entries = append(entries, &entry{spelling: name, key: strings.ToLower(name), value: value, raw: value, where: where})
		rest = rest[len(option[0]):]
	}
	if !jaasEnd.MatchString(rest) {
		t.fail(jaasKey, jaasForm)
	}
	return className(head[1]), newTable(entries)
}

// jaasPassword returns the user and password of the JAAS line.
func (t *table) jaasPassword() (user, password string) {
	module, options := t.jaas()
	if module != "plainloginmodule" && module != "scramloginmodule" {
		t.fail(jaasKey, "its module must be PlainLoginModule or ScramLoginModule, to match sasl.mechanism")
	}
	for _, option := range options.entries {
		switch option.key {
		case "username", "password":
		case "servicename": // only Kerberos uses it
		case "tokenauth":
			if !strings.EqualFold(option.value, "false") {
				t.fail(jaasKey, "delegation tokens (tokenauth) are not supported")
			}
		default:
			t.fail(jaasKey, "it has an option other than username and password, which is not supported")
		}
	}
	user, password = options.text("username"), options.text("password")
	t.err = cmp.Or(t.err, options.err)
	if user == "" || password == "" {
		t.fail(jaasKey, jaasForm)
	}
	return user, password
}

// className returns a Java class's name in lower case, without its package.
func className(class string) string {
	return strings.ToLower(class[strings.LastIndexByte(class, '.')+1:])
}

// jaasValue undoes quoting as java.io.StreamTokenizer does.
func jaasValue(token string) string {
	if token[0] != '"' && token[0] != '\'' {
		return token
	}
	return jaasEscape.ReplaceAllStringFunc(token[1:len(token)-1], func(escape string) string {
		if n, err := strconv.ParseUint(escape[1:], 8, 8); err == nil {
			return string(rune(n))
		}
		if i := strings.Index("abfnrtv", escape[1:]); i >= 0 {
			return "\a\b\f\n\r\t\v"[i : i+1]
		}
		return escape[1:]
	})
}
