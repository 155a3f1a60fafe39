package main

import (
	"slices"

	"github.com/kloop/kloop/bench/internal/job"
)

// client is a program under clients/ and one of its variants.
type client struct {
	name, program, variant string
}

var (
	floor      = client{"floor", "floor", ""}
	kloopReuse = client{"kloop-reuse", "kloop", "reuse"}
	kloop      = client{"kloop", "kloop", ""}
	kloopRun   = client{"kloop-run", "kloop", "run"}
	franz      = client{"franz", "franz", ""}
	franzTuned = tuned(franz)
	sarama     = client{"sarama", "sarama", ""}
	kafkaGo    = client{"kafka-go", "kafkago", ""}
	confluent  = client{"confluent", "confluent", ""}
	// java needs Kafka's jars, so it runs on Kafka only.
	java = client{"java", "java", ""}

	// The same code runs on sarama and on saramacompat: a group, or a consumer for each partition.
	dropIn           = client{"drop-in", "sarama", "drop-in"}
	dropInPartitions = client{"drop-in-partitions", "sarama", "drop-in-partitions"}
	saramaPartitions = client{"sarama-partitions", "sarama", "partitions"}

	peers = []client{
		franz, franzTuned, java, tuned(java), sarama, tuned(sarama), kafkaGo, tuned(kafkaGo), confluent, tuned(confluent),
	}
	clients = slices.Concat([]client{floor, kloopReuse, kloop, kloopRun}, peers, []client{dropIn, dropInPartitions, saramaPartitions})
	// mainClients read every workload.
	mainClients = []client{floor, kloopReuse, kloop, kloopRun, franz, franzTuned}
	linkClients = slices.Concat([]client{kloop, kloopRun}, peers)
)

func tuned(c client) client { return client{c.name + "-tuned", c.program, job.Tuned} }
