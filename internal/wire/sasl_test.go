package wire

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"

	"github.com/kloop/kloop/internal/fault"
)

type tokenFunc func() (*sarama.AccessToken, error)

func (f tokenFunc) Token() (*sarama.AccessToken, error) { return f() }

func oauth(f tokenFunc) Config {
	cfg := saslConfig(sarama.SASLTypeOAuth, "")
	cfg.Net.SASL.TokenProvider = f
	return Config{SASL: cfg}
}

func goodToken() (*sarama.AccessToken, error) { return &sarama.AccessToken{Token: secret}, nil }

// authenticating is a broker that leaves only SaslAuthenticate to its script.
func authenticating(handle func(r request, resp *kmsg.SASLAuthenticateResponse)) target {
	return piped(scripted(func(r request) {
		if resp, ok := r.ResponseKind().(*kmsg.SASLAuthenticateResponse); ok {
			handle(r, resp)
		} else {
			r.ok()
		}
	}))
}

func TestPasswordsAreAcceptedOrRefusedByName(t *testing.T) {
	const password = "pä\u00adss" // SASLprep would change it, and Kafka does not
	for _, mechanism := range []sarama.SASLMechanism{"PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"} {
		for _, release := range []string{"2.1", "2.3", "4.0"} {
			synctest.Test(t, func(t *testing.T) {
				to := virtualCluster(t, kfake.EnableSASL(), kfake.Superuser(string(mechanism), "reader", password),
					kfake.MaxVersions(kversion.FromString(release)))
				require.NoError(t, to.client(t, Config{SASL: saslConfig(mechanism, password)}).do(metadata()).Err)

				r := to.client(t, Config{SASL: saslConfig(mechanism, secret)}).do(metadata())
				requireFailure(t, r, fault.ErrAuthentication, true, string(mechanism))
				require.ErrorIs(t, r.Err, sarama.ErrSASLAuthenticationFailed)
			})
		}
	}
}

func TestSASLRunsOverTLS(t *testing.T) {
	cert, ca := selfSigned(t, "broker")
	to := loopbackCluster(t, kfake.TLS(&tls.Config{Certificates: cert}), kfake.EnableSASL(), kfake.Superuser("SCRAM-SHA-256", "reader", secret))
	c := to.client(t, Config{TLS: &tls.Config{RootCAs: ca}, SASL: saslConfig("SCRAM-SHA-256", secret)})
	require.NoError(t, c.do(metadata()).Err)
	require.NoError(t, c.do(metadata()).Err)
	require.EqualValues(t, 1, c.dials.Load())
}

func TestAMechanismThatIsNotEnabledIsNamed(t *testing.T) {
	r := loopbackCluster(t, kfake.EnableSASL()).client(t, oauth(goodToken)).do(metadata())
	requireFailure(t, r, sarama.ErrUnsupportedSASLMechanism, true, "OAUTHBEARER: the mechanism is not enabled on this listener, which has: PLAIN")
}

func TestABrokerThatEchoesTheSecretDoesNotLeakIt(t *testing.T) {
	to := authenticating(func(r request, resp *kmsg.SASLAuthenticateResponse) {
		resp.ErrorCode = int16(sarama.ErrSASLAuthenticationFailed)
		resp.ErrorMessage = new("no: " + string(r.Request.(*kmsg.SASLAuthenticateRequest).SASLAuthBytes))
		r.reply(resp)
	})
	for _, cfg := range []Config{oauth(goodToken), {SASL: saslConfig("PLAIN", secret)}} {
		requireFailure(t, to.client(t, cfg).do(metadata()), sarama.ErrSASLAuthenticationFailed, true, "[redacted]")
	}
}

func TestARefusedTokenComesWithTheBrokersReason(t *testing.T) {
	var rounds atomic.Int32
	c := authenticating(func(r request, resp *kmsg.SASLAuthenticateResponse) {
		if rounds.Add(1) == 1 {
			resp.SASLAuthBytes = []byte(`{"status":"invalid_token"}`)
		} else {
			resp.ErrorCode = int16(sarama.ErrSASLAuthenticationFailed)
		}
		r.reply(resp)
	}).client(t, oauth(goodToken))
	requireFailure(t, c.do(metadata()), fault.ErrAuthentication, true, "invalid_token")
}

func TestOneHangUpDuringLoginIsNotWrongCredentials(t *testing.T) {
	var logins atomic.Int32
	c := authenticating(func(r request, _ *kmsg.SASLAuthenticateResponse) {
		if logins.Add(1) == 1 {
			r.hangUp()
		}
		r.ok()
	}).client(t, oauth(goodToken))
	require.NoError(t, c.do(metadata()).Err)
}

func TestLoginRepliesAreBounded(t *testing.T) {
	c := authenticating(func(r request, _ *kmsg.SASLAuthenticateResponse) {
		r.write(frame(MaxSetupReply+1, r.id))
	}).client(t, oauth(goodToken))
	requireFailure(t, c.do(metadata()), nil, true, "too large")

	c = authenticating(func(r request, resp *kmsg.SASLAuthenticateResponse) {
		resp.SASLAuthBytes = []byte("r=x,s=eA==,i=2000000000")
		r.reply(resp)
	}).client(t, Config{SASL: saslConfig("SCRAM-SHA-512", secret)})
	requireFailure(t, c.do(metadata()), fault.ErrAuthentication, true, "iteration count")
}

func TestAFailureOnTheClientSideOfALoginIsNamed(t *testing.T) {
	failing := func(err error) Config { return oauth(func() (*sarama.AccessToken, error) { return nil, err }) }
	scram := saslConfig("SCRAM-SHA-256", secret)
	scram.Net.SASL.SCRAMClientGeneratorFunc = func() sarama.SCRAMClient { panic("bad " + secret) }
	kerberos := saslConfig(sarama.SASLTypeGSSAPI, "")
	kerberos.Net.SASL.GSSAPI = sarama.GSSAPIConfig{
		AuthType: sarama.KRB5_USER_AUTH, ServiceName: "kafka", Username: "reader", Password: secret, Realm: "TEST",
		KerberosConfigPath: t.TempDir() + "/krb5.conf",
	}
	to := piped(scripted(request.ok))
	for says, cfg := range map[string]Config{
		"token provider failed: denied":   failing(errors.New("denied")),
		"no token":                        failing(nil),
		"token provider failed: panicked": oauth(func() (*sarama.AccessToken, error) { panic("boom") }),
		"panicked: bad [redacted]":        {SASL: scram},
		"krb5.conf":                       {SASL: kerberos},
		"Password must not be empty":      {SASL: saslConfig("PLAIN", "")},
	} {
		requireFailure(t, to.client(t, cfg).do(metadata()), fault.ErrAuthentication, true, says)
	}
	unreachable := failing(&net.OpError{Op: "dial", Err: syscall.ECONNREFUSED})
	requireFailure(t, to.client(t, unreachable).do(metadata()), syscall.ECONNREFUSED, false, "token provider")
}

func TestAStuckTokenProviderHoldsUpNeitherCallsNorClose(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		release := make(chan struct{})
		defer close(release)
		c := piped(scripted(request.ok)).client(t, oauth(func() (*sarama.AccessToken, error) {
			<-release
			return goodToken()
		}))
		start := time.Now()
		requireFailure(t, c.do(metadata()), os.ErrDeadlineExceeded, false, "the token provider timed out")
		c.Close()
		require.Equal(t, defaultDialTimeout+abandonedGrace, time.Since(start))
	})
}

func TestAConnectionIsReplacedBeforeItsSessionEnds(t *testing.T) {
	const lifetime, wait, fetches = 3 * time.Second, 700 * time.Millisecond, 30
	synctest.Test(t, func(t *testing.T) {
		var tokens, logins atomic.Int32
		c := piped(func(conn net.Conn) {
			var end time.Time
			scripted(func(r request) {
				switch req := r.Request.(type) {
				case *kmsg.SASLAuthenticateRequest:
					assert.Contains(t, string(req.SASLAuthBytes), fmt.Sprintf("token-%d.", logins.Add(1)))
					end = time.Now().Add(lifetime)
					r.reply(&kmsg.SASLAuthenticateResponse{Version: req.Version, SessionLifetimeMillis: lifetime.Milliseconds()})
					return
				case *kmsg.FetchRequest:
					if time.Sleep(wait); time.Now().After(end) {
						r.hangUp()
					}
				}
				r.ok()
			})(conn)
		}).client(t, oauth(func() (*sarama.AccessToken, error) {
			return &sarama.AccessToken{Token: fmt.Sprintf("token-%d.", tokens.Add(1))}, nil
		}))
		for range fetches {
			r := c.do(fetch(wait))
			require.NoError(t, r.Err)
			r.Buf.Release()
		}
		require.EqualValues(t, fetches/3, logins.Load())

		for range 10 {
			call := metadata()
			call.Wait = time.Minute
			require.NoError(t, c.do(call).Err)
		}
		require.EqualValues(t, fetches/3+1, logins.Load(), "a wait longer than the session does not cost a login each time")
	})
}
