// Command kloop reads Kafka topics to standard output, shows and resets groups,
// and demonstrates the library. Run "kloop help" for its use.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/kloop/kloop"
)

// Exit statuses. The last two are a shell's for SIGINT and SIGPIPE.
const (
	exitOK          = 0
	exitFailed      = 1
	exitUsage       = 2
	exitInterrupted = 130
	exitClosedPipe  = 141
)

// streams are where the command writes. Both must be safe for concurrent use.
type streams struct {
	out, err io.Writer
	terminal bool // out is a terminal
}

// note tells the user something on standard error.
func (s streams) note(format string, args ...any) {
	var text []byte
	for line := range strings.SplitSeq(fmt.Sprintf(format, args...), "\n") {
		text = append(text, "kloop: "...)
		text = append(appendEscaped(text, []byte(strings.TrimPrefix(line, "kloop: "))), '\n')
	}
	_, _ = s.err.Write(text)
}

var errClosedPipe = errors.New("standard output is closed")

// write writes to standard output.
func (s streams) write(text []byte) error {
	_, err := s.out.Write(text)
	return writeError(err)
}

// writeError words the result of a write to standard output.
func writeError(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, syscall.EPIPE):
		return errClosedPipe
	default:
		return fmt.Errorf("cannot write to standard output: %w", err)
	}
}

func (s streams) logger(level slog.Level) kloop.Option {
	return kloop.WithLogger(slog.New(slog.NewTextHandler(s.err, &slog.HandlerOptions{Level: level})))
}

func main() {
	// Otherwise a write to a closed pipe ends the process before it can commit.
	signal.Ignore(syscall.SIGPIPE)
	std := streams{out: os.Stdout, err: os.Stderr, terminal: term.IsTerminal(int(os.Stdout.Fd()))}
	os.Exit(run(interruptible(std), os.Args[1:], std))
}

// interruptible returns a context that ends at the first SIGINT or SIGTERM. The
// second ends the process.
func interruptible(std streams) context.Context {
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	ctx, cancel := context.WithCancel(context.Background())
	go func() {
		<-signals
		go func() { // standard error may be blocked too
			std.note("closing; press Ctrl-C again to quit at once")
		}()
		cancel()
		<-signals
		os.Exit(exitInterrupted)
	}()
	return ctx
}

// usageError is a mistake in the command line.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// run runs the command and returns its exit status.
func run(ctx context.Context, args []string, std streams) int {
	parsed := false
	root := &cobra.Command{
		Use:   "kloop",
		Short: "Read Kafka topics, and show and reset consumer groups",
		Example: `  kloop demo
  kloop consume -b localhost:9092 -t orders -e
  kloop group lag billing -b localhost:9092`,
		SilenceErrors:     true,
		SilenceUsage:      true,
		CompletionOptions: cobra.CompletionOptions{HiddenDefaultCmd: true},
		PersistentPreRun:  func(*cobra.Command, []string) { parsed = true },
	}
	root.AddCommand(consumeCommand(std), groupCommand(std), demoCommand(std))
	root.SetArgs(append([]string{}, args...)) // nil would mean os.Args
	root.SetOut(std.out)
	root.SetErr(std.err)

	cmd, err := root.ExecuteContextC(ctx)
	_, usage := errors.AsType[usageError](err)
	switch {
	case err == nil:
		return exitOK
	case errors.Is(err, errClosedPipe):
		return exitClosedPipe
	case usage || !parsed:
		std.note("%s\nsee '%s --help'", strings.Join(strings.Fields(err.Error()), " "), cmd.CommandPath())
		return exitUsage
	default:
		std.note("%v", err)
		return exitFailed
	}
}
