package properties

import (
	"bytes"
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"encoding/base64"
	"encoding/pem"
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/youmark/pkcs8"
)

var errKeyPassword = errors.New("the key cannot be decrypted: ssl.key.password is missing or wrong")

func isPEM(data []byte) bool { return bytes.Contains(data, []byte("-----BEGIN ")) }

// readFileOrPEMDir returns a file, or all the PEM files of a directory joined together.
func readFileOrPEMDir(path string) ([]byte, error) {
	if info, err := os.Stat(path); err != nil || !info.IsDir() {
		return readFile(path)
	}
	files, err := os.ReadDir(path)
	var joined []byte
	for _, file := range files {
		name := filepath.Join(path, file.Name())
		if info, err := os.Stat(name); err != nil || !info.Mode().IsRegular() {
			continue
		}
		if data, err := readFile(name); err == nil && isPEM(data) {
			joined = append(joined, data...)
		}
	}
	return joined, err
}

// pemBlock accepts more than encoding/pem does, because PEM text on continued
// lines of a properties file loses its line breaks.
var pemBlock = regexp.MustCompile(`(?s)-----BEGIN ([A-Z0-9 ]+)-----(.*?)-----END [A-Z0-9 ]+-----`)

func pemBlocks(data []byte) (blocks []*pem.Block) {
	for _, m := range pemBlock.FindAllSubmatch(data, -1) {
		if block, _ := pem.Decode(m[0]); block != nil {
			blocks = append(blocks, block)
			continue
		}
		// Keep a damaged block too, so that its parser reports it.
		der, _ := base64.StdEncoding.DecodeString(string(bytes.Join(bytes.Fields(m[2]), nil)))
		blocks = append(blocks, &pem.Block{Type: string(m[1]), Bytes: der})
	}
	return blocks
}

func pemCertificates(data []byte) (encoded [][]byte) {
	for _, block := range pemBlocks(data) {
		if block.Type == "CERTIFICATE" {
			encoded = append(encoded, block.Bytes)
		}
	}
	return encoded
}

// pemIdentity pairs the first key in keyText with its certificates in chainText.
func pemIdentity(chainText, keyText []byte, password string) ([]tls.Certificate, error) {
	for _, block := range pemBlocks(keyText) {
		if !strings.HasSuffix(block.Type, "PRIVATE KEY") {
			continue
		}
		key, err := pemKey(block, password)
		if err != nil {
			return nil, err
		}
		return identityOf(key, pemCertificates(chainText))
	}
	return nil, errors.New("it holds no private key in PEM form")
}

const convertKey = "convert it with: openssl pkcs8 -topk8 -v2 aes-256-cbc -in OLD -out NEW"

func pemKey(block *pem.Block, password string) (crypto.PrivateKey, error) {
	if block.Headers["DEK-Info"] != "" {
		return nil, errors.New("the key has OpenSSL's legacy encryption; " + convertKey)
	}
	if block.Type == "ENCRYPTED PRIVATE KEY" {
		return decryptKey(block.Bytes, password)
	}
	// Like crypto/tls, go by the content, since tools often mislabel a key.
	if key, err := x509.ParsePKCS8PrivateKey(block.Bytes); err == nil {
		return key, nil
	}
	if key, err := x509.ParsePKCS1PrivateKey(block.Bytes); err == nil {
		return key, nil
	}
	if key, err := x509.ParseECPrivateKey(block.Bytes); err == nil {
		return key, nil
	}
	return nil, errors.New("the key is damaged, or is not an RSA, ECDSA or Ed25519 key")
}

// pbes2 identifies the only scheme of PKCS #8 encryption that the library reads.
var pbes2 = asn1.ObjectIdentifier{1, 2, 840, 113549, 1, 5, 13}

func decryptKey(der []byte, password string) (key crypto.PrivateKey, err error) {
	var encrypted struct{ Scheme pkix.AlgorithmIdentifier }
	if _, err := asn1.Unmarshal(der, &encrypted); err == nil && !encrypted.Scheme.Algorithm.Equal(pbes2) {
		return nil, errors.New("the key has the old PBES1 encryption, and only PBES2 is supported; " + convertKey +
			" (for DES or RC2, add -provider legacy -provider default)")
	}
	defer func() {
		if recover() != nil { // the library passes a damaged key's lengths on to crypto/cipher
			key, err = nil, errKeyPassword
		}
	}()
	key, _, err = pkcs8.ParsePrivateKey(der, []byte(password))
	if err != nil {
		return nil, errKeyPassword
	}
	return key, nil
}
