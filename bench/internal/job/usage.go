package job

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"strings"
	"syscall"
	"time"
)

// usage is what the process has used so far.
type usage struct {
	cpu    time.Duration
	allocs uint64
}

func used() usage {
	u := usage{cpu: cpuTime()}
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	u.allocs = stats.Mallocs
	return u
}

// cpuTime covers all threads, C's too, in user and in system mode.
func cpuTime() time.Duration {
	var ru syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &ru) // fails only on a bad argument
	return time.Duration(ru.Utime.Nano() + ru.Stime.Nano())
}

// peakRSS asks Linux's /proc, because getrusage counts the parent's peak too.
func peakRSS() (uint64, error) {
	status, err := os.ReadFile("/proc/self/status")
	if err != nil {
		return 0, err
	}
	_, rest, ok := strings.Cut(string(status), "VmHWM:")
	if !ok {
		return 0, errors.New("/proc/self/status has no VmHWM")
	}
	var kib uint64
	_, err = fmt.Sscan(rest, &kib)
	return kib << 10, err
}

func liveHeap() uint64 {
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return stats.HeapAlloc
}
