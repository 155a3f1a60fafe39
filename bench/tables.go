package main

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/kloop/kloop/bench/internal/job"
	"github.com/kloop/kloop/bench/internal/link"
)

// number gives about three significant digits.
func number(v float64) string {
	switch {
	case math.IsNaN(v):
		return "–"
	case v >= 1e6:
		return number(v/1e6) + "M"
	case v >= 1e4:
		return number(v/1e3) + "k"
	case v >= 100 || v == 0:
		return fmt.Sprintf("%.0f", v)
	case v >= 10:
		return fmt.Sprintf("%.1f", v)
	case v >= 0.1:
		return fmt.Sprintf("%.2f", v)
	}
	return fmt.Sprintf("%.4f", v)
}

func (s series) String() string {
	if len(s) < 2 || s.median() == 0 {
		return number(s.median())
	}
	return fmt.Sprintf("%s ±%.0f%%", number(s.median()), 100*s.spread())
}

// table returns Markdown under a heading, or nothing if there are no rows.
func table(heading string, columns []string, rows [][]string) string {
	if len(rows) == 0 {
		return ""
	}
	var b strings.Builder
	if heading != "" {
		fmt.Fprintf(&b, "%s\n\n", heading)
	}
	fmt.Fprintf(&b, "| %s |\n|%s\n", strings.Join(columns, " | "), strings.Repeat("---|", len(columns)))
	for _, row := range rows {
		fmt.Fprintf(&b, "| %s |\n", strings.Join(row, " | "))
	}
	return b.String() + "\n"
}

func (r *results) setting() string {
	return fmt.Sprintf("Measured on %s with `%s`.\nMachine: %s.\nPeers: %s.\n\n",
		r.Date, r.Command, r.Machine, strings.Join(r.Versions, ", "))
}

func (r *results) targets() string {
	columns := []string{"Target"}
	var rows [][]string
	var measured []bool
	for _, f := range r.Brokers {
		columns = append(columns, f.Broker)
		for i, v := range f.verdicts() {
			if i == len(rows) {
				rows, measured = append(rows, []string{v.target}), append(measured, false)
			}
			rows[i], measured[i] = append(rows[i], v.String()), measured[i] || v.measured
		}
	}
	var shown [][]string
	for i, row := range rows {
		if measured[i] {
			shown = append(shown, row)
		}
	}
	return table("", columns, shown)
}

func (r *results) tables() string {
	var b strings.Builder
	for _, f := range r.Brokers {
		median := func(s series) string { return number(s.median()) }
		fmt.Fprintf(&b, "## On %s\n\n", f.Broker)
		b.WriteString(f.byCase("Over links: MB/s from the first fetch", fromFetch))
		b.WriteString(f.byCase("Over links: bytes fetched for each one delivered", fetchedPart))
		b.WriteString(f.byCase("Over links: a quiet partition's longest delay, ms", probeMillis))
		b.WriteString(f.byWorkload("Client CPU for each record, ns", cpuNanos, series.String))
		b.WriteString(f.byWorkload("Records a second", perSecond, series.String))
		b.WriteString(f.byWorkload("Go allocations for each record", allocs, median))
		b.WriteString(f.byWorkload("Peak resident memory, MiB", peakMiB, median))
		b.WriteString(f.byWorkload("Median delay from produce to delivery, ms", delayP50, series.String))
		b.WriteString(f.byWorkload("p99 delay from produce to delivery, ms", delayP99, series.String))
		b.WriteString(f.others())
		b.WriteString(f.stalls())
	}
	return b.String()
}

// grid is a table with a row for each client and a column for each subject, of those
// that have the figure.
func (f *figures) grid(title string, subjects []string, m metric, show func(subject string, c client) string) string {
	subjects = slices.DeleteFunc(subjects, func(subject string) bool { return len(f.having(subject, m)) == 0 })
	var rows [][]string
	for _, c := range clients {
		row, samples := []string{c.name}, 0
		for _, subject := range subjects {
			row, samples = append(row, show(subject, c)), samples+len(f.get(subject, c, m))
		}
		if samples > 0 {
			rows = append(rows, row)
		}
	}
	return table("**"+title+"**", append([]string{""}, subjects...), rows)
}

func (f *figures) byWorkload(title string, m metric, show func(series) string) string {
	return f.grid(title, names(workloads), m, func(subject string, c client) string { return show(f.get(subject, c, m)) })
}

func (f *figures) byCase(title string, m metric) string {
	var subjects []string
	for _, c := range link.Cases {
		subjects = append(subjects, c.String())
	}
	return f.grid(title, subjects, m, func(subject string, c client) string { return f.label(subject, c, m) })
}

// label is a figure's median. A delay that had not ended when the read did is marked.
func (f *figures) label(subject string, c client, m metric) string {
	text := number(f.get(subject, c, m).median())
	if f.get(subject, c, missing).max() > 0 {
		return "over " + text
	}
	return text
}

func (f *figures) stalls() string {
	return f.grid("Live heap behind a stalled reader, MiB", names(stalls), heapMiB,
		func(subject string, c client) string { return f.label(subject, c, heapMiB) })
}

func (f *figures) others() string {
	var rows [][]string
	row := func(title, subject string, m metric) {
		for _, c := range []client{kloop, franz, franzTuned} {
			if s := f.get(subject, c, m); len(s) > 0 {
				rows = append(rows, []string{title, c.name, number(s.median()), number(s.min()), number(s.max()), fmt.Sprint(len(s))})
			}
		}
	}
	for _, protocol := range []string{string(job.KIP848), string(job.Cooperative)} {
		row(protocol+": old owner's last record to new owner's first, ms", protocol, gapMillis)
		row(protocol+": new member's start to its first records, ms", protocol, joinMillis)
		row(protocol+": worst delay in partitions that stay, ms", protocol, stayMillis)
		row(protocol+": records read twice", protocol, repeated)
	}
	row("Close, ms", "close", closeMillis)
	row("Idle CPU, µs a second", "idle", idleMicros)
	return table("**Rebalance, close and idle**", []string{"", "client", "median", "least", "most", "trials"}, rows)
}
