package cluster

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// Group is a group as its coordinator describes it.
type Group struct {
	Protocol string   // "consumer" (KIP-848) or "classic"; empty if there is no such group
	State    string   // "Stable", "Empty", ...; "Dead" if there is no such group
	Assignor string   // such as "uniform" or "range"
	Members  []Member // ordered by ID
}

// Member is one member of a group.
type Member struct {
	ID, InstanceID, ClientID string
	Assignment               map[string][]int32 // ordered partitions by topic
}

// Assigned returns how many partitions the members hold in all.
func (g Group) Assigned() (n int) {
	for _, m := range g.Members {
		for _, partitions := range m.Assignment {
			n += len(partitions)
		}
	}
	return n
}

// Group describes a group under either protocol.
func (c *Cluster) Group(group string) (g Group) {
	c.t.Helper()
	c.retry("describe group "+group, func() (err error) {
		g, err = c.describe(group)
		return err
	})
	return g
}

// AwaitGroup polls a group until done accepts it, and returns it.
func (c *Cluster) AwaitGroup(group string, done func(Group) bool) (g Group) {
	c.t.Helper()
	c.retry("wait for group "+group, func() (err error) {
		if g, err = c.describe(group); err == nil && !done(g) {
			return fmt.Errorf("%w: it is %+v", errNotYet, g)
		}
		return err
	})
	return g
}

// AwaitStable waits until a group is stable with so many members or, for 0, has
// none. The members may not have heard of their assignments yet.
func (c *Cluster) AwaitStable(group string, members int) Group {
	c.t.Helper()
	return c.AwaitGroup(group, func(g Group) bool {
		return len(g.Members) == members && (members == 0 || g.State == "Stable")
	})
}

// Coordinator returns the address of a group's coordinator.
func (c *Cluster) Coordinator(group string) (addr string) {
	c.t.Helper()
	c.retry("find the coordinator of "+group, func() error {
		req := kmsg.NewPtrFindCoordinatorRequest()
		req.CoordinatorKey = group
		resp, err := req.RequestWith(c.ctx, c.admin)
		if err != nil {
			return err
		}
		addr = hostPort(resp.Host, resp.Port)
		return kerr.ErrorForCode(resp.ErrorCode)
	})
	return addr
}

// groupError does not count a missing group as an error.
func groupError(code int16) error {
	if code == kerr.GroupIDNotFound.Code {
		return nil
	}
	return kerr.ErrorForCode(code)
}

func (c *Cluster) describe(group string) (g Group, err error) {
	if c.AtLeast("4.0") {
		g, err = c.describeConsumer(group)
	}
	if err == nil && g.Protocol == "" {
		g, err = c.describeClassic(group)
	}
	slices.SortFunc(g.Members, func(a, b Member) int { return cmp.Compare(a.ID, b.ID) })
	return g, err
}

// describeConsumer returns the zero Group for a classic group or none.
func (c *Cluster) describeConsumer(group string) (Group, error) {
	req := kmsg.NewPtrConsumerGroupDescribeRequest()
	req.Groups = []string{group}
	resp, err := req.RequestWith(c.ctx, c.admin)
	if err != nil {
		return Group{}, err
	}
	d := resp.Groups[0]
	if d.ErrorCode != 0 {
		return Group{}, groupError(d.ErrorCode)
	}
	g := Group{Protocol: "consumer", State: d.State, Assignor: d.AssignorName}
	for _, m := range d.Members {
		member := Member{m.MemberID, orEmpty(m.InstanceID), m.ClientID, map[string][]int32{}}
		for _, t := range m.Assignment.TopicPartitions {
			if t.Topic == "" && c.fake != nil { // kfake may give only the id
				if info := c.fake.TopicIDInfo(t.TopicID); info != nil {
					t.Topic = info.Topic
				}
			}
			member.assign(t.Topic, t.Partitions)
		}
		g.Members = append(g.Members, member)
	}
	return g, nil
}

func (c *Cluster) describeClassic(group string) (Group, error) {
	req := kmsg.NewPtrDescribeGroupsRequest()
	req.Groups = []string{group}
	resp, err := req.RequestWith(c.ctx, c.admin)
	if err != nil {
		return Group{}, err
	}
	d := resp.Groups[0]
	if d.ErrorCode != 0 || d.State == "Dead" {
		return Group{State: "Dead"}, groupError(d.ErrorCode)
	}
	g := Group{Protocol: "classic", State: d.State, Assignor: d.Protocol}
	for _, m := range d.Members {
		member := Member{m.MemberID, orEmpty(m.InstanceID), m.ClientID, map[string][]int32{}}
		var assignment kmsg.ConsumerMemberAssignment
		if len(m.MemberAssignment) > 0 {
			if err := assignment.ReadFrom(m.MemberAssignment); err != nil {
				return Group{}, fmt.Errorf("assignment of %s: %w", m.MemberID, err)
			}
		}
		for _, t := range assignment.Topics {
			member.assign(t.Topic, t.Partitions)
		}
		g.Members = append(g.Members, member)
	}
	return g, nil
}

func (m Member) assign(topic string, partitions []int32) {
	if len(partitions) > 0 {
		m.Assignment[topic] = slices.Sorted(slices.Values(partitions))
	}
}
