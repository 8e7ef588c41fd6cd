import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import java.util.ArrayList;
import java.util.Collection;
import java.util.List;
import java.util.Map;
import org.apache.kafka.common.config.ConfigDef;
import org.apache.kafka.connect.cli.ConnectDistributed;
import org.apache.kafka.connect.connector.Task;
import org.apache.kafka.connect.data.Schema;
import org.apache.kafka.connect.sink.SinkConnector;
import org.apache.kafka.connect.sink.SinkRecord;
import org.apache.kafka.connect.sink.SinkTask;
import org.apache.kafka.connect.source.SourceConnector;
import org.apache.kafka.connect.source.SourceRecord;
import org.apache.kafka.connect.source.SourceTask;

/**
 * Usage: ConnectWorker WORKER_PROPERTIES
 *
 * <p>A distributed Kafka Connect worker with two connectors, which copy lines from a file and to one.
 */
public final class ConnectWorker {
    private ConnectWorker() {}

    public static void main(String[] args) throws Exception {
        // With a manifest the worker finds the connector without scanning every jar.
        Path classes = Path.of(ConnectWorker.class.getProtectionDomain().getCodeSource().getLocation().toURI());
        Path services = Files.createDirectories(classes.resolve("META-INF/services"));
        Files.writeString(services.resolve(SourceConnector.class.getName()), Lines.class.getName());
        Files.writeString(services.resolve(SinkConnector.class.getName()), Append.class.getName());
        ConnectDistributed.main(args);
    }

    /** Takes the settings "file" and "topic". */
    public static final class Lines extends SourceConnector {
        private Map<String, String> settings;

        @Override
        public String version() {
            return "1";
        }

        @Override
        public ConfigDef config() {
            return new ConfigDef();
        }

        @Override
        public void start(Map<String, String> settings) {
            this.settings = settings;
        }

        @Override
        public Class<? extends Task> taskClass() {
            return LinesTask.class;
        }

        @Override
        public List<Map<String, String>> taskConfigs(int maxTasks) {
            return List.of(settings);
        }

        @Override
        public void stop() {}
    }

    /** Its offset is the number of lines copied. */
    public static final class LinesTask extends SourceTask {
        private String file;
        private String topic;
        private int copied;

        @Override
        public String version() {
            return "1";
        }

        @Override
        public void start(Map<String, String> settings) {
            file = settings.get("file");
            topic = settings.get("topic");
            Map<String, Object> offset = context.offsetStorageReader().offset(Map.of("file", file));
            copied = offset == null ? 0 : ((Number) offset.get("lines")).intValue();
        }

        @Override
        public List<SourceRecord> poll() throws InterruptedException {
            Thread.sleep(100);
            List<SourceRecord> records = new ArrayList<>();
            try {
                List<String> lines = Files.readAllLines(Path.of(file));
                for (String line : lines.subList(copied, lines.size())) {
                    Map<String, Integer> offset = Map.of("lines", ++copied);
                    records.add(new SourceRecord(Map.of("file", file), offset, topic, Schema.STRING_SCHEMA, line));
                }
            } catch (IOException error) {
                throw new UncheckedIOException(error);
            }
            return records;
        }

        @Override
        public void stop() {}
    }

    /** Takes the settings "file" and "topics". */
    public static final class Append extends SinkConnector {
        private Map<String, String> settings;

        @Override
        public String version() {
            return "1";
        }

        @Override
        public ConfigDef config() {
            return new ConfigDef();
        }

        @Override
        public void start(Map<String, String> settings) {
            this.settings = settings;
        }

        @Override
        public Class<? extends Task> taskClass() {
            return AppendTask.class;
        }

        @Override
        public List<Map<String, String>> taskConfigs(int maxTasks) {
            return List.of(settings);
        }

        @Override
        public void stop() {}
    }

    public static final class AppendTask extends SinkTask {
        private Path file;

        @Override
        public String version() {
            return "1";
        }

        @Override
        public void start(Map<String, String> settings) {
            file = Path.of(settings.get("file"));
        }

        @Override
        public void put(Collection<SinkRecord> records) {
            try {
                List<String> lines = records.stream().map(record -> record.value().toString()).toList();
                Files.write(file, lines, StandardOpenOption.APPEND);
            } catch (IOException error) {
                throw new UncheckedIOException(error);
            }
        }

        @Override
        public void stop() {}
    }
}
