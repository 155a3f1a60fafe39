import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.time.Duration;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.errors.RebalanceInProgressException;
import org.apache.kafka.common.serialization.StringDeserializer;

/**
 * Member TOPIC KEY=VALUE... joins a group at one line of input and closes at the
 * next, in turn. It prints "PARTITION OFFSET" for each record, and "closed".
 */
public class Member {
    public static void main(String[] args) throws Exception {
        Map<String, Object> config = new HashMap<>();
        for (String setting : List.of(args).subList(1, args.length)) {
            String[] pair = setting.split("=", 2);
            config.put(pair[0], pair[1]);
        }
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
        while (input.readLine() != null) {
            try (var consumer = new KafkaConsumer<>(config, new StringDeserializer(), new StringDeserializer())) {
                consumer.subscribe(List.of(args[0]), new ConsumerRebalanceListener() {
                    public void onPartitionsAssigned(Collection<TopicPartition> partitions) {}

                    public void onPartitionsRevoked(Collection<TopicPartition> partitions) {
                        try {
                            consumer.commitSync();
                        } catch (RebalanceInProgressException e) {
                            // The next owner repeats some records, which the test allows.
                        }
                    }
                });
                while (!input.ready()) {
                    for (ConsumerRecord<String, String> record : consumer.poll(Duration.ofMillis(100))) {
                        System.out.println(record.partition() + " " + record.offset());
                    }
                }
            }
            input.readLine();
            System.out.println("closed");
        }
    }
}
