import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.lang.reflect.Method;
import java.net.Socket;
import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import java.util.function.Function;
import kafka.server.KafkaConfig;
import org.apache.kafka.common.metrics.JmxReporter;
import org.apache.kafka.common.network.ChannelBuilder;
import org.apache.kafka.common.network.ChannelBuilders;
import org.apache.kafka.common.network.ListenerName;
import org.apache.kafka.common.network.Selectable;
import org.apache.kafka.common.security.JaasContext;
import org.apache.kafka.common.security.auth.SecurityProtocol;
import org.apache.kafka.common.security.authenticator.CredentialCache;
import org.apache.kafka.common.utils.Time;
import org.apache.kafka.common.utils.Utils;
import org.apache.kafka.storage.internals.log.LogConfig;

/**
 * Usage: TryConfigs [keys]. Reads the paths of config files, one a line, and does with each what a
 * node does before it opens its ports. It answers each with "+", or with "-" and the exception.
 * With "keys" it prints the names of Kafka's configs instead.
 */
public class TryConfigs {
    public static void main(String[] arguments) throws Exception {
        if (arguments.length > 0) {
            KafkaConfig.configDef().names().forEach(System.out::println);
            return;
        }
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String file = input.readLine(); file != null; file = input.readLine()) {
            try {
                start(KafkaConfig.fromProps(Utils.loadProps(file), false));
                System.out.println("+");
            } catch (Exception refusal) {
                Throwable cause = refusal;
                while (cause.getCause() != null) {
                    cause = cause.getCause();
                }
                System.out.println("-" + cause.toString().replace('\n', ' '));
            }
        }
        System.exit(0);
    }

    private static void start(KafkaConfig config) throws Exception {
        LogConfig.validateBrokerLogConfigValues(config.extractLogConfigMap(), false);
        new JmxReporter().configure(config.originals());
        try (Socket socket = new Socket()) {
            int send = config.getInt("socket.send.buffer.bytes");
            int receive = config.getInt("socket.receive.buffer.bytes");
            if (send != Selectable.USE_DEFAULT_BUFFER_SIZE) {
                socket.setSendBufferSize(send);
            }
            if (receive != Selectable.USE_DEFAULT_BUFFER_SIZE) {
                socket.setReceiveBufferSize(receive);
            }
        }
        boolean isBroker = config.getList("process.roles").contains("broker");
        Function<Short, Object> noVersions = version -> null;
        for (var listeners = config.listeners().iterator(); listeners.hasNext();) {
            var listener = listeners.next();
            ListenerName name = new ListenerName(listener.listener());
            boolean isInterBroker = isBroker && name.equals(config.interBrokerListenerName());
            build("serverChannelBuilder", name, isInterBroker, listener.securityProtocol(), config,
                new CredentialCache(), null, Time.SYSTEM, null, noVersions);
        }
        ListenerName controller = ListenerName.normalised(config.controllerListenerNames().get(0));
        logIn(config, controller, "sasl.mechanism.controller.protocol");
        if (isBroker) {
            logIn(config, config.interBrokerListenerName(), "sasl.mechanism.inter.broker.protocol");
        }
    }

    private static void logIn(KafkaConfig config, ListenerName listener, String key) throws Exception {
        SecurityProtocol protocol = config.effectiveListenerSecurityProtocolMap().get(listener);
        build("clientChannelBuilder", protocol, JaasContext.Type.SERVER, config, listener,
            config.getString(key), Time.SYSTEM, null);
    }

    /** Fills in the LogContext, whose package depends on the release. */
    private static void build(String name, Object... arguments) throws Exception {
        Method method = Arrays.stream(ChannelBuilders.class.getMethods())
            .filter(each -> each.getName().equals(name)).findFirst().orElseThrow();
        Class<?>[] types = method.getParameterTypes();
        for (int place = 0; place < types.length; place++) {
            if (types[place].getSimpleName().equals("LogContext")) {
                arguments[place] = types[place].getConstructor().newInstance();
            }
        }
        ((ChannelBuilder) method.invoke(null, arguments)).close();
    }
}
