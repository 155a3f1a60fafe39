package kloop

import (
	"reflect"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/kloop/kloop/appthread"
	"github.com/kloop/kloop/internal/batch"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// The casts in record.go are sound only while the layouts agree.
func TestRecordHasTheLayoutOfTheInternalOne(t *testing.T) {
	require.Equal(t, layout(reflect.TypeFor[appthread.Record](), 0), layout(reflect.TypeFor[Record](), 0))
	require.Equal(t, layout(reflect.TypeFor[batch.Header](), 0), layout(reflect.TypeFor[Header](), 0))
	require.Equal(t, reflect.TypeFor[appthread.Record]().Size(), reflect.TypeFor[Record]().Size())
}

type leaf struct {
	name   string
	kind   reflect.Kind
	offset uintptr
}

func layout(t reflect.Type, base uintptr) (leaves []leaf) {
	for f := range t.Fields() {
		if f.Type.Kind() == reflect.Struct {
			leaves = append(leaves, layout(f.Type, base+f.Offset)...)
		} else {
			leaves = append(leaves, leaf{f.Name, f.Type.Kind(), base + f.Offset})
		}
	}
	return leaves
}
