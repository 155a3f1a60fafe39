package kloop

import "fmt"

// Why an option has no meaning in a share group.
const (
	noOffsets   = "it has no offsets to commit"
	noAssignors = "it has one protocol and one assignor"
	groupsOwn   = "set the group's own "
)

// consumerOnly makes an option that NewShareConsumer refuses, for the given reason.
func consumerOnly(name, reason string, apply func(*config) error) Option {
	return Option{func(c *config) error {
		c.notForShare = append(c.notForShare, fmt.Errorf("%s does not apply to a share group: %s", name, reason))
		return apply(c)
	}}
}
