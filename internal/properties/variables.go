package properties

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// provider is one of Java's config providers. It returns the value of a
// variable, given the text after the provider's name and colon.
type provider func(reference string) (string, error)

var (
	variable = regexp.MustCompile(`\$\{[^}]*\}`)
	// secretKey matches the keys whose values may hold any text, even text like a variable.
	secretKey = regexp.MustCompile(`(password|secret|\.jaas\.config|\.keystore\.key|\.key\.pem)$`)
)

// readProviders sets up the env and file providers that config.providers names.
func (t *table) readProviders() {
	t.providers = map[string]provider{}
	for _, name := range t.list("config.providers") {
		prefix := normalKey("config.providers." + name + ".")
		switch cmp.Or(className(t.word(prefix+"class")), name) {
		case "envvarconfigprovider", "env":
			t.providers[name] = t.envProvider(prefix + "param.allowlist.pattern")
		case "fileconfigprovider", "file":
			t.providers[name] = t.fileProvider(prefix + "param.allowed.paths")
		default:
			t.reportUnused(prefix+"class", "")
		}
	}
}

// envProvider resolves ${env:NAME}.
func (t *table) envProvider(allowKey string) provider {
	allowed, err := regexp.Compile("^(?:" + cmp.Or(t.text(allowKey), ".*") + ")$")
	if err != nil {
		t.fail(allowKey, "it is not a regular expression that Go understands")
		return nil
	}
	return func(name string) (string, error) {
		if !allowed.MatchString(name) {
			return "", fmt.Errorf("%s does not allow the environment variable %s", allowKey, name)
		}
		value, ok := os.LookupEnv(name)
		if !ok {
			return "", fmt.Errorf("the environment variable %s is not set", name)
		}
		return value, nil
	}
}

// fileProvider resolves ${file:PATH:KEY}, where PATH is another properties file.
func (t *table) fileProvider(allowKey string) provider {
	allowed := strings.FieldsFunc(t.text(allowKey), func(r rune) bool { return r == ',' })
	return func(reference string) (string, error) {
		path, key, ok := strings.Cut(reference, ":")
		if !ok {
			return "", errors.New("a variable from a file must have the form ${file:PATH:KEY}")
		}
		path = filepath.Clean(path)
		contains := func(dir string) bool {
			relative, err := filepath.Rel(trim(dir), path)
			return err == nil && filepath.IsLocal(relative)
		}
		if len(allowed) > 0 && !slices.ContainsFunc(allowed, contains) {
			return "", fmt.Errorf("%s does not allow the file that it names", allowKey)
		}
		return valueInFile(path, key)
	}
}

func valueInFile(path, key string) (string, error) {
	data, err := readFile(path)
	if err != nil {
		return "", unreadable(err)
	}
	entries, err := parse(bytes.NewReader(data))
	if err != nil {
		return "", unreadable(err)
	}
	for _, e := range slices.Backward(entries) {
		if e.spelling == key {
			return e.value, nil
		}
	}
	return "", fmt.Errorf("the file that it names has no key %q", key)
}

// resolveEntry replaces the variables in an entry. One that no provider takes is
// an error, since a group id with such text in it would start a new group. Inside
// a secret it stays as it is, unless it is the whole secret.
func (t *table) resolveEntry(key string, e *entry) {
	const cure = "put the value in its place, or use ${env:NAME} or ${file:PATH:KEY} with config.providers=env,file"
	secret := secretKey.MatchString(key)
	if !secret && !variable.MatchString(bare(e.value)) {
		return // it is only in a comment
	}
	resolve := func(text string) string {
		name, reference, _ := strings.Cut(text[len("${"):len(text)-len("}")], ":")
		lookUp := t.providers[strings.ToLower(name)]
		switch {
		case lookUp != nil:
			value, err := lookUp(reference)
			if err != nil {
				t.fail(key, "%w", err)
			}
			return trim(value)
		case !secret:
			t.fail(key, "it has a variable, or a placeholder, that no provider resolves; "+cure)
		case text == e.value:
			t.fail(key, "it is only a placeholder; "+cure)
		}
		return text
	}
	// Only Java has variables, so a value in which one was resolved is read as Java reads it.
	if resolved := variable.ReplaceAllStringFunc(e.value, resolve); resolved != e.value {
		e.value, e.raw = resolved, resolved
	}
}
