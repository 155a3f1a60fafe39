package properties

import (
	"crypto/tls"
	"regexp"
	"strings"

	"github.com/IBM/sarama"
)

// SASL is a login with a password.
type SASL struct {
	Mechanism      sarama.SASLMechanism
	User, Password string
}

var (
	tlsKey  = regexp.MustCompile(`^(ssl\.|enable\.ssl\.)`)
	saslKey = regexp.MustCompile(`^(sasl\.|enable\.sasl\.)`)
	// harmless keys tune a JVM or another mechanism; leaving them out weakens nothing.
	harmless = regexp.MustCompile(`^(sasl\.(kerberos|oauthbearer|login\.(refresh|retry|connect|read))\.|` +
		`ssl\.(keymanager|trustmanager)\.algorithm$|ssl\.secure\.random\.implementation$)`)
)

func (t *table) security() (cfg *tls.Config, login *SASL) {
	type layers struct{ tls, sasl bool }
	protocol := choice(t, "security.protocol", map[string]layers{
		"plaintext": {}, "ssl": {tls: true}, "sasl_plaintext": {sasl: true}, "sasl_ssl": {tls: true, sasl: true},
	})
	if protocol != nil && protocol.tls {
		cfg = t.tls()
	}
	if protocol != nil && protocol.sasl {
		login = t.sasl()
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
		case isTLS && protocol.tls, isSASL && protocol.sasl, strings.HasPrefix(key, "security."):
			t.fail(key, "this security setting is not supported; remove it, or set up the connection in code")
		}
	}
	return cfg, login
}

func (t *table) sasl() *SASL {
	const key = "sasl.mechanism"
	login := &SASL{Mechanism: sarama.SASLMechanism(strings.ToUpper(t.word(key)))}
	switch login.Mechanism {
	case sarama.SASLTypePlaintext, sarama.SASLTypeSCRAMSHA256, sarama.SASLTypeSCRAMSHA512:
	case sarama.SASLTypeOAuth:
		t.fail(key, "OAUTHBEARER cannot be set up from properties; use WithOAuthToken")
	case sarama.SASLTypeGSSAPI:
		t.fail(key, "GSSAPI cannot be set up from properties; use WithSarama")
	default:
		t.fail(key, "it must be PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512")
	}

	t.name("sasl.username") // quotes would otherwise show only as a refused login
	login.User, login.Password = t.literal("sasl.username"), t.literal("sasl.password")
	switch {
	case t.has(jaasKey):
		user, password := t.jaas()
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
