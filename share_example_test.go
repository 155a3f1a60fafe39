package kloop_test

import (
	"context"
	"log"

	"github.com/kloop/kloop"
)

func ExampleShareConsumer_Poll() {
	ctx := context.Background()
	send := func([]kloop.Record) error { return nil }
	drain := func(c *kloop.ShareConsumer) error {
		for {
			recs, err := c.Poll(ctx)
			if err != nil {
				return err
			}
			if err := send(recs); err != nil {
				return err // Close releases the records
			}
			if err := c.Accept(recs...); err != nil {
				log.Print(err) // those records come again
			}
		}
	}

	c, err := kloop.NewShareConsumer([]string{"localhost:9092"}, kloop.WithGroup("mailers"))
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	err = c.Subscribe(ctx, []string{"mail"})
	if err == nil {
		err = drain(c)
	}
	log.Print(err)
}
