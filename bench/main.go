// Command bench measures kloop against the other Go clients, and says which of
// its targets are met. Run it on Linux, in its own directory:
//
//	go run .         # everything, on kfake and on Apache Kafka
//	go run . -quick  # a short check that it all works
//
// It fails if a client fails or reads the wrong records, but not for a missed
// target. README.md describes the method.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"
)

// plan is how long and how often things are measured.
type plan struct {
	shrink              int // divides records, and partitions where there are many
	rounds, delayRounds int
	readFor             time.Duration // after which a process starts no new pass
	probes              int           // records in a round of delays
	trials              int           // of a handover or a close
	heartbeat           time.Duration
	level               time.Duration // for which a stalled reader's heap must not grow
	linkFor             time.Duration // after which a read over real links is cut short
	javaWarmUp          time.Duration
}

var (
	fullPlan = plan{
		shrink: 1, rounds: 4, delayRounds: 4, readFor: 200 * time.Millisecond, probes: 250,
		trials: 11, heartbeat: 5 * time.Second, level: time.Second, linkFor: 6 * time.Second, javaWarmUp: 4 * time.Second,
	}
	quickPlan = plan{
		shrink: 50, rounds: 1, delayRounds: 1, probes: 10,
		trials: 2, heartbeat: 500 * time.Millisecond, level: 200 * time.Millisecond, linkFor: 2 * time.Second,
	}
)

func (p plan) size(w workload) workload {
	if w.records /= p.shrink; w.partitions >= 1000 {
		w.partitions /= p.shrink
	}
	return w
}

// bench is one run.
type bench struct {
	plan              plan
	brokers, subjects []string
	clients           []client
	cases             *regexp.Regexp
	classpath         string // Kafka's jars; empty on kfake
	profile           bool
	out, bin, keyFile string
}

func main() {
	log.SetFlags(log.Ltime)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := command(ctx)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func command(ctx context.Context) error {
	var clientNames []string
	subjectNames := names(workloads)
	for _, s := range scenarios {
		subjectNames = append(subjectNames, s.name)
	}
	for _, c := range clients {
		clientNames = append(clientNames, c.name)
	}
	b := &bench{plan: fullPlan, cases: regexp.MustCompile("")}
	brokers := choose("brokers", []string{"kfake", "kafka"}, "; kafka is KAFKA_BROKERS if that is set, or else is started")
	subjects := choose("workloads", subjectNames, "")
	chosen := choose("clients", clientNames, "")
	flag.Func("cases", "a `regexp` for the names of the link cases (default all)", func(expr string) (err error) {
		b.cases, err = regexp.Compile(expr)
		return err
	})
	quick := flag.Bool("quick", false, "a short check, on kfake unless -brokers is given; its figures mean nothing")
	rounds := flag.Int("rounds", fullPlan.rounds, "rounds of reading each workload")
	delayRounds := flag.Int("delay-rounds", fullPlan.delayRounds, "rounds of measuring each workload's delay")
	trials := flag.Int("trials", fullPlan.trials, "trials of a handover and of a close")
	readFor := flag.Duration("time", fullPlan.readFor, "a client reads its topic again until this much time has passed")
	saved := flag.String("publish", "", "measure nothing, but put this results `file` into RESULTS.md and the manual's chart")
	flag.BoolVar(&b.profile, "profile", false, "write a CPU profile of each client's last round to the output directory")
	flag.StringVar(&b.out, "out", "out", "the `directory` for results, tables, the chart and the programs")
	flag.Parse()
	if *quick {
		b.plan = quickPlan
	}
	b.brokers, b.subjects = *brokers, *subjects
	if *quick {
		b.brokers = []string{"kfake"}
	}
	flag.Visit(func(f *flag.Flag) {
		switch f.Name {
		case "brokers":
			b.brokers = *brokers
		case "rounds":
			b.plan.rounds = *rounds
		case "delay-rounds":
			b.plan.delayRounds = *delayRounds
		case "trials":
			b.plan.trials = *trials
		case "time":
			b.plan.readFor = *readFor
		}
	})
	b.clients = slices.DeleteFunc(slices.Clone(clients), func(c client) bool { return !slices.Contains(*chosen, c.name) })

	_, err := os.Stat("clients/floor")
	switch {
	case flag.NArg() > 0:
		return fmt.Errorf("unexpected argument %q; see -help", flag.Arg(0))
	case err != nil:
		return errors.New("run this command in the bench directory")
	case b.plan.rounds < 1 || b.plan.trials < 1 || b.plan.delayRounds < 0:
		return errors.New("-rounds and -trials must be at least 1, and -delay-rounds at least 0")
	case *saved != "":
		return publish(*saved)
	}
	return b.all(ctx)
}

// choose defines a flag that picks some of the names, and by default all.
func choose(name string, names []string, note string) *[]string {
	picked := names
	flag.Func(name, "a comma-separated `list` from "+strings.Join(names, ", ")+" (default all)"+note, func(list string) error {
		picked = strings.Split(list, ",")
		for _, one := range picked {
			if !slices.Contains(names, one) {
				return fmt.Errorf("%q is not one of %s", one, strings.Join(names, ", "))
			}
		}
		return nil
	})
	return &picked
}

// among returns those of some clients that were chosen and can run.
func (b *bench) among(some ...client) []client {
	return slices.DeleteFunc(slices.Clone(some), func(c client) bool {
		return !slices.Contains(b.clients, c) || c.program == java.program && b.classpath == ""
	})
}

func (b *bench) all(ctx context.Context) (err error) {
	if b.out, err = filepath.Abs(b.out); err != nil {
		return err
	}
	b.bin, b.keyFile = filepath.Join(b.out, "bin"), filepath.Join(b.out, "loopback.pem")
	if err := os.MkdirAll(b.bin, 0o755); err != nil {
		return err
	}
	if err := errors.Join(b.build(ctx), writeKey(b.keyFile)); err != nil {
		return err
	}
	r := &results{
		Date: time.Now().UTC().Format(time.DateOnly), Machine: describeMachine(), Versions: b.peerVersions(),
		Command: strings.Join(append([]string{"go run ."}, os.Args[1:]...), " "),
	}
	for _, name := range b.brokers {
		err = errors.Join(err, b.on(ctx, name, r))
	}
	fmt.Print(r.report())
	if b.plan.shrink > 1 {
		fmt.Println("This was a quick run on shrunken topics: its figures and verdicts mean nothing.")
	}
	return err
}

// on measures all that was chosen on one broker. A failure does not stop the rest.
func (b *bench) on(ctx context.Context, name string, r *results) (failures error) {
	var on broker = fake{b}
	b.classpath = ""
	f := &figures{Broker: "kfake", Samples: map[string]series{}}
	if name == "kafka" {
		k, stop, err := b.startKafka(ctx)
		if err != nil {
			return err
		}
		defer stop()
		on, f.Broker = k, strings.TrimSpace("Kafka "+k.version)
	}
	r.Brokers = append(r.Brokers, f)
	step := func(subject string, measure func() error) {
		if !slices.Contains(b.subjects, subject) || ctx.Err() != nil {
			return
		}
		began := time.Now()
		switch err := errors.Join(measure(), r.save(b.out)); {
		case errors.Is(err, errNoTLS):
			log.Printf("%s on %s: skipped: %v", subject, f.Broker, err)
		case err != nil:
			log.Printf("%s on %s: FAILED: %v", subject, f.Broker, err)
			failures = errors.Join(failures, fmt.Errorf("%s on %s: %w", subject, f.Broker, err))
		default:
			log.Printf("%s on %s: %.1f s", subject, f.Broker, time.Since(began).Seconds())
		}
	}
	for _, w := range workloads {
		step(w.name, func() error { return b.measure(ctx, on, w, f) })
	}
	for _, s := range scenarios {
		if name == "kfake" || !s.fakeOnly {
			step(s.name, func() error { return s.run(b, ctx, on, f) })
		}
	}
	return errors.Join(failures, ctx.Err())
}
