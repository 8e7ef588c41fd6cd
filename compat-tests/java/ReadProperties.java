import java.nio.charset.StandardCharsets;
import java.util.Base64;
import java.util.Map;
import java.util.Properties;
import org.apache.kafka.common.config.AbstractConfig;
import org.apache.kafka.common.config.ConfigDef;
import org.apache.kafka.common.utils.Utils;

/**
 * Usage: ReadProperties FILE... Prints, for each config file, the base64 of the UTF-8 of what Kafka
 * takes for the value of the key "password".
 */
public class ReadProperties {
    public static void main(String[] files) throws Exception {
        ConfigDef keys = new ConfigDef().define("password", ConfigDef.Type.PASSWORD, ConfigDef.Importance.HIGH, "");
        for (String file : files) {
            Properties written = Utils.loadProps(file);
            String value = new AbstractConfig(keys, (Map<?, ?>) written, false).getPassword("password").value();
            System.out.println(Base64.getEncoder().encodeToString(value.getBytes(StandardCharsets.UTF_8)));
        }
    }
}
