package cluster

import (
	"crypto/tls"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"
)

// An Option configures a cluster. Only [Patience] applies to real Kafka, whose
// shape is set by tests/with-kafka.
type Option func(*config)

type config struct {
	nodes                int
	patience             time.Duration
	version              string
	serverTLS, clientTLS *tls.Config
	sasl                 bool
	kfake                []kfake.Opt
}

func newConfig(virtual bool, opts []Option) config {
	cfg := config{nodes: 3, patience: 2 * time.Minute, version: versionFromEnv()}
	if virtual {
		cfg.patience = 20 * time.Minute
	}
	for _, opt := range opts {
		opt(&cfg)
	}
	return cfg
}

func (cfg config) secured() bool { return cfg.sasl || cfg.serverTLS != nil }

// Nodes sets the number of kfake brokers. The default is 3.
func Nodes(n int) Option { return func(cfg *config) { cfg.nodes = n } }

// Patience sets how long [Cluster.Context] lasts. The default is 20 minutes of
// virtual time or 2 of real time. A test that is still running after twice as
// much virtual time panics with every goroutine's stack.
func Patience(d time.Duration) Option { return func(cfg *config) { cfg.patience = d } }

// Version caps kfake to the API versions of a Kafka release, such as "2.8", in
// place of KLOOP_KFAKE_VERSION.
func Version(release string) Option {
	return func(cfg *config) {
		if !IsReal() {
			cfg.version = release
		}
	}
}

// TLS makes kfake listen with server, and the harness connect with client.
func TLS(server, client *tls.Config) Option {
	return func(cfg *config) { cfg.serverTLS, cfg.clientTLS = server, client }
}

// SASL makes kfake require SASL, with the harness as a superuser. Add users
// with Kfake(kfake.Superuser(...)) or Kfake(kfake.EnableACLs(), kfake.User(...)).
func SASL() Option { return func(cfg *config) { cfg.sasl = true } }

// Kfake passes options to kfake, after the harness's own: a KIP-848 heartbeat
// interval of 500 ms and a minimum session timeout of 500 ms, as in
// tests/with-kafka. Leave listeners, TLS and versions to the harness.
func Kfake(opts ...kfake.Opt) Option {
	return func(cfg *config) { cfg.kfake = append(cfg.kfake, opts...) }
}
