package sched

// heap yields the item with the lowest rank. Unlike container/heap it compares
// without calls, which matters because every keyed record passes through one.
type heap[T any] []ranked[T]

type ranked[T any] struct {
	rank  int64
	item  T
	index *int // where the item keeps its position in the heap
}

func (h *heap[T]) push(item T, rank int64, index *int) {
	*h = append(*h, ranked[T]{})
	h.settle(len(*h)-1, ranked[T]{rank, item, index})
}

func (h *heap[T]) remove(i int) {
	last := len(*h) - 1
	moved := (*h)[last]
	(*h)[last] = ranked[T]{}
	*h = (*h)[:last]
	if i < last {
		h.settle(i, moved)
	}
}

// settle stores r, starting from the free position i and moving up or down.
func (h *heap[T]) settle(i int, r ranked[T]) {
	all := *h
	moveFrom := func(from int) {
		all[i] = all[from]
		*all[i].index = i
		i = from
	}
	for i > 0 && r.rank < all[(i-1)/2].rank {
		moveFrom((i - 1) / 2)
	}
	for child := 2*i + 1; child < len(all); child = 2*i + 1 {
		if child+1 < len(all) && all[child+1].rank < all[child].rank {
			child++
		}
		if r.rank <= all[child].rank {
			break
		}
		moveFrom(child)
	}
	all[i] = r
	*r.index = i
}
