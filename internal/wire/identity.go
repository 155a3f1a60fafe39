package wire

import (
	"fmt"
	"maps"
	"net"
	"strconv"
	"sync"
	"time"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/fault"
)

// clusterIdentity keeps a pool on one cluster: the first that names itself in a
// Metadata reply. An address can pass to another cluster at any time, and there
// the same offsets would stand for other records.
type clusterIdentity struct {
	mu sync.Mutex
	id string // "" until it is known
	// nodes holds the node id at each address of the latest metadata, or -1 if
	// several nodes share the address.
	nodes map[string]int32
	// misrouted holds the addresses that have refused the ids in ApiVersions.
	// Metadata is asked there instead, since it tells another cluster from a proxy
	// that only mixes up nodes.
	misrouted map[string]bool
	// foreignSince is when each address began to lead to another cluster.
	foreignSince map[string]time.Time
}

// checkRequest returns the request that shows which cluster c leads to, or nil
// if there is no id to compare with.
func (ci *clusterIdentity) checkRequest(c *conn, addr string) *Call {
	ci.mu.Lock()
	defer ci.mu.Unlock()
	if ci.id == "" {
		return nil
	}
	const withIDs = 5 // KIP-1242
	node, known := ci.nodes[addr]
	if known && node >= 0 && !ci.misrouted[addr] && c.versions.has(kmsg.ApiVersions, withIDs) {
		req := versionsRequest()
		req.ClusterID, req.NodeID = new(ci.id), node
		return &Call{Req: req, MinVersion: withIDs, MaxVersion: withIDs}
	}
	noTopics := &kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{}}
	return &Call{Req: noTopics, MinVersion: 2, MaxVersion: 13}
}

// judge returns an error unless resp, the reply to Metadata or to the ids in
// ApiVersions, comes from the pool's cluster.
func (ci *clusterIdentity) judge(addr string, resp kmsg.Response) error {
	ci.mu.Lock()
	defer ci.mu.Unlock()
	var err error
	switch resp := resp.(type) {
	case *kmsg.ApiVersionsResponse:
		if resp.ErrorCode != 0 {
			ci.misrouted[addr] = true
			err = fmt.Errorf("it is not the broker that the metadata names: %w", temporary{sarama.KError(resp.ErrorCode)})
		}
	case *kmsg.MetadataResponse:
		err = ci.judgeMetadata(addr, resp)
	}
	if err == nil {
		delete(ci.foreignSince, addr)
	}
	return err
}

func (ci *clusterIdentity) judgeMetadata(addr string, resp *kmsg.MetadataResponse) error {
	switch {
	case resp.ErrorCode != 0:
		return sarama.KError(resp.ErrorCode)
	case resp.ClusterID == nil || *resp.ClusterID == "":
		return nil
	case ci.id != "" && ci.id != *resp.ClusterID:
		return ci.wrongCluster(addr, *resp.ClusterID)
	}
	ci.id = *resp.ClusterID
	clear(ci.nodes)
	for _, broker := range resp.Brokers {
		at, node := Address(broker.Host, broker.Port), broker.NodeID
		if _, shared := ci.nodes[at]; shared {
			node = -1
		}
		ci.nodes[at] = node
	}
	maps.DeleteFunc(ci.foreignSince, func(at string, _ time.Time) bool {
		_, listed := ci.nodes[at]
		return !listed
	})
	return nil
}

// wrongCluster is temporary at first, because the address may be that of a
// broker which has just gone and is about to leave the metadata.
func (ci *clusterIdentity) wrongCluster(addr, id string) error {
	err := fmt.Errorf("%w: its cluster id is %q, and this consumer began with %q", fault.ErrWrongCluster, quote(id), quote(ci.id))
	if ci.foreignSince[addr].IsZero() {
		ci.foreignSince[addr] = time.Now()
	}
	if time.Since(ci.foreignSince[addr]) < foreignGrace {
		return temporary{err}
	}
	return err
}

// Address joins a host and port from a reply, or returns "" if they are no address.
func Address(host string, port int32) string {
	if host == "" || port <= 0 || port > 65535 {
		return ""
	}
	return net.JoinHostPort(host, strconv.Itoa(int(port)))
}
