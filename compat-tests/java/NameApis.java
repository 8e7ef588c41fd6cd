import org.apache.kafka.common.protocol.ApiKeys;

/** Prints the key and the name of each API. */
public class NameApis {
    public static void main(String[] arguments) {
        for (ApiKeys api : ApiKeys.values()) {
            System.out.println(api.id + " " + api.name);
        }
    }
}
