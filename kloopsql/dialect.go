package kloopsql

import (
	"fmt"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"
)

// Dialect is the kind of database behind a *sql.DB.
type Dialect int

// The dialects.
const (
	Postgres Dialect = iota + 1
	MySQL            // and MariaDB
	SQLite
)

// DefaultTable is the offsets table's name unless [WithTable] gives another.
const DefaultTable = "kloop_offsets"

const (
	// formatVersion is the version of the table's format, which each row carries.
	formatVersion = 1
	// maxNameBytes is the length beyond which PostgreSQL cuts a name short.
	maxNameBytes = 63
	// maxMySQLGroupBytes is the width of the group's column on MySQL.
	maxMySQLGroupBytes = 255
)

// String returns Postgres, MySQL or SQLite.
func (d Dialect) String() string {
	if d < Postgres || d > SQLite {
		return fmt.Sprintf("Dialect(%d)", int(d))
	}
	return [...]string{Postgres: "Postgres", MySQL: "MySQL", SQLite: "SQLite"}[d]
}

// DDL returns the statement that creates an offsets table, for those who manage
// their schema by hand. The name is as for [WithTable].
func (d Dialect) DDL(table string) (string, error) {
	q, err := d.statements(table, 0)
	if err != nil {
		return "", fmt.Errorf("kloopsql: %w", err)
	}
	return q.create, nil
}

// statements is the SQL for one offsets table.
type statements struct {
	create string
	probe  string
	claim  string // takes the key
	read   string // takes the key
	move   string // takes the new bookmark, the key, the fence and the old offset
}

const createFormat = `CREATE TABLE IF NOT EXISTS %s (
  group_id %s NOT NULL,
  topic VARCHAR(249) NOT NULL,
  partition_id INTEGER NOT NULL,
  next_offset BIGINT NOT NULL DEFAULT -1,
  leader_epoch INTEGER NOT NULL DEFAULT -1,
  topic_id VARCHAR(22) NOT NULL DEFAULT '',
  fence BIGINT NOT NULL DEFAULT 1,
  format_version INTEGER NOT NULL DEFAULT 1,
  PRIMARY KEY (group_id, topic, partition_id)
)%s`

func (d Dialect) statements(table string, idleTimeout time.Duration) (statements, error) {
	if d < Postgres || d > SQLite {
		return statements{}, fmt.Errorf("the dialect is %d; pass Postgres, MySQL or SQLite", int(d))
	}
	name, err := d.quote(table)
	if err != nil {
		return statements{}, err
	}
	const (
		key     = "(group_id, topic, partition_id)"
		byKey   = " WHERE group_id = ? AND topic = ? AND partition_id = ?"
		columns = "next_offset, leader_epoch, topic_id, fence, format_version"
		set     = " SET next_offset = ?, leader_epoch = ?, topic_id = ?"
		compare = " AND fence = ? AND next_offset = ?"
	)
	q := statements{
		create: fmt.Sprintf(createFormat, name, "TEXT", ""),
		probe:  "SELECT group_id, topic, partition_id, " + columns + " FROM " + name + " WHERE 1 = 0",
		claim:  "INSERT INTO " + name + " AS existing " + key + d.bind(" VALUES (?, ?, ?)") + " ON CONFLICT " + key + " DO UPDATE SET fence = existing.fence + 1",
		read:   "SELECT " + columns + " FROM " + name + d.bind(byKey),
		move:   "UPDATE " + name + d.bind(set+byKey+compare),
	}
	switch d {
	case Postgres:
		// The statements that lock a row also limit how long their transaction may stand idle.
		limit := fmt.Sprintf(" RETURNING set_config('idle_in_transaction_session_timeout', '%d', true)", idleTimeout.Milliseconds())
		q.claim += limit
		q.move += limit
		q.read += " FOR UPDATE"
	case MySQL:
		// Even a binary collation ignores trailing spaces, which a group's name may have.
		group := fmt.Sprintf("VARBINARY(%d)", maxMySQLGroupBytes)
		q.create = fmt.Sprintf(createFormat, name, group, " ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin")
		q.claim = "INSERT INTO " + name + " " + key + " VALUES (?, ?, ?) ON DUPLICATE KEY UPDATE fence = fence + 1"
		q.read += " FOR UPDATE"
	case SQLite:
	}
	return q, nil
}

// bind gives the question marks of a clause the dialect's form.
func (d Dialect) bind(clause string) string {
	if d == Postgres {
		for n := 1; strings.Contains(clause, "?"); n++ {
			clause = strings.Replace(clause, "?", "$"+strconv.Itoa(n), 1)
		}
	}
	return clause
}

// quote turns "table" or "schema.table" into identifiers.
func (d Dialect) quote(table string) (string, error) {
	mark := `"`
	if d == MySQL {
		mark = "`"
	}
	parts := strings.Split(table, ".")
	if len(parts) > 2 {
		return "", fmt.Errorf("table %q: pass a name, or a schema and a name with one dot between them", table)
	}
	for i, part := range parts {
		switch {
		case strings.TrimSpace(part) == "":
			return "", fmt.Errorf("table %q: a name is empty", table)
		case len(part) > maxNameBytes:
			return "", fmt.Errorf("table %q: a name is longer than %d bytes", table, maxNameBytes)
		case !utf8.ValidString(part) || strings.ContainsRune(part, 0):
			return "", fmt.Errorf("table %q: a name must be UTF-8 with no NUL", table)
		}
		parts[i] = mark + strings.ReplaceAll(part, mark, mark+mark) + mark
	}
	return strings.Join(parts, "."), nil
}
