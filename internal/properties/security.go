package properties

import (
	"regexp"
	"strings"

	"github.com/IBM/sarama"
)

const mechanismKey = "sasl.mechanism"

// SASL is a login with a password.
type SASL struct {
	Mechanism      sarama.SASLMechanism
	User, Password string
}

var (
	tlsKey  = regexp.MustCompile(`^(ssl\.|enable\.ssl\.)`)
	saslKey = regexp.MustCompile(`^(sasl\.|enable\.sasl\.)`)
	// harmless keys tune a JVM or belong to another mechanism, so ignoring them is safe.
	harmless = regexp.MustCompile(`^(sasl\.(kerberos|oauthbearer|login\.(refresh|retry|connect|read))\.|` +
		`ssl\.(keymanager|trustmanager)\.algorithm$|ssl\.secure\.random\.implementation$)`)
)

// security reads the TLS and SASL settings into s. One that should apply but is
// not understood is an error, because ignoring it could weaken the connection.
func (t *table) security(s *Settings) {
	type layers struct{ tls, sasl bool }
	protocol := choice(t, "security.protocol", map[string]layers{
		"plaintext": {}, "ssl": {tls: true}, "sasl_plaintext": {sasl: true}, "sasl_ssl": {tls: true, sasl: true},
	})
	if protocol != nil && protocol.tls {
		s.TLS = t.tls()
	}
	if protocol != nil && protocol.sasl {
		t.login(s)
	}
	for _, e := range t.entries {
		key := canonical(e.key)
		if t.byKey[key] != e || e.used || e.value == "" || harmless.MatchString(key) {
			continue
		}
		isTLS, isSASL := tlsKey.MatchString(key), saslKey.MatchString(key)
		switch {
		case protocol == nil && (isTLS || isSASL):
			t.fail(key, "it has no effect without security.protocol; set that to SASL_SSL, SSL or SASL_PLAINTEXT")
		case isSASL && s.MissingLogin != nil: // the caller's option stands in for it
		case isTLS && protocol.tls, isSASL && protocol.sasl, strings.HasPrefix(key, "security."):
			t.fail(key, "this security setting is not supported; remove it, or set up the connection in code")
		}
	}
}

func (t *table) login(s *Settings) {
	switch mechanism := sarama.SASLMechanism(strings.ToUpper(t.word(mechanismKey))); mechanism {
	case sarama.SASLTypePlaintext, sarama.SASLTypeSCRAMSHA256, sarama.SASLTypeSCRAMSHA512:
		s.SASL = t.passwordLogin(mechanism)
	case sarama.SASLTypeOAuth:
		t.oauth(s)
	case "AWS_MSK_IAM":
		s.MissingLogin = t.errorf(mechanismKey, "AWS_MSK_IAM needs a token from AWS's signer; add WithOAuthToken")
	case sarama.SASLTypeGSSAPI:
		s.MissingLogin = t.errorf(mechanismKey, "GSSAPI cannot be set up from properties; add WithSarama, with Net.SASL.GSSAPI")
	default:
		t.fail(mechanismKey, "it must be PLAIN, SCRAM-SHA-256, SCRAM-SHA-512, OAUTHBEARER, AWS_MSK_IAM or GSSAPI")
	}
}

func (t *table) passwordLogin(mechanism sarama.SASLMechanism) *SASL {
	login := &SASL{Mechanism: mechanism}
	t.name("sasl.username") // quotes would otherwise show only as a refused login
	login.User, login.Password = t.literal("sasl.username"), t.literal("sasl.password")
	switch {
	case t.has(jaasKey):
		user, password := t.jaasPassword()
		if login.User != "" && login.User != user || login.Password != "" && login.Password != password {
			t.fail(jaasKey, "it disagrees with sasl.username or sasl.password; keep one login")
		}
		login.User, login.Password = user, password
	case login.User == "":
		t.fail("sasl.username", "it is missing; set it and sasl.password, or sasl.jaas.config")
	case login.Password == "":
		t.fail("sasl.password", "it is missing")
	}
	return login
}
