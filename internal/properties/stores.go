package properties

import (
	"bytes"
	"cmp"
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"

	"software.sslmate.com/src/go-pkcs12"
)

// trusted returns the certificates in PEM text, a JKS store or a PKCS #12 store.
// It skips those that Go cannot parse, as a large bundle often has one.
func trusted(data []byte, password string) (certs []*x509.Certificate, skipped int, err error) {
	var encoded [][]byte
	switch {
	case isJavaStore(data):
		encoded, err = jksTrusted(data, password)
	case isPEM(data) || len(data) == 0:
		encoded = pemCertificates(data)
	default:
		certs, err = pkcs12Trusted(data, password)
	}
	if err != nil {
		return nil, 0, err
	}
	var firstErr error
	for i, der := range encoded {
		cert, err := x509.ParseCertificate(der)
		if err != nil {
			skipped++
			firstErr = cmp.Or(firstErr, fmt.Errorf("certificate %d: %w", i+1, err))
			continue
		}
		certs = append(certs, cert)
	}
	if len(certs) == 0 {
		return nil, 0, cmp.Or(firstErr, errors.New("it holds no certificate"))
	}
	return certs, skipped, nil
}

func pkcs12Trusted(data []byte, password string) ([]*x509.Certificate, error) {
	certs, err := pkcs12.DecodeTrustStore(data, password)
	if err == nil {
		return certs, nil
	}
	// The store may hold the client's key too, which DecodeTrustStore refuses.
	_, first, rest, keyErr := pkcs12.DecodeChain(data, password)
	if keyErr != nil {
		return nil, pkcs12Error(err, "ssl.truststore.password")
	}
	return append(rest, first), nil
}

func pkcs12Error(err error, passwordKey string) error {
	if errors.Is(err, pkcs12.ErrIncorrectPassword) {
		return fmt.Errorf("%s is missing or wrong", passwordKey)
	}
	return fmt.Errorf("it is not PEM, JKS or a usable PKCS #12 store: %w", err)
}

// storeIdentity returns the keys, with their certificates, in PEM text, a JKS
// store or a PKCS #12 store.
func storeIdentity(data []byte, storePassword, keyPassword string) ([]tls.Certificate, error) {
	switch {
	case isJavaStore(data):
		return jksIdentity(data, storePassword, cmp.Or(keyPassword, storePassword))
	case isPEM(data):
		return pemIdentity(data, data, keyPassword)
	}
	key, first, rest, err := pkcs12.DecodeChain(data, storePassword)
	if err != nil {
		return nil, pkcs12Error(err, "ssl.keystore.password")
	}
	encoded := [][]byte{first.Raw}
	for _, cert := range rest {
		encoded = append(encoded, cert.Raw)
	}
	return identityOf(key, encoded)
}

// identityOf pairs a key with its own certificate, followed by that one's
// issuers. A store may list them in any order, and among unrelated ones.
func identityOf(key crypto.PrivateKey, encoded [][]byte) ([]tls.Certificate, error) {
	signer, ok := key.(crypto.Signer)
	if !ok {
		return nil, errors.New("its key is not an RSA, ECDSA or Ed25519 key")
	}
	var certs []*x509.Certificate
	for i, der := range encoded {
		cert, err := x509.ParseCertificate(der)
		if err != nil {
			return nil, fmt.Errorf("certificate %d: %w", i+1, err)
		}
		certs = append(certs, cert)
	}
	own := slices.IndexFunc(certs, func(cert *x509.Certificate) bool {
		public, ok := cert.PublicKey.(interface{ Equal(crypto.PublicKey) bool })
		return ok && public.Equal(signer.Public())
	})
	if own < 0 {
		return nil, errors.New("no certificate matches its private key; use the certificate that was issued for that key")
	}

	identity := tls.Certificate{PrivateKey: key, Leaf: certs[own]}
	chain := []*x509.Certificate{certs[own]}
	for i := 0; i < len(chain); i++ {
		identity.Certificate = append(identity.Certificate, chain[i].Raw)
		for _, cert := range certs {
			if bytes.Equal(cert.RawSubject, chain[i].RawIssuer) && !slices.ContainsFunc(chain, cert.Equal) {
				chain = append(chain, cert)
			}
		}
	}
	return []tls.Certificate{identity}, nil
}
