package main

import (
	"debug/buildinfo"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
)

const mib = 1 << 20

// metric names a kind of figure, with its unit.
type metric string

const (
	cpuNanos    metric = "cpu_ns_per_record"
	perSecond   metric = "records_per_s"
	allocs      metric = "allocs_per_record"
	peakMiB     metric = "peak_rss_mib"
	goroutines  metric = "goroutines"
	delayP50    metric = "delay_p50_ms"
	delayP99    metric = "delay_p99_ms"
	gapMillis   metric = "handover_ms"
	joinMillis  metric = "join_ms"
	quietMillis metric = "worst_delay_before_ms"
	stayMillis  metric = "worst_delay_during_ms"
	repeated    metric = "repeated_records"
	closeMillis metric = "close_ms"
	idleMicros  metric = "cpu_us_per_s"
	heapMiB     metric = "live_heap_mib"
	batchMiB    metric = "decompressed_batch_mib"
	fromFetch   metric = "mb_per_s_from_first_fetch"
	fromRecord  metric = "mb_per_s_from_first_record"
	fetchedPart metric = "fetched_per_delivered"
	probeMillis metric = "quiet_delay_ms"
	missing     metric = "missing_probes"
)

// results is all that a run measured. Tables, verdicts and the chart come from it.
type results struct {
	Date     string
	Command  string
	Machine  string
	Versions []string
	Brokers  []*figures
}

// figures is what was measured on one broker.
type figures struct {
	Broker string
	// Samples has one value for each round or trial, by subject/client/metric.
	Samples map[string]series

	mu sync.Mutex
}

func (f *figures) add(subject, client string, m metric, value float64) {
	f.mu.Lock()
	defer f.mu.Unlock()
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(value, 'g', 5, 64), 64)
	key := subject + "/" + client + "/" + string(m)
	f.Samples[key] = append(f.Samples[key], rounded)
}

func (f *figures) get(subject string, c client, m metric) series {
	return f.Samples[subject+"/"+c.name+"/"+string(m)]
}

// having returns the clients that have a figure.
func (f *figures) having(subject string, m metric) []client {
	return slices.DeleteFunc(slices.Clone(clients), func(c client) bool { return len(f.get(subject, c, m)) == 0 })
}

// series is the samples of one figure. Its statistics are NaN if it is empty.
type series []float64

// quantile interpolates between the two nearest samples.
func (s series) quantile(q float64) float64 {
	if len(s) == 0 {
		return math.NaN()
	}
	sorted := slices.Sorted(slices.Values(s))
	whole, part := math.Modf(q * float64(len(s)-1))
	low, high := sorted[int(whole)], sorted[min(int(whole)+1, len(s)-1)]
	return low + (high-low)*part
}

func (s series) median() float64 { return s.quantile(0.5) }
func (s series) min() float64    { return s.quantile(0) }
func (s series) max() float64    { return s.quantile(1) }

// spread is half the range, as a share of the median.
func (s series) spread() float64 { return (s.max() - s.min()) / 2 / s.median() }

func millis(d time.Duration) float64 { return d.Seconds() * 1000 }

func describeMachine() string {
	field := func(file, name string) string {
		content, _ := os.ReadFile(file) // a description may have gaps
		_, rest, _ := strings.Cut(string(content), name)
		line, _, _ := strings.Cut(rest, "\n")
		return strings.Trim(line, "\t :")
	}
	var kib float64
	_, _ = fmt.Sscan(field("/proc/meminfo", "MemTotal"), &kib)
	return fmt.Sprintf("%s, %d cores, %.0f GiB, %s/%s, %s",
		field("/proc/cpuinfo", "model name"), runtime.NumCPU(), kib/mib, runtime.GOOS, runtime.GOARCH, runtime.Version())
}

// peerVersions reads the libraries' versions from the programs that were built.
func (b *bench) peerVersions() (versions []string) {
	modules := map[string]string{
		"franz": "github.com/twmb/franz-go", "sarama": "github.com/IBM/sarama",
		"kafkago": "github.com/segmentio/kafka-go", "confluent": "github.com/confluentinc/confluent-kafka-go/v2",
	}
	for _, c := range b.clients {
		info, err := buildinfo.ReadFile(filepath.Join(b.bin, c.program))
		if err != nil {
			continue
		}
		for _, dep := range info.Deps {
			if dep.Path == modules[c.program] {
				versions = append(versions, filepath.Base(strings.TrimSuffix(dep.Path, "/v2"))+" "+dep.Version)
			}
		}
	}
	slices.Sort(versions)
	return slices.Compact(versions)
}
