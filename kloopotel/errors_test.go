package kloopotel_test

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
)

type paymentError struct{ error }

func (paymentError) ErrorType() string { return "payment" }
func (e paymentError) Unwrap() error   { return e.error }

func TestASentinelGivesErrorTypeItsName(t *testing.T) {
	for want, err := range map[string]error{
		"not_assigned": kloop.ErrNotAssigned,
		"seeked":       fmt.Errorf("marking: %w", kloop.ErrSeeked),
		"corrupt":      &kloop.PartitionError{Err: kloop.ErrCorrupt},
		"tls":          &kloop.BrokerError{Err: kloop.ErrTLS},
		"canceled":     context.Canceled,
		"payment":      paymentError{context.Canceled},
	} {
		b := newBackend(t, "")
		_, end := b.Start(t.Context(), kloop.Record{})
		end(err)
		require.Equal(t, want, asMap(b.spans.Ended()[0].Attributes())["error.type"])
		require.EqualValues(t, 1, b.total("messaging.process.duration", "error.type", want))
	}
}

func TestEverySentinelOfKloopHasAName(t *testing.T) {
	table, err := os.ReadFile("errors.go")
	require.NoError(t, err)
	files, err := filepath.Glob("../*.go")
	require.NoError(t, err)
	var names []string
	for _, file := range files {
		source, err := os.ReadFile(file)
		require.NoError(t, err)
		for _, match := range regexp.MustCompile(`(?m)^(?:\t|var )(Err[A-Z]\w+) +=`).FindAllSubmatch(source, -1) {
			names = append(names, string(match[1]))
		}
	}
	require.NotEmpty(t, names)
	for _, name := range names {
		assert.True(t, bytes.Contains(table, []byte("{kloop."+name+",")), "add %s to the table in errors.go", name)
	}
}
