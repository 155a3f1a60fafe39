// Package docs_test keeps the README and the manual true to the code.
package docs_test

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var repo = os.DirFS("../..")

// files returns the text of every file with an extension, by path.
func files(t *testing.T, ext string) map[string]string {
	all := map[string]string{}
	require.NoError(t, fs.WalkDir(repo, ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && (entry.Name() == ".git" || entry.Name() == "testdata") {
			return fs.SkipDir
		}
		if err == nil && path.Ext(name) == ext {
			var text []byte
			text, err = fs.ReadFile(repo, name)
			all[name] = string(text)
		}
		return err
	}))
	require.NotEmpty(t, all)
	return all
}

func squeeze(text string) string { return strings.Join(strings.Fields(text), " ") }

// A snippet is an excerpt of a Go file, so it is compiled whenever that file is.
func TestEverySnippetIsCompiled(t *testing.T) {
	var sources []string
	for _, text := range files(t, ".go") {
		sources = append(sources, squeeze(text))
	}
	count := 0
	for name, text := range files(t, ".md") {
		for _, match := range regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(text, -1) {
			count++
			snippet := squeeze(match[1])
			found := slices.ContainsFunc(sources, func(source string) bool { return strings.Contains(source, snippet) })
			assert.True(t, found, "%s has a snippet that is in no Go file:\n%s", name, match[1])
		}
	}
	require.Positive(t, count)
}

// anchors returns the anchors of a page's headings, as GitHub makes them.
func anchors(page string) (all []string) {
	punctuation := regexp.MustCompile(`[^\w -]`)
	for _, heading := range regexp.MustCompile(`(?m)^#+ (.*)$`).FindAllStringSubmatch(page, -1) {
		words := punctuation.ReplaceAllString(strings.ToLower(heading[1]), "")
		all = append(all, strings.ReplaceAll(words, " ", "-"))
	}
	return all
}

func TestEveryLinkLeadsToAFileAndAHeading(t *testing.T) {
	link := regexp.MustCompile(`\]\(([\w./-]*)(?:#([\w-]+))?\)`)
	pages := files(t, ".md")
	for name, text := range pages {
		for _, match := range link.FindAllStringSubmatch(text, -1) {
			target, anchor := name, match[2]
			if match[1] != "" {
				target = path.Join(path.Dir(name), match[1])
			}
			_, err := fs.Stat(repo, target)
			assert.NoError(t, err, "a link in %s", name)
			if anchor != "" {
				assert.Contains(t, anchors(pages[target]), anchor, "a link from %s to %s", name, target)
			}
		}
	}
}

func TestTheManualCoversEveryOptionErrorAndGate(t *testing.T) {
	pages := files(t, ".md")
	for page, pattern := range map[string]string{
		"docs/configuration.md": `(?m)^func (With\w+)\(`,
		"docs/operations.md":    `(?m)^\t(Err\w+|Gate[A-Z]\w+|State[A-Z]\w+) .*=`,
	} {
		count := 0
		for name, text := range files(t, ".go") {
			if path.Dir(name) != "." || strings.HasSuffix(name, "_test.go") {
				continue
			}
			for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
				count++
				assert.True(t, strings.Contains(pages[page], "`"+match[1]), "%s does not mention %s", page, match[1])
			}
		}
		require.Positive(t, count)
	}
}
