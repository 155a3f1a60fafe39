package main

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

func TestConsumeStartsAndEndsWhereAsked(t *testing.T) {
	t.Parallel()
	c := cluster.New(t)
	topic, base := c.Topic(2), time.Now().Add(-time.Hour).Truncate(time.Second)
	var recs []cluster.Record
	for i := range 6 {
		recs = append(recs, cluster.Record{Partition: 1, Value: fmt.Append(nil, i), Timestamp: base.Add(time.Duration(i) * time.Minute)})
	}
	c.Produce(topic, append(recs, cluster.Record{Value: []byte("x"), Timestamp: base})...)
	c.DeleteRecords(topic, 1, 1)
	third := base.Add(3 * time.Minute)
	for flags, want := range map[string]string{
		"-p 1 -e": "12345", "-p 0 -e": "x", "-p 1 -c 2": "12", "-o end -e": "", "-p 1 -o 4 -e": "45",
		"-p 1 -o -2 -e": "45", "-p 1 -o -99 -e": "12345", "-p 1 -o 99 -e": "",
		fmt.Sprintf("-o s@%d -e", third.UnixMilli()): "345", "-e -o " + third.Format(time.RFC3339): "345",
		"-e -o 4 -G " + c.Name("group"): "45",
	} {
		require.Equal(t, want, consume(t, c, append(strings.Fields(flags), "-f", "%s", topic)...), flags)
	}
	for want, args := range map[string][]string{"no partition 2": {"-p2", topic}, "absent-topic": {"-Gg", "absent-topic"}} {
		status, _, stderr := invoke(t, append([]string{"consume", "-b", c.Bootstrap()}, args...)...)
		require.Equal(t, exitFailed, status)
		require.Contains(t, stderr, want)
	}
}

func TestAGroupGoesOnAfterTheLastRecordWritten(t *testing.T) {
	t.Parallel()
	c := cluster.New(t)
	topic, group := c.Topic(1), c.Name("group")
	c.Fill(topic, 6)
	require.Equal(t, "0@0\n0@1\n", consume(t, c, "-G", group, "-c2", topic))
	require.Equal(t, "0@2\n", consume(t, c, "-G", group, "-p0", "-c1", topic))
	require.Equal(t, "0@3\n0@4\n0@5\n", consume(t, c, "-G", group, "-e", topic))
	require.Empty(t, consume(t, c, "-G", group, "-e", topic))
	require.Equal(t, "0@0\n", consume(t, c, "-G", group, "-o", "beginning", "-c1", topic))
}

func TestAnOffsetHoldsAcrossARebalanceThatComesBeforeAnyRecord(t *testing.T) {
	t.Parallel()
	c := cluster.New(t)
	topic, group := c.Topic(2), c.Name("group")
	c.Fill(topic, 3)
	var stdout, stderr cluster.Output
	ended := make(chan int, 1)
	go func() {
		args := []string{"consume", "-b", c.Bootstrap(), "-G", group, "-o", "end", "-c2", "-f", "%o\\n", topic}
		ended <- run(c.Context(), args, streams{out: &stdout, err: &stderr})
	}()
	said := func(what string, times int) {
		c.Await(what, func() bool { return strings.Count(stderr.String(), what) >= times })
	}
	said("assigned", 1)
	other, err := kloop.NewConsumer(c.Brokers(), kloop.WithGroup(group), kloop.WithAutoCommit(0))
	require.NoError(t, err)
	defer other.Close()
	_, err = other.Subscribe(c.Context(), []string{topic})
	require.NoError(t, err)
	said("revoked", 1)
	c.Fill(topic, 1)
	require.NoError(t, other.Close())
	require.Equal(t, exitOK, <-ended, stderr.String())
	require.Equal(t, "3\n3\n", stdout.String())
}

func TestAFilesGroupIsNotCommittedTo(t *testing.T) {
	t.Parallel()
	c := cluster.New(t)
	topic, group, file := c.Topic(1), c.Name("group"), filepath.Join(t.TempDir(), "client.properties")
	c.Fill(topic, 2)
	require.NoError(t, os.WriteFile(file, []byte("bootstrap.servers="+c.Bootstrap()+"\nacks=all\ngroup.id="+group), 0o600))
	status, stdout, stderr := invoke(t, "consume", "-F", file, "-e", topic)
	require.Equal(t, exitOK, status, stderr)
	require.Equal(t, "0@0\n0@1\n", stdout)
	require.Contains(t, stderr, "not used: acks")
	require.Contains(t, stderr, "group.id is not used")
	require.Empty(t, c.Committed(group, topic))
}

// shortPipe takes so many bytes, and is then closed.
type shortPipe struct{ room int }

func (p *shortPipe) Write(data []byte) (int, error) {
	n := min(len(data), p.room)
	if p.room -= n; n < len(data) {
		return n, syscall.EPIPE
	}
	return n, nil
}

func TestOnlyRecordsWrittenWholeAreCommitted(t *testing.T) {
	t.Parallel()
	c := cluster.New(t)
	topic := c.Topic(1)
	c.Fill(topic, 9)
	for room, want := range map[int]int64{0: 0, 11: 2, 12: 3} { // a line has 4 bytes
		group := c.Name("group")
		args := []string{"consume", "-b", c.Bootstrap(), "-G", group, topic}
		require.Equal(t, exitClosedPipe, run(t.Context(), args, streams{out: &shortPipe{room}, err: t.Output()}))
		require.Equal(t, want, c.Committed(group, topic)[0], "room for %d bytes", room)
	}
}

// startStuck returns a process that is blocked in the write of offset 1.
func startStuck(t *testing.T, c *cluster.Cluster, group, topic string) (*exec.Cmd, *os.File, *cluster.Output) {
	t.Helper()
	c.Produce(topic, cluster.Record{Value: []byte("a")}, cluster.Record{Value: bytes.Repeat([]byte("b"), 500_000)})
	cmd, pipe, stderr := spawn(t, c, "-G", group, topic)
	_, err := io.ReadFull(pipe, make([]byte, 3))
	require.NoError(t, err, stderr)
	return cmd, pipe, stderr
}

func TestAClosedPipeCommitsAndLeaves(t *testing.T) {
	t.Parallel()
	c := cluster.New(t)
	topic, group := c.Topic(1), c.Name("group")
	cmd, pipe, stderr := startStuck(t, c, group, topic)
	require.NoError(t, pipe.Close())
	require.Equal(t, exitClosedPipe, exitStatus(cmd), stderr)
	require.Equal(t, map[int32]int64{0: 1}, c.Committed(group, topic))
	require.Empty(t, c.Group(group).Members)
}

func TestTheFirstInterruptFinishesTheWriteCommitsAndLeaves(t *testing.T) {
	t.Parallel()
	c := cluster.New(t)
	topic, group := c.Topic(1), c.Name("group")
	cmd, pipe, stderr := startStuck(t, c, group, topic)
	require.NoError(t, cmd.Process.Signal(os.Interrupt))
	c.Await("the notice", func() bool { return strings.Contains(stderr.String(), "closing") })
	rest, err := bufio.NewReader(pipe).ReadString('\n')
	require.NoError(t, err)
	require.Len(t, rest, 500_000)
	require.Equal(t, exitOK, exitStatus(cmd), stderr)
	require.Equal(t, map[int32]int64{0: 2}, c.Committed(group, topic))
	require.Empty(t, c.Group(group).Members)
}

func TestTheSecondInterruptQuitsAtOnce(t *testing.T) {
	t.Parallel()
	c := cluster.New(t)
	topic, group := c.Topic(1), c.Name("group")
	cmd, _, stderr := startStuck(t, c, group, topic)
	require.NoError(t, cmd.Process.Signal(os.Interrupt))
	c.Await("the notice", func() bool { return strings.Contains(stderr.String(), "closing") })
	require.NoError(t, cmd.Process.Signal(os.Interrupt))
	require.Equal(t, exitInterrupted, exitStatus(cmd), stderr)
	require.Less(t, c.Committed(group, topic)[0], int64(2))
}

var awkward = []cluster.Record{
	{Key: []byte("k"), Value: []byte(`é <"\>`), Headers: []cluster.Header{{Key: "a", Value: []byte("1")}, {Key: "a"}, {Key: "e", Value: []byte{}}}},
	{Key: []byte{}, Value: []byte{}},
	{},
	{Value: []byte("\x1b[2J\n\x7f\u009b\u202e")},
	{Key: []byte{0xff}, Value: []byte{0, 0x9b, 0xfe}, Headers: []cluster.Header{{Key: "b", Value: []byte{0x80}}}},
}

func TestBinaryDataSurvivesJSONAndCannotSteerATerminal(t *testing.T) {
	t.Parallel()
	c := cluster.New(t)
	topic := c.Topic(1)
	c.Produce(topic, awkward...)
	onTerminal := func(args ...string) string {
		var out cluster.Output
		args = append([]string{"consume", "-b", c.Bootstrap(), "-e", topic}, args...)
		require.Equal(t, exitOK, run(t.Context(), args, streams{out: &out, err: t.Output(), terminal: true}))
		return out.String()
	}
	require.Equal(t, "k\t"+`é <"\>`+"\n\t\n\t\n\t"+`\x1b[2J\n\x7f\u009b\u202e`+"\n"+`\xff`+"\t"+`\x00\x9b\xfe`+"\n", onTerminal(`-K\t`))
	require.Equal(t, "NULLNULL"+string(awkward[3].Value)+"\x00\x9b\xfe", consume(t, c, "-o1", "-eZ", "-D", "", topic))
	require.Equal(t, topic+" 0 0 1 7 \x00\x00\x00\x07 a=1,a=NULL,e= %A", consume(t, c, "-c1", "-f", `%t %p %o %K %S %R %h %%\x41`, topic))

	escaped := onTerminal("-J")
	require.Contains(t, escaped, `\u001b[2J\n\u007f\u009b\u202e`)
	for _, text := range []string{escaped, consume(t, c, "-eJ", topic)} {
		lines := slices.Collect(strings.Lines(text))
		require.Len(t, lines, len(awkward))
		for i, line := range lines[:4] {
			var got struct{ Key, Payload *string }
			require.NoError(t, json.Unmarshal([]byte(line), &got))
			require.Equal(t, awkward[i].Key == nil, got.Key == nil)
			if awkward[i].Value == nil {
				require.Nil(t, got.Payload)
			} else {
				require.Equal(t, string(awkward[i].Value), *got.Payload)
			}
		}
		require.Contains(t, lines[4], `"headers":["Yg==","gA=="],"headers_encoding":"base64",`+
			`"key":"/w==","key_encoding":"base64","payload":"AJv+","payload_encoding":"base64"}`)
	}
}

func TestKcatPrintsTheSame(t *testing.T) {
	t.Parallel()
	if _, err := exec.LookPath("kcat"); err != nil {
		t.Skip("needs kcat")
	}
	c := cluster.Real(t)
	topic := c.Topic(1)
	c.Produce(topic, awkward...)
	for _, codec := range cluster.Codecs {
		c.Fill(topic, 200, cluster.Codec(codec))
	}
	txn := c.Producer(cluster.Transactional(c.Name("txn")))
	for _, end := range []func(){txn.Abort, txn.Commit} {
		txn.Begin()
		txn.Produce(topic, cluster.Record{Value: []byte("in a transaction")})
		end()
	}
	both := func(flags ...string) (kcat, kloop string) {
		flags = append(flags, "-t", topic, "-e", "-q")
		out, err := exec.CommandContext(c.Context(), "kcat", append([]string{"-C", "-b", c.Bootstrap()}, flags...)...).Output()
		require.NoError(t, err, flags)
		require.NotEmpty(t, out, flags)
		return string(out), consume(t, c, flags...)
	}
	for _, flags := range [][]string{
		{}, {"-Z", "-K", `\t`, "-D", `;\n`}, {"-f", `%t %p %o %T %K %k %S %R %s [%h] %%\x41\r\n`},
		{"-p", "0", "-o", "-20"}, {"-o", "700", "-c", "9"}, {"-o", "s@1"}, {"-X", "isolation.level=read_uncommitted"},
	} {
		kcat, kloop := both(flags...)
		require.Equal(t, kcat, kloop, flags)
	}

	// kcat's JSON cannot carry the binary record, and has two more fields.
	decode := func(text string) (all []map[string]any) {
		for line := range strings.Lines(text) {
			var fields map[string]any
			require.NoError(t, json.Unmarshal([]byte(line), &fields))
			delete(fields, "tstype")
			delete(fields, "broker")
			all = append(all, fields)
		}
		return all
	}
	kcat, kloop := both("-J", "-c", "4")
	require.Equal(t, decode(kcat), decode(kloop))
}
