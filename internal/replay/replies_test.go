package replay

import (
	"slices"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/tests/history"
)

const (
	topic      = "t"
	partitions = 4
	brokerAddr = "broker:9092"
)

var topicID = [16]byte{1}

// facts are the little that replies must agree on. The rest of the group is not
// modelled: the seed just gives partitions and takes them away.
type facts struct {
	start, end, committed [partitions]int64
	leaderEpoch           int32

	member      bool
	epoch       int32
	rebalancing bool // classic
	expected    bool // classic: a member id has been handed out
	target      [partitions]bool
	granted     [partitions]bool
}

func name(index int32) history.Partition { return history.Partition{Topic: topic, Index: index} }

func (r *run) setGranted(index int32, on bool) {
	if r.granted[index] != on {
		r.granted[index] = on
		r.record(history.Event{Kind: map[bool]history.Kind{true: history.Granted, false: history.Released}[on], Partition: name(index)})
	}
}

// keep releases what the member no longer claims.
func (r *run) keep(owned []int32, alsoTarget bool) {
	for i := range int32(partitions) {
		if !slices.Contains(owned, i) && (!alsoTarget || !r.target[i]) {
			r.setGranted(i, false)
		}
	}
}

func (r *run) grant() (assigned []int32) {
	for i := range int32(partitions) {
		if r.target[i] {
			r.setGranted(i, true)
			assigned = append(assigned, i)
		}
	}
	return assigned
}

func (r *run) join() {
	r.epoch++
	if !r.member {
		r.member = true
		r.record(history.Event{Kind: history.Joined})
	}
}

func (r *run) leave() {
	r.keep(nil, false)
	r.member = false
	r.record(history.Event{Kind: history.Left})
}

// code is an error for one reply now and then, while there are faults.
func (r *run) code(choices ...sarama.KError) int16 {
	if !r.faulty || r.rand.IntN(8) > 0 {
		return 0
	}
	err := choices[r.rand.IntN(len(choices))]
	r.reach("error code")
	return int16(err)
}

func (r *run) coordinatorCode() int16 {
	return r.code(sarama.ErrNotCoordinatorForConsumer, sarama.ErrOffsetsLoadInProgress)
}

func (r *run) answer(req kmsg.Request) kmsg.Response {
	switch req := req.(type) {
	case *kmsg.MetadataRequest:
		return r.metadata()
	case *kmsg.FindCoordinatorRequest:
		return &kmsg.FindCoordinatorResponse{ErrorCode: r.code(sarama.ErrConsumerCoordinatorNotAvailable), Host: "broker", Port: 9092}
	case *kmsg.ConsumerGroupHeartbeatRequest:
		return r.heartbeat(req)
	case *kmsg.JoinGroupRequest:
		return r.joinGroup(req)
	case *kmsg.SyncGroupRequest:
		return r.syncGroup(req)
	case *kmsg.HeartbeatRequest:
		return &kmsg.HeartbeatResponse{ErrorCode: r.standing(req.Generation, true)}
	case *kmsg.LeaveGroupRequest:
		r.leave()
		return &kmsg.LeaveGroupResponse{}
	case *kmsg.OffsetCommitRequest:
		return r.commit(req)
	case *kmsg.OffsetFetchRequest:
		return r.committedOffsets(req)
	case *kmsg.ListOffsetsRequest:
		return r.listOffsets(req)
	case *kmsg.OffsetForLeaderEpochRequest:
		return r.epochEnds(req)
	case *kmsg.FetchRequest:
		return r.fetch(req)
	}
	r.t.Fatalf("unexpected request %T", req)
	return nil
}

func (r *run) metadata() kmsg.Response {
	t := kmsg.MetadataResponseTopic{Topic: kmsg.StringPtr(topic), TopicID: topicID}
	for i := range int32(partitions) {
		t.Partitions = append(t.Partitions, kmsg.MetadataResponseTopicPartition{Partition: i, LeaderEpoch: r.leaderEpoch})
	}
	return &kmsg.MetadataResponse{Brokers: []kmsg.MetadataResponseBroker{{Host: "broker", Port: 9092}}, Topics: []kmsg.MetadataResponseTopic{t}}
}

func (r *run) heartbeat(req *kmsg.ConsumerGroupHeartbeatRequest) kmsg.Response {
	resp := &kmsg.ConsumerGroupHeartbeatResponse{ErrorCode: r.coordinatorCode(), HeartbeatIntervalMillis: 500}
	switch {
	case resp.ErrorCode != 0:
		return resp
	case req.MemberEpoch < 0:
		r.leave()
		return resp
	case req.MemberEpoch == 0:
		r.keep(nil, false)
		r.join()
	case !r.member:
		resp.ErrorCode = int16(sarama.ErrUnknownMemberId)
		return resp
	case len(req.Topics) > 0:
		r.keep(req.Topics[0].Partitions, true)
	case req.Topics != nil:
		r.keep(nil, true)
	}
	resp.MemberEpoch = r.epoch
	resp.Assignment = &kmsg.ConsumerGroupHeartbeatResponseAssignment{
		Topics: []kmsg.ConsumerGroupHeartbeatResponseAssignmentTopic{{TopicID: topicID, Partitions: r.grant()}},
	}
	return resp
}

// standing is the code for a request that is stamped with an epoch.
func (r *run) standing(epoch int32, heartbeat bool) int16 {
	switch {
	case !r.member:
		return int16(sarama.ErrUnknownMemberId)
	case epoch != r.epoch && r.classic:
		return int16(sarama.ErrIllegalGeneration)
	case epoch != r.epoch:
		r.reach("stale commit")
		return int16(sarama.ErrStaleMemberEpoch)
	case heartbeat && r.rebalancing:
		return int16(sarama.ErrRebalanceInProgress)
	}
	return r.coordinatorCode()
}

func (r *run) joinGroup(req *kmsg.JoinGroupRequest) kmsg.Response {
	resp := &kmsg.JoinGroupResponse{MemberID: "id", LeaderID: "another", Protocol: &req.Protocols[0].Name}
	switch {
	case req.MemberID == "":
		resp.ErrorCode, r.expected = int16(sarama.ErrMemberIdRequired), true
	case !r.member && !r.expected:
		resp.ErrorCode = int16(sarama.ErrUnknownMemberId)
	default:
		resp.ErrorCode = r.coordinatorCode()
	}
	if resp.ErrorCode != 0 {
		return resp
	}
	var meta kmsg.ConsumerMemberMetadata
	if err := meta.ReadFrom(req.Protocols[0].Metadata); err != nil {
		r.t.Fatal(err)
	}
	var owned []int32
	for _, t := range meta.OwnedPartitions {
		owned = t.Partitions
	}
	r.keep(owned, false)
	r.join()
	r.rebalancing, r.expected, resp.Generation = false, false, r.epoch
	return resp
}

func (r *run) syncGroup(req *kmsg.SyncGroupRequest) kmsg.Response {
	resp := &kmsg.SyncGroupResponse{ErrorCode: r.standing(req.Generation, true)}
	if resp.ErrorCode == 0 {
		assignment := kmsg.ConsumerMemberAssignment{Topics: []kmsg.ConsumerMemberAssignmentTopic{{Topic: topic, Partitions: r.grant()}}}
		resp.MemberAssignment = assignment.AppendTo(nil)
	}
	return resp
}

func (r *run) commit(req *kmsg.OffsetCommitRequest) kmsg.Response {
	t := kmsg.OffsetCommitResponseTopic{Topic: topic, TopicID: topicID}
	code := r.standing(req.Generation, false)
	for _, p := range req.Topics[0].Partitions {
		t.Partitions = append(t.Partitions, kmsg.OffsetCommitResponseTopicPartition{Partition: p.Partition, ErrorCode: code})
		if code == 0 {
			r.committed[p.Partition] = p.Offset
			r.record(history.Event{Kind: history.Stored, Partition: name(p.Partition), Offset: p.Offset})
		}
	}
	return &kmsg.OffsetCommitResponse{Topics: []kmsg.OffsetCommitResponseTopic{t}}
}

func (r *run) committedOffsets(req *kmsg.OffsetFetchRequest) kmsg.Response {
	t := kmsg.OffsetFetchResponseTopic{Topic: topic}
	for _, i := range req.Topics[0].Partitions {
		p := kmsg.OffsetFetchResponseTopicPartition{Partition: i, Offset: -1, ErrorCode: r.code(sarama.ErrUnstableOffsetCommit)}
		if p.ErrorCode == 0 {
			p.Offset = r.committed[i]
		}
		t.Partitions = append(t.Partitions, p)
	}
	return &kmsg.OffsetFetchResponse{ErrorCode: r.coordinatorCode(), Topics: []kmsg.OffsetFetchResponseTopic{t}}
}

func (r *run) leaderCode(epoch int32) int16 {
	if epoch < r.leaderEpoch {
		return int16(sarama.ErrFencedLeaderEpoch)
	}
	return r.code(sarama.ErrNotLeaderForPartition, sarama.ErrKafkaStorageError, sarama.ErrUnknownTopicID)
}

func (r *run) listOffsets(req *kmsg.ListOffsetsRequest) kmsg.Response {
	t := kmsg.ListOffsetsResponseTopic{Topic: topic}
	for _, p := range req.Topics[0].Partitions {
		offset := r.end[p.Partition]
		if p.Timestamp == sarama.OffsetOldest {
			offset = r.start[p.Partition]
		}
		t.Partitions = append(t.Partitions,
			kmsg.ListOffsetsResponseTopicPartition{Partition: p.Partition, Offset: offset, ErrorCode: r.leaderCode(p.CurrentLeaderEpoch)})
	}
	return &kmsg.ListOffsetsResponse{Topics: []kmsg.ListOffsetsResponseTopic{t}}
}

func (r *run) epochEnds(req *kmsg.OffsetForLeaderEpochRequest) kmsg.Response {
	r.reach("validation")
	t := kmsg.OffsetForLeaderEpochResponseTopic{Topic: topic}
	for _, p := range req.Topics[0].Partitions {
		t.Partitions = append(t.Partitions, kmsg.OffsetForLeaderEpochResponseTopicPartition{
			Partition: p.Partition, EndOffset: r.end[p.Partition], ErrorCode: r.leaderCode(p.CurrentLeaderEpoch),
		})
	}
	return &kmsg.OffsetForLeaderEpochResponse{Topics: []kmsg.OffsetForLeaderEpochResponseTopic{t}}
}

// idle reports whether a broker would hold the fetch.
func (r *run) idle(req *kmsg.FetchRequest) bool {
	return !slices.ContainsFunc(fetched(req), func(p kmsg.FetchRequestTopicPartition) bool {
		return p.FetchOffset != r.end[p.Partition]
	})
}

// fetched returns the partitions that a fetch names, if any.
func fetched(req *kmsg.FetchRequest) []kmsg.FetchRequestTopicPartition {
	if len(req.Topics) == 0 {
		return nil
	}
	return req.Topics[0].Partitions
}

// fetch answers with batch headers alone, which is all that the loop reads.
func (r *run) fetch(req *kmsg.FetchRequest) kmsg.Response {
	t := kmsg.FetchResponseTopic{Topic: topic, TopicID: topicID}
	for _, asked := range fetched(req) {
		i, from := asked.Partition, asked.FetchOffset
		p := kmsg.NewFetchResponseTopicPartition()
		p.Partition, p.HighWatermark, p.ErrorCode = i, r.end[i], r.leaderCode(asked.CurrentLeaderEpoch)
		switch {
		case p.ErrorCode != 0:
		case from < r.start[i] || from > r.end[i]:
			p.ErrorCode = int16(sarama.ErrOffsetOutOfRange)
		case from < r.end[i]:
			n := int32(min(r.end[i]-from, 3))
			p.RecordBatches = (&kmsg.RecordBatch{FirstOffset: from, Length: 49, Magic: 2, LastOffsetDelta: n - 1, NumRecords: n}).AppendTo(nil)
		}
		t.Partitions = append(t.Partitions, p)
	}
	return &kmsg.FetchResponse{Topics: []kmsg.FetchResponseTopic{t}}
}
