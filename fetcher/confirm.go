package fetcher

// maxRefusals is how often a leader may refuse the question about finished ranges.
// They are then given up, so that they never keep a partition from being read.
const maxRefusals = 8

// finishedEnd is the last record that an earlier owner of the partition has finished.
// The ranges before it may be skipped only while the leader's log has that record,
// so each new leader is asked before it is fetched from.
type finishedEnd struct {
	end         int64 // the offset after the record; 0 if there is none
	epoch       int32
	confirmedAt int32 // the leader epoch at which it was last confirmed, or -1
	refusals    int
}

// ConfirmFinished holds fetches below end back until the leader has said whether its
// records of an epoch reach that far. If they do not, Output.Unconfirmed names the
// partition. Call it before the partition is placed.
func (p *Partition) ConfirmFinished(end int64, epoch int32) {
	p.finished = finishedEnd{end: end, epoch: epoch, confirmedAt: -1}
}

// ForgetFinished undoes ConfirmFinished.
func (p *Partition) ForgetFinished() {
	p.finished = finishedEnd{}
	if p.stage == stageConfirm {
		p.clearFailure()
		p.checkPosition()
	}
}

func (p *Partition) needsConfirmation() bool {
	f := &p.finished
	return p.cursor.offset < f.end && (f.confirmedAt < 0 || f.confirmedAt != p.route.leader.Epoch)
}

// confirmed takes the leader's answer. One that names an older epoch comes from a
// leader that never had the record. A leader with no epoch could change unnoticed.
func (p *Partition) confirmed(got answer) {
	f, leaderEpoch := &p.finished, p.route.leader.Epoch
	if got.epoch != f.epoch || got.offset < f.end || leaderEpoch < 0 {
		p.giveUpFinished()
		return
	}
	// The position lies before that record, so it is good too.
	f.confirmedAt, f.refusals, p.cursor.validatedAt = leaderEpoch, 0, leaderEpoch
	p.clearFailure()
	p.checkPosition()
}

// epochInQuestion is the epoch whose end the leader is asked for.
func (p *Partition) epochInQuestion() int32 {
	if p.stage == stageConfirm {
		return p.finished.epoch
	}
	return p.EpochBefore(p.cursor.offset)
}

// countRefusal follows a lookup's reply that had no answer for the partition.
func (p *Partition) countRefusal() {
	if p.stage != stageConfirm {
		return
	}
	p.finished.refusals++
	if p.finished.refusals >= maxRefusals {
		p.giveUpFinished()
	}
}

func (p *Partition) giveUpFinished() {
	p.agenda.out.Unconfirmed = append(p.agenda.out.Unconfirmed, p)
	p.ForgetFinished()
}
