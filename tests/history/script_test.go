package history_test

import (
	"slices"
	"time"

	h "github.com/kloop/kloop/tests/history"
)

var (
	p0     = h.Partition{Topic: "t"}
	only   = []h.Partition{p0}
	config = h.Config{SettleWithin: time.Minute, FetchSlack: time.Second}
)

// The goroutines of a script's members.
const (
	reader = 1
	other  = 2
)

type steps = []h.Event

// play checks a history in which p0 has ten records, and members a and b read
// throughout. Event i is at time i+1, plus the pauses before it.
func play(cfg h.Config, script ...steps) []h.Violation {
	all := slices.Concat(
		steps{{Kind: h.Produced, Partition: p0, End: 10}},
		begin("a", reader, h.Read), begin("b", reader, h.Read),
		slices.Concat(script...),
		end("a", reader), end("b", reader),
	)
	var now, delivered, marking, revoking int64
	for i := range all {
		e := &all[i]
		now += 1 + e.At
		switch e.At = now; e.Kind {
		case h.Deliver:
			if e.Offset == 0 && delivered == 0 {
				delivered = now
			}
		case h.Call:
			if e.Op == h.OnRevoked {
				revoking = now
			}
		case h.DelayOver:
			e.Began = revoking
		case h.Mark:
			marking = now
		case h.Marked:
			e.Delivered, e.Began = delivered, marking
		default:
		}
	}
	return h.Check(cfg, all)
}

func pause(d time.Duration) steps { return steps{{Kind: h.Note, At: int64(d)}} }

func event(kind h.Kind, member string, offset int64) steps {
	return steps{{Kind: kind, Member: member, Sub: "s", Partition: p0, Offset: offset}}
}

func begin(member string, g int64, op h.Op) steps {
	return steps{{Kind: h.Call, Member: member, Sub: "s", G: g, Op: op, Partitions: only}}
}

func end(member string, g int64) steps { return steps{{Kind: h.Return, Member: member, G: g}} }

func call(member string, g int64, op h.Op) steps {
	return slices.Concat(begin(member, g, op), end(member, g))
}

func assigned(member string) steps { return call(member, reader, h.OnAssigned) }
func revoked(member string) steps  { return call(member, reader, h.OnRevoked) }
func lost(member string) steps     { return call(member, reader, h.OnLost) }

func move(member string, op h.Op, offset, to int64) steps {
	return append(steps{{Kind: h.Call, Member: member, Sub: "s", G: reader, Op: op, Partition: p0, Offset: offset, End: to}}, end(member, reader)...)
}

// read delivers records and finishes each.
func read(member string, offsets ...int64) (all steps) {
	for _, offset := range offsets {
		all = slices.Concat(all, event(h.Deliver, member, offset), event(h.Done, member, offset))
	}
	return all
}

func commit(member string, offset int64) steps {
	return slices.Concat(event(h.Commit, member, offset), event(h.Stored, member, offset))
}

// markFirst is an accepted mark of the first delivery of offset 0.
func markFirst(member string) steps {
	return slices.Concat(event(h.Mark, member, 0), event(h.Marked, member, 0))
}

func with(change func(*h.Event), script ...steps) steps {
	all := slices.Concat(script...)
	for i := range all {
		change(&all[i])
	}
	return all
}

func inLease(id int64, script ...steps) steps {
	return with(func(e *h.Event) { e.Lease = id }, script...)
}

func inSub(name string, script ...steps) steps {
	return with(func(e *h.Event) { e.Sub = name }, script...)
}

func keyed(key string, script ...steps) steps {
	return with(func(e *h.Event) { e.Order, e.Key = h.ByKey, key }, script...)
}

func unordered(script ...steps) steps {
	return with(func(e *h.Event) { e.Order = h.Unordered }, script...)
}

func failing(script steps) steps { return with(func(e *h.Event) { e.Err = "failed" }, script) }
