package cluster

import (
	"errors"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
)

// errNotYet asks retry for another attempt.
var errNotYet = errors.New("not yet")

// retry repeats attempt while it returns errNotYet or a broker error that time
// can cure. Any other error, or the end of the context, fails the test.
func (c *Cluster) retry(what string, attempt func() error) {
	c.t.Helper()
	for pause := 5 * time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		err := attempt()
		if err == nil {
			return
		}
		if !errors.Is(err, errNotYet) && !kerr.IsRetriable(err) {
			c.t.Fatalf("cluster: %s: %v", what, err)
		}
		select {
		case <-time.After(pause):
		case <-c.ctx.Done():
			c.t.Fatalf("cluster: %s: gave up after %v: %v", what, c.cfg.patience, err)
		}
	}
}
