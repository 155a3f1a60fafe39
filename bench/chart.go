package main

import (
	"fmt"
	"html"
	"slices"
	"strings"

	"github.com/kloop/kloop/bench/internal/job"
	"github.com/kloop/kloop/bench/internal/link"
)

// The chart's measures, in pixels.
const (
	panelWidth = 350
	labelWidth = 104
	barWidth   = 165
	barStep    = 19
	titleRoom  = 30
	chartEdge  = 16
)

// panels are what the chart shows, in rows.
var panels = [][]panel{
	{
		{"1 partition, 60 ms, 1 Gbit (MB/s, more is better)", link.OnePartition.String(), fromFetch},
		{"48 partitions, 60 ms, 1 Gbit (MB/s, more is better)", link.ManyPartitions.String(), fromFetch},
		{"A quiet partition behind 24 backlogs (ms)", link.QuietPartition.String(), probeMillis},
	},
	{
		{"CPU for each record, 100 B (ns)", "100B", cpuNanos},
		{"CPU for each record, zstd (ns)", "zstd", cpuNanos},
		{"Handover under KIP-848 (ms)", string(job.KIP848), gapMillis},
	},
}

type panel struct {
	title, subject string
	metric         metric
}

// chart draws the figures of the last broker.
func (r *results) chart() string {
	var b strings.Builder
	f, y := r.Brokers[len(r.Brokers)-1], chartEdge+20
	label(&b, chartEdge, y-6, `font-size="15" font-weight="bold"`, "On "+f.Broker)
	for _, row := range panels {
		height := 0
		for i, p := range row {
			height = max(height, f.panel(&b, chartEdge+i*panelWidth, y, p))
		}
		y += height + chartEdge
	}
	width := 2*chartEdge + 3*panelWidth
	return fmt.Sprintf(`<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d" font-family="sans-serif" font-size="12">
<title>Speed over a long link, delay, CPU for each record and handover time</title>
<rect width="%[1]d" height="%[2]d" fill="#ffffff"/>
%s</svg>
`, width, y, b.String())
}

// panel draws a bar for each client that has the figure, and returns its height.
func (f *figures) panel(b *strings.Builder, x, y int, p panel) int {
	subject, m := p.subject, p.metric
	shown := slices.DeleteFunc(f.having(subject, m), func(c client) bool { return c == dropInPartitions || c == saramaPartitions })
	if len(shown) == 0 {
		return 0
	}
	longest := 0.0
	for _, c := range shown {
		longest = max(longest, f.get(subject, c, m).max())
	}
	at := func(v float64) int { return x + labelWidth + int(v/longest*barWidth+0.5) }
	label(b, x, y+20, `font-weight="bold"`, p.title)
	for i, c := range shown {
		s, top := f.get(subject, c, m), y+titleRoom+i*barStep
		colour := "#a3acb5"
		switch {
		case c.program == kloop.program || c == dropIn:
			colour = "#1f6feb"
		case c == floor:
			colour = "#d5dae0"
		}
		label(b, at(0)-6, top+11, `text-anchor="end"`, c.name)
		fmt.Fprintf(b, `<rect x="%d" y="%d" width="%d" height="14" fill="%s"/>`+"\n", at(0), top, max(at(s.median())-at(0), 1), colour)
		fmt.Fprintf(b, `<path d="M%d %dH%d" stroke="#1f2328"/>`+"\n", at(s.min()), top+7, at(s.max()))
		label(b, at(s.max())+5, top+11, "", f.label(subject, c, m))
	}
	return titleRoom + len(shown)*barStep
}

func label(b *strings.Builder, x, y int, attributes, content string) {
	fmt.Fprintf(b, `<text x="%d" y="%d" fill="#1f2328" %s>%s</text>`+"\n", x, y, attributes, html.EscapeString(content))
}
