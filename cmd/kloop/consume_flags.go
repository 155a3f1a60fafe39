package main

import (
	"cmp"
	"log/slog"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kloop/kloop"
)

const consumeHelp = `Write the records of Kafka topics to standard output. All else goes to standard
error. The short flags are kcat's.

Without -G, every partition is read from its beginning and nothing is committed.
With -G, a record counts as done only once it has been written. The first Ctrl-C
commits and leaves the group; the second quits at once. To move a whole group, use
"kloop group reset": -o moves only the partitions of which a record is read.

With --share it takes records from a share group's queue, and accepts each once it
has been written. By default a new share group starts at the end.

Offsets (-o), for each partition:
  beginning, end   the oldest record, or only new ones
  stored           the group's committed offset; the default with -G
  42, -10          offset 42, or 10 before the end
  s@1767225600000  a time, in milliseconds since 1970
  2026-01-01T00:00:00Z

Format (-f):
  %s value   %S its length, -1 if null   %R the same as 4 big-endian bytes
  %k key     %K its length, -1 if null   %h headers, as name=value,...
  %t topic   %p partition   %o offset    %T timestamp in milliseconds
  %% \n \r \t \\ \xNN

On a terminal, control characters in records are escaped. In JSON, a field that
is not UTF-8 is in base64, and "<field>_encoding" says so.`

const consumeExamples = `  # Print a topic and exit
  kloop consume -b localhost:9092 -t orders -e

  # The last 10 records of partition 3, with their offsets and keys
  kloop consume -b localhost:9092 -t orders -p 3 -o -10 -e -f '%o %k %s\n'

  # Follow two topics as a member of a group, as JSON Lines
  kloop consume -b localhost:9092 -G audit -J orders refunds

  # 100 records from a cloud cluster, starting at a time
  kloop consume -F client.properties -t orders -o 2026-01-01T00:00:00Z -c 100`

// consumeFlags is the command line as it was typed.
type consumeFlags struct {
	connectionFlags
	topics, partitions      []string
	group, share            string
	offset, count           string
	format, delim, keyDelim string
	toEnd, json, nulls      bool
	quiet, verbose          bool
}

func (f *consumeFlags) given(flag string) bool { return f.cmd.Flags().Changed(flag) }

func consumeCommand(std streams) *cobra.Command {
	var f consumeFlags
	cmd := &cobra.Command{
		Use:     "consume [flags] [topic]...",
		Short:   "Write the records of topics to standard output",
		Long:    consumeHelp,
		Example: consumeExamples,
		RunE: func(cmd *cobra.Command, topics []string) error {
			f.topics = append(f.topics, topics...)
			j, err := f.job(std)
			if err != nil {
				return err
			}
			if f.share != "" {
				return j.runShare(cmd.Context())
			}
			return j.run(cmd.Context())
		},
	}
	f.register(cmd)
	flags := cmd.Flags()
	flags.StringSliceVarP(&f.topics, "topic", "t", nil, "`topics` to read; they may also follow the flags")
	flags.StringSliceVarP(&f.partitions, "partition", "p", nil, "read only these `partitions`, without joining a group")
	flags.StringVarP(&f.group, "group", "G", "", "join this `group` and commit to it")
	flags.StringVar(&f.share, "share", "", "join this share `group` and accept what is written")
	flags.StringVarP(&f.offset, "offset", "o", "", "`where` to start; see above")
	flags.StringVarP(&f.count, "count", "c", "", "exit after `n` records")
	flags.BoolVarP(&f.toEnd, "exit", "e", false, "exit at the end of every partition")
	flags.StringVarP(&f.format, "format", "f", "", "write each record in this `format`; see above")
	flags.BoolVarP(&f.json, "json", "J", false, "write JSON Lines")
	flags.StringVarP(&f.keyDelim, "key-delimiter", "K", "", "write the key and this `text` before the value")
	flags.StringVarP(&f.delim, "delimiter", "D", "", "write this `text` after the value, not a newline")
	flags.BoolVarP(&f.nulls, "null", "Z", false, "write a null or empty key or value as NULL")
	flags.BoolVarP(&f.quiet, "quiet", "q", false, "report only errors")
	flags.BoolVarP(&f.verbose, "verbose", "v", false, "log what the consumer does")
	flags.BoolP("consumer", "C", false, "no effect; kcat needs it")
	flags.BoolP("unbuffered", "u", false, "no effect; output is never held back")
	return cmd
}

// job checks the flags, before anything connects.
func (f *consumeFlags) job(std streams) (*job, error) {
	j := &job{std: std, quiet: f.quiet, group: f.group, toEnd: f.toEnd, topics: distinctTopics(f.topics)}
	switch {
	case len(j.topics) == 0:
		return nil, usagef("name a topic with -t")
	case f.given("group") && strings.TrimSpace(f.group) == "":
		return nil, usagef("-G is empty")
	case f.quiet && f.verbose:
		return nil, usagef("pass -q or -v, not both")
	}
	err := f.checkShare()
	if err != nil {
		return nil, err
	}
	if f.given("count") {
		j.count, err = parseNumber(f.count, 64)
		if err != nil || j.count < 1 {
			return nil, usagef("-c is %s; pass a number that is at least 1", f.count)
		}
	}
	if j.partitions, err = parsePartitions(f.partitions); err != nil {
		return nil, err
	}
	if j.start, err = f.start(); err != nil {
		return nil, err
	}
	if j.encode, err = f.encoder(std.terminal); err != nil {
		return nil, usageError{err}
	}
	if f.share != "" {
		return j, f.configureShare(j)
	}
	return j, f.configure(j)
}

func (f *consumeFlags) start() (start, error) {
	usual := "beginning"
	if f.group != "" {
		usual = "stored"
	}
	s, err := parseStart("-o", cmp.Or(strings.TrimSpace(f.offset), usual))
	if s.kind == atStored && f.group == "" {
		return start{}, usagef("-o stored needs a group; pass -G")
	}
	return s, err
}

func (f *consumeFlags) encoder(terminal bool) (encoder, error) {
	delimited := f.given("delimiter") || f.given("key-delimiter")
	switch {
	case f.json && (f.given("format") || delimited):
		return nil, usagef("-J cannot be combined with -f, -K or -D")
	case f.given("format") && delimited:
		return nil, usagef("-f cannot be combined with -K or -D; put the delimiters in the format")
	case f.json:
		return jsonEncoder(terminal), nil
	}
	style := style{escape: terminal, nulls: f.nulls}
	if f.given("format") {
		return style.formatEncoder(f.format)
	}
	literal := strings.NewReplacer("%", "%%")
	var before string
	if f.given("key-delimiter") {
		before = "%k" + literal.Replace(f.keyDelim)
	}
	if !f.given("delimiter") {
		f.delim = `\n`
	}
	return style.formatEncoder(before + "%s" + literal.Replace(f.delim))
}

func (f *consumeFlags) logLevel() slog.Level {
	switch {
	case f.quiet:
		return slog.LevelError
	case f.verbose:
		return slog.LevelDebug
	}
	return slog.LevelWarn
}

// configure sets the job's connection and options.
func (f *consumeFlags) configure(j *job) (err error) {
	j.connection, err = f.load(f.group != "")
	if err != nil {
		return err
	}
	settings := j.connection.settings
	if len(settings.Unused) > 0 {
		j.inform("settings not used: %s", strings.Join(settings.Unused, ", "))
	}

	// kcat, too, leaves out aborted transactions unless isolation.level says otherwise.
	j.options = append([]kloop.Option{kloop.WithReadCommitted(), j.std.logger(f.logLevel())}, j.connection.options...)
	if j.start.kind == atOffset {
		// An offset past the end must not turn into the whole log.
		j.options = append(j.options, kloop.WithOffsetReset(kloop.ResetLatest))
	}
	switch {
	case f.group != "":
		j.options = append(j.options, kloop.WithGroup(f.group))
		if settings.AutoCommit != nil && *settings.AutoCommit == 0 {
			j.std.note("enable.auto.commit is false, so nothing will be committed; to commit, pass -X enable.auto.commit=true")
		}
	case settings.Group != "":
		j.inform("group.id is not used; pass -G %s to join that group and commit to it", settings.Group)
	case settings.InstanceID != "":
		j.inform("group.instance.id is not used without -G")
	}
	return nil
}
