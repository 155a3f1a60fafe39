package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
)

// progress is a group and how far it has come.
type progress struct {
	group
	// committed holds a share group's start offsets, below which every record is finished.
	committed offsets
	// shareLag is the broker's own count, which leaves out the finished records above the start offset.
	shareLag offsets
	failed   failures
}

// progress returns an error if the group does not exist.
func (a *admin) progress(ctx context.Context, name string) (*progress, error) {
	g, err := a.describe(ctx, name)
	if err != nil {
		return nil, err
	}
	p := &progress{group: g, committed: offsets{}, shareLag: offsets{}, failed: failures{}}
	if g.Type == shareGroup {
		err = a.readShareOffsets(ctx, p)
	} else {
		err = a.readCommittedOffsets(ctx, p)
	}
	switch {
	case err != nil && !errors.Is(err, kerr.GroupIDNotFound):
		return nil, fmt.Errorf("group %s: %w", name, err)
	case g.State == stateDead && len(p.committed) == 0:
		return nil, fmt.Errorf("group %s does not exist; see 'kloop group list'", name)
	}
	return p, nil
}

func (a *admin) readCommittedOffsets(ctx context.Context, p *progress) error {
	req := kmsg.NewPtrOffsetFetchRequest()
	req.Group = p.Name
	resp, err := req.RequestWith(ctx, a.client)
	if err != nil {
		return err
	}
	for _, t := range resp.Topics {
		for _, partition := range t.Partitions {
			tp := kloop.TopicPartition{Topic: t.Topic, Partition: partition.Partition}
			p.failed.record(tp, partition.ErrorCode)
			if partition.ErrorCode == 0 && partition.Offset >= 0 {
				p.committed[tp] = partition.Offset
			}
		}
	}
	return kerr.ErrorForCode(resp.ErrorCode)
}

func (a *admin) readShareOffsets(ctx context.Context, p *progress) error {
	req := &kmsg.DescribeShareGroupOffsetsRequest{Groups: []kmsg.DescribeShareGroupOffsetsRequestGroup{{GroupID: p.Name}}}
	resp, err := req.RequestWith(ctx, a.client)
	if err != nil || len(resp.Groups) == 0 {
		return cmp.Or(err, errNotInReply)
	}
	for _, t := range resp.Groups[0].Topics {
		for _, partition := range t.Partitions {
			tp := kloop.TopicPartition{Topic: t.Topic, Partition: partition.Partition}
			p.failed.record(tp, partition.ErrorCode)
			if partition.ErrorCode != 0 || partition.StartOffset < 0 {
				continue
			}
			p.committed[tp] = partition.StartOffset
			if resp.Version >= 1 && partition.Lag >= 0 {
				p.shareLag[tp] = partition.Lag
			}
		}
	}
	return kerr.ErrorForCode(resp.Groups[0].ErrorCode)
}

// noOffset stands for a partition in which a group has no offset.
const noOffset = -1

// setOffsets changes the offsets of a group that has no members. It removes those set to noOffset.
func (a *admin) setOffsets(ctx context.Context, g group, to offsets, topics map[string]topic) failures {
	if g.Type == shareGroup {
		return a.alterShareOffsets(ctx, g.Name, to)
	}
	var commit, remove []kloop.TopicPartition
	for tp, offset := range to {
		if offset == noOffset {
			remove = append(remove, tp)
		} else {
			commit = append(commit, tp)
		}
	}
	failed := failures{}
	if len(commit) > 0 {
		maps.Copy(failed, a.commitOffsets(ctx, g.Name, commit, to, topics))
	}
	if len(remove) > 0 {
		maps.Copy(failed, a.deleteOffsets(ctx, g.Name, remove))
	}
	return failed
}

// commitOffsets writes empty metadata, so that no finished ranges survive, and no leader epoch.
func (a *admin) commitOffsets(ctx context.Context, name string, tps []kloop.TopicPartition, to offsets, topics map[string]topic) failures {
	req := kmsg.NewPtrOffsetCommitRequest()
	req.Group = name
	names := map[[16]byte]string{} // from version 10 on, the reply has only ids
	for topic, numbers := range byTopic(tps) {
		t := kmsg.OffsetCommitRequestTopic{Topic: topic, TopicID: topics[topic].id}
		names[t.TopicID] = topic
		for _, number := range numbers {
			p := kmsg.NewOffsetCommitRequestTopicPartition()
			p.Partition, p.Offset, p.Metadata = number, to[kloop.TopicPartition{Topic: topic, Partition: number}], new("")
			t.Partitions = append(t.Partitions, p)
		}
		req.Topics = append(req.Topics, t)
	}
	resp, err := req.RequestWith(ctx, a.client)
	if err != nil {
		return failAll(tps, unanswered(err))
	}
	failed := failAll(tps, errNotInReply)
	for _, t := range resp.Topics {
		for _, p := range t.Partitions {
			failed.record(kloop.TopicPartition{Topic: cmp.Or(t.Topic, names[t.TopicID]), Partition: p.Partition}, p.ErrorCode)
		}
	}
	return failed
}

func (a *admin) deleteOffsets(ctx context.Context, name string, tps []kloop.TopicPartition) failures {
	req := &kmsg.OffsetDeleteRequest{Group: name}
	for topic, numbers := range byTopic(tps) {
		t := kmsg.OffsetDeleteRequestTopic{Topic: topic}
		for _, number := range numbers {
			t.Partitions = append(t.Partitions, kmsg.OffsetDeleteRequestTopicPartition{Partition: number})
		}
		req.Topics = append(req.Topics, t)
	}
	resp, err := req.RequestWith(ctx, a.client)
	if err != nil {
		return failAll(tps, unanswered(err))
	}
	failed := failAll(tps, cmp.Or(kerr.ErrorForCode(resp.ErrorCode), errNotInReply))
	for _, t := range resp.Topics {
		for _, p := range t.Partitions {
			failed.record(kloop.TopicPartition{Topic: t.Topic, Partition: p.Partition}, cmp.Or(resp.ErrorCode, p.ErrorCode))
		}
	}
	return failed
}

func (a *admin) alterShareOffsets(ctx context.Context, name string, to offsets) failures {
	tps := slices.Collect(maps.Keys(to))
	req := &kmsg.AlterShareGroupOffsetsRequest{GroupID: name}
	for topic, numbers := range byTopic(tps) {
		t := kmsg.AlterShareGroupOffsetsRequestTopic{Topic: topic}
		for _, number := range numbers {
			offset := to[kloop.TopicPartition{Topic: topic, Partition: number}]
			t.Partitions = append(t.Partitions, kmsg.AlterShareGroupOffsetsRequestTopicPartition{Partition: number, StartOffset: offset})
		}
		req.Topics = append(req.Topics, t)
	}
	resp, err := req.RequestWith(ctx, a.client)
	if err != nil {
		return failAll(tps, unanswered(err))
	}
	failed := failAll(tps, cmp.Or(kerr.ErrorForCode(resp.ErrorCode), errNotInReply))
	for _, t := range resp.Topics {
		for _, p := range t.Partitions {
			failed.record(kloop.TopicPartition{Topic: t.Topic, Partition: p.Partition}, cmp.Or(resp.ErrorCode, p.ErrorCode))
		}
	}
	return failed
}

// unanswered words the failure of a request that the broker may still have carried out.
func unanswered(err error) error {
	return fmt.Errorf("%w; the change may have been made all the same, so check with 'kloop group lag'", err)
}
