package background

import (
	"log/slog"
	"time"

	"github.com/kloop/kloop/fetcher"
	"github.com/kloop/kloop/internal/notify"
	"github.com/kloop/kloop/internal/wire"
	"github.com/kloop/kloop/membership"
)

// Config is fixed for the life of a loop. The root package documents the settings.
type Config struct {
	Seeds  []string
	Wire   wire.Config
	Fetch  fetcher.Config
	Member membership.Config

	// Classic starts with the classic protocol; Fallback goes over to it when the
	// broker or the group cannot use KIP-848.
	Classic, Fallback bool
	// ConsumerSession replaces Member.SessionTimeout under KIP-848, where the
	// broker has a timeout of its own.
	ConsumerSession time.Duration

	AutoCommit      time.Duration
	OffsetRefresh   *bool // nil: on if AutoCommit is
	MaxPollInterval time.Duration
	CloseTimeout    time.Duration
	MetadataMaxAge  time.Duration // zero: by protocol

	Logger *slog.Logger
	Hooks  []notify.Hooks
	// OnExit, if set, is called before the connections are closed.
	OnExit func()
}

// DefaultConfig returns the defaults of everything but Seeds and Logger.
func DefaultConfig() Config {
	return Config{
		Wire: wire.Config{ClientID: "kloop", DialTimeout: 10 * time.Second, RequestTimeout: 30 * time.Second},
		Fetch: fetcher.Config{
			Budget: 64 << 20, MinBytes: 1, MaxWait: 500 * time.Millisecond,
		},
		Member: membership.Config{
			SessionTimeout: 45 * time.Second, RebalanceTimeout: 5 * time.Minute, HeartbeatInterval: 3 * time.Second,
		},
		ConsumerSession: 45 * time.Second,
		AutoCommit:      5 * time.Second,
		MaxPollInterval: 5 * time.Minute,
		CloseTimeout:    25 * time.Second,
	}
}
