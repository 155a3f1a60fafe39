package wire

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"time"

	"github.com/IBM/sarama"
	"github.com/rcrowley/go-metrics"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/fault"
)

var (
	errLoginCut    = errors.New("the broker closed the connection during the SASL exchange")
	errRateLimited = errors.New("the broker limits the rate of new connections")
)

// saslSession is how long a login lasts. A lifetime of 0 does not end.
type saslSession struct {
	start    time.Time
	lifetime time.Duration
}

// hasRoomFor reports whether a request that the broker may hold for wait can still start.
func (s saslSession) hasRoomFor(wait time.Duration) bool {
	percent := s.lifetime / 100
	return percent == 0 || time.Since(s.start) <= max(percent*sessionUsable-wait, percent*sessionFresh)
}

// login has sarama authenticate c.
func (d *dialer) login(c *conn, addr string) error {
	const what = "the SASL login"
	cfg, err := d.loginConfig(c.versions)
	if err != nil {
		return err
	}
	sasl := &cfg.Net.SASL
	secrets := []string{sasl.Password, sasl.GSSAPI.Password}
	if sasl.Mechanism == sarama.SASLTypeOAuth && sasl.TokenProvider != nil {
		token, err := await(c.ctx, &d.abandoned, sasl.TokenProvider.Token, nil)
		if err == nil && token == nil {
			err = errors.New("it returned no token")
		}
		if err != nil {
			return c.explainFailure(localFailure(cfg, "the token provider failed: ", err, secrets), "the token provider", d.cfg.DialTimeout)
		}
		sasl.TokenProvider = fixedToken{token}
		secrets = append(secrets, token.Token)
	}

	sc := &saslConn{Conn: c.stream, frames: &c.frames, mechanism: sasl.Mechanism}
	ioEnded, endIO := context.WithCancel(c.ctx)
	defer endIO()
	sc.endIO = endIO
	cfg.Net.Proxy.Enable, cfg.Net.Proxy.Dialer = true, sc
	guardCallbacks(cfg, sc)
	// It gets its own goroutine, because a Kerberos login talks to its KDC and cannot be cancelled.
	_, err = await(c.ctx, &d.abandoned, func() (struct{}, error) { return struct{}{}, handshake(cfg, addr, ioEnded.Done()) }, nil)
	if c.ctx.Err() != nil { // sarama may still be using sc
		return c.explainFailure(c.ctx.Err(), what, d.cfg.DialTimeout)
	}
	if err != nil || !sc.accepted {
		return c.explainFailure(loginError(cfg, sc, err, secrets), what, d.cfg.DialTimeout)
	}
	lifetime := time.Duration(min(max(sc.lifetimeMillis, 0), maxSession.Milliseconds())) * time.Millisecond
	c.session = saslSession{sc.askedAt, lifetime}
	d.loggedIn.Store(true)
	return nil
}

func handshake(cfg *sarama.Config, addr string, ioEnded <-chan struct{}) error {
	broker := sarama.NewBroker(addr)
	if err := broker.Open(cfg); err != nil {
		return err
	}
	// Connected waits on a mutex, and testing/synctest stops its clock for such a
	// wait. So it is called only once no more I/O is due. Kerberos needs a real
	// KDC and real time in any case.
	if cfg.Net.SASL.Mechanism != sarama.SASLTypeGSSAPI {
		<-ioEnded
	}
	_, err := broker.Connected()
	_ = broker.Close() // ends its goroutine; after a failure it is closed already
	return err
}

// loginConfig returns a config for one handshake. It shares only Net.SASL with
// the user's, so nothing else there can fail validation or start anything.
func (d *dialer) loginConfig(offered versions) (*sarama.Config, error) {
	if _, err := offered.pick(kmsg.SASLHandshake.Int16(), 1, 1); err != nil {
		return nil, err
	}
	version, err := offered.pick(kmsg.SASLAuthenticate.Int16(), 0, 2)
	if err != nil {
		return nil, err
	}
	cfg := sarama.NewConfig()
	// sarama derives the version of SaslAuthenticate from the release.
	cfg.Version = [...]sarama.KafkaVersion{sarama.V2_1_0_0, sarama.V2_2_0_0, sarama.V2_5_0_0}[version]
	cfg.ClientID = cmp.Or(d.cfg.ClientID, "kloop")
	cfg.ApiVersionsRequest = false
	cfg.MetricRegistry = noMetrics{cfg.MetricRegistry}
	cfg.Net.SASL = d.sasl.Net.SASL
	cfg.Net.SASL.Mechanism = mechanism(cfg)
	cfg.Net.SASL.Version, cfg.Net.SASL.Handshake = sarama.SASLHandshakeV1, true
	if cfg.Net.SASL.SCRAMClientGeneratorFunc == nil {
		cfg.Net.SASL.SCRAMClientGeneratorFunc = SCRAM(cfg.Net.SASL.Mechanism)
	}
	return cfg, nil
}

func mechanism(cfg *sarama.Config) sarama.SASLMechanism {
	return cmp.Or(cfg.Net.SASL.Mechanism, sarama.SASLTypePlaintext)
}

// loginError describes a failed handshake from what passed through sc, and
// from sarama's err only if the failure was on this side.
func loginError(cfg *sarama.Config, sc *saslConn, err error, secrets []string) error {
	switch {
	case sc.key == kmsg.SASLAuthenticate && errors.Is(sc.err, errHungUp):
		return errLoginCut
	case sc.err != nil:
		return fmt.Errorf("SASL: %w", sc.err)
	case sc.code == sarama.ErrUnsupportedSASLMechanism:
		return refused(cfg, "the mechanism is not enabled on this listener, which has: "+quote(sc.detail, secrets...), sc.code)
	case sc.code == sarama.ErrIllegalSASLState && sc.key == kmsg.SASLHandshake:
		return refused(cfg, "this listener does not use SASL", sc.code)
	case sc.code == sarama.ErrSASLAuthenticationFailed && strings.Contains(sc.detail, "Too many connects"): // Amazon MSK
		return fmt.Errorf("%w: %s", errRateLimited, quote(sc.detail, secrets...))
	case sc.code == sarama.ErrSASLAuthenticationFailed:
		reason := cmp.Or(strings.TrimSpace(sc.detail+" "+sc.challenge), "no reason given")
		return refused(cfg, "the broker refused the credentials: "+quote(reason, secrets...), sc.code)
	case sc.code == sarama.ErrIllegalSASLState:
		return refused(cfg, sc.code.Error(), sc.code)
	case sc.code != sarama.ErrNoError:
		return fmt.Errorf("SASL: %w", sc.code)
	case sc.callbackErr != nil:
		return localFailure(cfg, "", sc.callbackErr, secrets)
	case err == nil:
		return refused(cfg, "the client ended the exchange before it began")
	default:
		return localFailure(cfg, "", err, secrets)
	}
}

// refused returns an error that matches fault.ErrAuthentication and causes.
func refused(cfg *sarama.Config, why string, causes ...error) error {
	return &rewordedError{
		fmt.Sprintf("%v: SASL %s: %s", fault.ErrAuthentication, mechanism(cfg), why),
		append(causes, fault.ErrAuthentication),
	}
}

// localFailure describes an error from a token provider, a SCRAM or Kerberos client
// or the config. It is permanent unless a token service or KDC is out of reach.
func localFailure(cfg *sarama.Config, prefix string, err error, secrets []string) error {
	why := prefix + quote(err.Error(), secrets...)
	// gokrb5 flattens its causes to text. A missing file has a Timeout method too,
	// so net.Error would be too wide a test.
	_, network := errors.AsType[*net.OpError](err)
	timeout, ok := errors.AsType[net.Error](err)
	busy := errors.Is(err, fault.ErrTokenEndpointBusy)
	if network || busy || peerLeft(err) || ok && timeout.Timeout() || strings.Contains(err.Error(), "Networking_Error") {
		return &rewordedError{fmt.Sprintf("SASL %s: %s", mechanism(cfg), why), []error{err}}
	}
	return refused(cfg, why, err)
}

type fixedToken struct{ token *sarama.AccessToken }

func (t fixedToken) Token() (*sarama.AccessToken, error) { return t.token, nil }

// guardCallbacks keeps a panic in the user's code from ending the process on
// sarama's goroutine.
func guardCallbacks(cfg *sarama.Config, sc *saslConn) {
	sasl := &cfg.Net.SASL
	generate := sasl.SCRAMClientGeneratorFunc
	sasl.SCRAMClientGeneratorFunc = func() sarama.SCRAMClient { return &guardedSCRAM{generate: generate, endIO: sc.endIO} }
	if build := sasl.GSSAPI.BuildSpn; build != nil {
		sasl.GSSAPI.BuildSpn = func(service, host string) (spn string) {
			sc.callbackErr = catch(func() error { spn = build(service, host); return nil })
			return spn
		}
	}
}

type guardedSCRAM struct {
	generate func() sarama.SCRAMClient
	endIO    func()
	client   sarama.SCRAMClient
	done     bool
}

func (g *guardedSCRAM) Begin(user, password, authzID string) error {
	return catch(func() error {
		g.client = g.generate()
		return g.client.Begin(user, password, authzID)
	})
}

func (g *guardedSCRAM) Step(challenge string) (response string, err error) {
	err = catch(func() (err error) {
		response, err = g.client.Step(challenge)
		g.done = g.client.Done()
		return err
	})
	if g.done {
		g.endIO()
	}
	return response, err
}

func (g *guardedSCRAM) Done() bool { return g.done }

// noMetrics hands out instruments that do nothing. A real meter starts a
// goroutine that never ends.
type noMetrics struct{ metrics.Registry }

func (r noMetrics) GetOrRegister(name string, constructor any) any {
	switch constructor.(type) {
	case func() metrics.Meter:
		return metrics.NilMeter{}
	case func() metrics.Histogram:
		return metrics.NilHistogram{}
	default:
		return r.Registry.GetOrRegister(name, constructor)
	}
}
