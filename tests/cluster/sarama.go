package cluster

import (
	"context"
	"net"
	"time"

	"github.com/IBM/sarama"
	"github.com/rcrowley/go-metrics"
)

// SaramaConfig returns a config with which a sarama client reaches the cluster,
// also in virtual time, and leaves no goroutine behind. The client is a
// superuser. Change ClientID to have its requests recorded. In virtual time,
// write zstd only through [Cluster.Producer].
func (c *Cluster) SaramaConfig() *sarama.Config {
	cfg := sarama.NewConfig()
	cfg.ClientID = clientID
	cfg.Version = sarama.V2_8_0_0
	if !c.AtLeast("2.8") {
		cfg.Version = sarama.V2_1_0_0
	}
	cfg.MetricRegistry = meterless{metrics.NewRegistry()}
	cfg.Net.Proxy.Enable, cfg.Net.Proxy.Dialer = true, saramaDialer{c}
	cfg.Net.SASL.Enable, cfg.Net.SASL.User, cfg.Net.SASL.Password = c.cfg.sasl, clientID, clientID
	cfg.Metadata.Full = false
	cfg.Metadata.AllowAutoTopicCreation = false
	cfg.Metadata.Retry.Max, cfg.Metadata.Retry.Backoff = 100, 100*time.Millisecond
	return cfg
}

// zstdLevel returns a level that no other cluster uses. sarama pools zstd
// encoders in a global channel for each level, and a channel that crosses
// synctest bubbles is a fatal error. All these levels mean "fastest".
func (c *Cluster) zstdLevel() int { return sarama.CompressionLevelDefault - c.serial }

type saramaDialer struct{ c *Cluster }

func (d saramaDialer) Dial(network, addr string) (net.Conn, error) {
	return d.c.dialSecure(context.Background(), network, addr)
}

// meterless hands out no-op meters: the first real one starts a goroutine that
// never ends. Setting metrics.UseNilMetrics would hide the same leak in kloop.
type meterless struct{ metrics.Registry }

func (r meterless) GetOrRegister(name string, metric any) any {
	if _, ok := metric.(func() metrics.Meter); ok {
		return metrics.NilMeter{}
	}
	return r.Registry.GetOrRegister(name, metric)
}
