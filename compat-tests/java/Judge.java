import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedReader;
import java.io.ByteArrayInputStream;
import java.io.InputStreamReader;
import java.io.OutputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.security.KeyFactory;
import java.security.KeyStore;
import java.security.cert.Certificate;
import java.security.cert.CertificateFactory;
import java.security.spec.PKCS8EncodedKeySpec;
import java.util.Arrays;
import java.util.Base64;
import javax.net.ssl.SSLParameters;
import javax.net.ssl.SSLSocket;
import kafka.server.KafkaConfig;
import org.apache.kafka.clients.admin.AdminClientConfig;
import org.apache.kafka.common.network.ChannelBuilders;
import org.apache.kafka.common.network.ListenerName;
import org.apache.kafka.common.security.authenticator.CredentialCache;
import org.apache.kafka.common.security.ssl.DefaultSslEngineFactory;
import org.apache.kafka.common.security.ssl.SslPrincipalMapper;
import org.apache.kafka.common.utils.Time;
import org.apache.kafka.common.utils.Utils;
import org.apache.kafka.common.utils.internals.LogContext;

/**
 * Puts questions to Kafka's own classes, one for each line of input. A line is a list of words in
 * Base64. Each answer is a line too: "+" and a result, or "-" and an exception, in Base64.
 */
public class Judge {
    public static void main(String[] arguments) throws Exception {
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in, UTF_8));
        StringBuilder answers = new StringBuilder();
        for (String line = input.readLine(); line != null; line = input.readLine()) {
            String[] words = Arrays.stream(line.split(" ", -1))
                .map(word -> new String(Base64.getDecoder().decode(word), UTF_8))
                .toArray(String[]::new);
            try {
                answers.append("+" + encode(answer(words)) + "\n");
            } catch (Exception refusal) {
                answers.append("-" + encode(refusal.toString()) + "\n");
            }
        }
        System.out.print(answers);
        System.exit(0);
    }

    private static String encode(String text) {
        return Base64.getEncoder().encodeToString(text.getBytes(UTF_8));
    }

    private static String answer(String[] words) throws Exception {
        switch (words[0]) {
            case "map" -> {
                return SslPrincipalMapper.fromRules(words[1]).getName(words[2]);
            }
            case "store" -> store(words[1], words[2], words[3].toCharArray(), words[4], words[5]);
            case "start" -> start(words[1]);
            case "connect" -> connect(words[1], words[2], Integer.parseInt(words[3]));
            default -> throw new AssertionError(words[0]);
        }
        return "";
    }

    /** Writes a store of trusted certificates or, given a key, of one key entry with that chain. */
    private static void store(String type, String path, char[] password, String pem, String key) throws Exception {
        Certificate[] certificates = CertificateFactory.getInstance("X.509")
            .generateCertificates(new ByteArrayInputStream(pem.getBytes(UTF_8)))
            .toArray(Certificate[]::new);
        KeyStore store = KeyStore.getInstance(type);
        store.load(null, null);
        if (key.isEmpty()) {
            for (Certificate certificate : certificates) {
                store.setCertificateEntry("trusted-" + store.size(), certificate);
            }
        } else {
            PKCS8EncodedKeySpec encoded = new PKCS8EncodedKeySpec(Base64.getDecoder().decode(key));
            store.setKeyEntry("own", KeyFactory.getInstance("EC").generatePrivate(encoded), password, certificates);
        }
        try (OutputStream file = Files.newOutputStream(Path.of(path))) {
            store.store(file, password);
        }
    }

    /** Does what a broker does with its settings before it opens its ports. */
    private static void start(String file) throws Exception {
        KafkaConfig config = KafkaConfig.fromProps(Utils.loadProps(file), false);
        String keys = config.getString("sasl.oauthbearer.jwks.endpoint.url");
        System.setProperty("org.apache.kafka.sasl.oauthbearer.allowed.urls", String.valueOf(keys));
        config.listeners().foreach(listener -> {
            ChannelBuilders.serverChannelBuilder(
                new ListenerName(listener.listener()), false, listener.securityProtocol(), config,
                new CredentialCache(), null, Time.SYSTEM, new LogContext(), version -> null).close();
            return null;
        });
    }

    /** Shakes hands as a client with these settings does. */
    private static void connect(String file, String host, int port) throws Exception {
        AdminClientConfig config = new AdminClientConfig(Utils.loadProps(file));
        try (DefaultSslEngineFactory factory = new DefaultSslEngineFactory()) {
            factory.configure(config.values());
            try (SSLSocket socket = (SSLSocket) factory.sslContext().getSocketFactory().createSocket(host, port)) {
                SSLParameters parameters = socket.getSSLParameters();
                parameters.setEndpointIdentificationAlgorithm(config.getString("ssl.endpoint.identification.algorithm"));
                socket.setSSLParameters(parameters);
                socket.startHandshake();
            }
        }
    }
}
