package properties

import (
	"context"
	"encoding/pem"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/oauth2"
	"golang.org/x/oauth2/clientcredentials"

	"github.com/kloop/kloop/internal/fault"
)

const (
	bearer     = "security.protocol=SASL_SSL\nsasl.mechanism=OAUTHBEARER\n"
	bearerJAAS = "sasl.jaas.config=org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required "
	withSecret = "sasl.oauthbearer.client.id=billing\nsasl.oauthbearer.client.secret=s3cr3t\n"
)

func TestEachSpellingOfClientCredentialsGetsAToken(t *testing.T) {
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		id, secret, _ := r.BasicAuth()
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, `{"access_token":"%s %s %s %s"}`, r.FormValue("grant_type"), id, secret, r.FormValue("scope"))
	}))
	defer server.Close()
	ca := write(t, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}))
	javaRest := `extension_logicalCluster='lkc-1' extension_identityPoolId='a,b' ssl.truststore.location="` + ca + `";`
	for name, text := range map[string]string{
		"Java 3": "sasl.login.callback.handler.class=org.apache.kafka.common.security.oauthbearer.secured.OAuthBearerLoginCallbackHandler\n" +
			bearerJAAS + `clientId='billing' clientSecret='s3cr3t' scope='read write' ` + javaRest,
		"Java 4.1": "sasl.oauthbearer.client.credentials.client.id=billing\nsasl.oauthbearer.client.credentials.client.secret=s3cr3t\n" +
			"sasl.oauthbearer.scope=read write\n" + bearerJAAS + javaRest,
		"librdkafka": withSecret + "sasl.oauthbearer.method=OIDC\nsasl.oauthbearer.scope=read write\nhttps.ca.location=" + ca +
			"\n" + `sasl.oauthbearer.extensions=logicalCluster=lkc-1, identityPoolId=a\,b`,
	} {
		s, err := read(bearer + endpointKey + "=" + server.URL + "\n" + text)
		require.NoError(t, err, name)
		require.NoError(t, s.MissingLogin, name)
		require.Empty(t, s.Unused, name)
		require.Equal(t, map[string]string{"logicalCluster": "lkc-1", "identityPoolId": "a,b"}, s.Extensions, name)
		require.Equal(t, "client_credentials billing s3cr3t read write", must(s.OAuth.Token(t.Context())), name)
	}
}

func TestAFailedTokenRequestNamesItsCauseAndNoSecret(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		w.Header().Set("Location", "/200")
		w.WriteHeader(must(strconv.Atoi(r.URL.Path[1:])))
		fmt.Fprint(w, r.FormValue("reply"))
	}))
	defer server.Close()
	request := func(path string) error {
		_, err := must(read(bearer + withSecret + endpointKey + "=" + server.URL + path)).OAuth.Token(t.Context())
		require.Error(t, err)
		require.NotContains(t, err.Error(), "s3cr3t")
		return err
	}
	for path, want := range map[string]string{
		`/401?reply={"error":"invalid_client","error_description":"s3cr3t"}`: "HTTP 401 Unauthorized, invalid_client",
		`/400?reply={"error":"s3cr3t"}`:                                      "HTTP 400",
		`/307?reply=s3cr3t`:                                                  "HTTP 307",
		`/200?reply=s3cr3t`:                                                  "no access_token",
	} {
		err := request(path)
		require.ErrorContains(t, err, want)
		require.NotErrorIs(t, err, fault.ErrTokenEndpointBusy)
	}
	require.ErrorIs(t, request("/503?reply=s3cr3t"), fault.ErrTokenEndpointBusy)
	require.ErrorIs(t, request("/429"), fault.ErrTokenEndpointBusy)
	server.Close()
	require.ErrorContains(t, request("/200?key=s3cr3t"), "cannot reach")
}

func TestATokenIsRenewedEarlyAndOutlastsAHungEndpoint(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start, requests, hung := time.Now(), 0, false
		source := newClientCredentials(&clientcredentials.Config{}, nil)
		source.request = func(ctx context.Context) (*oauth2.Token, error) {
			requests++
			if hung {
				<-ctx.Done()
				return nil, errors.New("no answer")
			}
			return &oauth2.Token{AccessToken: strconv.Itoa(requests), Expiry: time.Now().Add(100 * time.Minute)}, nil
		}
		tokenAt := func(minute time.Duration) (string, error) {
			time.Sleep(time.Until(start.Add(minute * time.Minute)))
			ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
			defer cancel()
			return source.Token(ctx)
		}
		require.Equal(t, []string{"1", "1", "2"}, []string{must(tokenAt(0)), must(tokenAt(79)), must(tokenAt(80))})

		hung = true
		require.Equal(t, "2", must(tokenAt(170)))
		require.Equal(t, 170*time.Minute+renewTimeout, time.Since(start), "the wait leaves time to log in")
		require.Equal(t, "2", must(tokenAt(171)))
		require.Equal(t, 3, requests, "a failed renewal is not repeated for each connection")
		_, err := tokenAt(181)
		require.Error(t, err)
	})
}

func TestBadOAuthSettingsAreNamed(t *testing.T) {
	for text, want := range map[string]string{
		withSecret + endpointKey + "=s3cr3t.test/token":              endpointKey,
		"sasl.oauthbearer.extensions=auth=s3cr3t":                    extensionsKey,
		"sasl.oauthbearer.extensions=pool":                           "pool must have a value",
		"sasl.oauthbearer.extensions=logicalCluster=<cluster id>":    "placeholder",
		bearerJAAS + `extension_pool_id="s3cr3t";`:                   "only ASCII letters",
		bearerJAAS + `extension_logicalCluster="<your cluster id>";`: "placeholder",
	} {
		_, err := read(bearer + text)
		require.ErrorContains(t, err, want, text)
		require.NotContains(t, err.Error(), "s3cr3t")
	}
}
