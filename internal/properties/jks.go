package properties

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"

	"github.com/pavlo-v-chernykh/keystore-go/v4"
	"golang.org/x/text/encoding/charmap"
)

// The first bytes of Java's two own store formats.
const (
	jksMagic   = "\xfe\xed\xfe\xed"
	jceksMagic = "\xce\xce\xce\xce"
)

const convertStore = "convert it with: keytool -importkeystore -srckeystore OLD -destkeystore NEW.p12 -deststoretype PKCS12"

var errJKSPassword = errors.New("is missing or wrong")

func isJavaStore(data []byte) bool {
	return bytes.HasPrefix(data, []byte(jksMagic)) || bytes.HasPrefix(data, []byte(jceksMagic))
}

// jksPassword encodes a password for the library, which takes each byte as one character.
func jksPassword(password string) ([]byte, error) {
	encoded, err := charmap.ISO8859_1.NewEncoder().Bytes([]byte(password))
	if err != nil {
		return nil, errors.New("a JKS password may have only Latin-1 characters; change it with keytool -storepasswd or -keypasswd")
	}
	return encoded, nil
}

// loadJKS returns the store's entries even with errJKSPassword, because the
// password only protects a checksum at the end.
func loadJKS(data []byte, password, passwordKey string) (keystore.KeyStore, error) {
	store := keystore.New(keystore.WithOrderedAliases(), keystore.WithCaseExactAliases())
	if bytes.HasPrefix(data, []byte(jceksMagic)) {
		return store, errors.New("JCEKS stores are not supported; " + convertStore)
	}
	encoded, err := jksPassword(password)
	if err != nil {
		return store, err
	}
	err = store.Load(bytes.NewReader(data), encoded)
	switch {
	case err == nil:
		return store, nil
	case err.Error() == "got invalid digest": // the library has no sentinel for it
		return store, fmt.Errorf("%s %w", passwordKey, errJKSPassword)
	default:
		return store, fmt.Errorf("the JKS store is damaged (%w); check it with keytool -list", err)
	}
}

// jksTrusted follows Java: the password is optional, and a key's own certificate is trusted too.
func jksTrusted(data []byte, password string) (encoded [][]byte, err error) {
	store, err := loadJKS(data, password, "ssl.truststore.password")
	if err != nil && (password != "" || !errors.Is(err, errJKSPassword)) {
		return nil, err
	}
	for _, alias := range store.Aliases() {
		if entry, err := store.GetTrustedCertificateEntry(alias); err == nil {
			encoded = append(encoded, entry.Certificate.Content)
		}
		if chain, _ := store.GetPrivateKeyEntryCertificateChain(alias); len(chain) > 0 {
			encoded = append(encoded, chain[0].Content)
		}
	}
	return encoded, nil
}

// jksIdentity returns every key in the store. TLS picks one that the broker accepts.
func jksIdentity(data []byte, storePassword, keyPassword string) (identities []tls.Certificate, err error) {
	store, err := loadJKS(data, storePassword, "ssl.keystore.password")
	if err != nil {
		return nil, err
	}
	password, err := jksPassword(keyPassword)
	if err != nil {
		return nil, err
	}
	for _, alias := range store.Aliases() {
		if !store.IsPrivateKeyEntry(alias) {
			continue
		}
		entry, err := store.GetPrivateKeyEntry(alias, password)
		if err != nil {
			return nil, errKeyPassword
		}
		key, err := x509.ParsePKCS8PrivateKey(entry.PrivateKey)
		if err != nil {
			return nil, fmt.Errorf("its key is not an RSA, ECDSA or Ed25519 key: %w", err)
		}
		var chain [][]byte
		for _, cert := range entry.CertificateChain {
			chain = append(chain, cert.Content)
		}
		identity, err := identityOf(key, chain)
		if err != nil {
			return nil, err
		}
		identities = append(identities, identity...)
	}
	if len(identities) == 0 {
		return nil, errors.New("it holds no private key; is it the trust store?")
	}
	return identities, nil
}
