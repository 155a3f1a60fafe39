package properties

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"regexp"
	"strings"

	"github.com/youmark/pkcs8"
	"software.sslmate.com/src/go-pkcs12"
)

var errJKS = errors.New("JKS stores are not supported; convert it with: " +
	"keytool -importkeystore -srckeystore OLD.jks -destkeystore NEW.p12 -deststoretype PKCS12")

// material returns the certificates or key that a setting holds or points to.
func (t *table) material(key string) []byte {
	if !strings.HasSuffix(key, ".location") {
		return []byte(t.text(key))
	}
	// With Java's escapes undone, or else as written, as in C:\certs\ca.pem.
	data, err := readFile(bare(t.text(key)))
	if errors.Is(err, fs.ErrNotExist) {
		data, err = readFile(bare(t.literal(key)))
	}
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	if err != nil {
		t.fail(key, "cannot read the file that it names: %w", err)
	}
	return data
}

func readFile(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return readBounded(file)
}

// pemBlock is looser than encoding/pem, since continued lines lose their breaks.
var pemBlock = regexp.MustCompile(`(?s)-----BEGIN ([A-Z0-9 ]+)-----(.*?)-----END [A-Z0-9 ]+-----`)

func pemBlocks(data []byte) (blocks []*pem.Block) {
	for _, m := range pemBlock.FindAllSubmatch(data, -1) {
		if block, _ := pem.Decode(m[0]); block != nil {
			blocks = append(blocks, block)
			continue
		}
		// A damaged block stays in, so that its parser reports it.
		der, _ := base64.StdEncoding.DecodeString(string(bytes.Join(bytes.Fields(m[2]), nil)))
		blocks = append(blocks, &pem.Block{Type: string(m[1]), Bytes: der})
	}
	return blocks
}

func isPEM(data []byte) bool { return bytes.Contains(data, []byte("-----BEGIN ")) }

func isJKS(data []byte) bool {
	return bytes.HasPrefix(data, []byte("\xfe\xed\xfe\xed")) || bytes.HasPrefix(data, []byte("\xce\xce\xce\xce"))
}

func storeError(err error, passwordKey string) error {
	if errors.Is(err, pkcs12.ErrIncorrectPassword) {
		return fmt.Errorf("%s is missing or wrong", passwordKey)
	}
	return fmt.Errorf("it is neither PEM nor a usable PKCS #12 store: %w", err)
}

// trusted returns the certificates in PEM text or a PKCS #12 store.
func trusted(data []byte, password string) (certs []*x509.Certificate, err error) {
	switch {
	case isJKS(data):
		return nil, errJKS
	case isPEM(data):
		for _, block := range pemBlocks(data) {
			if block.Type != "CERTIFICATE" {
				continue
			}
			cert, err := x509.ParseCertificate(block.Bytes)
			if err != nil {
				return nil, fmt.Errorf("certificate %d: %w", len(certs)+1, err)
			}
			certs = append(certs, cert)
		}
	default:
		if certs, err = pkcs12.DecodeTrustStore(data, password); err != nil {
			return nil, storeError(err, "ssl.truststore.password")
		}
	}
	if len(certs) == 0 {
		return nil, errors.New("it holds no certificate")
	}
	return certs, nil
}

// keystore returns the key and chain in PEM text or a PKCS #12 store.
func keystore(data []byte, storePassword, keyPassword string) (tls.Certificate, error) {
	switch {
	case isJKS(data):
		return tls.Certificate{}, errJKS
	case isPEM(data):
		return keyPair(data, data, keyPassword)
	}
	key, leaf, issuers, err := pkcs12.DecodeChain(data, storePassword)
	if err != nil {
		return tls.Certificate{}, storeError(err, "ssl.keystore.password")
	}
	cert := tls.Certificate{PrivateKey: key, Leaf: leaf, Certificate: [][]byte{leaf.Raw}}
	for _, issuer := range issuers {
		cert.Certificate = append(cert.Certificate, issuer.Raw)
	}
	return cert, nil
}

func keyPair(chainText, keyText []byte, password string) (tls.Certificate, error) {
	var chain []byte
	for _, block := range pemBlocks(chainText) {
		chain = append(chain, pem.EncodeToMemory(block)...)
	}
	for _, block := range pemBlocks(keyText) {
		if !strings.HasSuffix(block.Type, "PRIVATE KEY") {
			continue
		}
		der, err := decryptKey(block, password)
		if err != nil {
			return tls.Certificate{}, err
		}
		return tls.X509KeyPair(chain, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}))
	}
	return tls.Certificate{}, errors.New("it holds no private key in PEM form")
}

func decryptKey(block *pem.Block, password string) (der []byte, err error) {
	if block.Headers["DEK-Info"] != "" {
		return nil, errors.New("the key has OpenSSL's legacy encryption; convert it with: openssl pkcs8 -topk8")
	}
	if block.Type != "ENCRYPTED PRIVATE KEY" {
		return block.Bytes, nil
	}
	errLocked := errors.New("the key cannot be decrypted: ssl.key.password is missing or wrong, or the cipher is not PBES2")
	defer func() {
		if recover() != nil { // the library passes a damaged key's lengths on to crypto/cipher
			der, err = nil, errLocked
		}
	}()
	key, _, err := pkcs8.ParsePrivateKey(block.Bytes, []byte(password))
	if err != nil {
		return nil, errLocked
	}
	return x509.MarshalPKCS8PrivateKey(key)
}
