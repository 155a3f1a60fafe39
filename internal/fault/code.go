package fault

import (
	"errors"
	"fmt"
	"slices"

	"github.com/IBM/sarama"
)

// Code returns the error for a reply's code and optional message, or nil for
// code 0. It matches sarama.KError(code) with errors.Is.
func Code(code int16, message *string) error {
	switch {
	case code == 0:
		return nil
	case message == nil || *message == "":
		return sarama.KError(code)
	default:
		return fmt.Errorf("%w: %s", sarama.KError(code), *message)
	}
}

// DeniedBy adds the broker's name to a refusal for lack of permission, and
// leaves any other error as it is.
func DeniedBy(addr string, err error) error {
	_, named := errors.AsType[*Broker](err)
	if named || addr == "" ||
		!Is(err, sarama.ErrTopicAuthorizationFailed, sarama.ErrGroupAuthorizationFailed, sarama.ErrClusterAuthorizationFailed) {
		return err
	}
	return &Broker{Addr: addr, Err: err}
}

// Is reports whether err matches one of the targets.
func Is(err error, targets ...error) bool {
	return slices.ContainsFunc(targets, func(target error) bool { return errors.Is(err, target) })
}
