package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
)

// groupType is Kafka's name for a kind of group.
type groupType string

const (
	classicGroup  groupType = "classic"
	consumerGroup groupType = "consumer" // KIP-848
	shareGroup    groupType = "share"
)

// stateDead is how a coordinator describes a group that does not exist.
const stateDead = "Dead"

// group is a group as its coordinator describes it.
type group struct {
	Name    string    `json:"group"`
	Type    groupType `json:"type"`
	State   string    `json:"state"`
	members []member
}

type member struct {
	ID         string `json:"member_id"`
	InstanceID string `json:"instance_id,omitempty"`
	ClientID   string `json:"client_id"`
	Host       string `json:"host"`
	partitions []kloop.TopicPartition
}

func (m member) String() string {
	return cmp.Or(m.InstanceID, m.ClientID, m.ID) + "@" + strings.TrimPrefix(m.Host, "/")
}

func (m *member) assign(topic string, numbers []int32) {
	for _, number := range numbers {
		m.partitions = append(m.partitions, kloop.TopicPartition{Topic: topic, Partition: number})
	}
}

// nameMembers names the first few members.
func nameMembers(members []member) string {
	const most = 3
	var names []string
	for _, m := range members[:min(len(members), most)] {
		names = append(names, m.String())
	}
	if len(members) > most {
		names = append(names, fmt.Sprintf("and %d more", len(members)-most))
	}
	return strings.Join(names, ", ")
}

func count(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprintf("%d %s", n, noun)
}

// listGroups returns the groups of the brokers that answered, and the errors of the others.
func (a *admin) listGroups(ctx context.Context) (groups []group, err error) {
	for _, shard := range a.client.RequestSharded(ctx, kmsg.NewPtrListGroupsRequest()) {
		resp, answered := shard.Resp.(*kmsg.ListGroupsResponse)
		if !answered || resp.ErrorCode != 0 {
			cause := shard.Err
			if answered {
				cause = kerr.ErrorForCode(resp.ErrorCode)
			}
			err = errors.Join(err, fmt.Errorf("the groups of broker %d are missing: %w", shard.Meta.NodeID, cause))
			continue
		}
		for _, g := range resp.Groups {
			kind := cmp.Or(groupType(strings.ToLower(g.GroupType)), classicGroup)
			groups = append(groups, group{Name: g.Group, Type: kind, State: g.GroupState})
		}
	}
	slices.SortFunc(groups, func(a, b group) int { return cmp.Compare(a.Name, b.Name) })
	return groups, err
}

// describe returns a group of any type. One that does not exist is in stateDead.
func (a *admin) describe(ctx context.Context, name string) (group, error) {
	// Each type has a request of its own, which does not find the other types.
	for _, ask := range []struct {
		key      kmsg.Key
		describe func(context.Context, string) (group, error)
	}{
		{kmsg.ConsumerGroupDescribe, a.describeConsumer},
		{kmsg.ShareGroupDescribe, a.describeShare},
		{kmsg.DescribeGroups, a.describeClassic},
	} {
		if !a.supports(ask.key) {
			continue
		}
		g, err := ask.describe(ctx, name)
		switch {
		case errors.Is(err, kerr.GroupIDNotFound), errors.Is(err, kerr.UnsupportedVersion):
		case err != nil:
			return group{}, fmt.Errorf("group %s: %w", name, err)
		default:
			slices.SortFunc(g.members, func(a, b member) int { return cmp.Compare(a.ID, b.ID) })
			return g, nil
		}
	}
	return group{Name: name, Type: classicGroup, State: stateDead}, nil
}

func (a *admin) describeConsumer(ctx context.Context, name string) (group, error) {
	resp, err := (&kmsg.ConsumerGroupDescribeRequest{Groups: []string{name}}).RequestWith(ctx, a.client)
	if err != nil || len(resp.Groups) == 0 {
		return group{}, cmp.Or(err, errNotInReply)
	}
	described := resp.Groups[0]
	g := group{Name: name, Type: consumerGroup, State: described.State}
	for _, m := range described.Members {
		found := member{ID: m.MemberID, InstanceID: orZero(m.InstanceID), ClientID: m.ClientID, Host: m.ClientHost}
		for _, t := range m.Assignment.TopicPartitions {
			if t.Topic == "" { // the embedded cluster may give only the id
				t.Topic = a.topicName(ctx, t.TopicID)
			}
			found.assign(t.Topic, t.Partitions)
		}
		g.members = append(g.members, found)
	}
	return g, kerr.ErrorForCode(described.ErrorCode)
}

func (a *admin) describeShare(ctx context.Context, name string) (group, error) {
	resp, err := (&kmsg.ShareGroupDescribeRequest{GroupIDs: []string{name}}).RequestWith(ctx, a.client)
	if err != nil || len(resp.Groups) == 0 {
		return group{}, cmp.Or(err, errNotInReply)
	}
	described := resp.Groups[0]
	g := group{Name: name, Type: shareGroup, State: described.GroupState}
	for _, m := range described.Members {
		found := member{ID: m.MemberID, ClientID: m.ClientID, Host: m.ClientHost}
		for _, t := range m.Assignment.TopicPartitions {
			found.assign(t.Topic, t.Partitions)
		}
		g.members = append(g.members, found)
	}
	return g, kerr.ErrorForCode(described.ErrorCode)
}

func (a *admin) describeClassic(ctx context.Context, name string) (group, error) {
	resp, err := (&kmsg.DescribeGroupsRequest{Groups: []string{name}}).RequestWith(ctx, a.client)
	if err != nil || len(resp.Groups) == 0 {
		return group{}, cmp.Or(err, errNotInReply)
	}
	described := resp.Groups[0]
	g := group{Name: name, Type: classicGroup, State: described.State}
	for _, m := range described.Members {
		found := member{ID: m.MemberID, InstanceID: orZero(m.InstanceID), ClientID: m.ClientID, Host: m.ClientHost}
		// The assignment is empty during a rebalance, and has another form in a Connect group.
		var assignment kmsg.ConsumerMemberAssignment
		if described.ProtocolType == "consumer" && assignment.ReadFrom(m.MemberAssignment) == nil {
			for _, t := range assignment.Topics {
				found.assign(t.Topic, t.Partitions)
			}
		}
		g.members = append(g.members, found)
	}
	return g, kerr.ErrorForCode(described.ErrorCode)
}
