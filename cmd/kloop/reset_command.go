package main

import (
	"github.com/spf13/cobra"
)

const resetHelp = `Move a group's offsets. It prints the old and the new offsets, and changes nothing
without --execute. Stop the group's consumers first: a group with members is
refused, and a consumer that commits without joining would overwrite the change.

Positions (--to), for each partition:
  beginning, end   the oldest record, or only new ones
  stored           the offset that the group has now
  42, -10          offset 42, or 10 before the end
  s@1767225600000  a time, in milliseconds since 1970
  2026-01-01T00:00:00Z
A position outside a partition becomes its beginning or end.

The new offsets have empty metadata, so no finished ranges survive. This does not
move a kloopsql sink, which keeps its offsets in its own database.`

const resetExamples = `  # See what a rewind to a time would do
  kloop group reset billing -b localhost:9092 -t orders --to 2026-01-01T00:00:00Z

  # Skip everything, and keep the old offsets
  kloop group reset billing -b localhost:9092 -t orders --to end --save undo.json --execute

  # Undo that
  kloop group reset billing -b localhost:9092 --restore undo.json --execute`

// resetFlags is the command line of "kloop group reset".
type resetFlags struct {
	connectionFlags
	topics, partitions []string
	to, save, restore  string
	execute            bool
}

func resetCommand(std streams) *cobra.Command {
	var f resetFlags
	cmd := &cobra.Command{
		Use:     "reset GROUP -t TOPIC --to POSITION",
		Short:   "Move a stopped group's offsets",
		Long:    resetHelp,
		Example: resetExamples,
		Args:    oneGroup,
		RunE: func(cmd *cobra.Command, args []string) error {
			r, err := f.reset(std, args[0])
			if err != nil {
				return err
			}
			return f.withAdmin(func(a *admin) error { return r.run(cmd.Context(), a) })
		},
	}
	f.register(cmd)
	flags := cmd.Flags()
	flags.StringSliceVarP(&f.topics, "topic", "t", nil, "the `topics` to move")
	flags.StringSliceVarP(&f.partitions, "partition", "p", nil, "move only these `partitions`")
	flags.StringVar(&f.to, "to", "", "the new `position`; see above")
	flags.StringVar(&f.save, "save", "", "first write the old offsets to this new `file`")
	flags.StringVar(&f.restore, "restore", "", "move to the offsets in a `file` that --save wrote")
	flags.BoolVar(&f.execute, "execute", false, "make the change")
	return cmd
}

// reset checks the flags, before anything connects.
func (f *resetFlags) reset(std streams, name string) (r *reset, err error) {
	r = &reset{std: std, group: name, topics: distinctTopics(f.topics), savePath: f.save, execute: f.execute}
	given := f.cmd.Flags().Changed
	switch {
	case given("save") && f.save == "":
		return nil, usagef("--save is empty")
	case given("restore") && (given("topic") || given("partition") || given("to")):
		return nil, usagef("--restore cannot be combined with -t, -p or --to")
	case given("restore"):
		r.restored, err = loadOffsets(f.restore, name)
		return r, err
	case len(r.topics) == 0:
		return nil, usagef("name a topic with -t")
	case !given("to"):
		return nil, usagef("name a position with --to")
	}
	if r.partitions, err = parsePartitions(f.partitions); err != nil {
		return nil, err
	}
	r.to, err = parseStart("--to", f.to)
	return r, err
}
