package main

import (
	"fmt"
	"math"
	"strings"

	"github.com/kloop/kloop/bench/internal/job"
	"github.com/kloop/kloop/bench/internal/link"
)

const (
	// margin is the least difference of medians that can count as being behind.
	margin = 0.05
	// partitionBytes is the heap that a partition may take beyond the budget.
	partitionBytes = 2 << 10
	// allocsAllowed covers what is allocated for each fetch and for joining.
	allocsAllowed = 0.02
)

// verdict is one target on one broker.
type verdict struct {
	target, figure string
	measured, met  bool
}

// atMost judges a figure, which is NaN if it was not measured.
func atMost(target string, got, limit float64, format string, args ...any) verdict {
	return verdict{target, fmt.Sprintf(format, args...), !math.IsNaN(got + limit), got <= limit}
}

func (f *figures) ratio(what, subject string, c, other client, m metric, limit float64) verdict {
	a, b := f.get(subject, c, m).median(), f.get(subject, other, m).median()
	return atMost(fmt.Sprintf("%s: %s ÷ %s ≤ %g", what, c.name, other.name, limit), a/b, limit,
		"%.2f (%s ÷ %s)", a/b, number(a), number(b))
}

// verdicts judges every target, always in the same order.
func (f *figures) verdicts() []verdict {
	cpu := func(workload string, c, other client, limit float64) verdict {
		return f.ratio("CPU, "+workload, workload, c, other, cpuNanos, limit)
	}
	all := []verdict{
		cpu("100B", kloop, franz, 0.33), cpu("1KB", kloop, franz, 0.7), cpu("zstd", kloop, franz, 0.7),
		cpu("100B", kloopReuse, franzTuned, 0.5),
		cpu("100B", kloopReuse, floor, 1.4), cpu("1KB", kloopReuse, floor, 1.3), cpu("zstd", kloopReuse, floor, 1.3),
	}
	for _, workload := range []string{"100B", "headers"} {
		n := f.get(workload, kloopReuse, allocs).median()
		all = append(all, atMost(fmt.Sprintf("Allocations for each record, %s: kloop-reuse ≤ %g", workload, allocsAllowed),
			n, allocsAllowed, "%s", number(n)))
	}
	all = append(all,
		f.behindNone("CPU", cpuNanos), f.behindNone("throughput", perSecond), f.behindNone("p99 delay", delayP99),
		cpu("100B", kloopRun, franz, 1), cpu("100B", dropIn, sarama, 0.7), cpu("100B", dropInPartitions, saramaPartitions, 0.7),
		f.ratio("p99 delay, 1000-part", "1000-part", kloop, franz, delayP99, 1),
		f.ratio("Records a second, 100KB", "100KB", franz, kloop, perSecond, 1),
		f.ratio("Handover, ms", string(job.KIP848), kloop, franz, gapMillis, 0.25),
		f.noPause(job.KIP848), f.noPause(job.Cooperative))

	closes := f.get("close", kloop, closeMillis)
	all = append(all, atMost("Close with a fetch waiting: slowest under 50 ms", closes.max(), 50,
		"%s ms (median %s)", number(closes.max()), number(closes.median())))
	for _, w := range stalls {
		heap := max(f.get(w.name, kloop, heapMiB).max(), f.get(w.name, kloopReuse, heapMiB).max())
		limit := float64(budget*3/2+w.partitions*partitionBytes)/mib + f.get(w.name, kloop, batchMiB).max()
		all = append(all, atMost("Live heap, "+w.name, heap, limit, "%s MiB (limit %s)", number(heap), number(limit)))
	}
	for _, c := range link.Cases {
		all = append(all, f.overLinks(c)...)
	}
	few, many := f.get(growthBase.name, kloop, goroutines).median(), f.get(growthPartitions.name, kloop, goroutines).median()
	return append(all,
		f.growth("partitions", growthPartitions), f.growth("records", growthRecords),
		atMost("Goroutines: no more at 10,000 partitions than at 1,000", many, few, "%.0f and %.0f", many, few),
		f.ratio("Idle CPU, µs a second", "idle", kloop, franzTuned, idleMicros, 1))
}

func (f *figures) overLinks(c link.Case) []verdict {
	name := c.String()
	worst := func(m metric) float64 { return max(f.get(name, kloop, m).max(), f.get(name, kloopRun, m).max()) }
	if c.Quiet {
		return []verdict{atMost(name+": quiet partition within 100 ms", worst(probeMillis), 100, "%s ms", number(worst(probeMillis)))}
	}
	part := f.get(name, kloop, fromRecord).median() / c.Limit()
	return []verdict{
		atMost(fmt.Sprintf("%s: %g of the limit, from the first record", name, c.Target), c.Target, part, "%.2f", part),
		f.ratio(name+", MB/s from the first fetch", name, franz, kloop, fromFetch, 1.05),
		atMost(name+": fetched ÷ delivered ≤ 1.1", worst(fetchedPart), 1.1, "%.2f", worst(fetchedPart)),
	}
}

// behindNone compares kloop, with and without reuse, to every peer on every workload.
func (f *figures) behindNone(what string, m metric) verdict {
	v := verdict{target: "Every workload: behind no peer in " + what}
	var misses []string
	compared := 0
	for _, w := range workloads {
		for _, c := range []client{kloop, kloopReuse} {
			for _, peer := range peers {
				ours, theirs := f.get(w.name, c, m), f.get(w.name, peer, m)
				if len(ours) == 0 || len(theirs) == 0 {
					continue
				}
				compared++
				if m == perSecond && clearlyAbove(theirs, ours) || m != perSecond && clearlyAbove(ours, theirs) {
					misses = append(misses, fmt.Sprintf("%s: %s %s, %s %s",
						w.name, c.name, number(ours.median()), peer.name, number(theirs.median())))
				}
			}
		}
	}
	v.measured, v.met = compared > 0, len(misses) == 0
	v.figure = fmt.Sprintf("behind in %d of %d", len(misses), compared)
	if !v.met {
		v.figure += " (" + strings.Join(misses, "; ") + ")"
	}
	return v
}

// clearlyAbove reports a difference beyond the noise: every round of a is above
// every round of b, and the medians are apart by more than the margin.
func clearlyAbove(a, b series) bool {
	return a.min() > b.max() && a.median() > b.median()*(1+margin)
}

func (f *figures) noPause(protocol job.Protocol) verdict {
	before, during := f.get(string(protocol), kloop, quietMillis).max(), f.get(string(protocol), kloop, stayMillis).max()
	return atMost(fmt.Sprintf("Partitions that stay, %s: worst delay grows by under %v", protocol, handoverTick),
		during, before+millis(handoverTick), "%s ms (%s before)", number(during), number(before))
}

func (f *figures) growth(what string, w workload) verdict {
	total := func(w workload) float64 { return f.get(w.name, kloop, cpuNanos).median() * float64(w.records) }
	times := total(w) / total(growthBase)
	return atMost("Ten times the "+what+": CPU ≤ 10 times", times, 10, "%.1f times", times)
}

func (v verdict) String() string {
	switch {
	case !v.measured:
		return "not run"
	case v.met:
		return "met: " + v.figure
	}
	return "**missed**: " + v.figure
}
