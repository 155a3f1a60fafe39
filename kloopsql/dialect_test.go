// The tests that need a driver are in tests/sql.
package kloopsql_test

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop/kloopsql"
)

// Tables of this form are in users' databases. A new form needs a new version and new files.
func TestTheTableIsThatOfVersion1(t *testing.T) {
	for _, dialect := range []kloopsql.Dialect{kloopsql.Postgres, kloopsql.MySQL, kloopsql.SQLite} {
		want, err := os.ReadFile("testdata/v1." + strings.ToLower(dialect.String()) + ".sql")
		require.NoError(t, err)
		got, err := dialect.DDL(kloopsql.DefaultTable)
		require.NoError(t, err)
		require.Equal(t, string(want), got+"\n")
	}
}

func TestATablesNameIsQuoted(t *testing.T) {
	for dialect, want := range map[kloopsql.Dialect]string{
		kloopsql.Postgres: "\"Billing\".\"a\"\"b`c\" (",
		kloopsql.MySQL:    "`Billing`.`a\"b``c` (",
	} {
		ddl, err := dialect.DDL("Billing.a\"b`c")
		require.NoError(t, err)
		require.Contains(t, ddl, want)
	}
}

func TestANameThatNoDatabaseWouldKeepIsRefused(t *testing.T) {
	for name, cause := range map[string]string{
		"": "empty", "a.": "empty", "a.b.c": "one dot", "a\x00": "NUL", "\xff": "UTF-8", strings.Repeat("a", 64): "63 bytes",
	} {
		_, err := kloopsql.Postgres.DDL(name)
		require.ErrorContains(t, err, cause)
	}
	_, err := kloopsql.Dialect(9).DDL("a")
	require.ErrorContains(t, err, "pass Postgres, MySQL or SQLite")
}
