package wire

import "time"

// Limits on what a peer may send. A length is checked against its limit before
// anything is allocated for it.
const (
	// MaxSetupReply bounds the first reply on a connection and every SASL
	// reply. Until then the peer may be anything at all.
	MaxSetupReply = 128 << 10

	// MaxReply bounds every other reply but Fetch, which Config.MaxFetchReply
	// bounds. It holds the metadata of about 750,000 partitions. kmsg checks
	// each count and tag against the bytes that remain, so the time and memory
	// to decode a reply are linear in its size.
	MaxReply = 32 << 20

	// replyChunk is how much of a reply under MaxReply is allocated before its
	// bytes arrive. Past that, the buffer grows as the bytes arrive.
	replyChunk = 256 << 10

	// MaxSCRAMIterations bounds the hashing that a peer can ask for. Kafka
	// itself allows 16,384.
	MaxSCRAMIterations = 1 << 18

	// MaxThrottle bounds how long a reply's throttle time delays the next
	// request on its connection.
	MaxThrottle = 10 * time.Second

	// maxQuoted is how many bytes of a peer's text an error repeats.
	maxQuoted = 512
)

// Values for the fields of a Config that are not positive.
const (
	defaultDialTimeout    = 10 * time.Second
	defaultRequestTimeout = 30 * time.Second
	defaultMaxFetchReply  = 256 << 20
)

// The life of a connection.
const (
	// maxIdle is how long an unused connection is trusted. Load balancers
	// forget one without a word from four minutes on, and Kafka closes it at ten.
	maxIdle = 3 * time.Minute

	// maxJoinIdle is the same for JoinGroup and SyncGroup. A join may wait for
	// minutes, so no timeout would show in time that its connection is dead.
	maxJoinIdle = 5 * time.Second

	// overdueAfter is how late a reply must be for a Drop to count as a timeout.
	overdueAfter = time.Second

	// rateLimitPause is the wait before the next try at a broker that limits the
	// rate of new connections.
	rateLimitPause = time.Second

	// foreignGrace is how long an address may lead to another cluster before that
	// is permanent. Kafka drops a dead broker from its metadata after 9 s.
	foreignGrace = 10 * time.Second

	// busyWindow is how soon after its last reply a fetch connection is taken
	// to be open without a system call to check.
	busyWindow = 100 * time.Millisecond

	// A request must be due to end within sessionUsable percent of a SASL
	// session. Any request may start in the first sessionFresh percent, so that
	// a wait longer than the session does not cost a login for each request.
	sessionUsable = 85
	sessionFresh  = 10

	// maxSession is the longest SASL session believed; a longer one is cut to it.
	maxSession = 30 * 24 * time.Hour

	// probeTimeout bounds each extra connection made to explain a hang-up.
	probeTimeout = 2 * time.Second

	// stalledHandshake is how long a TLS handshake takes before the port is
	// suspected of being plaintext.
	stalledHandshake = time.Second

	// abandonedGrace is how long Close waits for a dialer, a token provider or a
	// Kerberos login that goes on after it was cancelled.
	abandonedGrace = 250 * time.Millisecond
)

// The buffers of a connection.
const (
	// headBytes is the size of the first read of a reply. A reply that fits
	// costs one system call; of a longer one, only this much is copied.
	headBytes = 8 << 10

	// maxKeptRequest is the largest request buffer that is kept for reuse.
	maxKeptRequest = 1 << 20
)
