package parallel_test

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

const (
	// victimEnv turns the test binary into a member. It holds a victim as JSON.
	victimEnv     = "KLOOP_TEST_VICTIM"
	victimSession = 4 * time.Second
	// neverFinished is the offset that the victim holds until it is killed.
	neverFinished = 100
)

type victim struct {
	Brokers      []string
	Group, Topic string
	Protocol     kloop.Protocol
}

// runVictim prints each record that it has handled, until its input is closed.
func runVictim(spec string) int {
	ctx, cancel := context.WithCancel(context.Background())
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		cancel()
	}()
	var v victim
	err := json.Unmarshal([]byte(spec), &v)
	if err == nil {
		err = v.run(ctx)
	}
	fmt.Fprintln(os.Stderr, "the victim ended:", err)
	return 1
}

func (v victim) run(ctx context.Context) error {
	c, err := kloop.NewConsumer(v.Brokers, kloop.WithGroup(v.Group), kloop.WithProtocol(v.Protocol),
		kloop.WithAutoCommit(10*time.Millisecond), kloop.WithSessionTimeout(victimSession), quickHeartbeats)
	if err != nil {
		return err
	}
	sub, err := c.Subscribe(ctx, []string{v.Topic})
	if err != nil {
		return err
	}
	return sub.Run(ctx, func(ctx context.Context, rec kloop.Record) error {
		if rec.Offset == neverFinished {
			<-ctx.Done()
			return ctx.Err()
		}
		time.Sleep(workTime(rec, 20*time.Millisecond))
		_, err := fmt.Println(rec.Partition, rec.Offset)
		return err
	}, kloop.WithWorkers(64), byKey)
}

// startVictim adds what the victim handles to seen, and returns a kill -9.
func startVictim(e *kit.Env, topic string, seen *journal) (kill func()) {
	spec, err := json.Marshal(victim{e.Brokers(), e.GroupID, topic, e.Protocol})
	require.NoError(e.T, err)
	self, err := os.Executable()
	require.NoError(e.T, err)
	cmd := exec.CommandContext(e.T.Context(), self)
	cmd.Env, cmd.Stderr = append(os.Environ(), victimEnv+"="+string(spec)), e.T.Output()
	_, inErr := cmd.StdinPipe()
	out, outErr := cmd.StdoutPipe()
	require.NoError(e.T, errors.Join(inErr, outErr))
	require.NoError(e.T, cmd.Start())
	reading := spawn(e, func(context.Context) error {
		for lines := bufio.NewReader(out); ; {
			var rec kloop.Record
			if _, err := fmt.Fscanln(lines, &rec.Partition, &rec.Offset); err != nil {
				return cmd.Wait()
			}
			seen.add(rec)
		}
	})
	return func() {
		require.NoError(e.T, cmd.Process.Kill())
		require.EqualError(e.T, reading.wait(), "signal: killed")
	}
}

func TestNoRecordIsMissedAfterAMemberIsKilled(t *testing.T) {
	t.Parallel()
	for _, protocol := range []kloop.Protocol{kloop.ProtocolConsumer, kloop.ProtocolClassic} {
		t.Run(protocol.String(), func(t *testing.T) {
			t.Parallel()
			const partitions, each = 4, 1000
			c := cluster.New(t)
			e := kit.NewEnv(t, c, protocol)
			if !e.Classic() {
				e.SetSessionTimeout(e.GroupID, victimSession)
			}
			topic, killed, survived := e.Topic(partitions), newJournal(e), newJournal(e)
			survivor := e.Consumer(quickHeartbeats)
			running := run(e, e.Subscribe(survivor, topic), survived.handle, kloop.WithWorkers(64), byKey)
			kill := startVictim(e, topic, killed)
			e.AwaitGroup(e.GroupID, func(g cluster.Group) bool {
				return len(g.Members) == 2 && g.Assigned() == partitions && len(g.Members[0].Assignment[topic]) == partitions/2
			})
			e.Produce(topic, spread(partitions, each, 32)...)

			held, hasRanges := killed.await(1)[0].Partition, e.AtLeast("2.8")
			e.Await("commits up to the held record, and work past it", func() bool {
				stored := e.Commits(e.GroupID, topic)[held]
				return stored.Offset >= neverFinished && hasRanges == (stored.Metadata != "") && len(killed.offsets(held)) > 3*neverFinished
			})
			kill()
			require.EqualValues(t, neverFinished, e.Committed(e.GroupID, topic)[held])

			for p := range int32(partitions) {
				awaitPartition(e, survivor, part(topic, p), "the end", func(p kloop.PartitionStatus) bool { return p.Done == each })
			}
			require.NoError(t, survivor.Close())
			require.NoError(t, running.wait())
			require.EqualValues(t, neverFinished, survived.sorted(held)[0])
			require.Equal(t, hasRanges, len(survived.offsets(held)) < each-neverFinished, "whether finished records were skipped")
			survived.add(killed.all()...)
			for p := range int32(partitions) {
				require.Equal(t, span(0, each), slices.Compact(survived.sorted(p)))
			}
			requireAllCommitted(e, topic)
		})
	}
}
