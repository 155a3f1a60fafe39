package sql_test

import (
	"context"
	"encoding/base64"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/kloopsql"
)

// createVersion1 makes the table as the first release of its format did.
func (e *env) createVersion1() {
	ddl, err := os.ReadFile("../../kloopsql/testdata/v1." + strings.ToLower(e.dialect.String()) + ".sql")
	require.NoError(e.t, err)
	e.exec(string(ddl))
}

func TestATableOfVersion1KeepsOpening(t *testing.T) {
	on(t, dialects, 1, func(t *testing.T, e *env) {
		e.NeedVersion("2.8")
		id := e.TopicID(e.topic)
		key := fmt.Sprintf("'%s', '%s', 0", e.group, e.topic)
		text := base64.RawURLEncoding.EncodeToString(id[:])
		e.createVersion1()
		e.exec(fmt.Sprintf("INSERT INTO kloop_offsets VALUES (%s, 6, 0, '%s', 41, 1)", key, text))
		e.Fill(e.topic, 10)
		e.sink(insert)
		e.awaitNoLag()
		require.Equal(t, span(6, 10), e.written(0))
		require.EqualValues(t, 1, e.number(fmt.Sprintf(`SELECT COUNT(*) FROM kloop_offsets WHERE
			(group_id, topic, partition_id, next_offset, leader_epoch, topic_id, fence, format_version) = (%s, 10, 0, '%s', 42, 1)`, key, text)))
	})
}

func TestARowThatCannotBeUnderstoodEndsSink(t *testing.T) {
	on(t, onlySQLite, 1, func(t *testing.T, e *env) {
		e.createVersion1()
		e.Fill(e.topic, 1)
		for column, value := range map[string]string{"format_version": "2", "topic_id": "'oops'", "next_offset": "'oops'"} {
			e.exec(fmt.Sprintf("REPLACE INTO kloop_offsets (group_id, topic, partition_id, %s) VALUES ('%s', '%s', 0, %s)", column, e.group, e.topic, value))
			require.ErrorContains(t, e.sink(insert).wait(), column)
		}
		require.Empty(t, e.written(0))
	})
}

func TestATableThatIsWrongOrGoneEndsSink(t *testing.T) {
	on(t, dialects, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 2)
		require.ErrorContains(t, e.sink(insert, kloopsql.WithTable("effects")).wait(), "group_id")

		s := e.sink(insert, kloopsql.WithOnFailure(insertNegated))
		e.awaitNoLag()
		e.exec("DROP TABLE kloop_offsets")
		e.Fill(e.topic, 2)
		require.ErrorContains(t, s.wait(), "kloop_offsets")
		require.Equal(t, span(0, 2), e.written(0))
	})
}

func TestManyInstancesCreateTheTableAtOnce(t *testing.T) {
	on(t, dialects, 1, func(t *testing.T, e *env) {
		// With a consumer that is closed, Sink makes its table and returns.
		c := e.consumer()
		require.NoError(t, c.Close())
		for round := range 3 {
			table := fmt.Sprint("offsets", round)
			results := make(chan error)
			for range 8 {
				go func() {
					results <- kloopsql.Sink(context.Background(), c, e.db, e.dialect, []string{e.topic}, insert, kloopsql.WithTable(table))
				}()
			}
			for range 8 {
				require.NoError(t, <-results)
			}
			require.Zero(t, e.number("SELECT COUNT(*) FROM "+table))
		}
	})
}

func TestNamesStayText(t *testing.T) {
	on(t, dialects, 1, func(t *testing.T, e *env) {
		table := kloopsql.WithTable(e.schema + ".Our \"off`sets\" ? $1 %s; -- ü'")
		e.Fill(e.topic, 2)
		// The groups differ only in what a careless collation ignores.
		for i, group := range []string{e.group + "'a", e.group + "'A", e.group + "'a "} {
			s := e.sinkWith(e.consumer(kloop.WithGroup(group)), e.db, insert, table)
			e.awaitRows(int64(2 * (i + 1)))
			s.stop()
		}
		require.Equal(t, []int64{0, 1, 0, 1, 0, 1}, e.written(0))
	})
}

func TestAUserWhoMayNotCreateTablesCanUseOneMadeByHand(t *testing.T) {
	on(t, servers, 1, func(t *testing.T, e *env) {
		user := e.schema
		dsn := strings.NewReplacer("postgres@", user+"@", "root@", user+"@").Replace(e.dsn)
		if e.dialect == kloopsql.Postgres {
			e.exec(fmt.Sprintf("CREATE USER %[1]s; GRANT USAGE ON SCHEMA %[1]s TO %[1]s; GRANT ALL ON effects, effects_seq_seq TO %[1]s", user))
		} else {
			user += "@localhost"
			e.exec("CREATE USER " + user)
			e.exec("GRANT INSERT ON effects TO " + user)
		}
		require.ErrorContains(t, e.sinkWith(e.consumer(), e.open(dsn), insert).wait(), "denied")

		ddl, err := e.dialect.DDL(kloopsql.DefaultTable)
		require.NoError(t, err)
		e.exec(ddl)
		e.exec("GRANT SELECT, INSERT, UPDATE ON kloop_offsets TO " + user)
		e.Fill(e.topic, 3)
		e.sinkWith(e.consumer(), e.open(dsn), insert)
		e.requireExactlyOnce()
	})
}
