package properties

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"encoding/pem"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/pavlo-v-chernykh/keystore-go/v4"
	"github.com/stretchr/testify/require"
	"software.sslmate.com/src/go-pkcs12"
)

const overTLS = "security.protocol=SSL\n"

type issued struct {
	*x509.Certificate
	key *ecdsa.PrivateKey
}

// issue makes a certificate, which signs itself if issuer is nil.
func issue(name string, issuer *issued) *issued {
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	template := &x509.Certificate{Subject: pkix.Name{CommonName: name}, NotAfter: time.Now().Add(time.Hour)}
	if issuer == nil {
		issuer = &issued{template, key}
	}
	der := must(x509.CreateCertificate(rand.Reader, template, issuer.Certificate, key.Public(), issuer.key))
	return &issued{must(x509.ParseCertificate(der)), key}
}

func asPEM(kind string, der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der})
}

func (i *issued) pem() []byte    { return asPEM("CERTIFICATE", i.Raw) }
func (i *issued) keyDER() []byte { return must(x509.MarshalPKCS8PrivateKey(i.key)) }

func (i *issued) inJKS() keystore.Certificate {
	return keystore.Certificate{Type: "X.509", Content: i.Raw}
}

// newJKS returns a store that trusts ca and has the client's key.
func newJKS(t *testing.T, ca, client *issued, storePassword, keyPassword string) []byte {
	store := keystore.New()
	require.NoError(t, store.SetTrustedCertificateEntry("ca", keystore.TrustedCertificateEntry{Certificate: ca.inJKS()}))
	require.NoError(t, store.SetPrivateKeyEntry("client", keystore.PrivateKeyEntry{
		PrivateKey: client.keyDER(), CertificateChain: []keystore.Certificate{client.inJKS(), ca.inJKS()},
	}, []byte(keyPassword)))
	var out bytes.Buffer
	require.NoError(t, store.Store(&out, []byte(storePassword)))
	return out.Bytes()
}

func requireTrusts(t *testing.T, s Settings, cert *issued) {
	t.Helper()
	require.NotNil(t, s.TLS.RootCAs)
	_, err := cert.Verify(x509.VerifyOptions{Roots: s.TLS.RootCAs})
	require.NoError(t, err)
}

func TestOneStoreGivesTheKeysOwnCertificateAndTheTrustedOnes(t *testing.T) {
	ca, other := issue("ca", nil), issue("other", nil)
	client := issue("client", ca)
	for name, store := range map[string][]byte{
		// This is the order in which keytool converts a JKS store.
		"PKCS #12": must(pkcs12.Modern.Encode(client.key, ca.Certificate, []*x509.Certificate{other.Certificate, client.Certificate, ca.Certificate}, "s3cr3t")),
		"PEM":      slices.Concat(ca.pem(), other.pem(), client.pem(), asPEM("PRIVATE KEY", client.keyDER())),
		"JKS":      newJKS(t, ca, client, "s3cr3t", "s3cr3t"),
	} {
		t.Run(name, func(t *testing.T) {
			path := write(t, store)
			keys := overTLS + "ssl.keystore.password=s3cr3t\nssl.keystore.location=" + path
			s, err := read(keys)
			require.NoError(t, err)
			require.Equal(t, [][]byte{client.Raw, ca.Raw}, s.TLS.Certificates[0].Certificate)

			s, err = read(keys + "\nssl.truststore.password=s3cr3t\nssl.truststore.location=" + path)
			require.NoError(t, err)
			requireTrusts(t, s, ca)
		})
	}
}

func TestJKSPasswordsWorkAsInJava(t *testing.T) {
	ca := issue("ca", nil)
	store := newJKS(t, ca, issue("client", ca), "s3cr3t-\xe9", "s3cr3t-key")
	path := write(t, store)
	trust, keys := overTLS+"ssl.truststore.location="+path, overTLS+"ssl.keystore.location="+path

	requireTrusts(t, must(read(trust)), ca) // a trust store needs no password
	require.Len(t, must(read(keys, "ssl.keystore.password=s3cr3t-é", "ssl.key.password=s3cr3t-key")).TLS.Certificates, 1)
	for text, want := range map[string]string{
		trust + "\nssl.truststore.password=s3cr3t":   "ssl.truststore.password is missing or wrong",
		trust + "\nssl.truststore.password=s3cr3t-😀": "Latin-1",
		keys: "ssl.keystore.password is missing or wrong",
		keys + "\nssl.keystore.password=s3cr3t-é":                             "ssl.key.password",
		overTLS + "ssl.truststore.location=" + write(t, store[:len(store)/2]): "damaged",
	} {
		_, err := read(text)
		require.ErrorContains(t, err, want, text)
		require.NotContains(t, err.Error(), "s3cr3t")
	}
}

func TestADirectoryOfAuthoritiesIsRead(t *testing.T) {
	first, second, dir := issue("first", nil), issue("second", nil), t.TempDir()
	_, err := read(overTLS + "ssl.ca.location=" + dir)
	require.ErrorContains(t, err, "no certificate")

	require.NoError(t, os.WriteFile(filepath.Join(dir, "first.pem"), first.pem(), 0o600))
	require.NoError(t, os.Symlink(write(t, second.pem()), filepath.Join(dir, "5ad8a5d6.0")))
	require.NoError(t, os.Symlink("absent", filepath.Join(dir, "broken.0")))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "README"), []byte("text"), 0o600))
	require.NoError(t, os.Mkdir(filepath.Join(dir, "java"), 0o700))
	s := must(read(overTLS + "ssl.ca.location=" + dir))
	requireTrusts(t, s, first)
	requireTrusts(t, s, second)
}

func TestACertificateThatGoCannotParseIsSkippedAndReported(t *testing.T) {
	ca, bad := issue("ca", nil), asPEM("CERTIFICATE", []byte("bad"))
	s, err := read(overTLS + "ssl.ca.location=" + write(t, slices.Concat(bad, ca.pem())))
	require.NoError(t, err)
	requireTrusts(t, s, ca)
	require.Equal(t, []string{"ssl.ca.location (1 of its 2 certificates, which Go cannot parse)"}, s.Unused)

	_, err = read(overTLS + "ssl.ca.location=" + write(t, bad))
	require.ErrorContains(t, err, "certificate 1: x509")
}

func TestAKeyThatCannotBeUsedGetsItsCauseAndCure(t *testing.T) {
	client := issue("client", nil)
	pbeWithMD5AndDES := asn1.ObjectIdentifier{1, 2, 840, 113549, 1, 5, 3}
	pbes1 := must(asn1.Marshal(struct {
		Algorithm pkix.AlgorithmIdentifier
		Data      []byte
	}{pkix.AlgorithmIdentifier{Algorithm: pbeWithMD5AndDES}, make([]byte, 16)}))
	for want, key := range map[string][]byte{
		"PBES1.*openssl pkcs8 -topk8 -v2": asPEM("ENCRYPTED PRIVATE KEY", pbes1),
		"no certificate matches":          asPEM("PRIVATE KEY", issue("other", nil).keyDER()),
	} {
		_, err := read(overTLS + "ssl.key.password=x\nssl.certificate.location=" + write(t, client.pem()) + "\nssl.key.location=" + write(t, key))
		require.Regexp(t, want, err)
	}
}
