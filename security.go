package kloop

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/internal/properties"
)

// WithTLS connects over TLS. The config is copied; an empty one trusts the
// system's roots. Put a client certificate in its Certificates.
func WithTLS(cfg *tls.Config) Option {
	cfg = cfg.Clone()
	return Option{func(c *config) error {
		if cfg == nil {
			return errors.New("WithTLS: the config is nil; pass &tls.Config{} to trust the system's roots")
		}
		c.loop.Wire.TLS = cfg
		return nil
	}}
}

// WithSASLPlain authenticates with SASL/PLAIN, which shows the password to the
// network unless TLS is on.
func WithSASLPlain(user, password string) Option {
	return withPassword("WithSASLPlain", sarama.SASLTypePlaintext, user, password)
}

// WithSCRAMSHA256 authenticates with SASL/SCRAM-SHA-256.
func WithSCRAMSHA256(user, password string) Option {
	return withPassword("WithSCRAMSHA256", sarama.SASLTypeSCRAMSHA256, user, password)
}

// WithSCRAMSHA512 authenticates with SASL/SCRAM-SHA-512.
func WithSCRAMSHA512(user, password string) Option {
	return withPassword("WithSCRAMSHA512", sarama.SASLTypeSCRAMSHA512, user, password)
}

func withPassword(name string, mechanism sarama.SASLMechanism, user, password string) Option {
	return Option{func(c *config) error {
		if user == "" || password == "" {
			return fmt.Errorf("%s: the user or the password is empty", name)
		}
		sasl := &c.useSASL(mechanism).Net.SASL
		sasl.User, sasl.Password = user, password
		return nil
	}}
}

// WithOAuthToken authenticates with SASL/OAUTHBEARER. token is called for each
// new connection, from several goroutines at once, so it should cache. Its
// context ends at the dial timeout or at Close.
func WithOAuthToken(token func(ctx context.Context) (string, error)) Option {
	return Option{func(c *config) error {
		if token == nil {
			return errors.New("WithOAuthToken: the function is nil")
		}
		c.useSASL(sarama.SASLTypeOAuth).Net.SASL.TokenProvider = tokenSource{c, token}
		return nil
	}}
}

// WithOAuthExtensions sends SASL extensions (KIP-342) with each OAUTHBEARER token,
// such as Confluent Cloud's logicalCluster and identityPoolId. The map is copied.
// The token may come from [WithOAuthToken], [WithSarama] or a properties file.
func WithOAuthExtensions(extensions map[string]string) Option {
	extensions = maps.Clone(extensions)
	return Option{func(c *config) error {
		if err := properties.CheckExtensions(extensions); err != nil {
			return fmt.Errorf("WithOAuthExtensions: %w", err)
		}
		c.login.extensions = extensions
		return nil
	}}
}

// loginConfig holds what can be settled only when every option has been applied.
type loginConfig struct {
	extensions map[string]string
	missing    error // the error to return if no option sets up SASL
}

// requireLogin makes NewConsumer fail with missing unless another option sets up SASL.
func requireLogin(missing error) Option {
	return Option{func(c *config) error {
		c.login.missing = fmt.Errorf("properties: %w", missing)
		return nil
	}}
}

// setLogin checks the SASL options against each other, and adds the extensions to the tokens.
func (c *config) setLogin() error {
	cfg := c.loop.Wire.SASL
	switch {
	case cfg == nil && c.login.missing != nil:
		return c.login.missing
	case len(c.login.extensions) == 0:
		return nil
	case cfg == nil || cfg.Net.SASL.Mechanism != sarama.SASLTypeOAuth:
		return errors.New("WithOAuthExtensions: only OAUTHBEARER has extensions; add WithOAuthToken")
	}
	cfg.Net.SASL.TokenProvider = extendedTokens{cfg.Net.SASL.TokenProvider, c.login.extensions}
	return nil
}

// useSASL replaces any earlier login, and returns the new one to be filled in.
func (c *config) useSASL(mechanism sarama.SASLMechanism) *sarama.Config {
	if mechanism != sarama.SASLTypeOAuth {
		c.login.extensions = nil
	}
	cfg := sarama.NewConfig()
	cfg.Net.SASL.Enable, cfg.Net.SASL.Mechanism = true, mechanism
	c.loop.Wire.SASL = cfg
	return cfg
}

// tokenSource adapts the function of WithOAuthToken to sarama.
type tokenSource struct {
	config *config
	token  func(context.Context) (string, error)
}

func (s tokenSource) Token() (*sarama.AccessToken, error) {
	ctx, cancel := context.WithTimeout(s.config.life, s.config.loop.Wire.DialTimeout)
	defer cancel()
	token, err := s.token(ctx)
	if err != nil {
		return nil, err
	}
	return &sarama.AccessToken{Token: token}, nil
}

// extendedTokens adds extensions to those that a provider's tokens already have.
type extendedTokens struct {
	provider   sarama.AccessTokenProvider
	extensions map[string]string
}

func (e extendedTokens) Token() (*sarama.AccessToken, error) {
	token, err := e.provider.Token()
	if err != nil || token == nil {
		return token, err
	}
	all := map[string]string{}
	maps.Copy(all, token.Extensions)
	maps.Copy(all, e.extensions)
	return &sarama.AccessToken{Token: token.Token, Extensions: all}, nil
}
