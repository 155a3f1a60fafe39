package properties

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
)

func (t *table) tls() *tls.Config {
	cfg := &tls.Config{
		RootCAs:      t.roots("ssl.truststore.location", "ssl.truststore.certificates", "ssl.ca.location", "ssl.ca.pem"),
		Certificates: t.identity(),
	}
	t.tlsVersions(cfg)

	const nameKey = "ssl.endpoint.identification.algorithm"
	checkName := choice(t, nameKey, map[string]bool{"https": true, "none": false})
	if checkName == nil { // Java's way to turn it off is an empty value
		checkName = new(t.byKey[nameKey] == nil)
	}
	switch verify := t.flag("enable.ssl.certificate.verification"); {
	case verify != nil && !*verify:
		cfg.InsecureSkipVerify = true
	case !*checkName:
		cfg.InsecureSkipVerify, cfg.VerifyConnection = true, verifyChain(cfg.RootCAs)
	}
	return cfg
}

// verifyChain checks a broker's certificate, but not the name in it.
func verifyChain(roots *x509.CertPool) func(tls.ConnectionState) error {
	return func(state tls.ConnectionState) error {
		chain := state.PeerCertificates
		if len(chain) == 0 {
			return errors.New("the broker sent no certificate")
		}
		if _, err := chain[0].Verify(x509.VerifyOptions{Roots: roots, Intermediates: pool(chain[1:])}); err != nil {
			return &tls.CertificateVerificationError{UnverifiedCertificates: chain, Err: err}
		}
		return nil
	}
}

func pool(certs []*x509.Certificate) *x509.CertPool {
	p := x509.NewCertPool()
	for _, cert := range certs {
		p.AddCert(cert)
	}
	return p
}

// tlsVersions follows Java, where ssl.protocol is the newest version to offer.
func (t *table) tlsVersions(cfg *tls.Config) {
	const listKey = "ssl.enabled.protocols"
	known := map[string]uint16{"tlsv1.2": tls.VersionTLS12, "tlsv1.3": tls.VersionTLS13}
	if names := t.list(listKey); len(names) > 0 {
		var enabled []uint16
		for _, name := range names {
			if version, ok := known[name]; ok {
				enabled = append(enabled, version)
			}
		}
		if len(enabled) == 0 {
			t.fail(listKey, "it must include TLSv1.2 or TLSv1.3")
			return
		}
		cfg.MinVersion, cfg.MaxVersion = slices.Min(enabled), slices.Max(enabled)
	}
	known["tls"] = tls.VersionTLS13
	if newest := choice(t, "ssl.protocol", known); newest != nil && *newest == tls.VersionTLS12 {
		cfg.MaxVersion = *newest
		if cfg.MinVersion > *newest {
			t.fail("ssl.protocol", "it rules out every version in %s", listKey)
		}
	}
}

// roots returns the authorities that the keys name, or nil for the system's.
func (t *table) roots(keys ...string) *x509.CertPool {
	t.storeType("ssl.truststore.type")
	password := t.text("ssl.truststore.password")
	var certs []*x509.Certificate
	for _, key := range keys {
		if t.text(key) == "" || strings.HasSuffix(key, ".ca.location") && t.word(key) == "probe" {
			continue
		}
		found, skipped, err := trusted(t.contents(key), password)
		if err != nil {
			t.fail(key, "%w", err)
		}
		if skipped > 0 {
			t.reportUnused(key, fmt.Sprintf("%d of its %d certificates, which Go cannot parse", skipped, skipped+len(found)))
		}
		certs = append(certs, found...)
	}
	if len(certs) == 0 {
		return nil
	}
	return pool(certs)
}

// identity returns the client's certificates, if it has any.
func (t *table) identity() []tls.Certificate {
	t.storeType("ssl.keystore.type")
	storePassword, keyPassword := t.password("ssl.keystore.password"), t.password("ssl.key.password")
	store := t.oneOf("ssl.keystore.location")
	chain := t.oneOf("ssl.keystore.certificate.chain", "ssl.certificate.location", "ssl.certificate.pem")
	key := t.oneOf("ssl.keystore.key", "ssl.key.location", "ssl.key.pem")
	if key == "ssl.key.location" || key == "ssl.key.pem" {
		keyPassword = t.literal("ssl.key.password")
	}

	var certs []tls.Certificate
	var err error
	switch {
	case store != "" && chain+key != "":
		err = errors.New("a certificate or key is also set on its own; keep one of the two")
	case store != "":
		certs, err = storeIdentity(t.contents(store), storePassword, keyPassword)
	case chain == "" && key == "":
	case chain == "":
		err = errors.New("its certificate is missing; set ssl.certificate.location or ssl.keystore.certificate.chain")
	case key == "":
		err = errors.New("its private key is missing; set ssl.key.location or ssl.keystore.key")
	default:
		certs, err = pemIdentity(t.contents(chain), t.contents(key), keyPassword)
	}
	if err != nil {
		t.fail(cmp.Or(store, key, chain), "%w", err)
	}
	return certs
}

// contents returns the certificates or key that a setting holds or points to.
func (t *table) contents(key string) []byte {
	if !strings.HasSuffix(key, ".location") {
		return []byte(t.text(key))
	}
	// Try the path as Java reads it, and then as it is written, as in C:\certs\ca.pem.
	data, err := readFileOrPEMDir(bare(t.text(key)))
	if errors.Is(err, fs.ErrNotExist) {
		data, err = readFileOrPEMDir(bare(t.literal(key)))
	}
	if err != nil {
		t.fail(key, "%w", unreadable(err))
	}
	return data
}

// oneOf returns the key that is set, if any.
func (t *table) oneOf(keys ...string) (set string) {
	for _, key := range keys {
		if t.text(key) == "" {
			continue
		}
		if set != "" {
			t.fail(key, "%s is set too; keep one of the two", set)
		}
		set = key
	}
	return set
}

// storeType only checks the value. A store's content decides how it is read,
// because keytool writes PKCS #12 even to a file that is called JKS.
func (t *table) storeType(key string) {
	choice(t, key, map[string]struct{}{"pem": {}, "pkcs12": {}, "jks": {}})
}
