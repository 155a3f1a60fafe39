package main

// codec is a compression type, by its number in the protocol.
type codec int16

const (
	plain       codec = 0
	gzipCodec   codec = 1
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
	brokers    int // that share the partitions; 0 is one
	// everyClient runs all clients on Kafka, and not only kloop, franz-go and the floor.
	everyClient bool
	delay       bool // measures the delay too
}

var workloads = []workload{
	{name: "100B", records: 1_000_000, value: 100, partitions: 12, everyClient: true, delay: true},
	{name: "1KB", records: 250_000, value: 1000, partitions: 12, everyClient: true},
	{name: "100KB", records: 2_400, value: 100_000, partitions: 12, everyClient: true, delay: true},
	{name: "gzip", records: 300_000, value: 100, partitions: 12, codec: gzipCodec},
	{name: "snappy", records: 300_000, value: 100, partitions: 12, codec: snappyCodec},
	{name: "lz4", records: 300_000, value: 100, partitions: 12, codec: lz4Codec},
	{name: "zstd", records: 1_000_000, value: 100, partitions: 12, codec: zstdCodec, everyClient: true},
	{name: "headers", records: 300_000, value: 100, partitions: 12, headers: true, everyClient: true},
	{name: "single", records: 200_000, value: 100, partitions: 12, single: true},
	{name: "1-part", records: 300_000, value: 100, partitions: 1},
	{name: "1000-part", records: 300_000, value: 100, partitions: 1000, everyClient: true, delay: true},
	{name: "tls", records: 300_000, value: 100, partitions: 12, tls: true},
}

func names(some []workload) (all []string) {
	for _, w := range some {
		all = append(all, w.name)
	}
	return all
}
