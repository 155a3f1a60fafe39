package parallel_test

import (
	"context"
	"runtime"
	"testing"
	"weak"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/kit"
)

// Each way to end a subscription returns a pointer into a record that it read.
var unsubscribes = map[string]func(*kit.Env, *kloop.Subscription) weak.Pointer[byte]{
	"after a Poll": func(e *kit.Env, sub *kloop.Subscription) weak.Pointer[byte] {
		value := weak.Make(&e.Poll(sub, 1)[0].Value[0])
		_ = sub.Unsubscribe(e.Context())
		return value
	},
	"inside the loop": func(e *kit.Env, sub *kloop.Subscription) (value weak.Pointer[byte]) {
		for rec, err := range sub.Records(e.Context()) {
			if err == nil {
				value = weak.Make(&rec.Value[0])
				require.NoError(e.T, sub.Unsubscribe(e.Context()))
			}
		}
		return value
	},
	"while the reader is busy": func(e *kit.Env, sub *kloop.Subscription) (value weak.Pointer[byte]) {
		holding, ended := newSignal(e), newSignal(e)
		reading := loop(e, sub, func(_ context.Context, rec kloop.Record) error {
			value = weak.Make(&rec.Value[0])
			holding.fire()
			ended.block()
			return nil
		})
		holding.await("a record")
		_ = sub.Unsubscribe(e.Context())
		ended.fire()
		_ = reading.wait()
		return value
	},
}

func collected[T any](p weak.Pointer[T]) bool {
	runtime.GC()
	return p.Value() == nil
}

func TestAnEndedSubscriptionIsReleasedBeforeClose(t *testing.T) {
	for name, end := range unsubscribes {
		t.Run(name, func(t *testing.T) {
			kit.RunFake(t, func(t *testing.T, e *kit.Env) {
				c, state := e.Consumer(), new([64]byte)
				listener := weak.Make(state)
				value := end(e, e.Subscribe(c, filled(e, 1, 100), kloop.WithListener(kloop.Listener{
					OnAssigned: func(context.Context, []kloop.TopicPartition) error { state[0]++; return nil },
				})))
				settle()
				require.True(t, collected(listener), "the listener is still referenced")
				require.True(t, collected(value), "the fetched data is still referenced")
				require.NoError(t, c.Close())
			})
		})
	}
}

func TestAnEndedSubscriptionThatTheCallerKeepsHoldsNoRecords(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		c := e.Consumer()
		sub := e.Subscribe(c, filled(e, 1, 100))
		value := unsubscribes["after a Poll"](e, sub)
		settle()
		require.True(t, collected(value), "the fetched data is still referenced")
		runtime.KeepAlive(sub)
	})
}
