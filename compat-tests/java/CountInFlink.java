import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.api.common.serialization.SimpleStringSchema;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.api.java.tuple.Tuple2;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.connector.base.DeliveryGuarantee;
import org.apache.flink.connector.kafka.sink.KafkaRecordSerializationSchema;
import org.apache.flink.connector.kafka.sink.KafkaSink;
import org.apache.flink.connector.kafka.source.KafkaSource;
import org.apache.flink.core.execution.JobClient;
import org.apache.flink.core.execution.SavepointFormatType;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.kafka.clients.producer.ProducerRecord;

/**
 * Usage: CountInFlink BOOTSTRAP FOLDER [SAVEPOINT]
 *
 * <p>A Flink job that counts the values of the topic "words" into the topic "counts", exactly once.
 * Once FOLDER has a file "stop", it stops with a savepoint there, and prints that.
 */
public final class CountInFlink {
    private CountInFlink() {}

    public static void main(String[] args) throws Exception {
        Configuration config = new Configuration();
        config.setString("execution.checkpointing.interval", "1s");
        config.setString("restart-strategy.type", "none");
        config.setString("rest.bind-address", "127.0.0.1");
        config.setString("jobmanager.bind-host", "127.0.0.1");
        config.setString("taskmanager.bind-host", "127.0.0.1");
        config.setString("pekko.ask.timeout", "5min");
        config.setString("heartbeat.timeout", "5min");
        if (args.length > 2) {
            config.setString("execution.state-recovery.path", args[2]);
        }
        StreamExecutionEnvironment flink = StreamExecutionEnvironment.createLocalEnvironment(1, config);
        KafkaSource<String> words = KafkaSource.<String>builder()
            .setBootstrapServers(args[0])
            .setGroupId("counter")
            .setTopics("words")
            .setValueOnlyDeserializer(new SimpleStringSchema())
            .build();
        KafkaRecordSerializationSchema<Tuple2<String, Long>> asText = (count, context, time) ->
            new ProducerRecord<>("counts", bytes(count.f0), bytes(count.f1));
        KafkaSink<Tuple2<String, Long>> counts = KafkaSink.<Tuple2<String, Long>>builder()
            .setBootstrapServers(args[0])
            .setDeliveryGuarantee(DeliveryGuarantee.EXACTLY_ONCE)
            .setTransactionalIdPrefix("counter-sink")
            .setProperty("transaction.timeout.ms", "600000")
            .setRecordSerializer(asText)
            .build();
        flink.fromSource(words, WatermarkStrategy.noWatermarks(), "words")
            .map(word -> Tuple2.of(word, 1L))
            .returns(Types.TUPLE(Types.STRING, Types.LONG))
            .keyBy(count -> count.f0, Types.STRING)
            .sum(1)
            .sinkTo(counts);

        JobClient job = flink.executeAsync();
        job.getJobExecutionResult().exceptionally(failure -> {
            failure.printStackTrace();
            Runtime.getRuntime().halt(1);
            return null;
        });
        while (!Files.exists(Path.of(args[1], "stop"))) {
            Thread.sleep(100);
        }
        System.out.println(job.stopWithSavepoint(false, "file://" + args[1], SavepointFormatType.CANONICAL).get());
        System.exit(0);
    }

    private static byte[] bytes(Object value) {
        return value.toString().getBytes(StandardCharsets.UTF_8);
    }
}
