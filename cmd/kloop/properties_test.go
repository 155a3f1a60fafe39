package main

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/youmark/pkcs8"
	"software.sslmate.com/src/go-pkcs12"

	"github.com/kloop/kloop/tests/cluster"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// selfSigned returns a certificate for a name that the broker does not go by.
func selfSigned() (*x509.Certificate, *ecdsa.PrivateKey) {
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	template := &x509.Certificate{DNSNames: []string{"broker.test"}, NotAfter: time.Now().Add(time.Hour)}
	return must(x509.ParseCertificate(must(x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)))), key
}

func TestAFileSetsUpMutualTLSAndALogin(t *testing.T) {
	t.Parallel()
	cert, key := selfSigned()
	stranger, _ := selfSigned()
	roots := x509.NewCertPool()
	roots.AddCert(cert)
	both := &tls.Config{
		Certificates: []tls.Certificate{{Certificate: [][]byte{cert.Raw}, PrivateKey: key}},
		RootCAs:      roots, ServerName: "broker.test", ClientCAs: roots, ClientAuth: tls.RequireAndVerifyClientCert,
	}
	c := cluster.Fake(t, cluster.Nodes(1), cluster.TLS(both, both), cluster.SASL(), cluster.Kfake(kfake.Superuser("SCRAM-SHA-256", "alice", "s3cr3t")))
	topic := c.Topic(1)
	c.Fill(topic, 1)

	dir := t.TempDir()
	file := func(name string, data []byte) string {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), data, 0o600))
		return filepath.Join(dir, name)
	}
	text := func(kind string, der []byte) []byte { return pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}) }
	inline := func(data []byte) string { return strings.ReplaceAll(strings.TrimSpace(string(data)), "\n", " \\\n") }
	certPEM, keyPEM := text("CERTIFICATE", cert.Raw), text("ENCRYPTED PRIVATE KEY", must(pkcs8.MarshalPrivateKey(key, []byte("s3cr3t"), nil)))
	const (
		common = "security.protocol=SASL_SSL\nsasl.mechanism=SCRAM-SHA-256\nssl.endpoint.identification.algorithm=\nssl.key.password=s3cr3t\n"
		java   = common + "sasl.jaas.config=ScramLoginModule required username='alice' password='s3cr3t';\n"
	)
	rdkafka := common + "sasl.username=alice\nsasl.password=s3cr3t\nssl.ca.location=" + file("ca", certPEM) +
		"\nssl.certificate.location=" + file("cert", certPEM) + "\nssl.key.location=" + file("key", keyPEM) + "\n"
	stores := java + "ssl.truststore.password=s3cr3t\nssl.keystore.password=s3cr3t\nssl.truststore.location=" +
		file("trust", must(pkcs12.Modern.EncodeTrustStore([]*x509.Certificate{cert}, "s3cr3t"))) +
		"\nssl.keystore.location=" + file("store", must(pkcs12.Modern.Encode(key, cert, nil, "s3cr3t"))) + "\n"
	embedded := java + "ssl.truststore.certificates=" + inline(certPEM) + "\nssl.keystore.certificate.chain=" + inline(certPEM) +
		"\nssl.keystore.key=" + inline(keyPEM)
	for _, settings := range []string{rdkafka, stores, embedded} {
		require.Equal(t, "0@0\n", consume(t, c, "-F", file("client", []byte(settings)), "-e", topic))
		require.Contains(t, runGroup(t, c, "list", "-F", file("client", []byte(settings))), "GROUP")
	}
	for settings, want := range map[string]string{
		rdkafka + "ssl.endpoint.identification.algorithm=https":                         "not trusted",
		rdkafka + "ssl.ca.location=" + file("other", text("CERTIFICATE", stranger.Raw)): "not trusted",
		rdkafka + "ssl.key.password=s3cr3t2":                                            "ssl.key.password",
		stores + "ssl.keystore.password=s3cr3t2":                                        "ssl.keystore.password",
		stores + "ssl.truststore.location=" + file("jks", []byte("\xfe\xed\xfe\xed")):   "keytool",
	} {
		status, _, stderr := invoke(t, "consume", "-b", c.Bootstrap(), "-F", file("client", []byte(settings)), "-e", topic)
		require.Equal(t, exitFailed, status)
		require.Contains(t, stderr, want)
		require.NotContains(t, stderr, "s3cr3t")
		status, _, stderr = tryGroup(t, c, "list", "-F", file("client", []byte(settings)))
		require.Equal(t, exitFailed, status)
		require.Contains(t, stderr, want)
	}
}

func TestPropertiesReachTheBroker(t *testing.T) {
	t.Parallel()
	c := cluster.Fake(t)
	topic := c.Topic(1)
	c.Fill(topic, 1)
	args := []string{"-G", c.Name("group"), "-e", topic}
	for _, setting := range strings.Fields(`client.id=audit group.protocol=classic session.timeout.ms=7000
		max.poll.interval.ms=9000 partition.assignment.strategy=roundrobin isolation.level=read_uncommitted
		fetch.wait.max.ms=70 fetch.min.bytes=2 fetch.max.bytes=90000 fetch.message.max.bytes=40000 enable.auto.commit=false`) {
		args = append(args, "-X", setting)
	}
	require.Equal(t, "0@0\n", consume(t, c, args...))

	requests := c.Requests()
	join, fetch := cluster.Sent[*kmsg.JoinGroupRequest](requests)[0], cluster.Sent[*kmsg.FetchRequest](requests)[0]
	require.Equal(t, []string{"audit", "roundrobin"}, []string{requests[0].ClientID, join.Protocols[0].Name})
	require.Equal(t, []int32{7000, 9000, 0, 70, 2, 90000, 40000}, []int32{
		join.SessionTimeoutMillis, join.RebalanceTimeoutMillis, int32(fetch.IsolationLevel),
		fetch.MaxWaitMillis, fetch.MinBytes, fetch.MaxBytes, fetch.Topics[0].Partitions[0].PartitionMaxBytes,
	})
	require.Empty(t, cluster.Sent[*kmsg.OffsetCommitRequest](requests))
}
