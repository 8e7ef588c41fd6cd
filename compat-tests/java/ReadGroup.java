import java.time.Duration;
import java.util.Arrays;
import java.util.HashMap;
import java.util.Map;
import java.util.Properties;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;

/**
 * Usage: ReadGroup BOOTSTRAP GROUP AUTO_OFFSET_RESET LIMIT TOPIC...
 *
 * <p>Joins a group, prints up to LIMIT committed records of each partition as "topic-partition
 * offset value", commits its place in every partition and leaves.
 */
public final class ReadGroup {
    private ReadGroup() {}

    public static void main(String[] args) {
        Properties settings = new Properties();
        settings.put("bootstrap.servers", args[0]);
        settings.put("group.id", args[1]);
        settings.put("auto.offset.reset", args[2]);
        settings.put("enable.auto.commit", "false");
        settings.put("isolation.level", "read_committed");
        settings.put("session.timeout.ms", "60000");
        long limit = Long.parseLong(args[3]);

        try (KafkaConsumer<String, String> consumer =
                new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer())) {
            consumer.subscribe(Arrays.asList(args).subList(4, args.length));
            Map<TopicPartition, Long> seen = new HashMap<>();
            Map<TopicPartition, OffsetAndMetadata> places = new HashMap<>();
            do {
                for (ConsumerRecord<String, String> record : consumer.poll(Duration.ofMillis(100))) {
                    TopicPartition partition = new TopicPartition(record.topic(), record.partition());
                    long count = seen.merge(partition, 1L, Long::sum);
                    if (count <= limit) {
                        System.out.println(partition + " " + record.offset() + " " + record.value());
                    }
                    if (count == limit) {
                        // A consumer that resumes checks this epoch against the log.
                        places.put(partition, new OffsetAndMetadata(record.offset() + 1, record.leaderEpoch(), ""));
                    }
                }
            } while (!atEnd(consumer));
            for (TopicPartition partition : consumer.assignment()) {
                places.putIfAbsent(partition, new OffsetAndMetadata(consumer.position(partition)));
            }
            consumer.commitSync(places);
        }
    }

    private static boolean atEnd(KafkaConsumer<?, ?> consumer) {
        return !consumer.assignment().isEmpty()
                && consumer.endOffsets(consumer.assignment()).entrySet().stream()
                        .allMatch(end -> consumer.position(end.getKey()) >= end.getValue());
    }
}
