package lease

// Control is the loop's handle on a lease.
type Control struct{ *Lease }

// Begin sets the offset at which the lease starts.
func (c *Control) Begin(offset int64) { c.with(func(*tracker) { c.start = offset }) }

// SetGate sets or clears a reason for not delivering records.
func (c *Control) SetGate(reason Gate, on bool) {
	if on {
		c.gate.Or(uint32(reason))
	} else {
		c.gate.And(^uint32(reason))
	}
	if changes := c.gateChanges.Load(); changes != nil {
		changes.Add(1)
	}
	c.gateChanged(c.Lease)
}

// Mark finishes everything before end, because a transaction has committed it.
func (c *Control) Mark(end int64) { c.mark(end) }

// Replace sets what is done, backwards too. The lease must be live.
func (c *Control) Replace(done int64) {
	c.update(func(t *tracker) {
		t.Mark(c.marks.Swap(done))
		t.Replace(done, c.Taken())
	})
}

// End refuses all later marks.
func (c *Control) End() {
	c.update(func(t *tracker) { t.Mark(c.marks.Or(endedBit) &^ endedBit) })
	c.SetGate(Ended, true)
}
