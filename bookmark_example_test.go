package kloop_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/kloop/kloop"
)

// memoryStore stands for any store with a conditional write. It loses the answer to
// its first write, as a real one may.
type memoryStore struct {
	bookmarks map[kloop.TopicPartition]kloop.Bookmark
	results   []string
	whenFull  func()
}

// Load returns a partition's bookmark, which is zero if it has none.
func (s *memoryStore) Load(_ context.Context, tp kloop.TopicPartition) (kloop.Bookmark, error) {
	return s.bookmarks[tp], nil
}

// Write stores a result and the new bookmark together, if the old one is still there.
func (s *memoryStore) Write(_ context.Context, tp kloop.TopicPartition, old, next kloop.Bookmark, result []byte) error {
	if s.bookmarks[tp] != old {
		return errors.New("another consumer has moved the bookmark")
	}
	s.bookmarks[tp] = next
	s.results = append(s.results, string(result))
	switch len(s.results) {
	case 1:
		return errors.New("the connection was cut")
	case 3:
		s.whenFull()
	}
	return nil
}

// Offsets are kept outside Kafka, and move only together with the results.
func ExampleAtBookmark() {
	ctx, c, stop := billing()
	defer stop()
	store := &memoryStore{bookmarks: map[kloop.TopicPartition]kloop.Bookmark{}, whenFull: func() { check(c.Close()) }}
	check(copyToStore(ctx, c, store))
	fmt.Println(store.results)
	// Output: [tea milk bread]
}

func copyToStore(ctx context.Context, c *kloop.Consumer, store *memoryStore) error {
	known := map[kloop.TopicPartition]kloop.Bookmark{}
	resume := func(ctx context.Context, tps []kloop.TopicPartition) error {
		for _, tp := range tps {
			bookmark, err := store.Load(ctx, tp) // zero if there is none
			if err != nil {
				return err
			}
			known[tp] = bookmark
			if err := c.Seek(ctx, tp, kloop.AtBookmark(bookmark)); err != nil && !errors.Is(err, kloop.ErrNotAssigned) {
				return err
			}
		}
		return nil
	}
	sub, err := c.Subscribe(ctx, []string{"orders"}, kloop.WithManualMarks(), kloop.WithListener(kloop.Listener{OnAssigned: resume}))
	if err != nil {
		return err
	}
	for rec, err := range sub.Records(ctx) {
		if err != nil {
			return err
		}
		tp := rec.TopicPartition()
		if err := store.Write(ctx, tp, known[tp], rec.Bookmark(), rec.Value); err != nil {
			log.Printf("%v: %v; resuming from the store", tp, err)
			if err := resume(ctx, []kloop.TopicPartition{tp}); err != nil {
				return err
			}
			continue
		}
		known[tp] = rec.Bookmark()
		_ = c.Mark(rec) // only for lag tools
	}
	return nil
}
