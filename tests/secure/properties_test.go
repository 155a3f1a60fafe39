package secure_test

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

func readProperties(t *testing.T, text string) kloop.Properties {
	t.Helper()
	props, err := kloop.ReadProperties(strings.NewReader(text))
	require.NoError(t, err)
	return props
}

const oauthFile = "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=OAUTHBEARER\n"

// tokenEndpoint is an identity provider on loopback.
type tokenEndpoint struct {
	url    string
	issued atomic.Int32
	down   atomic.Bool
}

func newTokenEndpoint(t *testing.T, life time.Duration) *tokenEndpoint {
	endpoint := new(tokenEndpoint)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		id, secret, _ := r.BasicAuth()
		switch {
		case endpoint.down.Load():
			w.WriteHeader(http.StatusServiceUnavailable)
		case id != "reader" || secret != password:
			w.WriteHeader(http.StatusUnauthorized)
			fmt.Fprintf(w, `{"error":"invalid_client","error_description":"%s%s is wrong"}`, secret, r.FormValue("client_secret"))
		default:
			endpoint.issued.Add(1)
			fmt.Fprintf(w, `{"access_token":%q,"expires_in":%.0f}`, token(life), life.Seconds())
		}
	}))
	t.Cleanup(server.Close)
	endpoint.url = server.URL
	return endpoint
}

func (e *tokenEndpoint) javaFile(secret string) string {
	return oauthFile + "sasl.oauthbearer.token.endpoint.url=" + e.url + "\nsasl.jaas.config=OAuthBearerLoginModule required " +
		`clientId="reader" clientSecret="` + secret + `" extension_logicalCluster="lkc-1";`
}

func (e *tokenEndpoint) librdkafkaFile(secret string) string {
	return oauthFile + "sasl.oauthbearer.token.endpoint.url=" + e.url + "\nsasl.oauthbearer.method=oidc\n" +
		"sasl.oauthbearer.client.id=reader\nsasl.oauthbearer.client.secret=" + secret + "\nsasl.oauthbearer.extensions=logicalCluster=lkc-1"
}

func TestAFileSignsInWithClientCredentialsAndRenewsItsTokens(t *testing.T) {
	needReal(t)
	e := open(t, saslOnly)
	endpoint := newTokenEndpoint(t, session)
	sub := e.subscribe(e.consumer(readProperties(t, endpoint.javaFile(password)).Options...))
	for range 2 {
		idle, cancel := context.WithTimeout(e.Context(), session)
		_, err := sub.Poll(idle)
		cancel()
		require.ErrorIs(t, err, context.DeadlineExceeded)
		e.Fill(e.topic, 5)
		e.catchUp(sub)
	}
	require.GreaterOrEqual(t, endpoint.issued.Load(), int32(3))
	require.NotContains(t, e.log.String(), "level=WARN")
}

func TestAnOutageOfTheTokenEndpointDoesNotReachTheReader(t *testing.T) {
	needReal(t)
	e := open(t, saslOnly)
	endpoint := newTokenEndpoint(t, session)
	sub := e.subscribe(e.consumer(readProperties(t, endpoint.librdkafkaFile(password)).Options...))
	e.Fill(e.topic, 5)
	e.catchUp(sub)

	endpoint.down.Store(true)
	e.Await("a login without a token", func() bool { return strings.Contains(e.log.String(), "HTTP 503") })
	endpoint.down.Store(false)
	e.Fill(e.topic, 5)
	e.catchUp(sub)
}

func TestAWrongClientSecretFailsSubscribe(t *testing.T) {
	e := open(t, saslOnly)
	props := readProperties(t, newTokenEndpoint(t, time.Hour).librdkafkaFile(wrongPassword))
	e.assertNoSecret(fmt.Sprintf("%+v %#v", props, props))
	_, err := e.consumer(props.Options...).Subscribe(e.Context(), []string{e.topic})
	require.ErrorIs(t, err, kloop.ErrAuthentication)
	require.ErrorContains(t, err, "invalid_client")
	e.requireNamesBroker(err)
}

func TestExtensionsAreSentWithTheToken(t *testing.T) {
	needReal(t)
	e := open(t, saslOnly)
	extensions := kloop.WithOAuthExtensions(map[string]string{"logicalCluster": "lkc-1"})
	fromSarama := saramaSASL(sarama.SASLTypeOAuth, "")
	fromSarama.Net.SASL.TokenProvider = tokenProvider{}
	for name, opts := range map[string][]kloop.Option{
		"before the token": {extensions, withToken(time.Hour)},
		"sarama's token":   {kloop.WithSarama(fromSarama), extensions},
		"a whole file":     readProperties(t, newTokenEndpoint(t, time.Hour).javaFile(password)).Options,
		"a file and code":  append(readProperties(t, oauthFile+"sasl.oauthbearer.extensions=logicalCluster=lkc-1").Options, withToken(time.Hour)),
	} {
		link := e.Link()
		_, err := e.consumer(append(opts, kloop.WithDialer(link.Dial))...).Partitions(e.Context(), e.topic)
		require.NoError(t, err, name)
		login := cluster.Sent[*kmsg.SASLAuthenticateRequest](link.Requests())[0]
		require.Contains(t, string(login.SASLAuthBytes), "\x01logicalCluster=lkc-1\x01", name)
	}
}

func TestExtensionsThatCannotBeSentAreRefused(t *testing.T) {
	t.Parallel()
	for want, extensions := range map[string]map[string]string{
		"only ASCII letters": {"pool_id": "a"}, `"auth"`: {"auth": "a"}, "printable": {"pool": "a\x01auth=b"}, "add WithOAuthToken": {"pool": "a"},
	} {
		_, err := kloop.NewConsumer([]string{"127.0.0.1:1"}, kloop.WithOAuthExtensions(extensions))
		require.ErrorContains(t, err, want)
	}
}

func TestAFileWhoseLoginNeedsCodeGivesTheRestAndNamesTheOption(t *testing.T) {
	t.Parallel()
	const common = "bootstrap.servers=127.0.0.1:1\ngroup.id=billing\nsecurity.protocol=SASL_SSL\n"
	const iam = "sasl.jaas.config=software.amazon.msk.auth.iam.IAMLoginModule required;\n" +
		"sasl.client.callback.handler.class=software.amazon.msk.auth.iam.IAMClientCallbackHandler\n"
	const bearer = "sasl.mechanism=OAUTHBEARER\n"
	for text, want := range map[string]string{
		"sasl.mechanism=AWS_MSK_IAM\n" + iam: "add WithOAuthToken",
		bearer:                               "add WithOAuthToken",
		bearer + "sasl.login.callback.handler.class=com.example.Handler":                   "sasl.login.callback.handler.class (line 5)",
		bearer + "sasl.oauthbearer.metadata.authentication.type=azure_imds":                "add WithOAuthToken",
		bearer + "sasl.oauthbearer.grant.type=urn:ietf:params:oauth:grant-type:jwt-bearer": "add WithOAuthToken",
		bearer + "sasl.oauthbearer.token.endpoint.url=http://127.0.0.1:1":                  "client.secret",
		"sasl.mechanism=GSSAPI\nsasl.jaas.config=Krb5LoginModule required useKeyTab=true;": "add WithSarama",
	} {
		props := readProperties(t, common+text)
		require.Equal(t, []string{"127.0.0.1:1"}, props.Brokers)
		require.Equal(t, "billing", props.Group)
		_, err := kloop.NewConsumer(props.Brokers, props.Options...)
		require.ErrorContains(t, err, want, text)

		for _, login := range []kloop.Option{withToken(time.Hour), kloop.WithSarama(saramaSASL(sarama.SASLTypePlaintext, password))} {
			c, err := kloop.NewConsumer(props.Brokers, append(props.Options, login)...)
			require.NoError(t, err, text)
			require.NoError(t, c.Close())
		}
	}
}

func TestAFileCanOnlyLowerTheSessionUnderKIP848(t *testing.T) {
	for _, tc := range []struct {
		file string
		want time.Duration
	}{
		{"session.timeout.ms=300000", 45 * time.Second},
		{"session.timeout.ms=10000", 10 * time.Second},
		{"session.timeout.ms=300000\ngroup.protocol=classic", 5 * time.Minute},
	} {
		cluster.RunFake(t, func(t *testing.T, c *cluster.Cluster) {
			if !c.AtLeast("4.0") {
				t.Skip("needs KIP-848")
			}
			link := c.Link()
			opts := append(readProperties(t, tc.file).Options, kloop.WithGroup("billing"), kloop.WithDialer(link.Dial),
				kloop.WithLogger(slog.New(slog.DiscardHandler)))
			consumer, err := kloop.NewConsumer(c.Brokers(), opts...)
			require.NoError(t, err)
			defer consumer.Close()
			ctx, lost := context.WithCancel(t.Context())
			defer lost()
			var cutAt time.Time
			sub, err := consumer.Subscribe(ctx, []string{c.Topic(1)}, kloop.WithListener(kloop.Listener{
				OnAssigned: func(context.Context, []kloop.TopicPartition) error {
					cutAt = time.Now()
					link.BlackHole()
					return nil
				},
				OnLost: func(context.Context, []kloop.TopicPartition) error {
					lost()
					return nil
				},
			}))
			require.NoError(t, err)
			for ctx.Err() == nil {
				_, _ = sub.Poll(ctx)
			}
			require.InDelta(t, tc.want.Seconds(), time.Since(cutAt).Seconds(), 4, tc.file)
		})
	}
}
