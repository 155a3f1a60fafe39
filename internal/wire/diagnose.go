package wire

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/fault"
)

// A listener that expects another security protocol just hangs up, as does a
// broker that is restarting. The probes here tell them apart by asking the same
// address in the other way. They carry no credentials, not even the client id,
// and their connections never carry a call.

// probe reports whether test holds on a new connection to addr.
func (d *dialer) probe(ctx context.Context, addr string, test func(*conn) bool) bool {
	c, err := d.open(ctx, addr, "kloop-probe", min(probeTimeout, d.cfg.DialTimeout))
	if err != nil {
		return false
	}
	defer c.close()
	return test(c)
}

var errWantsPlaintext = fmt.Errorf("%w: this port speaks plaintext Kafka, and TLS is configured", fault.ErrTLS)

func (d *dialer) speaksPlaintext(c *conn) bool { return c.negotiate(d.cfg.MaxRelease) == nil }

// watchHandshake ends c if its TLS handshake stalls and the port proves to be
// plaintext. A broker that takes the first bytes of TLS for a length waits for
// hundreds of megabytes more.
func (d *dialer) watchHandshake(c *conn, addr string) (stop func()) {
	ctx, cancel := context.WithCancel(c.ctx)
	ended := make(chan struct{})
	stalled := time.AfterFunc(min(stalledHandshake, d.cfg.DialTimeout/2), func() {
		defer close(ended)
		if !d.peer(addr).gaveVersions.Load() && d.probe(ctx, addr, d.speaksPlaintext) {
			c.cancel(errWantsPlaintext)
		}
	})
	return func() {
		cancel()
		if !stalled.Stop() {
			<-ended
		}
	}
}

// explainGreeting looks for a TLS mismatch behind an error from greet.
func (d *dialer) explainGreeting(ctx context.Context, addr string, err error) error {
	if d.peer(addr).gaveVersions.Load() {
		return err
	}
	speaksTLS := func(c *conn) bool {
		err := d.startTLS(c, &tls.Config{MinVersion: tls.VersionTLS12}, addr)
		_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
		return err == nil || untrusted || tlsAlert(err)
	}
	switch {
	case errors.Is(err, errHandshakeCut) && d.probe(ctx, addr, d.speaksPlaintext):
		return errWantsPlaintext
	case d.cfg.TLS == nil && errors.Is(err, errHungUp) && !d.probe(ctx, addr, d.speaksPlaintext) && d.probe(ctx, addr, speaksTLS):
		return errWantsTLS
	default:
		return err
	}
}

// explainFirstRequest looks for a SASL listener behind a hang-up on the first
// request after ApiVersions. Such a listener lists its mechanisms when asked for
// one that it lacks, and hangs up on a harmless request both before and after that.
// All three probes are needed, because some brokers list mechanisms on any
// listener, and because resets come in bursts.
func (d *dialer) explainFirstRequest(ctx context.Context, addr string, err error) error {
	refuses := func() bool {
		if d.peer(addr).gaveReply.Load() {
			return false
		}
		_, askErr := d.ask(ctx, addr, kmsg.NewPtrDescribeGroupsRequest(), 5)
		return errors.Is(askErr, errHungUp)
	}
	if !refuses() {
		return err
	}
	resp, _ := d.ask(ctx, addr, &kmsg.SASLHandshakeRequest{Mechanism: "NONE"}, 1)
	r, ok := resp.(*kmsg.SASLHandshakeResponse)
	switch {
	case !ok || sarama.KError(r.ErrorCode) != sarama.ErrUnsupportedSASLMechanism:
		return fmt.Errorf("%w; it answers ApiVersions and nothing else, so the listener may want SASL", err)
	case !refuses():
		return err
	default:
		return fmt.Errorf("%w: this listener wants SASL (%s), and none is configured",
			fault.ErrAuthentication, quote(strings.Join(r.SupportedMechanisms, ", ")))
	}
}

var errProbeUnanswered = errors.New("the probe got no answer")

// ask makes one request on a probe's connection. Any error but errProbeUnanswered is
// the broker's reaction to that request.
func (d *dialer) ask(ctx context.Context, addr string, req kmsg.Request, maxVersion int16) (resp kmsg.Response, err error) {
	asked := d.probe(ctx, addr, func(c *conn) bool {
		if d.greet(c, addr) != nil {
			return false
		}
		var version int16
		version, err = c.versions.pick(req.Key(), 0, maxVersion)
		if err != nil {
			return false
		}
		req.SetVersion(version)
		resp, err = c.request(req, MaxSetupReply)
		return c.ctx.Err() == nil
	})
	if !asked {
		return nil, errProbeUnanswered
	}
	return resp, err
}
