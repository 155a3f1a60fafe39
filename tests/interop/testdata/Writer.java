import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Future;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.serialization.StringSerializer;

/**
 * Writer BROKERS TOPIC PARTITIONS has one producer for each compression setting.
 * For each line "FROM TO" of input, each writes the records with those sequence
 * numbers to every partition, in the format of writers_test.go. Then it prints "ok".
 */
public class Writer {
    public static void main(String[] args) throws Exception {
        Map<String, KafkaProducer<String, String>> producers = new LinkedHashMap<>();
        for (String codec : List.of("none", "gzip", "snappy", "lz4", "zstd")) {
            Map<String, Object> config = Map.of(
                "bootstrap.servers", args[0], "compression.type", codec, "linger.ms", "1000", "buffer.memory", "4194304");
            producers.put("java-" + codec, new KafkaProducer<>(config, new StringSerializer(), new StringSerializer()));
        }
        int partitions = Integer.parseInt(args[2]);
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = input.readLine()) != null; ) {
            String[] range = line.split(" ");
            List<Future<RecordMetadata>> sent = new ArrayList<>();
            producers.forEach((writer, producer) -> {
                for (int n = Integer.parseInt(range[0]); n < Integer.parseInt(range[1]); n++) {
                    for (int p = 0; p < partitions; p++) {
                        String value = (writer + " " + p + " " + n + ";").repeat(5);
                        sent.add(producer.send(new ProducerRecord<>(args[1], p, writer, value)));
                    }
                }
                producer.flush();
            });
            for (Future<RecordMetadata> result : sent) {
                result.get();
            }
            System.out.println("ok");
        }
    }
}
