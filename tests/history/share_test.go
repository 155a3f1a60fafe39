package history

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestEachShareRuleCanBeBroken(t *testing.T) {
	r, now := ShareRecord{Offset: 7}, time.Now()
	accept := func(c *ShareChecker) {
		c.Finished(now, "a", r, AckAccept)
		c.Sent(now, "a", r, AckAccept)
	}
	for name, test := range map[string]struct {
		then func(*ShareChecker)
		want string
	}{
		"accepted":     {accept, ""},
		"at its limit": {func(c *ShareChecker) { c.Delivered("a", r, "v", 5) }, ""},
		"dropped":      {func(*ShareChecker) {}, "dropped unfinished"},
		"a gap":        {func(c *ShareChecker) { c.Sent(now, "a", r, AckGap) }, "as a gap"},
		"too early": {func(c *ShareChecker) {
			c.Finished(now.Add(time.Second), "a", r, AckAccept)
			c.Sent(now, "a", r, AckAccept)
		}, "unfinished work"},
		"by another member": {func(c *ShareChecker) { accept(c); c.Sent(now, "b", r, AckAccept) }, "unfinished work"},
		"of another type":   {func(c *ShareChecker) { accept(c); c.Sent(now, "a", r, AckReject) }, "unfinished work"},
		"again":             {func(c *ShareChecker) { accept(c); c.Confirmed(r, 1); c.Delivered("b", r, "v", 2) }, "was confirmed"},
		"on a lost lock":    {func(c *ShareChecker) { accept(c); c.Confirmed(r, 3); c.Delivered("b", r, "v", 2) }, ""},
		"past the limit":    {func(c *ShareChecker) { accept(c); c.Delivered("b", r, "v", 6) }, "count of 6"},
		"altered":           {func(c *ShareChecker) { accept(c); c.Delivered("b", r, "w", 2) }, "not produced"},
	} {
		c := &ShareChecker{Limit: 5}
		c.Produced(r, "v")
		c.Delivered("a", r, "v", 1)
		test.then(c)
		_, violations := c.Finish(false)
		require.Equal(t, test.want == "", len(violations) == 0, "%s: %v", name, violations)
		require.Contains(t, strings.Join(violations, "\n"), test.want, name)
	}
}
