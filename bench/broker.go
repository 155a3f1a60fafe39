package main

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/kloop/kloop/bench/internal/job"
)

var errNoTLS = errors.New("the cluster in KAFKA_BROKERS is reached without TLS")

// broker gives workloads a cluster.
type broker interface {
	// open returns a spec with the way to connect, and a function to call when done.
	open(ctx context.Context, tls bool) (job.Spec, func(), error)
}

// fake starts a kfake process for each topic, which leaves no data behind.
type fake struct{ *bench }

func (f fake) open(ctx context.Context, tls bool) (spec job.Spec, stop func(), err error) {
	args := []string{"-heartbeat", f.plan.heartbeat.String()}
	if tls {
		args, spec.CAFile = append(args, "-tls", f.keyFile), f.keyFile
	}
	p, err := spawn(exec.CommandContext(ctx, filepath.Join(f.bin, "kfake"), args...))
	if err != nil {
		return spec, nil, err
	}
	if _, err := fmt.Fscanln(p.stdout, &spec.Broker); err != nil {
		return spec, nil, p.failure(fmt.Errorf("start kfake: %w", err))
	}
	return spec, p.stop, nil
}

// kafka is a running Apache Kafka.
type kafka struct {
	version, plain, tls, caFile string
}

func (k kafka) open(_ context.Context, tls bool) (job.Spec, func(), error) {
	switch {
	case !tls:
		return job.Spec{Broker: k.plain}, func() {}, nil
	case k.tls == "":
		return job.Spec{}, nil, errNoTLS
	}
	return job.Spec{Broker: k.tls, CAFile: k.caFile}, func() {}, nil
}

// startKafka returns the cluster in KAFKA_BROKERS, or else starts one.
func (b *bench) startKafka(ctx context.Context) (k kafka, stop func(), err error) {
	if given := os.Getenv("KAFKA_BROKERS"); given != "" {
		k.plain, _, _ = strings.Cut(given, ",")
		k.version, b.classpath = os.Getenv("KAFKA_VERSION"), os.Getenv("KAFKA_CLASSPATH")
		return k, func() {}, nil
	}
	p, err := withKafka(ctx, "$KAFKA_VERSION $KAFKA_BROKERS $KAFKA_BROKERS_SSL $KAFKA_CLASSPATH", "--listener", "SSL",
		"--set", "ssl.keystore.type=PEM", "--set", "ssl.keystore.location="+b.keyFile,
		"--set", fmt.Sprintf("group.consumer.heartbeat.interval.ms=%d", b.plan.heartbeat.Milliseconds()))
	if err != nil {
		return k, nil, err
	}
	if _, err := fmt.Fscanln(p.stdout, &k.version, &k.plain, &k.tls, &b.classpath); err != nil {
		return k, nil, p.failure(fmt.Errorf("start Kafka: %w", err))
	}
	k.caFile = b.keyFile
	return k, p.stop, nil
}

// withKafka starts a cluster. Once that is ready, the process prints the variables on one line.
func withKafka(ctx context.Context, variables string, options ...string) (*process, error) {
	cmd := exec.CommandContext(ctx, "../tests/with-kafka", append(options, "sh", "-c", `echo "`+variables+`"; cat`)...)
	cmd.Env = append(os.Environ(), "KAFKA_JVM_OPTS=-XX:TieredStopAtLevel=4 -Xms1g -Xmx1g "+os.Getenv("KAFKA_JVM_OPTS"))
	return spawn(cmd)
}

// writeKey writes a new key and a self-signed certificate for loopback.
func writeKey(file string) error {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return err
	}
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "kloop benchmark"}, IsCA: true, BasicConstraintsValid: true,
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(24 * time.Hour),
		IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}, DNSNames: []string{"localhost"},
	}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return err
	}
	der, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return err
	}
	return os.WriteFile(file, append(
		pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}),
		pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert})...), 0o600)
}
