import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.node.ArrayNode;
import com.fasterxml.jackson.databind.node.ObjectNode;
import com.sun.management.OperatingSystemMXBean;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.lang.invoke.MethodHandles;
import java.lang.invoke.VarHandle;
import java.lang.management.ManagementFactory;
import java.math.BigInteger;
import java.nio.ByteOrder;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.time.Instant;
import java.util.Collection;
import java.util.List;
import java.util.Properties;
import java.util.concurrent.locks.LockSupport;
import java.util.zip.CRC32;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.header.Header;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/** The benchmark's Java client. It follows the Backlog and Link modes of the Go package job. */
public class Client {
    static final ObjectMapper JSON = new ObjectMapper();
    static final VarHandle LONGS = MethodHandles.byteArrayViewVarHandle(long[].class, ByteOrder.LITTLE_ENDIAN);
    static final OperatingSystemMXBean PROCESS = ManagementFactory.getPlatformMXBean(OperatingSystemMXBean.class);
    static final Duration POLL = Duration.ofMillis(100);

    final JsonNode spec;
    final long[] counts;
    final ObjectNode result = JSON.createObjectNode();
    long total;
    long assignedAt;

    public static void main(String[] args) throws IOException {
        var orders = new BufferedReader(new InputStreamReader(System.in));
        for (String line = orders.readLine(); line != null; line = orders.readLine()) {
            var client = new Client(JSON.readTree(line));
            switch (client.spec.get("Mode").asText()) {
                case "backlog" -> client.backlog();
                case "link" -> client.overLinks();
                default -> throw new IllegalArgumentException("unknown mode in " + line);
            }
            System.out.println(client.result);
        }
    }

    Client(JsonNode spec) throws IOException {
        this.spec = spec;
        counts = JSON.treeToValue(spec.get("Counts"), long[].class);
        for (long count : counts) {
            total += count;
        }
    }

    KafkaConsumer<byte[], byte[]> join(int pass) {
        var settings = new Properties();
        settings.put("bootstrap.servers", spec.get("Broker").asText());
        settings.put("group.id", spec.get("Group").asText() + "-" + pass);
        settings.put("auto.offset.reset", "earliest");
        if (spec.get("Variant").asText().equals("tuned")) {
            settings.put("max.partition.fetch.bytes", spec.get("PartitionBytes").asInt());
            settings.put("max.poll.records", 4096);
            settings.put("receive.buffer.bytes", -1);
        }
        var consumer = new KafkaConsumer<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer());
        consumer.subscribe(List.of(spec.get("Topic").asText()), new ConsumerRebalanceListener() {
            public void onPartitionsAssigned(Collection<TopicPartition> partitions) {
                assignedAt = System.nanoTime();
            }

            public void onPartitionsRevoked(Collection<TopicPartition> partitions) {}
        });
        return consumer;
    }

    void backlog() throws IOException {
        ArrayNode passes = result.putArray("Passes");
        boolean deep = spec.get("Deep").asBoolean();
        long began = System.nanoTime(), cpu = 0, wall = 0;
        do {
            long[] sums = new long[counts.length];
            long before = PROCESS.getProcessCpuTime(), records = 0, sum = 0;
            try (var consumer = join(passes.size())) {
                while (records < total) {
                    for (var record : consumer.poll(POLL)) {
                        sums[record.partition()] = add(sums[record.partition()], record, deep);
                        records++;
                    }
                }
                cpu += PROCESS.getProcessCpuTime() - before;
                wall += System.nanoTime() - assignedAt;
            }
            for (int partition = 0; partition < sums.length; partition++) {
                sum += (2L * partition + 1) * sums[partition];
            }
            passes.addObject().put("Records", records).put("Sum", new BigInteger(Long.toUnsignedString(sum)));
        } while (System.nanoTime() - began < spec.get("Duration").asLong());
        String status = Files.readString(Path.of("/proc/self/status"));
        long peakKiB = Long.parseLong(status.replaceAll("(?s).*VmHWM:\\s*(\\d+).*", "$1"));
        result.put("CPU", cpu).put("Wall", wall).put("PeakRSS", peakKiB << 10);
    }

    void overLinks() {
        ArrayNode delays = result.putArray("Times");
        long handler = spec.get("Handler").asLong(), duration = spec.get("Duration").asLong(), probes = spec.get("Trials").asLong();
        long[] next = new long[counts.length];
        if (probes > 0) {
            next[next.length - 1] = counts[next.length - 1]; // its earlier records have been deleted
        }
        long records = 0, first = 0, last = 0, freeAt = 0;
        var consumer = join(0); // it ends with the process
        reading:
        while (first == 0 || now() - first < duration) {
            for (var record : consumer.poll(POLL)) {
                long now = now();
                if (first == 0) {
                    first = now;
                    System.out.println("{\"Ready\":true}");
                }
                if (record.offset() != next[record.partition()]++) {
                    throw new IllegalStateException("out of order: " + record);
                }
                if (record.offset() >= counts[record.partition()]) {
                    delays.add(now - (long) LONGS.get(record.value(), 0));
                } else {
                    freeAt = Math.max(freeAt, now - 2_000_000) + handler;
                    LockSupport.parkNanos(freeAt - now);
                    records++;
                    last = now();
                }
                boolean done = probes > 0 ? delays.size() == probes : records == total;
                if (done || now - first >= duration) {
                    break reading;
                }
            }
        }
        result.putArray("Passes").addObject().put("Records", records);
        result.put("First", Instant.ofEpochSecond(0, first).toString()).put("Last", Instant.ofEpochSecond(0, last).toString());
    }

    static long now() {
        Instant now = Instant.now();
        return now.getEpochSecond() * 1_000_000_000 + now.getNano();
    }

    /** Adds a record to its partition's checksum, as job.Tally does. */
    static long add(long sum, ConsumerRecord<byte[], byte[]> record, boolean deep) {
        sum = sum * 0x9E3779B97F4A7C15L + record.offset() + 3 * ends(record.key()) + ends(record.value());
        for (Header header : record.headers()) {
            sum += header.key().length() * ends(header.value());
        }
        return deep ? sum + (crc(record.key()) << 32 | crc(record.value())) : sum;
    }

    static long ends(byte[] bytes) {
        int length = bytes == null ? 0 : bytes.length;
        if (length < 8) {
            return length;
        }
        return (long) LONGS.get(bytes, 0) + Long.rotateLeft((long) LONGS.get(bytes, length - 8), 7) + length;
    }

    static long crc(byte[] bytes) {
        var crc = new CRC32();
        crc.update(bytes == null ? new byte[0] : bytes);
        return crc.getValue();
    }
}
