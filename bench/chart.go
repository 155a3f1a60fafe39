package main

import (
	"fmt"
	"html"
	"slices"
	"strings"

	"github.com/kloop/kloop/bench/internal/job"
)

// The chart's measures, in pixels.
const (
	panelWidth = 300
	labelWidth = 84
	barWidth   = 165
	barStep    = 19
	titleRoom  = 30
	chartEdge  = 16
)

// chart draws a band for each broker: CPU on three workloads, then the handover.
func (r *results) chart() string {
	var b strings.Builder
	y := chartEdge
	for _, f := range r.Brokers {
		label(&b, chartEdge, y+14, `font-size="15" font-weight="bold"`, f.Broker+": medians and ranges, shorter is better")
		y += 24
		height := 0
		for i, workload := range []string{"100B", "1KB", "zstd"} {
			height = max(height, f.panel(&b, chartEdge+i*panelWidth, y, "CPU for each record, "+workload+" (ns)", workload, cpuNanos))
		}
		y += height
		y += f.panel(&b, chartEdge, y, "Handover under KIP-848 (ms)", string(job.KIP848), gapMillis) + chartEdge
	}
	width := 2*chartEdge + 3*panelWidth
	return fmt.Sprintf(`<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d" font-family="sans-serif" font-size="12">
<title>Client CPU for each record, and handover time</title>
<rect width="%[1]d" height="%[2]d" fill="#ffffff"/>
%s</svg>
`, width, y, b.String())
}

// panel draws a bar for each client that has the figure, and returns its height.
func (f *figures) panel(b *strings.Builder, x, y int, title, subject string, m metric) int {
	shown := slices.DeleteFunc(slices.Clone(clients), func(c client) bool { return len(f.get(subject, c, m)) == 0 })
	if len(shown) == 0 {
		return 0
	}
	longest := 0.0
	for _, c := range shown {
		longest = max(longest, f.get(subject, c, m).max())
	}
	at := func(v float64) int { return x + labelWidth + int(v/longest*barWidth+0.5) }
	label(b, x, y+20, `font-weight="bold"`, title)
	for i, c := range shown {
		s, top := f.get(subject, c, m), y+titleRoom+i*barStep
		colour := "#a3acb5"
		switch c.program {
		case kloop.program:
			colour = "#1f6feb"
		case floor.program:
			colour = "#d5dae0"
		}
		label(b, at(0)-6, top+11, `text-anchor="end"`, c.name)
		fmt.Fprintf(b, `<rect x="%d" y="%d" width="%d" height="14" fill="%s"/>`+"\n", at(0), top, max(at(s.median())-at(0), 1), colour)
		fmt.Fprintf(b, `<path d="M%d %dH%d" stroke="#1f2328"/>`+"\n", at(s.min()), top+7, at(s.max()))
		label(b, at(s.max())+5, top+11, "", number(s.median()))
	}
	return titleRoom + len(shown)*barStep
}

func label(b *strings.Builder, x, y int, attributes, content string) {
	fmt.Fprintf(b, `<text x="%d" y="%d" fill="#1f2328" %s>%s</text>`+"\n", x, y, attributes, html.EscapeString(content))
}
