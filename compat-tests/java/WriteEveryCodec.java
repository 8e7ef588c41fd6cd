import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import java.util.Properties;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Future;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.PartitionInfo;
import org.apache.kafka.common.serialization.StringSerializer;

/**
 * Usage: WriteEveryCodec BOOTSTRAP TOPIC COUNT
 *
 * <p>Writes COUNT records to each partition in each codec, from idempotent producers. They have
 * repeated header names, and some have no key or no value.
 */
public final class WriteEveryCodec {
    private WriteEveryCodec() {}

    public static void main(String[] args) throws ExecutionException, InterruptedException {
        for (String codec : new String[] {"none", "gzip", "snappy", "lz4", "zstd"}) {
            write(args[0], args[1], Integer.parseInt(args[2]), codec);
        }
    }

    private static void write(String bootstrap, String topic, int count, String codec)
            throws ExecutionException, InterruptedException {
        Properties settings = new Properties();
        settings.put("bootstrap.servers", bootstrap);
        settings.put("compression.type", codec);
        settings.put("enable.idempotence", "true");
        settings.put("linger.ms", "100");

        List<Future<RecordMetadata>> deliveries = new ArrayList<>();
        try (KafkaProducer<String, String> producer =
                new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer())) {
            for (PartitionInfo partition : producer.partitionsFor(topic)) {
                for (int n = 0; n < count; n++) {
                    String key = n % 5 == 0 ? null : "key-" + n;
                    String value = n % 7 == 6 ? null : "java-" + codec + "-" + n;
                    ProducerRecord<String, String> record =
                            new ProducerRecord<>(topic, partition.partition(), key, value);
                    record.headers().add("trace", codec.getBytes(StandardCharsets.UTF_8)).add("trace", null);
                    deliveries.add(producer.send(record));
                }
            }
        }
        for (Future<RecordMetadata> delivery : deliveries) {
            delivery.get();
        }
    }
}
