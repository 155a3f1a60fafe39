package main

import (
	"database/sql"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop/klooptest"
)

// TestMain turns the test binary into the program when a test starts it again.
func TestMain(m *testing.M) {
	if os.Getenv("SQLSINK_MAIN") != "" {
		main()
		return
	}
	m.Run()
}

func command(t *testing.T, brokers string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), os.Args[0], args...)
	cmd.Env = append(os.Environ(), "SQLSINK_MAIN=1", "KAFKA_BROKERS="+brokers, "GORACE=atexit_sleep_ms=0")
	cmd.Stderr = t.Output()
	return cmd
}

func TestTheDemoCountsEachOrderOnceThroughACrash(t *testing.T) {
	out, err := command(t, "").Output()
	require.NoError(t, err)
	require.Contains(t, string(out), "after 2000 orders:\nmilk 500\ntea 1500\n")
}

func TestASignalEndsItCleanly(t *testing.T) {
	cluster := klooptest.NewCluster(t, klooptest.WithLoopback())
	cluster.CreateTopic("orders", 1)
	cluster.Produce("orders", 0, "tea", "tea")
	file := filepath.Join(t.TempDir(), "orders.db")
	cmd := command(t, cluster.Brokers()[0], "-db", file)
	require.NoError(t, cmd.Start())
	cluster.AwaitCommitted("sqlsink", "orders", 0, 2)
	require.NoError(t, cmd.Process.Signal(syscall.SIGTERM))
	require.NoError(t, cmd.Wait())

	db, err := sql.Open("sqlite", file)
	require.NoError(t, err)
	defer db.Close()
	var orders int
	require.NoError(t, db.QueryRow(`SELECT orders FROM totals WHERE item = 'tea'`).Scan(&orders))
	require.Equal(t, 2, orders)
}
