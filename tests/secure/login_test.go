package secure_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

// setup makes a consumer's security options.
type setup func(*env) []kloop.Option

func with(opts ...kloop.Option) setup { return func(*env) []kloop.Option { return opts } }

func overTLS(opts ...kloop.Option) setup {
	return func(e *env) []kloop.Option { return append(opts, kloop.WithTLS(e.pki.trusting())) }
}

func kerberos(password string) setup {
	return func(e *env) []kloop.Option { return []kloop.Option{e.withKerberos(password)} }
}

func TestReadsAndCommitsWithEachKindOfSecurity(t *testing.T) {
	t.Parallel()
	oauth := saramaSASL(sarama.SASLTypeOAuth, "")
	oauth.Net.SASL.TokenProvider = tokenProvider{}
	for name, tc := range map[string]struct {
		listener listener
		setup    setup
		realOnly bool
	}{
		"TLS": {listener: tlsOnly, setup: overTLS()},
		"client certificate": {listener: mutualTLS, setup: func(e *env) []kloop.Option {
			return []kloop.Option{kloop.WithTLS(e.pki.withCertificate())}
		}},
		"PLAIN":           {listener: saslOnly, setup: with(kloop.WithSASLPlain("reader", password))},
		"SCRAM-SHA-256":   {listener: saslOnly, setup: with(kloop.WithSCRAMSHA256("reader", password))},
		"SCRAM-SHA-512":   {listener: saslOnly, setup: with(kloop.WithSCRAMSHA512("reader", password))},
		"SCRAM over TLS":  {listener: saslTLS, setup: overTLS(kloop.WithSCRAMSHA512("reader", password))},
		"OAUTHBEARER":     {listener: saslOnly, setup: with(withToken(time.Hour)), realOnly: true},
		"GSSAPI password": {listener: saslOnly, setup: kerberos(password), realOnly: true},
		"GSSAPI keytab":   {listener: saslOnly, setup: kerberos(""), realOnly: true},

		"sarama PLAIN":       {listener: saslOnly, setup: with(kloop.WithSarama(saramaSASL(sarama.SASLTypePlaintext, password)))},
		"sarama OAUTHBEARER": {listener: saslOnly, setup: with(kloop.WithSarama(oauth)), realOnly: true},
		"sarama client certificate": {listener: mutualTLS, setup: func(e *env) []kloop.Option {
			cfg := sarama.NewConfig()
			cfg.Net.TLS.Enable, cfg.Net.TLS.Config = true, e.pki.withCertificate()
			return []kloop.Option{kloop.WithSarama(cfg)}
		}},
		"sarama SCRAM with no client of its own": {
			listener: saslTLS, setup: overTLS(kloop.WithSarama(saramaSASL(sarama.SASLTypeSCRAMSHA512, password))),
		},
		"an option wins over a later sarama config": {listener: saslOnly, setup: with(
			kloop.WithSCRAMSHA256("reader", password), kloop.WithSarama(saramaSASL(sarama.SASLTypePlaintext, wrongPassword)),
		)},
	} {
		t.Run(name, func(t *testing.T) {
			if tc.realOnly {
				needReal(t)
			}
			e := open(t, tc.listener)
			c := e.consumer(tc.setup(e)...)
			e.Fill(e.topic, 20)
			sub := e.subscribe(c, kloop.WithReadToEnd())
			for rec, err := range sub.Records(e.Context()) {
				require.NoError(t, err)
				e.accept([]kloop.Record{rec})
			}
			require.NoError(t, c.Close())
			require.Equal(t, map[int32]int64{0: 20, 1: 20}, e.next)
			require.Equal(t, e.next, e.Committed(e.group, e.topic))
		})
	}
}

func TestMismatchFailsSubscribeWithItsCause(t *testing.T) {
	t.Parallel()
	errNoToken := errors.New("the token service said no")
	const badLogin = "credentials"
	for name, tc := range map[string]struct {
		listener listener
		setup    setup
		is       error
		says     string
		realOnly bool
	}{
		"TLS to a plaintext port": {plaintext, overTLS(), kloop.ErrTLS, "plaintext", false},
		"plaintext to a TLS port": {tlsOnly, with(), kloop.ErrTLS, "TLS", false},
		"untrusted broker": {tlsOnly, func(e *env) []kloop.Option {
			return []kloop.Option{kloop.WithTLS(newPKI(e.t).trusting())}
		}, kloop.ErrTLS, "not trusted", false},
		"wrong host name": {tlsOnly, func(e *env) []kloop.Option {
			return []kloop.Option{kloop.WithTLS(&tls.Config{RootCAs: e.pki.roots, ServerName: "other.test"})}
		}, kloop.ErrTLS, "other.test", false},
		"no client certificate": {mutualTLS, overTLS(), kloop.ErrTLS, "client certificate", false},
		"untrusted client certificate": {mutualTLS, func(e *env) []kloop.Option {
			cfg, stranger := e.pki.trusting(), newPKI(e.t).reader
			cfg.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &stranger, nil }
			return []kloop.Option{kloop.WithTLS(cfg)}
		}, kloop.ErrTLS, "client certificate", false},

		"wrong PLAIN password":         {saslOnly, with(kloop.WithSASLPlain("reader", wrongPassword)), kloop.ErrAuthentication, badLogin, false},
		"wrong SCRAM-SHA-256 password": {saslOnly, with(kloop.WithSCRAMSHA256("reader", wrongPassword)), kloop.ErrAuthentication, badLogin, false},
		"wrong SCRAM-SHA-512 password": {saslTLS, overTLS(kloop.WithSCRAMSHA512("reader", wrongPassword)), kloop.ErrAuthentication, badLogin, false},
		"wrong password from sarama": {
			saslOnly, with(kloop.WithSarama(saramaSASL(sarama.SASLTypePlaintext, wrongPassword))), kloop.ErrAuthentication, badLogin, false,
		},
		"wrong Kerberos password": {saslOnly, kerberos(wrongPassword), kloop.ErrAuthentication, "GSSAPI", true},
		"expired token":           {saslOnly, with(withToken(-time.Minute)), sarama.ErrSASLAuthenticationFailed, "invalid_token", true},
		"failing token function": {saslOnly, with(kloop.WithOAuthToken(func(context.Context) (string, error) {
			return "", errNoToken
		})), errNoToken, errNoToken.Error(), false},
		"no SASL to a SASL port":   {saslOnly, with(), kloop.ErrAuthentication, "wants SASL", true},
		"SASL to a plaintext port": {plaintext, with(kloop.WithSASLPlain("reader", password)), kloop.ErrAuthentication, "does not use SASL", true},
		"mechanism not enabled":    {saslTLS, overTLS(kloop.WithSASLPlain("reader", password)), kloop.ErrAuthentication, "SCRAM-SHA-512", true},
	} {
		t.Run(name, func(t *testing.T) {
			if tc.realOnly {
				needReal(t)
			}
			e := open(t, tc.listener)
			c := e.consumer(tc.setup(e)...)
			ctx, cancel := context.WithTimeout(e.Context(), promptly)
			defer cancel()
			began := time.Now()
			_, err := c.Subscribe(ctx, []string{e.topic})
			t.Log("refused after", time.Since(began).Round(time.Millisecond))
			require.NoError(t, ctx.Err(), "Subscribe returned %v", err)
			require.ErrorIs(t, err, tc.is)
			require.ErrorContains(t, err, tc.says)
			e.requireNamesBroker(err)
			require.NoError(t, c.Close())
		})
	}
}

func TestACertificateWithOnlyACommonNameGetsItsCauseAndCure(t *testing.T) {
	t.Parallel()
	cert := certify(t, "127.0.0.1", nil)
	roots := x509.NewCertPool()
	roots.AddCert(cert.Leaf)
	server := &tls.Config{Certificates: []tls.Certificate{cert}}
	broker := cluster.Fake(t, cluster.Nodes(1), cluster.TLS(server, &tls.Config{InsecureSkipVerify: true}))
	c, err := kloop.NewConsumer(broker.Brokers(), kloop.WithTLS(&tls.Config{RootCAs: roots}))
	require.NoError(t, err)
	defer c.Close()
	_, err = c.Partitions(broker.Context(), "orders")
	require.ErrorIs(t, err, kloop.ErrTLS)
	require.ErrorContains(t, err, "reissue it with a SAN for 127.0.0.1")
}
