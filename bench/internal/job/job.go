// Package job is the part of the benchmark that runs in a client's process. It
// does all the timing and checking, so that every client is measured by the
// same code; a client only supplies a [Reader].
package job

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"runtime/pprof"
	"time"
)

// The settings of a tuned client.
const (
	// NearPartitionBytes is for loopback, where larger fetches only cost memory.
	NearPartitionBytes = 1 << 20
	// FarPartitionBytes is for a slow link. It is about twice what one has under way.
	FarPartitionBytes = 16 << 20
	FetchWait         = 500 * time.Millisecond
	CommitInterval    = 5 * time.Second
	// QueueRecords is for the clients that queue decoded records.
	QueueRecords = 4096
)

// Workers is how many kloop's Run gets.
const Workers = 8

// Tuned is the variant of a peer that does not keep its defaults.
const Tuned = "tuned"

// Mode says what is measured.
type Mode string

// The modes.
const (
	Backlog  Mode = "backlog"  // read the whole topic, again and again until Duration is used up
	Delay    Mode = "delay"    // read one record from each partition, say Ready, then time the rest
	Handover Mode = "handover" // let a second member join each of Trials groups
	Close    Mode = "close"    // catch up and close, Trials times
	Idle     Mode = "idle"     // catch up, wait for Settle, then count CPU for Duration
	Stall    Mode = "stall"    // hold the first record until the heap has been level for Duration
	Link     Mode = "link"     // say Ready at the first record, and read for Duration at most
)

// Protocol is a group protocol. The zero value is the client's default.
type Protocol string

// The protocols.
const (
	KIP848      Protocol = "KIP-848"
	Cooperative Protocol = "cooperative"
)

// Spec is one process's orders.
type Spec struct {
	Mode     Mode
	Variant  string // a client's own name for a way to read
	Protocol Protocol
	Broker   string
	CAFile   string // turns TLS on
	Topic    string
	Group    string
	// Counts is the number of records to read from each partition.
	Counts []int64
	// Deep puts every byte of keys and values in the checksum.
	Deep bool
	// PartitionBytes is what a tuned client asks for from each partition.
	PartitionBytes int
	// Handler is the time that each record takes in the Link mode.
	Handler time.Duration

	Duration, Settle, Heartbeat time.Duration
	Trials                      int
	Profile                     string // a file for the CPU profile
}

// Result is a process's answer. Only the fields of its mode are set.
type Result struct {
	Ready bool // more is to come

	Passes     []Tally
	CPU, Wall  time.Duration
	Allocs     uint64
	PeakRSS    uint64
	LiveHeap   uint64
	Goroutines int
	Times      []time.Duration
	Moves      []Move
	// First and Last are when the first and the last record came.
	First, Last time.Time

	// running is closed after the answer, since some clients wait out a fetch.
	running *member
}

// Reader joins the group and gives m every record, in order within each
// partition. When ctx ends it closes its client and returns nil.
type Reader func(ctx context.Context, spec Spec, m *Meter) error

// Main takes Specs from standard input and prints Results, all as JSON. It exits
// as soon as standard input is closed.
func Main(read Reader) {
	orders := make(chan Spec, 1)
	go func() {
		for in := json.NewDecoder(os.Stdin); ; {
			var spec Spec
			if err := in.Decode(&spec); errors.Is(err, io.EOF) {
				os.Exit(0)
			} else if err != nil {
				log.Fatalf("this program takes its orders from the benchmark: %v", err)
			}
			orders <- spec
		}
	}()
	for spec := range orders {
		if err := serve(read, spec); err != nil {
			log.Fatal(err)
		}
	}
}

func serve(read Reader, spec Spec) error {
	measure, ok := map[Mode]func(Reader, Spec) (Result, error){
		Backlog: backlog, Delay: delay, Handover: handover, Close: closing, Idle: idle, Stall: stall, Link: overLinks,
	}[spec.Mode]
	if !ok {
		return fmt.Errorf("unknown mode %q", spec.Mode)
	}
	if spec.Profile != "" {
		file, err := os.Create(spec.Profile)
		if err != nil {
			return err
		}
		defer file.Close()
		if err := pprof.StartCPUProfile(file); err != nil {
			return err
		}
	}
	result, err := measure(read, spec)
	pprof.StopCPUProfile()
	if err != nil {
		return err
	}
	if err := send(result); err != nil || result.running == nil {
		return err
	}
	return result.running.stop()
}

func send(r Result) error { return json.NewEncoder(os.Stdout).Encode(r) }

// TLS returns the config for the broker, or nil for plain text.
func (s Spec) TLS() (*tls.Config, error) {
	if s.CAFile == "" {
		return nil, nil
	}
	pem, err := os.ReadFile(s.CAFile)
	if err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(pem) {
		return nil, fmt.Errorf("%s holds no certificate", s.CAFile)
	}
	return &tls.Config{RootCAs: roots}, nil
}

// Nth returns the spec for the nth of its groups.
func (s Spec) Nth(n int) Spec {
	s.Group = fmt.Sprintf("%s-%d", s.Group, n)
	return s
}

// Unless returns err, or nil if ctx has ended, which is how a Reader is stopped.
func Unless(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return nil
	}
	return err
}
