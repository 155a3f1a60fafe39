package kloop

import (
	"context"

	"github.com/kloop/kloop/appthread"
)

// DelayRelease lets an OnRevoked return while its partitions stay owned, so that
// the reader goes on with the others during a slow flush on another goroutine.
// Pass the callback's context, before it returns. Marks and commits then work
// until release is called or that context ends, at the revocation's deadline or
// on loss; no OnLost follows. With any other context it does nothing.
func DelayRelease(ctx context.Context) (release func()) {
	if ctx == nil {
		return func() {}
	}
	return appthread.DelayRelease(ctx)
}
