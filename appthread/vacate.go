package appthread

import (
	"slices"

	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/lease"
)

// resting reports whether the flow has tasks, none of which a handler has seen.
func (f *flow) resting() bool { return f.count > 0 && f.running == 0 && f.retrying == 0 }

// vacate takes out the waiting tasks of partitions, if all of them are quiet.
func (s *scheduler) vacate(tps []kafka.TopicPartition) (tasks []task, quiet bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var flows []*flow
	for _, tp := range tps {
		if f := s.flows[tp]; f != nil && f.count > 0 {
			if !f.quiet() {
				return nil, false
			}
			flows = append(flows, f)
		}
	}
	for _, tp := range tps {
		if f := s.flows[tp]; f != nil && f.lease.Gate()&lease.Halted != 0 {
			f.begun = 0 // no hole is filled after the last callback
		}
	}
	return s.remove(flows), true
}

// shelvePaused takes out the tasks of paused partitions that have come to rest.
// A task counts as delivered, so Drain would wait for it until Resume.
func (s *scheduler) shelvePaused() []task {
	s.mu.Lock()
	defer s.mu.Unlock()
	var flows []*flow
	for _, f := range s.parked {
		if f.lease.Gate() == lease.Paused && f.resting() {
			flows = append(flows, f)
		}
	}
	return s.remove(flows)
}

// shelveOpen takes out the tasks of the partitions that stay, before a callback
// occupies the only worker: a Drain in that callback would wait for them.
func (s *scheduler) shelveOpen() []task {
	s.mu.Lock()
	defer s.mu.Unlock()
	var flows []*flow
	for _, f := range s.flows {
		if f.lease.Gate()&lease.Halted == 0 && f.resting() {
			flows = append(flows, f)
		}
	}
	return s.remove(flows)
}

// evacuate takes out every task. No worker may be running.
func (s *scheduler) evacuate() []task {
	s.mu.Lock()
	defer s.mu.Unlock()
	var flows []*flow
	for _, f := range s.flows {
		if f.count > 0 {
			flows = append(flows, f)
		}
	}
	return s.remove(flows)
}

func (s *scheduler) remove(flows []*flow) (tasks []task) {
	for _, f := range flows {
		for _, l := range f.lanes {
			tasks = append(tasks, l.waiting()...)
			l.flow = nil
		}
		clear(f.lanes)
		f.parked, f.count, f.bytes, f.retrying = nil, 0, 0, 0
		s.endBackPressure(f.lease)
		s.active--
	}
	if len(flows) > 0 {
		ready := s.ready
		s.ready = nil
		for _, e := range ready {
			if e.lane.flow != nil {
				s.ready.push(e.lane)
			}
		}
		s.asleep = slices.DeleteFunc(s.asleep, func(l *lane) bool { return l.flow == nil })
		s.parked = slices.DeleteFunc(s.parked, func(f *flow) bool { return len(f.parked) == 0 })
	}
	return tasks
}
