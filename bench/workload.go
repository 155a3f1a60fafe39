package main

// codec is a compression type, by its number in the protocol.
type codec int16

const (
	plain       codec = 0
	snappyCodec codec = 2
	lz4Codec    codec = 3
	zstdCodec   codec = 4
)

// workload is the content of one topic.
type workload struct {
	name       string
	records    int
	value      int // bytes
	partitions int
	codec      codec
	headers    bool // a key and three headers
	single     bool // batches of one record
	tls        bool
}

var workloads = []workload{
	{name: "100B", records: 1_000_000, value: 100, partitions: 12},
	{name: "1KB", records: 250_000, value: 1000, partitions: 12},
	{name: "100KB", records: 2_400, value: 100_000, partitions: 12},
	{name: "snappy", records: 300_000, value: 100, partitions: 12, codec: snappyCodec},
	{name: "lz4", records: 300_000, value: 100, partitions: 12, codec: lz4Codec},
	{name: "zstd", records: 1_000_000, value: 100, partitions: 12, codec: zstdCodec},
	{name: "headers", records: 300_000, value: 100, partitions: 12, headers: true},
	{name: "single", records: 200_000, value: 100, partitions: 12, single: true},
	{name: "1-part", records: 300_000, value: 100, partitions: 1},
	{name: "1000-part", records: 300_000, value: 100, partitions: 1000},
	{name: "tls", records: 300_000, value: 100, partitions: 12, tls: true},
}

// client is a program under clients/ and one of its variants.
type client struct {
	name, program, variant string
}

var (
	floor      = client{"floor", "floor", ""}
	kloopReuse = client{"kloop-reuse", "kloop", "reuse"}
	kloop      = client{"kloop", "kloop", ""}
	kloopRun   = client{"kloop-run", "kloop", "run"}
	franzPools = client{"franz-pools", "franz", "pools"}
	franz      = client{"franz", "franz", ""}
	franzOwn   = client{"franz-own-wait", "franz", "own-wait"}

	// The same code runs on sarama and on saramacompat: a group, or a consumer for each partition.
	dropIn           = client{"drop-in", "sarama", "drop-in"}
	dropInPartitions = client{"drop-in-partitions", "sarama", "drop-in-partitions"}
	saramaPartitions = client{"sarama-partitions", "sarama", "partitions"}

	peers = []client{
		franzPools, franz, {"sarama", "sarama", ""}, {"kafka-go", "kafkago", ""}, {"confluent", "confluent", ""},
	}
	clients = append([]client{floor, kloopReuse, kloop, kloopRun, dropIn, dropInPartitions, saramaPartitions}, peers...)
)
