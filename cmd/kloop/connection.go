package main

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/IBM/sarama"
	"github.com/spf13/cobra"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sasl/oauth"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/internal/properties"
	"github.com/kloop/kloop/internal/wire"
)

// connectionFlags say how to reach a cluster. -b wins over -X, and -X over -F.
type connectionFlags struct {
	brokers, overrides []string
	file               string
	cmd                *cobra.Command
}

func (f *connectionFlags) register(cmd *cobra.Command) {
	f.cmd = cmd
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringSliceVarP(&f.brokers, "brokers", "b", nil, "broker `addresses`, separated by commas")
	flags.StringVarP(&f.file, "properties", "F", "", "read settings from a client.properties `file`")
	flags.StringArrayVarP(&f.overrides, "property", "X", nil, "set one `key=value`, over the file's")
}

// connection is what the connection flags come to.
type connection struct {
	brokers  []string
	options  []kloop.Option
	settings properties.Settings
}

// load reads the settings. Unless asMember is set, the options leave out the
// file's group, so that looking at a cluster with a service's file changes nothing.
func (f *connectionFlags) load(asMember bool) (*connection, error) {
	if asMember {
		return f.loadWith(nil)
	}
	return f.loadWith([]string{"group.id=", "group.instance.id=", "enable.auto.commit=false"})
}

// loadWith reads the settings. The overrides apply to the options alone.
func (f *connectionFlags) loadWith(overrides []string) (*connection, error) {
	var text bytes.Buffer // the file may be a pipe, which can be read only once
	var from io.Reader = strings.NewReader("")
	if f.cmd.Flags().Changed("properties") {
		file, err := os.Open(f.file)
		if err != nil {
			return nil, fmt.Errorf("-F: %w", err)
		}
		defer file.Close()
		from = io.TeeReader(file, &text)
	}
	settings, err := properties.Read(from, f.overrides)
	if err != nil {
		return nil, fmt.Errorf("properties: %w", err)
	}
	if settings.MissingLogin != nil {
		return nil, fmt.Errorf("the command cannot sign in with these settings; a Go program can:\n%w", settings.MissingLogin)
	}
	props, err := kloop.ReadProperties(&text, slices.Concat(f.overrides, overrides)...)
	if err != nil {
		return nil, err
	}

	c := &connection{brokers: props.Brokers, options: props.Options, settings: settings}
	switch {
	case len(f.brokers) > 0:
		c.brokers, err = wire.ParseBrokers(f.brokers)
	case len(c.brokers) == 0:
		return nil, usagef("name a broker with -b, or with bootstrap.servers in the file of -F")
	}
	if err != nil {
		return nil, fmt.Errorf("-b: %w", err)
	}
	if addr, wantsTLS := wire.TLSScheme(f.brokers); wantsTLS && settings.TLS == nil {
		return nil, fmt.Errorf("-b: %s is given as a TLS listener; pass -X security.protocol=SSL, or SASL_SSL", addr)
	}
	return c, nil
}

// adminClient returns a franz-go client, for the requests that kloop has no call for.
func (c *connection) adminClient() (*kgo.Client, error) {
	opts := []kgo.Opt{
		kgo.SeedBrokers(c.brokers...), kgo.ClientID(cmp.Or(c.settings.ClientID, "kloop")), kgo.DisableClientMetrics(),
		kgo.RetryTimeout(retryTimeout), kgo.MetadataMinAge(100 * time.Millisecond),
	}
	if c.settings.DialTimeout != nil {
		opts = append(opts, kgo.DialTimeout(*c.settings.DialTimeout))
	}
	if c.settings.TLS != nil {
		opts = append(opts, kgo.DialTLSConfig(c.settings.TLS))
	}
	if login := c.login(); login != nil {
		opts = append(opts, kgo.SASL(login))
	}
	return kgo.NewClient(opts...)
}

// login returns nil if the settings have no SASL.
func (c *connection) login() sasl.Mechanism {
	password := c.settings.SASL
	switch {
	case c.settings.OAuth != nil:
		return oauth.Oauth(func(ctx context.Context) (oauth.Auth, error) {
			token, err := c.settings.OAuth.Token(ctx)
			return oauth.Auth{Token: token, Extensions: c.settings.Extensions}, err
		})
	case password == nil:
		return nil
	case password.Mechanism == sarama.SASLTypeSCRAMSHA256:
		return scram.Auth{User: password.User, Pass: password.Password}.AsSha256Mechanism()
	case password.Mechanism == sarama.SASLTypeSCRAMSHA512:
		return scram.Auth{User: password.User, Pass: password.Password}.AsSha512Mechanism()
	default:
		return plain.Auth{User: password.User, Pass: password.Password}.AsMechanism()
	}
}
