import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Properties;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.StringSerializer;

/**
 * Usage: LogIn TOKEN_URL PROPERTIES_FILE... Writes to the topic "t" with each file's settings,
 * until that producer has renewed its session.
 */
public class LogIn {
    public static void main(String[] arguments) throws Exception {
        System.setProperty("org.apache.kafka.sasl.oauthbearer.allowed.urls", arguments[0]);
        List<String> files = List.of(arguments).subList(1, arguments.length);
        List<KafkaProducer<String, String>> producers = new ArrayList<>();
        for (String file : files) {
            Properties settings = new Properties();
            settings.load(Files.newBufferedReader(Path.of(file)));
            producers.add(new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer()));
        }
        while (!producers.stream().allMatch(LogIn::hasRenewed)) {
            for (KafkaProducer<String, String> producer : producers) {
                producer.send(new ProducerRecord<>("t", "from Java")).get();
            }
            Thread.sleep(100);
        }
        for (int place = 0; place < files.size(); place++) {
            producers.get(place).close();
            System.out.println(files.get(place) + " wrote, and logged in again");
        }
    }

    private static boolean hasRenewed(KafkaProducer<String, String> producer) {
        return producer.metrics().values().stream()
            .filter(metric -> metric.metricName().name().equals("successful-reauthentication-total"))
            .anyMatch(metric -> (Double) metric.metricValue() > 0);
    }
}
