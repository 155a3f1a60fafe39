package main

import (
	"errors"
	"strings"

	"github.com/spf13/cobra"
)

func groupCommand(std streams) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "group",
		Short: "List groups, show their lag, and reset their offsets",
		Long:  "Look at classic, KIP-848 and share groups, and reset their offsets. No command\nhere joins a group.",
		Example: `  kloop group list -b localhost:9092
  kloop group lag billing -b localhost:9092 --watch
  kloop group reset billing -b localhost:9092 -t orders --to beginning`,
		Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error { return usagef("name a command: list, lag or reset") },
	}
	cmd.AddCommand(listCommand(std), lagCommand(std), resetCommand(std))
	return cmd
}

// oneGroup checks that the only argument is a group's name.
func oneGroup(_ *cobra.Command, args []string) error {
	if len(args) != 1 || strings.TrimSpace(args[0]) == "" {
		return usagef("name one group")
	}
	return nil
}

// withAdmin connects as the flags say, and calls use.
func (f *connectionFlags) withAdmin(use func(*admin) error) error {
	c, err := f.load(false)
	if err != nil {
		return err
	}
	return withAdmin(f.cmd.Context(), c, use)
}

func listCommand(std streams) *cobra.Command {
	var connect connectionFlags
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "list",
		Short: "List the cluster's groups, with their types and states",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return connect.withAdmin(func(a *admin) error {
				groups, err := a.listGroups(cmd.Context())
				return errors.Join(err, std.write(formatGroups(groups, asJSON, std.terminal)))
			})
		},
	}
	connect.register(cmd)
	cmd.Flags().BoolVarP(&asJSON, "json", "J", false, "write one line of JSON for each group")
	return cmd
}

func formatGroups(groups []group, asJSON, terminal bool) (out []byte) {
	if asJSON {
		for _, g := range groups {
			out = appendJSON(out, g, terminal)
		}
		return out
	}
	rows := [][]string{{"GROUP", "TYPE", "STATE"}}
	for _, g := range groups {
		rows = append(rows, []string{g.Name, string(g.Type), g.State})
	}
	return appendTable(nil, rows)
}
