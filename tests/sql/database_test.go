package sql_test

import (
	"crypto/rand"
	"database/sql"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/go-sql-driver/mysql"
	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/require"
	_ "modernc.org/sqlite"

	"github.com/kloop/kloop/kloopsql"
)

var drivers = map[kloopsql.Dialect]string{kloopsql.Postgres: "pgx", kloopsql.MySQL: "mysql", kloopsql.SQLite: "sqlite"}

// database is a schema of one test's own, with the table effects.
type database struct {
	tb      testing.TB
	dialect kloopsql.Dialect
	schema  string
	addr    string // of the server
	dsn     string
	db      *sql.DB
}

func newDatabase(t testing.TB, dialect kloopsql.Dialect) *database {
	d := &database{tb: t, dialect: dialect, schema: "test_" + strings.ToLower(rand.Text())}
	var serial string
	switch dialect {
	case kloopsql.Postgres:
		u, err := url.Parse(d.createSchema("POSTGRES_DSN"))
		require.NoError(t, err)
		query := u.Query()
		query.Set("search_path", d.schema)
		u.RawQuery = query.Encode()
		d.addr, d.dsn, serial = u.Host, u.String(), "BIGSERIAL PRIMARY KEY"
	case kloopsql.MySQL:
		cfg, err := mysql.ParseDSN(d.createSchema("MYSQL_DSN"))
		require.NoError(t, err)
		cfg.DBName = d.schema
		d.addr, d.dsn, serial = cfg.Addr, cfg.FormatDSN(), "BIGINT AUTO_INCREMENT PRIMARY KEY"
	case kloopsql.SQLite:
		d.schema, serial = "main", "INTEGER PRIMARY KEY"
		d.dsn = filepath.Join(t.TempDir(), "test.db") + "?_pragma=busy_timeout(5000)&_pragma=journal_mode(WAL)&_pragma=foreign_keys(1)"
	}
	d.db = d.open(d.dsn)
	d.exec("CREATE TABLE effects (seq " + serial + ", part INTEGER NOT NULL, pos BIGINT NOT NULL)")
	return d
}

// createSchema returns the server's DSN, or skips the test.
func (d *database) createSchema(variable string) string {
	dsn := os.Getenv(variable)
	if dsn == "" {
		d.tb.Skipf("%s is not set; see tests/with-databases", variable)
	}
	admin := d.open(dsn)
	defer admin.Close()
	_, err := admin.Exec("CREATE SCHEMA " + d.schema)
	require.NoError(d.tb, err)
	return dsn
}

func (d *database) open(dsn string) *sql.DB {
	db, err := sql.Open(drivers[d.dialect], dsn)
	require.NoError(d.tb, err)
	d.tb.Cleanup(func() { _ = db.Close() })
	return db
}

// proxied returns a proxy in front of the server, and the DSN that leads through it.
func (d *database) proxied() (*proxy, string) {
	p := startProxy(d.tb, d.addr)
	return p, strings.Replace(d.dsn, d.addr, p.addr, 1)
}

func (d *database) exec(statement string) {
	d.tb.Helper()
	_, err := d.db.Exec(statement)
	require.NoError(d.tb, err, statement)
}

func (d *database) numbers(query string) (all []int64) {
	d.tb.Helper()
	rows, err := d.db.Query(query)
	require.NoError(d.tb, err, query)
	defer rows.Close()
	for rows.Next() {
		var n int64
		require.NoError(d.tb, rows.Scan(&n))
		all = append(all, n)
	}
	require.NoError(d.tb, rows.Err())
	return all
}

func (d *database) number(query string) int64 {
	d.tb.Helper()
	all := d.numbers(query)
	require.Len(d.tb, all, 1, query)
	return all[0]
}
