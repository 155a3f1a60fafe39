package main

import (
	"bytes"
	"cmp"
	"strconv"
	"text/tabwriter"
)

// unknown fills a cell that has no value.
const unknown = "-"

// appendTable appends rows in aligned columns. It escapes every cell, also for a
// pipe, because a tab or a newline in a name would break the table.
func appendTable(out []byte, rows [][]string) []byte {
	buffer := bytes.NewBuffer(out)
	w := tabwriter.NewWriter(buffer, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		var line []byte
		for i, cell := range row {
			if i > 0 {
				line = append(line, '\t')
			}
			line = appendEscaped(line, []byte(cmp.Or(cell, unknown)))
		}
		_, _ = w.Write(append(line, '\n')) // writing to memory cannot fail
	}
	_ = w.Flush()
	return buffer.Bytes()
}

func numberCell(n *int64) string {
	if n == nil {
		return unknown
	}
	return strconv.FormatInt(*n, 10)
}
