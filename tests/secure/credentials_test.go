package secure_test

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/base64"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
)

// pki is a certificate authority and what it has signed.
type pki struct {
	roots          *x509.CertPool
	broker, reader tls.Certificate
}

func newPKI(t *testing.T) pki {
	ca := certify(t, "ca", nil)
	p := pki{roots: x509.NewCertPool(), broker: certify(t, "broker", &ca, net.IPv4(127, 0, 0, 1)), reader: certify(t, "reader", &ca)}
	p.roots.AddCert(ca.Leaf)
	return p
}

// certify makes an authority if issuer is nil.
func certify(t *testing.T, name string, issuer *tls.Certificate, addrs ...net.IP) tls.Certificate {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	template := &x509.Certificate{
		Subject:   pkix.Name{CommonName: name},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour),
		IsCA: issuer == nil, BasicConstraintsValid: true,
		IPAddresses: addrs,
	}
	if issuer == nil {
		issuer = &tls.Certificate{Leaf: template, PrivateKey: key}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, issuer.Leaf, key.Public(), issuer.PrivateKey)
	require.NoError(t, err)
	leaf, err := x509.ParseCertificate(der)
	require.NoError(t, err)
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: leaf}
}

// load takes the client's side from the files of with-secure-kafka.
func (p *pki) load(t *testing.T, dir string) {
	ca, err := os.ReadFile(filepath.Join(dir, "ca.crt"))
	require.NoError(t, err)
	p.roots = x509.NewCertPool()
	require.True(t, p.roots.AppendCertsFromPEM(ca))
	p.reader, err = tls.LoadX509KeyPair(filepath.Join(dir, "reader.crt"), filepath.Join(dir, "reader.key"))
	require.NoError(t, err)
}

func (p pki) trusting() *tls.Config { return &tls.Config{RootCAs: p.roots} }

func (p pki) withCertificate() *tls.Config {
	return &tls.Config{RootCAs: p.roots, Certificates: []tls.Certificate{p.reader}}
}

var tokenHeader = base64.RawURLEncoding.EncodeToString([]byte(`{"alg":"none"}`))

// token returns an unsigned JWT, which Kafka's default validator accepts.
func token(life time.Duration) string {
	now := time.Now()
	claims := fmt.Appendf(nil, `{"sub":"reader","iat":%d,"exp":%.3f}`,
		now.Add(-time.Hour).Unix(), float64(now.Add(life).UnixMilli())/1000)
	return tokenHeader + "." + base64.RawURLEncoding.EncodeToString(claims) + "."
}

func withToken(life time.Duration) kloop.Option {
	return kloop.WithOAuthToken(func(context.Context) (string, error) { return token(life), nil })
}

type tokenProvider struct{}

func (tokenProvider) Token() (*sarama.AccessToken, error) {
	return &sarama.AccessToken{Token: token(time.Hour)}, nil
}

func saramaSASL(mechanism sarama.SASLMechanism, password string) *sarama.Config {
	cfg := sarama.NewConfig()
	cfg.Net.SASL.Enable, cfg.Net.SASL.Mechanism = true, mechanism
	cfg.Net.SASL.User, cfg.Net.SASL.Password = "reader", password
	return cfg
}

// withKerberos logs in with the password or, if that is empty, with a keytab.
func (e *env) withKerberos(password string) kloop.Option {
	conf, keytab := filepath.Join(secrets(), "krb5.conf"), filepath.Join(secrets(), "reader.keytab")
	if _, err := os.Stat(conf); err != nil {
		e.t.Skip("needs a KDC: install krb5-kdc and krb5-admin-server")
	}
	cfg := sarama.NewConfig()
	cfg.Net.SASL.Enable, cfg.Net.SASL.Mechanism = true, sarama.SASLTypeGSSAPI
	cfg.Net.SASL.GSSAPI = sarama.GSSAPIConfig{
		AuthType: sarama.KRB5_KEYTAB_AUTH, KeyTabPath: keytab, KerberosConfigPath: conf,
		ServiceName: "kafka", Username: "reader", Realm: "KLOOP.TEST", DisablePAFXFAST: true,
	}
	if password != "" {
		cfg.Net.SASL.GSSAPI.AuthType, cfg.Net.SASL.GSSAPI.Password = sarama.KRB5_USER_AUTH, password
	}
	return kloop.WithSarama(cfg)
}
