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
	errBadReply        = errors.New("the coordinator's reply makes no sense")
	errNoContact       = errors.New("no contact with the group's coordinator")
	errMissedRebalance = errors.New("the group rebalanced without this member")
)

// reaction is what an error calls for, besides a later try.
type reaction uint8

const (
	reactRetry      reaction = iota
	reactRediscover          // find the coordinator again
	reactReport              // tell the readers
	reactOutdated            // the partitions are lost
	reactEvicted             // so is the member id
	reactFenced              // another process has the instance id
	reactFatal
)

func (r reaction) onlyRetries() bool { return r == reactRetry || r == reactRediscover }

func reactionTo(err error) reaction {
	if _, transport := errors.AsType[*fault.Broker](err); transport {
		if errors.Is(err, sarama.ErrUnsupportedVersion) {
			return reactFatal
		}
		return reactRediscover // the driver reports those that need a decision
	}
	code, _ := errors.AsType[sarama.KError](err)
	switch code { //nolint:exhaustive // the rest are unexpected here
	case sarama.ErrOffsetsLoadInProgress, sarama.ErrRebalanceInProgress, sarama.ErrMemberIdRequired,
		sarama.ErrRequestTimedOut, sarama.ErrNetworkException:
		return reactRetry
	case sarama.ErrNotCoordinatorForConsumer, sarama.ErrConsumerCoordinatorNotAvailable:
		return reactRediscover
	case sarama.ErrIllegalGeneration:
		return reactOutdated
	case sarama.ErrUnknownMemberId, sarama.ErrGroupIDNotFound:
		return reactEvicted
	case sarama.ErrFencedInstancedId:
		return reactFenced
	case sarama.ErrGroupAuthorizationFailed, sarama.ErrInconsistentGroupProtocol, sarama.ErrInvalidGroupId,
		sarama.ErrInvalidSessionTimeout, sarama.ErrGroupMaxSizeReached, sarama.ErrInvalidRequest,
		sarama.ErrUnsupportedVersion:
		return reactFatal
	default:
		return reactReport
	}
}

// unpack returns a reply's response and error. An error code comes with both.
func unpack[R kmsg.Response](reply wire.Reply, code func(R) int16) (R, error) {
	resp, ok := reply.Resp.(R)
	switch {
	case reply.Err != nil:
		return resp, reply.Err
	case !ok:
		return resp, errBadReply
	default:
		return resp, fault.Code(code(resp), nil)
	}
}

// handleError reacts to a join, sync or heartbeat that failed. Its caller has
// scheduled the next try.
func (c *Classic) handleError(request string, cause error) {
	err := explain(&c.cfg, c.round.offer, request, cause)
	reaction := reactionTo(cause)
	if reaction == reactEvicted && c.entry.memberID == "" {
		// With no id to forget, joining afresh is no cure.
		reaction = reactReport
		if errors.Is(cause, sarama.ErrUnknownMemberId) {
			reaction = reactRetry // a new member that waited too long for the others
		}
	}
	switch reaction {
	case reactRetry:
		if !errors.Is(cause, sarama.ErrRebalanceInProgress) {
			c.health.err = err
		}
	case reactRediscover:
		c.health.err, c.out.Rediscover = err, true
	case reactReport:
		c.report(err)
	case reactOutdated, reactEvicted:
		c.lose(err)
		c.rejoin(failureReason(request, cause), atOnce)
		if reaction == reactEvicted {
			c.entry.forget()
		}
	case reactFenced:
		c.entry.forget() // a leave could only hit the other process
		c.fail(err)
	case reactFatal:
		c.fail(err)
	}
}

// explain adds what the classic protocol's bare error codes leave unsaid.
func explain(cfg *Config, offer *assign.Offer, request string, err error) error {
	var hint string
	switch {
	case errors.Is(err, sarama.ErrUnsupportedVersion) && cfg.static():
		hint = fmt.Sprintf(" (static membership needs JoinGroup v%d, from Kafka 2.3)", joinWithInstanceID)
	case errors.Is(err, sarama.ErrFencedInstancedId):
		hint = fmt.Sprintf(" (another consumer uses instance id %q)", cfg.InstanceID)
	case errors.Is(err, sarama.ErrInconsistentGroupProtocol) && offer != nil:
		hint = fmt.Sprintf(" (this member offers %q)", offer.Names())
	case errors.Is(err, sarama.ErrInvalidSessionTimeout):
		hint = fmt.Sprintf(" (this member asks for %v)", cfg.SessionTimeout)
	}
	return fmt.Errorf("group %s: %s%s: %w", cfg.Group, request, hint, err)
}

// report tells the readers of an error once, however often it repeats.
func (c *Classic) report(err error) {
	if c.health.err == nil || c.health.err.Error() != err.Error() {
		c.out.Report = err
	}
	c.health.err = err
}

// lose gives up the partitions with no revocation.
func (c *Classic) lose(err error) {
	if c.entry.inGroup() {
		c.out.Lost = err
	}
	c.health.err = err
	c.leaveGeneration()
}

// fail ends the member. A dynamic one leaves, so that the group need not wait
// for its session to end.
func (c *Classic) fail(err error) {
	c.health.failed, c.health.err, c.out.Fatal = true, err, err
	if errors.Is(err, sarama.ErrGroupAuthorizationFailed) || errors.Is(err, sarama.ErrUnsupportedVersion) {
		c.entry.forget() // a leave would be refused too
	}
	if c.cfg.static() {
		c.depart(phaseOut)
	} else {
		c.depart(phaseLeaving)
	}
}

// leaveGeneration drops all that came with the generation.
func (c *Classic) leaveGeneration() {
	c.entry.generation, c.watch = assign.NoGeneration, nil
	c.session = session{lastAccepted: c.session.lastAccepted}
	c.out.Confirmed = false
	c.disown()
}
