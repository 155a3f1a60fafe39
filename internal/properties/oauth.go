package properties

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/oauth2/clientcredentials"
)

const (
	endpointKey     = "sasl.oauthbearer.token.endpoint.url"
	clientIDKey     = "sasl.oauthbearer.client.credentials.client.id"
	clientSecretKey = "sasl.oauthbearer.client.credentials.client.secret"
	extensionsKey   = "sasl.oauthbearer.extensions"
)

// tokenSelectors are the keys that choose how a client gets its token, each with
// the values that mean the client credentials grant. Any other value needs code.
var tokenSelectors = []struct {
	key      string
	standard []string
}{
	{"sasl.login.callback.handler.class", []string{"oauthbearerlogincallbackhandler"}},
	{"sasl.client.callback.handler.class", []string{"oauthbearersaslclientcallbackhandler"}},
	{"sasl.login.class", []string{"oauthbearerrefreshinglogin"}},
	{"sasl.oauthbearer.jwt.retriever.class", []string{"defaultjwtretriever", "clientcredentialsjwtretriever"}},
	{"sasl.oauthbearer.method", []string{"oidc"}},
	{"sasl.oauthbearer.grant.type", []string{"client_credentials"}},
	{"sasl.oauthbearer.metadata.authentication.type", []string{"none"}},
	{"enable.sasl.oauthbearer.unsecure.jwt", []string{"false"}},
}

// oauth reads the OAUTHBEARER settings into s.
func (t *table) oauth(s *Settings) {
	_, options := t.jaas()
	s.Extensions = t.extensions(options)
	s.OAuth, s.MissingLogin = t.clientCredentials(options)
	t.err = cmp.Or(t.err, options.err)
	if slices.ContainsFunc(options.entries, func(e *entry) bool { return !e.used }) {
		t.reportUnused(jaasKey, "some of its options")
	}
}

// clientCredentials returns the file's source of tokens, or else an error that
// says why the caller must supply one.
func (t *table) clientCredentials(options *table) (*ClientCredentials, error) {
	const cure = "add WithOAuthToken"
	for _, selector := range tokenSelectors {
		if value := className(t.word(selector.key)); value != "" && !slices.Contains(selector.standard, value) {
			return nil, t.errorf(selector.key, "this way to get a token needs code; "+cure)
		}
	}
	if !t.has(endpointKey) {
		return nil, t.errorf(mechanismKey, "OAUTHBEARER needs tokens; set %s with a client id and secret, or "+cure, endpointKey)
	}
	endpoint, err := url.Parse(bare(t.text(endpointKey)))
	switch {
	case err == nil && endpoint.Scheme == "file":
		return nil, t.errorf(endpointKey, "reading tokens from a file needs code; "+cure)
	case err != nil || endpoint.Host == "" || endpoint.Scheme != "https" && endpoint.Scheme != "http":
		t.fail(endpointKey, "it must be a URL that starts with https:// or http://")
		return nil, nil
	}

	// As in Java, a key of its own wins over the JAAS option.
	grant := &clientcredentials.Config{
		TokenURL:     endpoint.String(),
		ClientID:     cmp.Or(t.name(clientIDKey), options.text("clientid")),
		ClientSecret: cmp.Or(t.password(clientSecretKey), options.text("clientsecret")),
		Scopes:       strings.Fields(cmp.Or(bare(t.text("sasl.oauthbearer.scope")), options.text("scope"))),
	}
	if grant.ClientID == "" || grant.ClientSecret == "" {
		return nil, t.errorf(endpointKey, "it needs %s and %s; set both, or "+cure, clientIDKey, clientSecretKey)
	}
	// The broker's TLS settings are not the endpoint's. Java has those among the JAAS options.
	endpointTLS := options.tls()
	if t.has("https.ca.location") || t.has("https.ca.pem") {
		endpointTLS.RootCAs = t.roots("https.ca.location", "https.ca.pem")
	}
	return newClientCredentials(grant, endpointTLS), nil
}

// extensions reads Java's extension_NAME options, and librdkafka's list of NAME=VALUE.
func (t *table) extensions(options *table) map[string]string {
	extensions := map[string]string{}
	for _, option := range options.entries {
		if strings.HasPrefix(option.key, "extension_") {
			extensions[option.spelling[len("extension_"):]] = options.text(option.key)
		}
	}
	if err := CheckExtensions(extensions); err != nil {
		t.fail(jaasKey, "%w", err)
	}
	for _, pair := range listItem.FindAllString(bare(t.literal(extensionsKey)), -1) {
		name, value, _ := strings.Cut(strings.ReplaceAll(pair, `\,`, ","), "=")
		extensions[trim(name)] = trim(value)
		if placeholder.MatchString(trim(value)) {
			t.fail(extensionsKey, "it still has a placeholder; put the real value in its place")
		}
	}
	if err := CheckExtensions(extensions); err != nil {
		t.fail(extensionsKey, "%w", err)
	}
	return extensions
}

var (
	// listItem matches one item of librdkafka's lists, in which \, is a comma.
	listItem = regexp.MustCompile(`(?:\\,|[^,])+`)
	// RFC 7628, section 3.1, gives these two.
	extensionName  = regexp.MustCompile(`^[A-Za-z]+$`)
	extensionValue = regexp.MustCompile(`^[\x21-\x7e \t\r\n]+$`)
)

// CheckExtensions returns an error if a broker would refuse the SASL extensions.
func CheckExtensions(extensions map[string]string) error {
	for name, value := range extensions {
		if !extensionName.MatchString(name) || name == "auth" {
			return errors.New(`an extension's name must have only ASCII letters, and must not be "auth"`)
		}
		if !extensionValue.MatchString(value) {
			return fmt.Errorf("the extension %s must have a value of printable ASCII characters", name)
		}
	}
	return nil
}
