package examples_test

import (
	"io"
	"net/http"
	"regexp"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/tests/cluster"
)

// startMetrics runs the example on a free port, and returns a way to get a page.
func startMetrics(t *testing.T, c *cluster.Cluster, topic, group string) (*process, func(path string) (int, string)) {
	p := start(t, c, "metrics", "-topic", topic, "-group", group, "-listen", "127.0.0.1:0")
	address := regexp.MustCompile(`(http://127\.0\.0\.1:\d+)\n`)
	p.await("its address", func() bool { return address.MatchString(p.stderr.String()) })
	base := address.FindStringSubmatch(p.stderr.String())[1]
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	return p, func(path string) (int, string) {
		resp, err := client.Get(base + path)
		require.NoError(t, err)
		defer resp.Body.Close()
		body, err := io.ReadAll(resp.Body)
		require.NoError(t, err)
		return resp.StatusCode, string(body)
	}
}

// sumOfSeries adds up a metric's samples. It is -1 if there are none.
func sumOfSeries(t *testing.T, page, name string) (sum float64) {
	samples := regexp.MustCompile(`(?m)^`+name+`\{.*\} (\S+)$`).FindAllStringSubmatch(page, -1)
	if len(samples) == 0 {
		return -1
	}
	for _, sample := range samples {
		value, err := strconv.ParseFloat(sample[1], 64)
		require.NoError(t, err)
		sum += value
	}
	return sum
}

func TestMetricsExampleServesWhatItHasRead(t *testing.T) {
	eachProtocol(t, func(t *testing.T, c *cluster.Cluster) {
		topic, group := c.Topic(2), c.Name("group")
		c.Fill(topic, 10)
		p, get := startMetrics(t, c, topic, group)
		for name, want := range map[string]float64{
			"messaging_client_consumed_messages_total": 20,
			"messaging_process_duration_seconds_count": 20,
			"kloop_consumed_size_bytes_total":          float64(20 * len(cluster.Value(0, 0))),
			"kloop_rebalance_partitions_total":         2,
			"kloop_partitions":                         2,
			"kloop_lag":                                0,
			"kloop_ready":                              1,
		} {
			p.await(name, func() bool {
				_, page := get("/metrics")
				return sumOfSeries(t, page, name) == want
			})
		}
		code, body := get("/readyz")
		require.Equal(t, http.StatusOK, code, body)
		p.shutDown()
		require.Equal(t, c.EndOffsets(topic), c.Committed(group, topic))
	})
}

func TestMetricsExampleIsNotReadyUntilItHasJoined(t *testing.T) {
	t.Parallel()
	c := cluster.Fake(t)
	topic, asked, answer := c.Topic(1), make(chan struct{}), make(chan struct{})
	c.Kfake().ControlKey(int16(kmsg.FindCoordinator), func(kmsg.Request) (kmsg.Response, error, bool) {
		c.Kfake().DropControl()
		close(asked)
		c.Kfake().SleepControl(func() { <-answer })
		return nil, nil, false
	})
	p, get := startMetrics(t, c, topic, c.Name("group"))
	<-asked
	code, body := get("/readyz")
	close(answer)
	require.Equal(t, http.StatusServiceUnavailable, code)
	require.Regexp(t, `\w`, body, "the reason")
	p.await("readiness", func() bool {
		code, _ := get("/readyz")
		return code == http.StatusOK
	})
	p.shutDown()
}
