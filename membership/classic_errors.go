package membership

import (
	"errors"
	"fmt"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/assign"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/wire"
)

var (
	errClassicReply   = errors.New("the coordinator's reply makes no sense")
	errClassicSilence = errors.New("no contact with the group's coordinator")
	errClassicMissed  = errors.New("the group rebalanced without this member")
)

// classicReaction is what an error calls for, besides a later try.
type classicReaction uint8

const (
	classicRetry      classicReaction = iota
	classicRediscover                 // find the coordinator again
	classicReport                     // tell the readers
	classicOutdated                   // the partitions are lost
	classicEvicted                    // so is the member id
	classicFenced                     // another process has the instance id
	classicFatal
)

func classicReactionTo(err error) classicReaction {
	if _, transport := errors.AsType[*fault.Broker](err); transport {
		if errors.Is(err, sarama.ErrUnsupportedVersion) {
			return classicFatal
		}
		return classicRediscover // the driver reports those that need a decision
	}
	code, _ := errors.AsType[sarama.KError](err)
	switch code { //nolint:exhaustive // the rest are unexpected here
	case sarama.ErrOffsetsLoadInProgress, sarama.ErrRebalanceInProgress, sarama.ErrMemberIdRequired,
		sarama.ErrRequestTimedOut, sarama.ErrNetworkException:
		return classicRetry
	case sarama.ErrNotCoordinatorForConsumer, sarama.ErrConsumerCoordinatorNotAvailable:
		return classicRediscover
	case sarama.ErrIllegalGeneration:
		return classicOutdated
	case sarama.ErrUnknownMemberId, sarama.ErrGroupIDNotFound:
		return classicEvicted
	case sarama.ErrFencedInstancedId:
		return classicFenced
	case sarama.ErrGroupAuthorizationFailed, sarama.ErrInconsistentGroupProtocol, sarama.ErrInvalidGroupId,
		sarama.ErrInvalidSessionTimeout, sarama.ErrGroupMaxSizeReached, sarama.ErrInvalidRequest,
		sarama.ErrUnsupportedVersion:
		return classicFatal
	default:
		return classicReport
	}
}

// classicResponse unpacks a reply. With an error code it returns the response too.
func classicResponse[R kmsg.Response](reply wire.Reply, code func(R) int16) (R, error) {
	resp, ok := reply.Resp.(R)
	switch {
	case reply.Err != nil:
		return resp, reply.Err
	case !ok:
		return resp, errClassicReply
	default:
		return resp, fault.Code(code(resp), nil)
	}
}

// refused reacts to a join, sync or heartbeat that failed. Its caller has
// scheduled the next try.
func (c *Classic) refused(request string, cause error) {
	err := c.explain(request, cause)
	reaction := classicReactionTo(cause)
	if reaction == classicEvicted && c.memberID == "" {
		// With no id to forget, joining afresh is no cure.
		reaction = classicReport
		if errors.Is(cause, sarama.ErrUnknownMemberId) {
			reaction = classicRetry // a new member that waited too long for the others
		}
	}
	switch reaction {
	case classicRetry:
		if !errors.Is(cause, sarama.ErrRebalanceInProgress) {
			c.lastErr = err
		}
	case classicRediscover:
		c.lastErr, c.news.Rediscover = err, true
	case classicReport:
		c.report(err)
	case classicOutdated, classicEvicted:
		c.lose(err)
		c.rejoinNow()
		if reaction == classicEvicted {
			c.forget()
		}
	case classicFenced:
		c.forget() // a leave could only hit the other process
		c.fail(err)
	case classicFatal:
		c.fail(err)
	}
}

// explain adds what the classic protocol's bare error codes leave unsaid.
func (c *Classic) explain(request string, err error) error {
	var hint string
	switch {
	case errors.Is(err, sarama.ErrUnsupportedVersion) && c.static():
		hint = fmt.Sprintf(" (static membership needs JoinGroup v%d, from Kafka 2.3)", classicJoinStatic)
	case errors.Is(err, sarama.ErrFencedInstancedId):
		hint = fmt.Sprintf(" (another consumer uses instance id %q)", c.cfg.InstanceID)
	case errors.Is(err, sarama.ErrInconsistentGroupProtocol) && c.join.offer != nil:
		hint = fmt.Sprintf(" (this member offers %q)", c.join.offer.Names())
	case errors.Is(err, sarama.ErrInvalidSessionTimeout):
		hint = fmt.Sprintf(" (this member asks for %v)", c.cfg.SessionTimeout)
	}
	return fmt.Errorf("group %s: %s%s: %w", c.cfg.Group, request, hint, err)
}

// report tells the readers of an error once, however often it repeats.
func (c *Classic) report(err error) {
	if c.lastErr == nil || c.lastErr.Error() != err.Error() {
		c.news.Report = err
	}
	c.lastErr = err
}

// lose gives up the partitions with no revocation.
func (c *Classic) lose(err error) {
	if c.inGroup() {
		c.news.Lost = err
	}
	c.lastErr = err
	c.standDown()
}

// fail ends the member. A dynamic one leaves, so that the group need not wait
// for its session to end.
func (c *Classic) fail(err error) {
	c.failed, c.lastErr, c.news.Fatal = true, err, err
	if errors.Is(err, sarama.ErrGroupAuthorizationFailed) || errors.Is(err, sarama.ErrUnsupportedVersion) {
		c.forget() // a leave would be refused too
	}
	c.depart(!c.static())
}

// standDown drops all that came with the generation.
func (c *Classic) standDown() {
	c.generation, c.lead = assign.NoGeneration, nil
	c.pulse = classicPulse{accepted: c.pulse.accepted}
	c.news.Confirmed = false
	c.setTarget(nil)
	clear(c.held)
}

// forget notes that the coordinator has no entry for this member.
func (c *Classic) forget() { c.memberID, c.join.unanswered = "", false }
