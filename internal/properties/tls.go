package properties

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"slices"
)

func (t *table) tls() *tls.Config {
	cfg := &tls.Config{RootCAs: t.roots(), Certificates: t.identity()}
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
		if cfg.MaxVersion = *newest; cfg.MinVersion > *newest {
			t.fail("ssl.protocol", "it rules out every version in %s", listKey)
		}
	}
}

// roots returns nil for the system's.
func (t *table) roots() *x509.CertPool {
	t.storeType("ssl.truststore.type")
	password := t.text("ssl.truststore.password")
	var certs []*x509.Certificate
	for _, key := range []string{"ssl.truststore.location", "ssl.truststore.certificates", "ssl.ca.location", "ssl.ca.pem"} {
		if key == "ssl.ca.location" && t.word(key) == "probe" || t.text(key) == "" {
			continue
		}
		found, err := trusted(t.material(key), password)
		if err != nil {
			t.fail(key, "%w", err)
		}
		certs = append(certs, found...)
	}
	if len(certs) == 0 {
		return nil
	}
	return pool(certs)
}

// identity returns the client's certificate, if there is one.
func (t *table) identity() []tls.Certificate {
	t.storeType("ssl.keystore.type")
	storePassword, keyPassword := t.text("ssl.keystore.password"), t.text("ssl.key.password")
	store := t.oneOf("ssl.keystore.location")
	chain := t.oneOf("ssl.keystore.certificate.chain", "ssl.certificate.location", "ssl.certificate.pem")
	key := t.oneOf("ssl.keystore.key", "ssl.key.location", "ssl.key.pem")
	if key == "ssl.key.location" || key == "ssl.key.pem" {
		keyPassword = t.literal("ssl.key.password")
	}

	var cert tls.Certificate
	var err error
	switch {
	case store != "" && chain+key != "":
		err = errors.New("a certificate or key is also set on its own; keep one of the two")
		key = store
	case store != "":
		cert, err = keystore(t.material(store), storePassword, keyPassword)
		key = store
	case chain == "" && key == "":
		return nil
	case chain == "":
		err = errors.New("its certificate is missing; set ssl.certificate.location or ssl.keystore.certificate.chain")
	case key == "":
		err = errors.New("its private key is missing; set ssl.key.location or ssl.keystore.key")
		key = chain
	default:
		cert, err = keyPair(t.material(chain), t.material(key), keyPassword)
	}
	if err != nil {
		t.fail(key, "%w", err)
	}
	return []tls.Certificate{cert}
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

// storeType only checks the value. The content decides, as keytool has long
// written PKCS #12 to files that are called JKS.
func (t *table) storeType(key string) {
	choice(t, key, map[string]struct{}{"pem": {}, "pkcs12": {}, "jks": {}})
}
