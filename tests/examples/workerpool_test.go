package examples_test

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop/tests/cluster"
)

func TestWorkerPoolRestartsAfterSIGTERMWithNothingMissedOrRepeated(t *testing.T) {
	eachProtocol(t, func(t *testing.T, c *cluster.Cluster) {
		const total, keys = 2000, 100
		topic, group := c.Topic(2), c.Name("group")
		var recs []cluster.Record
		var want []string
		for i := range total {
			key := fmt.Sprint("key", i%keys)
			recs = append(recs, cluster.Record{Partition: int32(i % 2), Key: []byte(key)})
			want = append(want, fmt.Sprintf("%d@%d %s", i%2, i/2, key))
		}
		c.Produce(topic, recs...)

		first := start(t, c, "workerpool", "-topic", topic, "-group", group)
		first.awaitLines(100)
		first.shutDown()
		handled := first.stdout.Lines()
		// Later records may have been handled too. The commit lists those as finished ranges.
		committed := c.Committed(group, topic)
		for partition := range int32(2) {
			require.Equal(t, firstUnhandled(handled, partition), committed[partition], "the commit of partition %d", partition)
		}
		require.Empty(t, c.Group(group).Members)
		require.Empty(t, first.stderr.String())

		second := start(t, c, "workerpool", "-topic", topic, "-group", group)
		c.AwaitStable(group, 1)
		second.awaitLines(total - len(handled))
		second.shutDown()
		handled = append(handled, second.stdout.Lines()...)
		require.Equal(t, slices.Sorted(slices.Values(want)), slices.Sorted(slices.Values(handled)))
		require.Equal(t, c.EndOffsets(topic), c.Committed(group, topic))

		last := map[string]int{}
		for _, line := range handled {
			var partition, offset int
			var key string
			_, err := fmt.Sscanf(line, "%d@%d %s", &partition, &offset, &key)
			require.NoError(t, err)
			require.GreaterOrEqual(t, offset, last[key], "the order of %s", key)
			last[key] = offset
		}
	})
}

// firstUnhandled returns the lowest offset of a partition that no line of output names.
func firstUnhandled(lines []string, partition int32) int64 {
	for offset := int64(0); ; offset++ {
		prefix := fmt.Sprintf("%d@%d ", partition, offset)
		if !slices.ContainsFunc(lines, func(line string) bool { return strings.HasPrefix(line, prefix) }) {
			return offset
		}
	}
}

func TestWorkerPoolMainFitsIn25Lines(t *testing.T) {
	files := token.NewFileSet()
	file, err := parser.ParseFile(files, "../../examples/workerpool/main.go", nil, 0)
	require.NoError(t, err)
	i := slices.IndexFunc(file.Decls, func(d ast.Decl) bool {
		f, ok := d.(*ast.FuncDecl)
		return ok && f.Name.Name == "main"
	})
	require.NotEqual(t, -1, i)
	first, last := files.Position(file.Decls[i].Pos()), files.Position(file.Decls[i].End())
	require.LessOrEqual(t, last.Line-first.Line+1, 25)
}
