package fault

import (
	"fmt"

	"github.com/IBM/sarama"
)

// Broker error codes that sarama has no constant for.
const (
	UnknownTopicID           sarama.KError = 100
	InconsistentTopicID      sarama.KError = 103
	FetchSessionTopicIDError sarama.KError = 106
	FencedMemberEpoch        sarama.KError = 110
	UnreleasedInstanceID     sarama.KError = 111
	UnsupportedAssignor      sarama.KError = 112
	StaleMemberEpoch         sarama.KError = 113
	InvalidRegularExpression sarama.KError = 128
	RebootstrapRequired      sarama.KError = 129
)

var codeNames = map[sarama.KError]string{
	UnknownTopicID:           "UNKNOWN_TOPIC_ID",
	InconsistentTopicID:      "INCONSISTENT_TOPIC_ID",
	FetchSessionTopicIDError: "FETCH_SESSION_TOPIC_ID_ERROR",
	FencedMemberEpoch:        "FENCED_MEMBER_EPOCH",
	UnreleasedInstanceID:     "UNRELEASED_INSTANCE_ID",
	UnsupportedAssignor:      "UNSUPPORTED_ASSIGNOR",
	StaleMemberEpoch:         "STALE_MEMBER_EPOCH",
	InvalidRegularExpression: "INVALID_REGULAR_EXPRESSION",
	RebootstrapRequired:      "REBOOTSTRAP_REQUIRED",
}

// Code returns the error for a reply's code and optional message, or nil for
// code 0. It matches sarama.KError(code) with errors.Is.
func Code(code int16, message *string) error {
	if code == 0 {
		return nil
	}
	e := &coded{code: sarama.KError(code)}
	if message != nil {
		e.message = *message
	}
	return e
}

type coded struct {
	code    sarama.KError
	message string
}

func (e *coded) Error() string {
	text := e.code.Error()
	if name, ok := codeNames[e.code]; ok {
		text = "kafka server: " + name
	}
	if e.message == "" {
		return text
	}
	return fmt.Sprintf("%s: %s", text, e.message)
}

func (e *coded) Unwrap() error { return e.code }
