package appthread

// rotateEvery is the least number of records between two looks at the lanes.
const rotateEvery = 1024

// rotation says when Run may use the memory of headers again, under buffer reuse.
// While a slow record holds it up, new memory is allocated.
type rotation struct {
	last   uint64 // the latest task at the previous rotation
	lookAt uint64
}

// due reports whether it is time to rotate, and every task from before the
// previous rotation has gone. Only the dispatcher may call it, after admit.
func (r *rotation) due(s *scheduler) bool {
	if s.seq < r.lookAt {
		return false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	r.lookAt = s.seq + rotateEvery + 8*uint64(len(s.flows)) // so that looking stays cheap
	for _, f := range s.flows {
		for _, l := range f.lanes {
			if l.tasks[l.head].seq <= r.last {
				return false
			}
		}
	}
	r.last = s.seq
	return true
}
