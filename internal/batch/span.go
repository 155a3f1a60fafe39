package batch

// Span is what the batch headers of a partition's data tell, with no CRC
// checked and nothing decompressed.
type Span struct {
	// End is the offset after the last whole batch, or -1 if there is none.
	End int64
	// Batches counts the whole batches.
	Batches int
	// CutOff is the size of the cut-short batch that was dropped, if any.
	CutOff int
	// Epochs holds the leader epoch of the first batch and each change of it.
	Epochs []EpochStart
	// Err matches fault.ErrCorrupt if the framing broke after the whole batches.
	Err error
}

// EpochStart is the first offset of a run of batches with one leader epoch.
// Old formats have epoch -1, and a compressed one gives its last offset.
type EpochStart struct {
	Epoch  int32
	Offset int64
}

// measure cuts p.Data to whole batches and fills in p.Span. It appends the
// epochs to slab, which all partitions of a reply share, and returns it.
func (p *Partition) measure(slab []EpochStart) []EpochStart {
	p.Span.End = -1
	start, whole := len(slab), 0
	for whole < len(p.Data) {
		f, err := readFrame(p.Data[whole:], max(p.Span.End, 0))
		if f.size == 0 {
			p.Span.Err = err
			if err == nil {
				p.Span.CutOff = len(p.Data) - whole
			}
			break
		}
		if whole == 0 || slab[len(slab)-1].Epoch != f.epoch {
			slab = append(slab, EpochStart{Epoch: f.epoch, Offset: f.first})
		}
		whole += f.size
		p.Span.End = f.end
		p.Span.Batches++
	}
	if whole == 0 {
		p.Data = nil // an empty slice would pin the reply
		return slab
	}
	p.Data = p.Data[:whole:whole]
	p.Span.Epochs = slab[start:len(slab):len(slab)]
	return slab
}
