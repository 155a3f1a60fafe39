package properties

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"time"

	"golang.org/x/oauth2"
	"golang.org/x/oauth2/clientcredentials"

	"github.com/kloop/kloop/internal/fault"
)

// renewTimeout bounds a renewal while the old token still works. It is well
// below the dial timeout, so a hung endpoint leaves time to log in with that token.
const renewTimeout = 3 * time.Second

// ClientCredentials gets OAuth tokens with the client credentials grant, and
// caches them. It is safe for concurrent use.
type ClientCredentials struct {
	request func(context.Context) (*oauth2.Token, error)

	lock    chan struct{} // a mutex whose wait can be cancelled; it guards the rest
	token   string
	expiry  time.Time
	renewAt time.Time
}

func newClientCredentials(grant *clientcredentials.Config, endpointTLS *tls.Config) *ClientCredentials {
	client := &http.Client{
		// An idle connection would outlive the consumer's Close.
		Transport: &http.Transport{Proxy: http.ProxyFromEnvironment, TLSClientConfig: endpointTLS, DisableKeepAlives: true},
		// A redirect could take the secret to another host.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	return &ClientCredentials{
		lock: make(chan struct{}, 1),
		request: func(ctx context.Context) (*oauth2.Token, error) {
			return grant.Token(context.WithValue(ctx, oauth2.HTTPClient, client))
		},
	}
}

// Token returns a valid token. Like Java, it renews one when 80% of its life has
// passed, and goes on using it until it expires if the renewal fails. A token
// that comes without a lifetime is not cached.
func (c *ClientCredentials) Token(ctx context.Context) (string, error) {
	select {
	case c.lock <- struct{}{}:
		defer func() { <-c.lock }()
	case <-ctx.Done():
		return "", ctx.Err()
	}
	if time.Now().Before(c.renewAt) {
		return c.token, nil
	}
	if time.Until(c.expiry) > renewTimeout {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, renewTimeout)
		defer cancel()
	}

	fresh, err := c.request(ctx)
	now := time.Now()
	switch {
	case err == nil:
		c.token, c.expiry = fresh.AccessToken, fresh.Expiry
		c.renewAt = now.Add(max(c.expiry.Sub(now), 0) / 5 * 4)
	case now.Before(c.expiry):
		c.renewAt = now.Add(c.expiry.Sub(now) / 2)
	default:
		return "", tokenError(err)
	}
	return c.token, nil
}

// oauthErrors are the error codes of RFC 6749, section 5.2.
var oauthErrors = []string{
	"invalid_request", "invalid_client", "invalid_grant", "unauthorized_client", "unsupported_grant_type", "invalid_scope",
}

// tokenError words a failed request. It leaves out the URL and the reply's own
// text, because either may repeat the secret.
func tokenError(err error) error {
	if urlErr, ok := errors.AsType[*url.Error](err); ok {
		return fmt.Errorf("cannot reach the token endpoint: %w", urlErr.Err)
	}
	reply, ok := errors.AsType[*oauth2.RetrieveError](err)
	if !ok {
		return errors.New("the token endpoint's reply has no access_token; check " + endpointKey)
	}
	status := reply.Response.StatusCode
	answer := fmt.Sprintf("HTTP %d %s", status, http.StatusText(status))
	if slices.Contains(oauthErrors, reply.ErrorCode) {
		answer += ", " + reply.ErrorCode
	}
	if status >= http.StatusInternalServerError || status == http.StatusTooManyRequests || status == http.StatusRequestTimeout {
		return fmt.Errorf("%w (%s)", fault.ErrTokenEndpointBusy, answer)
	}
	return fmt.Errorf("the token endpoint refused the request (%s); check its URL, and the client id, secret and scope", answer)
}
