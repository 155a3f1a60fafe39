package secure_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
)

var asGuest = kloop.WithSASLPlain("guest", password)

func TestWithdrawnPermissionReachesTheReaderAndIsCured(t *testing.T) {
	t.Parallel()
	// READ implies DESCRIBE, without which metadata and heartbeats fail as well.
	for name, mayDescribe := range map[string]bool{"read": true, "read and describe": false} {
		t.Run(name, func(t *testing.T) {
			eachProtocol(t, func(t *testing.T, e *env, protocol kloop.Option) {
				read := acl{kmsg.ACLResourceTypeTopic, e.topic, kmsg.ACLOperationRead}
				e.grant(read, acl{kmsg.ACLResourceTypeGroup, e.group, kmsg.ACLOperationRead})
				if mayDescribe {
					e.grant(acl{kmsg.ACLResourceTypeTopic, e.topic, kmsg.ACLOperationDescribe})
				}
				c := e.consumer(protocol, asGuest, kloop.WithMetadataMaxAge(time.Second))
				sub := e.subscribe(c)
				e.Fill(e.topic, 10)
				e.catchUp(sub)

				e.withdraw(read)
				err := e.awaitError(sub)
				require.ErrorIs(t, err, sarama.ErrTopicAuthorizationFailed)
				require.ErrorContains(t, err, e.topic)
				e.requireNamesBroker(err)

				e.Fill(e.topic, 10)
				const window = 2 * time.Second
				logged := strings.Count(e.log.String(), "level=WARN")
				require.LessOrEqual(t, e.countErrors(sub, window), 20, "errors in %v", window)
				require.LessOrEqual(t, strings.Count(e.log.String(), "level=WARN")-logged, 20, "warnings in %v", window)

				e.grant(read)
				e.Fill(e.topic, 1)
				e.catchUp(sub, sarama.ErrTopicAuthorizationFailed)
				require.NoError(t, c.CommitOffsets(e.Context(), map[kloop.TopicPartition]kloop.Checkpoint{{Topic: e.topic}: {Offset: 21}}))
				require.EqualValues(t, 21, e.Committed(e.group, e.topic)[0])
			})
		})
	}
}

func TestMissingTopicPermissionIsNamed(t *testing.T) {
	eachProtocol(t, func(t *testing.T, e *env, protocol kloop.Option) {
		e.grant(acl{kmsg.ACLResourceTypeGroup, e.group, kmsg.ACLOperationRead})
		err := e.firstError(e.consumer(protocol, asGuest))
		require.ErrorIs(t, err, sarama.ErrTopicAuthorizationFailed)
		require.ErrorContains(t, err, e.topic)
		e.requireNamesBroker(err)
	})
}

func TestMissingGroupPermissionIsNamed(t *testing.T) {
	t.Parallel()
	// Without DESCRIBE the coordinator cannot be found; with it, the join is refused.
	for name, mayDescribe := range map[string]bool{"read": true, "read and describe": false} {
		t.Run(name, func(t *testing.T) {
			eachProtocol(t, func(t *testing.T, e *env, protocol kloop.Option) {
				e.grant(acl{kmsg.ACLResourceTypeTopic, e.topic, kmsg.ACLOperationRead})
				if mayDescribe {
					e.grant(acl{kmsg.ACLResourceTypeGroup, e.group, kmsg.ACLOperationDescribe})
				}
				err := e.firstError(e.consumer(protocol, asGuest))
				require.ErrorIs(t, err, sarama.ErrGroupAuthorizationFailed)
				require.ErrorContains(t, err, e.group)
				e.requireNamesBroker(err)
			})
		})
	}
}

// firstError returns the error of Subscribe, or else the reader's first.
func (e *env) firstError(c *kloop.Consumer) error {
	ctx, cancel := context.WithTimeout(e.Context(), promptly)
	defer cancel()
	sub, err := c.Subscribe(ctx, []string{e.topic})
	if err != nil {
		return err
	}
	return e.awaitError(sub)
}

// awaitError polls a topic that has nothing new.
func (e *env) awaitError(sub *kloop.Subscription) error {
	ctx, cancel := context.WithTimeout(e.Context(), promptly)
	defer cancel()
	_, err := sub.Poll(ctx)
	return err
}

// countErrors polls for a while. A fetch that was already waiting at the broker
// may still bring records.
func (e *env) countErrors(sub *kloop.Subscription, window time.Duration) (n int) {
	ctx, cancel := context.WithTimeout(e.Context(), window)
	defer cancel()
	for ctx.Err() == nil {
		recs, err := sub.Poll(ctx)
		e.accept(recs)
		if err != nil && !errors.Is(err, context.DeadlineExceeded) {
			require.ErrorIs(e.t, err, sarama.ErrTopicAuthorizationFailed)
			n++
		}
	}
	return n
}

func isOneOf(err error, targets []error) bool {
	return slices.ContainsFunc(targets, func(target error) bool { return errors.Is(err, target) })
}

// acl is a permission for the user guest.
type acl struct {
	resource  kmsg.ACLResourceType
	name      string
	operation kmsg.ACLOperation
}

func (e *env) grant(acls ...acl) {
	e.t.Helper()
	for _, a := range acls {
		req := kmsg.NewPtrCreateACLsRequest()
		req.Creations = []kmsg.CreateACLsRequestCreation{{
			ResourceType: a.resource, ResourceName: a.name, ResourcePatternType: kmsg.ACLResourcePatternTypeLiteral,
			Principal: "User:guest", Host: "*", Operation: a.operation, PermissionType: kmsg.ACLPermissionTypeAllow,
		}}
		resp, err := req.RequestWith(e.Context(), e.Admin())
		require.NoError(e.t, err)
		require.NoError(e.t, kerr.ErrorForCode(resp.Results[0].ErrorCode))
		e.Await("the broker to know the ACL", func() bool { return e.allows(a) })
	}
}

func (e *env) allows(a acl) bool {
	req := kmsg.NewPtrDescribeACLsRequest()
	req.ResourceType, req.ResourceName, req.ResourcePatternType = a.resource, &a.name, kmsg.ACLResourcePatternTypeLiteral
	req.Operation, req.PermissionType = a.operation, kmsg.ACLPermissionTypeAllow
	resp, err := req.RequestWith(e.Context(), e.Admin())
	require.NoError(e.t, err)
	return len(resp.Resources) > 0
}

func (e *env) withdraw(a acl) {
	e.t.Helper()
	req := kmsg.NewPtrDeleteACLsRequest()
	req.Filters = []kmsg.DeleteACLsRequestFilter{{
		ResourceType: a.resource, ResourceName: &a.name, ResourcePatternType: kmsg.ACLResourcePatternTypeLiteral,
		Operation: a.operation, PermissionType: kmsg.ACLPermissionTypeAllow,
	}}
	resp, err := req.RequestWith(e.Context(), e.Admin())
	require.NoError(e.t, err)
	require.Len(e.t, resp.Results[0].MatchingACLs, 1)
}
