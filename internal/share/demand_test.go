package share

import (
	"testing"
	"time"
)

// The commands, after each of which the want is printed for the latest load:
//
//	load [workers=N] [idle=N] [ready=N] [waiting=N] [limited] [max-in-flight=N]
//	acquired deliveries=N [bytes=N]
//	started records=N
//	finished records=N each=D
//	fetched took=D
//	wait D
func TestDemand(t *testing.T) {
	runScripts(t, "testdata/demand", func(s *script) func() {
		d := Demand{Budget: 64 << 20}
		var load Load
		return func() {
			switch s.d.Cmd {
			case "load":
				load = Load{
					Workers: s.number("workers"), Idle: s.number("idle"), Ready: s.number("ready"), Waiting: s.number("waiting"),
					Limited: s.d.HasArg("limited"), MaxInFlight: s.number("max-in-flight"),
				}
			case "acquired":
				d.Acquired(1, s.number("bytes"), s.number("deliveries"))
			case "started":
				d.Advance(s.now, Progress{Started: s.number("records")})
			case "finished":
				n := s.number("records")
				d.Advance(s.now, Progress{Finished: n, Busy: time.Duration(n) * s.parseDuration(s.text("each"))})
			case "fetched":
				d.Fetched(s.parseDuration(s.text("took")))
			}
			want := d.Want(s.now, load)
			s.printf("want %d, of which up to %d spare", want.Records, want.Spare)
		}
	})
}
