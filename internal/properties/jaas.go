package properties

import (
	"regexp"
	"strconv"
	"strings"
)

const jaasKey = "sasl.jaas.config"

// The grammar is: module flag name=value ... ;
var (
	jaasHead   = regexp.MustCompile(`(?i)^([\w.$]+)\s+(?:required|requisite|sufficient|optional)\b`)
	jaasOption = regexp.MustCompile(`^([\w.-]+)\s*=\s*("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[^\s"';“”‘’]+)`)
	jaasEscape = regexp.MustCompile(`\\([0-3][0-7]{2}|[0-7]{1,2}|.)`)
	jaasModule = regexp.MustCompile(`(?i)(^|\.)(Plain|Scram)LoginModule$`)
)

// jaas returns the login in a JAAS line.
func (t *table) jaas() (user, password string) {
	const form = `it must have the form: ...PlainLoginModule required username="..." password="..."; ` +
		`with straight quotes, and a \ at the end of each line but the last`
	rest := unquote(t.text(jaasKey))
	head := jaasHead.FindStringSubmatch(rest)
	if head == nil {
		t.fail(jaasKey, form)
		return "", ""
	}
	if !jaasModule.MatchString(head[1]) {
		t.fail(jaasKey, "only PlainLoginModule and ScramLoginModule are supported")
	}
	rest = trim(rest[len(head[0]):])
	for option := jaasOption.FindStringSubmatch(rest); option != nil; option = jaasOption.FindStringSubmatch(rest) {
		value := jaasValue(option[2])
		t.refusePlaceholder(jaasKey, value)
		switch name := strings.ToLower(option[1]); {
		case name == "username":
			user = value
		case name == "password":
			password = value
		case name == "servicename": // for Kerberos alone
		case name == "tokenauth" && strings.EqualFold(value, "false"):
		case name == "tokenauth":
			t.fail(jaasKey, "delegation tokens (tokenauth) are not supported")
		default:
			t.fail(jaasKey, "it has an option other than username and password, which is not supported")
		}
		rest = trim(rest[len(option[0]):])
	}
	if bare(strings.TrimPrefix(rest, ";")) != "" || user == "" || password == "" {
		t.fail(jaasKey, form)
	}
	return user, password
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
