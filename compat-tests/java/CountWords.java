import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;

/**
 * Usage: CountWords BOOTSTRAP STATE_FOLDER INPUT_TOPIC OUTPUT_TOPIC [KEY=VALUE]...
 *
 * <p>Counts equal values exactly once, through a repartition topic and a RocksDB store, and writes
 * every new count as text.
 */
public final class CountWords {
    private CountWords() {}

    public static void main(String[] args) {
        Properties settings = new Properties();
        settings.put("application.id", "count-words");
        settings.put("bootstrap.servers", args[0]);
        settings.put("group.protocol", System.getProperty("group.protocol", "classic"));
        settings.put("state.dir", args[1]);
        settings.put("processing.guarantee", "exactly_once_v2");
        settings.put("default.key.serde", Serdes.StringSerde.class);
        settings.put("default.value.serde", Serdes.StringSerde.class);
        settings.put("statestore.cache.max.bytes", "0");
        settings.put("repartition.purge.interval.ms", "100");
        settings.put("producer.transaction.timeout.ms", "120000");
        // Streams does not leave its group when it closes, so the group is busy for this long.
        settings.put("consumer.session.timeout.ms", "10000");
        settings.put("consumer.heartbeat.interval.ms", "500");
        for (int at = 4; at < args.length; at++) {
            String[] pair = args[at].split("=", 2);
            settings.put(pair[0], pair[1]);
        }

        StreamsBuilder builder = new StreamsBuilder();
        builder.<String, String>stream(args[2])
                .groupBy((key, word) -> word)
                .count()
                .toStream()
                .mapValues(count -> count.toString())
                .to(args[3]);

        KafkaStreams streams = new KafkaStreams(builder.build(), settings);
        streams.setStateListener((state, previous) -> {
            if (state == KafkaStreams.State.ERROR) {
                Runtime.getRuntime().halt(1);
            }
        });
        Runtime.getRuntime().addShutdownHook(new Thread(streams::close));
        streams.start();
    }
}
