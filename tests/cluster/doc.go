// Package cluster gives a black-box test a Kafka cluster: the embedded one
// (kfake) by default, or a real one when KAFKA_BROKERS is set, as
// tests/with-kafka does. It imports nothing of kloop.
//
//	func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }
//
//	func TestCloseCommitsWhatIsDone(t *testing.T) {
//		cluster.Run(t, func(t *testing.T, c *cluster.Cluster) {
//			topic, group := c.Topic(3), c.Name("group")
//			c.Fill(topic, 10) // 10 records in each partition
//			consumer, err := kloop.NewConsumer(c.Brokers(), kloop.WithGroup(group), kloop.WithDialer(c.Dial))
//			// ... read with c.Context(), then close ...
//			require.Equal(t, c.EndOffsets(topic), c.Committed(group, topic))
//			require.Empty(t, c.Group(group).Members)
//		})
//	}
//
// # Choosing a cluster
//
//	           by default               with KAFKA_BROKERS
//	Run        kfake, virtual time      real Kafka
//	RunFake    kfake, virtual time      skipped
//	New        kfake on loopback TCP    real Kafka
//	Fake       kfake on loopback TCP    skipped
//	Real       skipped                  real Kafka
//
// Prefer [Run]. Use [RunFake] to inject faults through [Cluster.Kfake] or to
// wait out a long timeout, and [New] or [Fake] for real sockets or subprocesses.
// A real cluster is shared, so take every name from [Cluster.Topic] or
// [Cluster.Name]. KLOOP_KFAKE_VERSION=2.8 (or 2.1, or another release) caps
// kfake to that release's API versions; see [Cluster.NeedVersion].
//
// In virtual time (testing/synctest) every client must dial with [Cluster.Dial]
// or a [Link], every goroutine must end with the test, and t.Run and t.Parallel
// belong outside Run. time.Sleep and synctest.Wait are for RunFake only; under
// Run, wait on an event or with [Cluster.Await].
//
// A channel that is made in one bubble and used outside it is a fatal error.
// That rules out sarama's SyncProducer, and decoding zstd with franz-go, as
// kfake does to compact a log or to look up a timestamp. Use [New] for those.
//
// # Faults on one client's connections
//
// A [Link] works on both kinds of cluster, and records what its client sent:
//
//	link := c.Link() // pass link.Dial to kloop.WithDialer
//	join := link.HoldReply(kmsg.ConsumerGroupHeartbeat)
//	// ... subscribe ...
//	join.Wait() // the broker has handled the request; the client has not heard
//	join.Release()
//	link.BlackHole(c.Coordinator(group))
//	commits := cluster.Sent[*kmsg.OffsetCommitRequest](link.Requests())
//
// [Cluster.Requests] has what kfake received from all clients.
//
// Helpers return no errors. They fail the test, so call them on its goroutine.
package cluster
