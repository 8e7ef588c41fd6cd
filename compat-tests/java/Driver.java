import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.net.Socket;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Collection;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.concurrent.Future;
import java.util.stream.Collectors;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/**
 * Usage: Driver BOOTSTRAP CONTROL_PORT
 *
 * <p>Obeys the commands of tests/real_kafka/clients/driver.rs with any Java client from 2.1 on.
 */
public final class Driver {
    private static final Duration POLL = Duration.ofMillis(50);
    private static String bootstrap;

    private Driver() {}

    public static void main(String[] args) throws Exception {
        Thread.setDefaultUncaughtExceptionHandler((thread, error) -> {
            error.printStackTrace();
            Runtime.getRuntime().halt(1);
        });
        bootstrap = args[0];
        Map<String, Member> members = new HashMap<>();
        Copier copier = null;
        Map<String, KafkaProducer<String, String>> producers = new HashMap<>();
        String kind = "idempotent";
        try (Socket control = new Socket("127.0.0.1", Integer.parseInt(args[1]))) {
            BufferedReader commands =
                    new BufferedReader(new InputStreamReader(control.getInputStream(), StandardCharsets.UTF_8));
            PrintStream answers = new PrintStream(control.getOutputStream(), true);
            for (String line = commands.readLine(); line != null; line = commands.readLine()) {
                String[] words = line.split(" ");
                String answer = "";
                switch (words[0]) {
                    case "producer":
                        kind = words[1];
                        break;
                    case "send":
                        KafkaProducer<String, String> producer =
                                producers.computeIfAbsent(kind, it -> producer(it, new Properties()));
                        answer = send(producer, words[1], Integer.parseInt(words[2]), words[3].split(","));
                        break;
                    case "join":
                        members.put(words[1], new Member(words[1], consumer(words[2], words[4], words[5]), words[3]));
                        members.get(words[1]).start();
                        break;
                    case "leave":
                        members.remove(words[1]).leave();
                        break;
                    case "start-copier":
                        copier = new Copier(words[1], words[2], words[3], words[4]);
                        break;
                    case "copy":
                        copier.copy(Integer.parseInt(words[1]), words[2].equals("commit"));
                        break;
                    default:
                        throw new IllegalArgumentException(line);
                }
                answers.println(answer);
            }
        }
    }

    private static KafkaProducer<String, String> producer(String kind, Properties settings) {
        settings.put("bootstrap.servers", bootstrap);
        if (kind.equals("idempotent")) {
            settings.put("enable.idempotence", "true");
        } else if (kind.startsWith("acks")) {
            settings.put("acks", kind.substring("acks".length()));
            settings.put("retries", "0");
        }
        return new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer());
    }

    private static KafkaConsumer<String, String> consumer(String group, String protocol, String instance) {
        Properties settings = new Properties();
        settings.put("bootstrap.servers", bootstrap);
        settings.put("group.id", group);
        settings.put("auto.offset.reset", "earliest");
        settings.put("enable.auto.commit", "false");
        settings.put("isolation.level", "read_committed");
        settings.put("fetch.max.wait.ms", "100");
        settings.put("max.poll.records", "1");
        if (!instance.equals("-")) {
            settings.put("group.instance.id", instance);
        }
        if (protocol.equals("consumer")) {
            settings.put("group.protocol", "consumer");
        } else {
            String assignor = protocol.equals("eager") ? "RangeAssignor" : "CooperativeStickyAssignor";
            settings.put("partition.assignment.strategy", "org.apache.kafka.clients.consumer." + assignor);
            settings.put("session.timeout.ms", "600000");
            settings.put("heartbeat.interval.ms", "200");
        }
        return new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer());
    }

    private static String send(KafkaProducer<String, String> producer, String topic, int partition, String[] values)
            throws Exception {
        List<Future<RecordMetadata>> deliveries = new ArrayList<>();
        for (String value : values) {
            deliveries.add(producer.send(new ProducerRecord<>(topic, partition, null, value)));
        }
        List<String> offsets = new ArrayList<>();
        for (Future<RecordMetadata> delivery : deliveries) {
            offsets.add(Long.toString(delivery.get().offset()));
        }
        return String.join(" ", offsets);
    }

    private static final class Member extends Thread implements ConsumerRebalanceListener {
        private final KafkaConsumer<String, String> consumer;
        private final String topic;
        private volatile boolean leaving;

        Member(String name, KafkaConsumer<String, String> consumer, String topic) {
            super(name);
            this.consumer = consumer;
            this.topic = topic;
        }

        @Override
        @SuppressWarnings({"deprecation", "removal"}) // The one way to listen that all versions have.
        public void run() {
            consumer.subscribe(Collections.singleton(topic), this);
            boolean uncommitted = false;
            while (!leaving) {
                for (ConsumerRecord<String, String> record : consumer.poll(POLL)) {
                    report("read", record.partition() + " " + record.value());
                    uncommitted = true;
                }
                try {
                    if (uncommitted) {
                        consumer.commitSync();
                        uncommitted = false;
                    }
                } catch (KafkaException error) {
                    System.err.println("will commit again: " + error);
                }
            }
            report("left", "");
            consumer.close();
        }

        void leave() throws InterruptedException {
            leaving = true;
            join();
        }

        @Override
        public void onPartitionsAssigned(Collection<TopicPartition> partitions) {
            report("assigned", numbers(partitions));
        }

        @Override
        public void onPartitionsRevoked(Collection<TopicPartition> partitions) {
            report("revoked", numbers(partitions));
        }

        private void report(String event, String details) {
            System.out.println(getName() + " " + event + " " + details);
        }

        private static String numbers(Collection<TopicPartition> partitions) {
            return partitions.stream().map(each -> "" + each.partition()).collect(Collectors.joining(" "));
        }
    }

    private static final class Copier {
        private final KafkaConsumer<String, String> consumer;
        private final KafkaProducer<String, String> producer;
        private final String group;
        private final TopicPartition from;
        private final String to;

        Copier(String group, String from, String to, String protocol) {
            this.group = group;
            this.from = new TopicPartition(from, 0);
            this.to = to;
            Properties settings = new Properties();
            settings.put("transactional.id", group);
            producer = producer("idempotent", settings);
            producer.initTransactions();
            consumer = consumer(group, protocol, "-");
            consumer.subscribe(Collections.singleton(from));
        }

        void copy(int count, boolean commit) throws Exception {
            List<ConsumerRecord<String, String>> records = new ArrayList<>();
            while (records.size() < count) {
                consumer.poll(POLL).forEach(records::add);
            }
            producer.beginTransaction();
            send(producer, to, 0, records.stream().map(ConsumerRecord::value).toArray(String[]::new));
            sendOffsets(Collections.singletonMap(from, new OffsetAndMetadata(records.get(count - 1).offset() + 1)));
            if (commit) {
                producer.commitTransaction();
            } else {
                producer.abortTransaction();
                consumer.seek(from, records.get(0).offset());
            }
        }

        /** Clients before 2.5 name the group. Those from 4.0 on can only name the member. */
        private void sendOffsets(Map<TopicPartition, OffsetAndMetadata> offsets) throws Exception {
            Object owner;
            try {
                owner = KafkaConsumer.class.getMethod("groupMetadata").invoke(consumer);
            } catch (NoSuchMethodException oldClient) {
                owner = group;
            }
            KafkaProducer.class
                    .getMethod("sendOffsetsToTransaction", Map.class, owner.getClass())
                    .invoke(producer, offsets, owner);
        }
    }
}
