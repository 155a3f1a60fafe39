package sim

import (
	"fmt"
	"slices"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/tests/history"
)

// tap turns one member's requests and replies into events. Guarded by link.mu.
type tap struct {
	m *member
	// joined is set from an accepted join to a leave, and asking from any join.
	joined, asking bool
	// evicted says that the broker no longer knows the member, so no leave is due.
	// unheard says that no acceptance of a leave has arrived, so another may follow.
	evicted, unheard bool
	leftAs           string // the member id of the last classic leave
	granted          []history.Partition
	// The last two epochs or generations that the broker has given, and the last that
	// has reached the member.
	epoch, priorEpoch, heardEpoch int32
	// sessions holds what each broker's fetch session names.
	sessions map[string][]history.Event
}

func parseRequest(data []byte) kmsg.Request {
	r := kbin.Reader{Src: data[4:]}
	req := kmsg.RequestForKey(r.Int16())
	req.SetVersion(r.Int16())
	r.Int32()
	r.NullableString()
	if req.IsFlexible() {
		kmsg.SkipTags(&r)
	}
	must(req.ReadFrom(r.Src))
	return req
}

// parseReply returns nil for a reply that says nothing of the group or its offsets.
func parseReply(req kmsg.Request, data []byte) kmsg.Response {
	switch kmsg.Key(req.Key()) {
	case kmsg.ConsumerGroupHeartbeat, kmsg.JoinGroup, kmsg.SyncGroup, kmsg.Heartbeat, kmsg.LeaveGroup, kmsg.OffsetCommit,
		kmsg.OffsetForLeaderEpoch:
		return decodeReply(req, data[4:])
	default:
		return nil
	}
}

func decodeReply(req kmsg.Request, body []byte) kmsg.Response {
	resp, r := req.ResponseKind(), kbin.Reader{Src: body[4:]}
	if resp.IsFlexible() {
		kmsg.SkipTags(&r)
	}
	must(resp.ReadFrom(r.Src))
	return resp
}

// must is for what only a mistake in the simulation can break.
func must(err error) {
	if err != nil {
		panic(err)
	}
}

func partitionsOf(topic string, indexes []int32) (all []history.Partition) {
	for _, i := range indexes {
		all = append(all, history.Partition{Topic: topic, Index: i})
	}
	return all
}

func (t *tap) sent(broker string, req kmsg.Request) {
	topics := &t.m.w.topics
	var owned []history.Partition
	switch req := req.(type) {
	case *kmsg.FetchRequest:
		t.fetch(broker, req)
	case *kmsg.OffsetCommitRequest:
		for _, rt := range req.Topics {
			topic, era := topics.resolve(rt.Topic, rt.TopicID)
			for _, p := range rt.Partitions {
				name := history.Partition{Topic: topic, Index: p.Partition}
				t.m.record(history.Event{Kind: history.Commit, Partition: name, Offset: p.Offset, Metadata: *p.Metadata, Era: era})
			}
		}
	case *kmsg.ConsumerGroupHeartbeatRequest:
		for _, rt := range req.Topics {
			topic, _ := topics.resolve("", rt.TopicID)
			owned = append(owned, partitionsOf(topic, rt.Partitions)...)
		}
		if req.MemberEpoch <= 0 {
			t.asking = t.asking || req.MemberEpoch == 0
			t.m.note("heartbeat at epoch %d", req.MemberEpoch)
		}
		if req.Topics != nil || req.MemberEpoch <= 0 {
			t.keepOnly(owned)
		}
	case *kmsg.JoinGroupRequest:
		var meta kmsg.ConsumerMemberMetadata
		must(meta.ReadFrom(req.Protocols[0].Metadata))
		for _, rt := range meta.OwnedPartitions {
			owned = append(owned, partitionsOf(rt.Topic, rt.Partitions)...)
		}
		t.asking = true
		t.m.note("JoinGroup for %v, owning %v", meta.Topics, owned)
		t.keepOnly(owned)
	case *kmsg.DescribeGroupsRequest:
		if len(req.Groups) > 0 {
			t.m.w.reach("state inherited plan")
			t.m.note("DescribeGroups")
		}
	case *kmsg.LeaveGroupRequest:
		t.m.note("LeaveGroup")
		t.keepOnly(nil)
	}
}

func (t *tap) fetch(broker string, req *kmsg.FetchRequest) {
	topics := &t.m.w.topics
	named := t.sessions[broker]
	if req.SessionEpoch <= 0 {
		named = nil
	}
	forget := func(p history.Partition, era int) {
		named = slices.DeleteFunc(named, func(e history.Event) bool { return e.Partition == p && e.Era == era })
	}
	for _, rt := range req.ForgottenTopics {
		topic, era := topics.resolve(rt.Topic, rt.TopicID)
		for _, p := range partitionsOf(topic, rt.Partitions) {
			forget(p, era)
		}
	}
	for _, rt := range req.Topics {
		topic, era := topics.resolve(rt.Topic, rt.TopicID)
		for _, rp := range rt.Partitions {
			p := history.Partition{Topic: topic, Index: rp.Partition}
			forget(p, era)
			named = append(named, history.Event{Kind: history.Fetch, Partition: p, Offset: rp.FetchOffset, Era: era})
		}
	}
	if req.SessionEpoch >= 0 { // else the fetch has no session
		t.sessions[broker] = named
	}
	for _, e := range named {
		t.m.record(e)
	}
}

func (t *tap) keepOnly(owned []history.Partition) {
	t.granted = slices.DeleteFunc(t.granted, func(p history.Partition) bool {
		if slices.Contains(owned, p) {
			return false
		}
		t.m.record(history.Event{Kind: history.Released, Partition: p})
		return true
	})
}

// answered records what the broker has done, whether or not the member hears.
func (t *tap) answered(req kmsg.Request, resp kmsg.Response) {
	var code int16
	switch resp := resp.(type) {
	case *kmsg.OffsetCommitResponse:
		t.committed(req.(*kmsg.OffsetCommitRequest), resp)
	case *kmsg.OffsetForLeaderEpochResponse:
		t.epochEnds(req.(*kmsg.OffsetForLeaderEpochRequest), resp)
	case *kmsg.ConsumerGroupHeartbeatResponse:
		code = resp.ErrorCode
		t.followEpoch(req.(*kmsg.ConsumerGroupHeartbeatRequest).MemberEpoch, resp)
		switch epoch := req.(*kmsg.ConsumerGroupHeartbeatRequest).MemberEpoch; {
		case epoch < 0:
			t.left(code)
		case epoch == 0 && code == 0:
			t.join(resp.MemberEpoch)
		}
	case *kmsg.JoinGroupResponse:
		// The answer to a join may be written after that to the leave which followed it.
		if code = resp.ErrorCode; code == 0 && resp.MemberID != t.leftAs {
			t.followGeneration(resp.Generation)
			t.join(resp.Generation)
		}
	case *kmsg.LeaveGroupResponse:
		if code = resp.ErrorCode; code == 0 && len(resp.Members) > 0 {
			code = resp.Members[0].ErrorCode
		}
		if leave := req.(*kmsg.LeaveGroupRequest); code == 0 && len(leave.Members) > 0 {
			t.leftAs = leave.Members[0].MemberID
		}
		t.left(code)
	case *kmsg.SyncGroupResponse:
		code = resp.ErrorCode
	case *kmsg.HeartbeatResponse:
		code = resp.ErrorCode
	}
	t.evicted = t.evicted || code == kerr.UnknownMemberID.Code
	if code != 0 {
		t.m.note("%s is refused: %s", kmsg.NameForKey(req.Key()), codeName(code))
	}
}

// followEpoch excuses a member that has missed two new epochs in a row. The
// protocol forgives one.
func (t *tap) followEpoch(sent int32, resp *kmsg.ConsumerGroupHeartbeatResponse) {
	switch {
	case resp.ErrorCode == 0 && resp.MemberEpoch != t.epoch:
		t.priorEpoch, t.epoch = t.epoch, resp.MemberEpoch
	case resp.ErrorCode == kerr.FencedMemberEpoch.Code && sent == t.heardEpoch && sent < t.priorEpoch:
		t.m.w.impair(t.m.name, 0)
	}
}

// followGeneration excuses a classic member that never heard of the last generation,
// though it was in it. It cannot know what that one did with its partitions.
func (t *tap) followGeneration(generation int32) {
	if t.epoch != t.heardEpoch && generation > t.epoch && len(t.granted) > 0 {
		t.m.w.impair(t.m.name, 0)
	}
	t.epoch = generation
}

func (t *tap) join(epoch int32) {
	t.joined, t.evicted, t.unheard = true, false, false
	t.m.record(history.Event{Kind: history.Joined, Text: fmt.Sprint("at epoch ", epoch)})
}

// left takes the answer to a leave. A member that was evicted has done its part.
func (t *tap) left(code int16) {
	if code == 0 && t.asking && !t.joined {
		t.join(0) // the broker had it, though the join was never answered
	}
	if code == 0 && !t.unheard || t.joined && (code == kerr.UnknownMemberID.Code || code == kerr.FencedMemberEpoch.Code) {
		t.joined, t.asking, t.unheard = false, false, true
		t.m.record(history.Event{Kind: history.Left})
	}
}

func (t *tap) committed(req *kmsg.OffsetCommitRequest, resp *kmsg.OffsetCommitResponse) {
	w := t.m.w
	type key struct {
		history.Partition
		era int
	}
	sent := map[key]kmsg.OffsetCommitRequestTopicPartition{}
	for _, rt := range req.Topics {
		topic, era := w.topics.resolve(rt.Topic, rt.TopicID)
		for _, p := range rt.Partitions {
			sent[key{history.Partition{Topic: topic, Index: p.Partition}, era}] = p
		}
	}
	for _, rt := range resp.Topics {
		topic, era := w.topics.resolve(rt.Topic, rt.TopicID)
		for _, rp := range rt.Partitions {
			p := history.Partition{Topic: topic, Index: rp.Partition}
			if rp.ErrorCode != 0 {
				t.m.note("the commit of %v is refused: %s", p, codeName(rp.ErrorCode))
				continue
			}
			stored := sent[key{p, era}]
			if *stored.Metadata != "" {
				w.reach("state ranges stored")
			}
			// Where transactions alone commit, a member's own commit can only be a refresh.
			refresh := w.plan.Theme == transactions
			if refresh {
				w.reach("state offset refreshed beside transactions")
			}
			w.log.Record(history.Event{
				Kind: history.Stored, Member: t.m.name, Partition: p, Offset: stored.Offset, Metadata: *stored.Metadata, Era: era, Refresh: refresh,
			})
		}
	}
}

// heard records the grants of a reply that has reached the member.
func (t *tap) heard(resp kmsg.Response) {
	var given []history.Partition
	switch resp := resp.(type) {
	case *kmsg.JoinGroupResponse:
		if resp.ErrorCode == 0 {
			t.heardEpoch = resp.Generation
		}
		return
	case *kmsg.LeaveGroupResponse:
		t.unheard = t.unheard && resp.ErrorCode != 0
		return
	case *kmsg.ConsumerGroupHeartbeatResponse:
		if resp.ErrorCode == 0 {
			t.heardEpoch, t.unheard = resp.MemberEpoch, false
		}
		if resp.ErrorCode != 0 || resp.Assignment == nil {
			return
		}
		for _, rt := range resp.Assignment.Topics {
			topic, _ := t.m.w.topics.resolve("", rt.TopicID)
			given = append(given, partitionsOf(topic, rt.Partitions)...)
		}
	case *kmsg.SyncGroupResponse:
		var assignment kmsg.ConsumerMemberAssignment
		if resp.ErrorCode != 0 || assignment.ReadFrom(resp.MemberAssignment) != nil {
			return
		}
		for _, rt := range assignment.Topics {
			given = append(given, partitionsOf(rt.Topic, rt.Partitions)...)
		}
	default:
		return
	}
	t.m.note("is assigned %v", given)
	for _, p := range given {
		if !slices.Contains(t.granted, p) {
			t.granted = append(t.granted, p)
			t.m.record(history.Event{Kind: history.Granted, Partition: p})
		}
	}
}
