package cluster

import (
	"strconv"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// SetSessionTimeout sets a KIP-848 group's session timeout, which the broker
// decides: 45 s unless set, and 1 s at least. Call it before members join.
func (c *Cluster) SetSessionTimeout(group string, d time.Duration) {
	c.t.Helper()
	c.NeedVersion("4.0")
	c.configureGroup(group, "consumer.session.timeout.ms", strconv.FormatInt(d.Milliseconds(), 10))
}

// configureGroup changes a group's settings, given as pairs of key and value.
func (c *Cluster) configureGroup(group string, configs ...string) {
	c.t.Helper()
	resource := kmsg.IncrementalAlterConfigsRequestResource{ResourceType: kmsg.ConfigResourceTypeGroupConfig, ResourceName: group}
	for i := 0; i < len(configs); i += 2 {
		resource.Configs = append(resource.Configs, kmsg.IncrementalAlterConfigsRequestResourceConfig{Name: configs[i], Value: &configs[i+1]})
	}
	req := kmsg.NewPtrIncrementalAlterConfigsRequest()
	req.Resources = append(req.Resources, resource)
	resp, err := req.RequestWith(c.ctx, c.admin)
	require.NoError(c.t, err, "configure group %s", group)
	result := resp.Resources[0]
	require.NoError(c.t, kerr.ErrorForCode(result.ErrorCode), "configure group %s: %s", group, orEmpty(result.ErrorMessage))
	if c.fake == nil {
		c.awaitGroupConfig(group, configs[0], configs[1])
	}
}

// awaitGroupConfig waits until every broker has heard of a group's setting. Kafka
// confirms a change before its brokers apply it.
func (c *Cluster) awaitGroupConfig(group, key, value string) {
	c.t.Helper()
	for _, broker := range c.admin.SeedBrokers() {
		c.retry("wait for the settings of "+group, func() error {
			req := kmsg.NewPtrDescribeConfigsRequest()
			req.Resources = []kmsg.DescribeConfigsRequestResource{{
				ResourceType: kmsg.ConfigResourceTypeGroupConfig, ResourceName: group, ConfigNames: []string{key},
			}}
			resp, err := req.RequestWith(c.ctx, broker)
			if err != nil {
				return err
			}
			if found := resp.Resources[0].Configs; len(found) == 0 || orEmpty(found[0].Value) != value {
				return errNotYet
			}
			return nil
		})
	}
}
