// Package group_test checks closing, callbacks, commits and group membership
// through the public API.
package group_test

import (
	"flag"
	"testing"

	"go.uber.org/goleak"

	"github.com/kloop/kloop/tests/cluster"
)

func TestMain(m *testing.M) {
	if cluster.IsReal() {
		// In real time these tests mostly wait. A -parallel argument still wins.
		if err := flag.Set("test.parallel", "12"); err != nil {
			panic(err)
		}
	}
	goleak.VerifyTestMain(m)
}
