package cluster

import (
	"bytes"
	"os"
	"os/exec"
	"strings"

	"github.com/stretchr/testify/require"
)

// Main classes of Kafka's own tools, as of Kafka 3.9.
const (
	ConsumerGroupsTool     = "org.apache.kafka.tools.consumer.group.ConsumerGroupCommand"
	ProducerPerfTool       = "org.apache.kafka.tools.ProducerPerformance"
	VerifiableProducerTool = "org.apache.kafka.tools.VerifiableProducer"
	VerifiableConsumerTool = "org.apache.kafka.tools.VerifiableConsumer"
)

// Bootstrap returns the seed addresses as Kafka's tools take them.
func (c *Cluster) Bootstrap() string { return strings.Join(c.brokers, ",") }

// JavaCommand returns an unstarted command that runs a main class, or a .java
// file, with Kafka's jars. It is killed when [Cluster.Context] ends. The test is
// skipped unless it runs under tests/with-kafka.
func (c *Cluster) JavaCommand(class string, args ...string) *exec.Cmd {
	c.t.Helper()
	classpath := os.Getenv("KAFKA_CLASSPATH")
	if c.fake != nil || classpath == "" {
		c.t.Skip("needs Kafka's jars: run it under tests/with-kafka")
	}
	flags := []string{"-Xmx256m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData", "-cp", classpath, class}
	cmd := exec.CommandContext(c.ctx, "java", append(flags, args...)...)
	c.t.Cleanup(func() {
		if cmd.Process != nil {
			_ = cmd.Process.Kill() // it has usually ended
		}
	})
	return cmd
}

// Java runs [Cluster.JavaCommand] to its end and returns its standard output.
func (c *Cluster) Java(class string, args ...string) string {
	c.t.Helper()
	var stderr bytes.Buffer
	cmd := c.JavaCommand(class, args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	require.NoError(c.t, err, "%s:\n%s%s", class, out, &stderr)
	return string(out)
}
