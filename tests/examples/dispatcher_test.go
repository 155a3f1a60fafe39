package examples_test

import (
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestDispatcherDeliversPastADeadEndpointWithNothingInstalled(t *testing.T) {
	t.Parallel()
	cmd := exec.CommandContext(t.Context(), build(t, "dispatcher"))
	cmd.Stderr = t.Output()
	out, err := cmd.Output()
	require.NoError(t, err)
	require.Equal(t, `delivered: 500
dead letter: gone, attempt 1: 410 Gone
dead letter: down, attempt 5: 503 Service Unavailable
`, string(out))
}
