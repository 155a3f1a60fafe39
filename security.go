package kloop

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"

	"github.com/IBM/sarama"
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

func (c *config) useSASL(mechanism sarama.SASLMechanism) *sarama.Config {
	cfg := sarama.NewConfig()
	cfg.Net.SASL.Enable, cfg.Net.SASL.Mechanism = true, mechanism
	c.loop.Wire.SASL = cfg
	return cfg
}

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
