package examples_test

import (
	"io"
	"net/http"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop/tests/cluster"
)

func TestCacheIsReadyOnlyOnceItHoldsTheTopic(t *testing.T) {
	t.Parallel()
	c := cluster.New(t)
	topic := c.Topic(3)
	price := func(partition int32, key string, value []byte) cluster.Record {
		return cluster.Record{Partition: partition, Key: []byte(key), Value: value}
	}
	c.Produce(topic, price(0, "tea", []byte("1")), price(1, "milk", []byte("2")))
	c.Fill(topic, 20_000)
	c.Produce(topic, price(0, "tea", []byte("3")), price(1, "milk", nil))

	p := start(t, c, "cache", "-topic", topic, "-listen", "127.0.0.1:0")
	p.awaitText("serving on")
	addr := regexp.MustCompile(`serving on (\S+)`).FindStringSubmatch(p.stderr.String())[1]
	client := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	get := func(path string) (int, string) {
		resp, err := client.Get("http://" + addr + path)
		require.NoError(t, err)
		defer resp.Body.Close()
		body, err := io.ReadAll(resp.Body)
		require.NoError(t, err)
		return resp.StatusCode, string(body)
	}
	p.await("readiness", func() bool {
		status, _ := get("/ready")
		return status == http.StatusOK
	})
	_, tea := get("/keys/tea")
	require.Equal(t, "3", tea)
	status, _ := get("/keys/milk")
	require.Equal(t, http.StatusNotFound, status)

	c.Produce(topic, price(2, "bread", []byte("4")))
	p.await("a later record", func() bool {
		_, bread := get("/keys/bread")
		return bread == "4"
	})
	p.shutDown()
}
