package main

import (
	"context"
	"fmt"
	"strconv"
	"time"

	"github.com/spf13/cobra"
)

const lagHelp = `Show how far a group is behind in each partition, without joining it.

  COMMITTED  the group's offset; in a share group, its start offset
  LAG        offsets from there to the end, without those that retention deleted
  TIME       the age of the oldest record that is not committed
  RATE       with --watch: records committed each second, over the last minute
  CATCH-UP   with --watch: how long until the lag is 0, if it goes on like this

A partition with nothing committed shows "-", and is left out of the total. In
a share group TIME is an upper bound, as the reported start offset can trail.`

// clearScreen moves a terminal's cursor to the top and erases the screen.
const clearScreen = "\x1b[H\x1b[2J"

// lagFlags is the command line of "kloop group lag".
type lagFlags struct {
	connectionFlags
	std         streams
	json, watch bool
	interval    time.Duration
}

func lagCommand(std streams) *cobra.Command {
	f := lagFlags{std: std}
	cmd := &cobra.Command{
		Use:   "lag GROUP",
		Short: "Show a group's lag in records and in time",
		Long:  lagHelp,
		Args:  oneGroup,
		RunE: func(cmd *cobra.Command, args []string) error {
			if f.interval <= 0 {
				return usagef("--interval is %v; pass a time such as 5s", f.interval)
			}
			return f.withAdmin(func(a *admin) error {
				if f.watch {
					return f.showRepeatedly(cmd.Context(), a, args[0])
				}
				return f.showOnce(cmd.Context(), a, args[0])
			})
		},
	}
	f.register(cmd)
	flags := cmd.Flags()
	flags.BoolVarP(&f.json, "json", "J", false, "write each measurement as one line of JSON")
	flags.BoolVarP(&f.watch, "watch", "w", false, "measure until Ctrl-C, and show the rate and the time to catch up")
	flags.DurationVar(&f.interval, "interval", 2*time.Second, "the `time` between the measurements of --watch")
	return cmd
}

// showOnce fails after it has shown the rest if some partitions could not be looked up.
func (f *lagFlags) showOnce(ctx context.Context, a *admin, name string) error {
	report, err := a.measureLag(ctx, name)
	if err != nil {
		return err
	}
	if err := f.show(report); err != nil {
		return err
	}
	return report.incomplete
}

// showRepeatedly goes on through failures once a first measurement has worked.
func (f *lagFlags) showRepeatedly(ctx context.Context, a *admin, name string) error {
	var history lagHistory
	for {
		report, err := a.measureLag(ctx, name)
		switch {
		case ctx.Err() != nil:
			return nil
		case err != nil && len(history) == 0:
			return err
		case err != nil:
			f.std.note("%v", err)
		default:
			history.add(report)
			if err := f.show(report); err != nil {
				return err
			}
			if report.incomplete != nil {
				f.std.note("%v", report.incomplete)
			}
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(f.interval):
		}
	}
}

func (f *lagFlags) show(report *lagReport) error {
	var out []byte
	switch {
	case f.json:
		out = appendJSON(nil, report, f.std.terminal)
	case f.watch && f.std.terminal:
		out = f.appendReport([]byte(clearScreen), report)
	case f.watch:
		out = append(f.appendReport(nil, report), '\n')
	default:
		out = f.appendReport(nil, report)
	}
	err := f.std.write(out)
	if report.noAges != nil {
		f.std.note("%v", report.noAges)
	}
	return err
}

func (f *lagFlags) appendReport(out []byte, report *lagReport) []byte {
	title := fmt.Sprintf("Group %s (%s) is %s, with %s, at %s",
		report.Name, report.Type, report.State, count(report.Members, "member"), report.Time.Format(time.TimeOnly))
	out = append(appendEscaped(out, []byte(title)), '\n')

	header := []string{"TOPIC", "PARTITION", "OWNER", "COMMITTED", "END", "LAG", "TIME"}
	if f.watch {
		header = append(header, "RATE", "CATCH-UP")
	}
	rows := [][]string{header}
	for _, p := range report.Partitions {
		row := []string{p.Topic, strconv.Itoa(int(p.Partition)), nameMembers(p.Owners), numberCell(p.Committed), numberCell(p.End)}
		rows = append(rows, append(row, f.lagCells(p.lag)...))
	}
	rows = append(rows, append([]string{"TOTAL", " ", " ", " ", " "}, f.lagCells(report.Total)...))
	return appendTable(out, rows)
}

func (f *lagFlags) lagCells(l lag) []string {
	cells := []string{numberCell(l.Records), secondsCell(l.Seconds)}
	switch {
	case !f.watch:
		return cells
	case l.Rate == nil:
		return append(cells, unknown, unknown)
	case l.CatchUpSeconds == nil:
		return append(cells, fmt.Sprintf("%.1f/s", *l.Rate), "never")
	default:
		return append(cells, fmt.Sprintf("%.1f/s", *l.Rate), secondsCell(l.CatchUpSeconds))
	}
}

func secondsCell(seconds *float64) string {
	const day = 24 * 60 * 60
	switch {
	case seconds == nil:
		return unknown
	case *seconds >= 2*day:
		return fmt.Sprintf("%.1fd", *seconds/day)
	default:
		return time.Duration(*seconds * float64(time.Second)).Round(time.Second).String()
	}
}
