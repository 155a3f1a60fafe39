package sim

import (
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/kloop/kloop/tests/history"
)

// The timeouts of every seed. They are short, since virtual time costs a request
// for each heartbeat and fetch.
const (
	heartbeat      = 1500 * time.Millisecond
	session        = 9 * time.Second
	requestTimeout = 4 * time.Second
	closeTimeout   = 10 * time.Second
	maxPoll        = 12 * time.Second
	// stallLimit is how long a reader may be away before it counts as stalled.
	stallLimit = 2500 * time.Millisecond
	// aftermath is how long a member may take to learn what a fault has cost it.
	aftermath    = 2*requestTimeout + heartbeat
	settleWithin = 90 * time.Second
)

// weather is how hard a seed's faults are.
type weather string

const (
	fair weather = "fair" // no faults
	// mild faults must cost nothing: no partition is lost and no record repeated.
	mild  weather = "mild"
	harsh weather = "harsh"
)

// plan is what a seed switches on. Leaving features out of some seeds lets the
// others go deep, and keeps the checker's exceptions from covering everything.
type plan struct {
	Protocol string
	Release  string // of Kafka; empty for the latest
	Weather  weather
	Brokers  int
	Steps    int
	// Whim is the chance that a body, handler or callback makes a call.
	Whim                                                   float64
	Seeks, Failures, Stalls, Deletes, Static, NoAutoCommit bool
	Theme                                                  theme
	extras
}

// theme is a feature that some seeds dwell on.
type theme string

const (
	plain        theme = ""
	transactions theme = "transactions"
	truncations  theme = "truncations"
	readsToEnd   theme = "reads to the end"
)

// themeOf has dice of its own, so that a theme moves no other choice of the plan.
func themeOf(seed uint64) theme {
	if slices.Contains(plainRegressions, seed) {
		return plain
	}
	return pick(newDice(seed, 1), plain, plain, plain, plain, transactions, transactions, truncations, readsToEnd)
}

func newPlan(d *dice, theme theme) plan {
	p := plan{
		Protocol: pick(d, "consumer", "consumer", "consumer", "classic cooperative", "classic cooperative", "classic eager"),
		Weather:  pick(d, fair, mild, mild, harsh, harsh),
		Brokers:  pick(d, 1, 2, 2, 3),
		Steps:    40 + d.n(40),
		Whim:     pick(d, 0.02, 0.06, 0.15),
		Seeks:    d.chance(0.4), Failures: d.chance(0.6), Static: d.chance(0.2), NoAutoCommit: d.chance(0.1),
	}
	p.Stalls = p.Weather == harsh && d.chance(0.6)
	p.Deletes = p.Weather == harsh && d.chance(0.35)
	// Before 4.2 a commit names its topic, so one in flight can land on a new topic.
	if !p.Deletes && d.chance(0.25) {
		p.Release = "4.0"
		if p.Protocol != "consumer" {
			p.Release = pick(d, "2.8", "3.6")
		}
	}
	if p.Theme = theme; theme == transactions {
		// A Seek repeats records on purpose, and a transaction names its topic too.
		p.NoAutoCommit, p.Seeks, p.Deletes = true, false, false
	}
	// When a static member returns, kfake can promise a partition to two members, one
	// of which then waits for it before it calls its share read.
	p.Static = p.Static && (theme != readsToEnd || p.Protocol != "consumer")
	return p
}

func (p plan) checks() history.Config {
	return history.Config{
		SettleWithin: settleWithin, FetchSlack: time.Second, ManualCommits: p.NoAutoCommit, SilentRetention: p.silentRetention(),
	}
}

// dice is a seeded source for any goroutine.
type dice struct {
	mu  sync.Mutex
	rnd *rand.Rand
}

func newDice(seed, stream uint64) *dice { return &dice{rnd: rand.New(rand.NewPCG(seed, stream))} }

// fork returns dice whose use does not disturb these.
func (d *dice) fork() *dice { return newDice(uint64(d.n(1<<30)), uint64(d.n(1<<30))) }

func (d *dice) n(limit int) int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.rnd.IntN(limit)
}

func (d *dice) chance(p float64) bool { return float64(d.n(1e6)) < p*1e6 }

// upTo returns a whole number of milliseconds, often few, so that events coincide.
func (d *dice) upTo(limit time.Duration) time.Duration {
	ms := int(limit.Milliseconds())
	return time.Duration(d.n(pick(d, min(ms, 4), ms, ms)+1)) * time.Millisecond
}

func pick[T any](d *dice, from ...T) T { return from[d.n(len(from))] }

// option is one of several things to do, and its share of the choices.
type option struct {
	weight int
	do     func()
}

func (d *dice) choose(options ...option) {
	total := 0
	for _, o := range options {
		total += o.weight
	}
	n := d.n(total)
	for _, o := range options {
		if n -= o.weight; n < 0 {
			o.do()
			return
		}
	}
}

// when returns weight, or zero for an option that is switched off.
func when(on bool, weight int) int {
	if on {
		return weight
	}
	return 0
}
