use super::*;

fn config(lines: &str) -> Result<BrokerConfig, ConfigError> {
    let pairs = lines.lines().filter_map(|line| line.trim().split_once('='));
    BrokerConfig::from_settings(pairs.map(|(key, value)| (key.into(), value.into())))
}

#[test]
fn with_no_settings_it_is_one_node_on_localhost() {
    let config = config("").unwrap();
    assert_eq!(config.listeners[0].advertised.to_string(), "localhost:9092");
    assert_eq!(
        (config.storage.log_dirs, config.storage.metadata_dir),
        (vec!["data".into()], "data".into())
    );
}

#[test]
fn a_kraft_configuration_works_and_its_idle_keys_are_listed() {
    let config = config(
        "process.roles=controller, broker
         broker.id=7
         controller.quorum.voters=7@localhost:9093
         listeners=inside://:9092,CONTROLLER://:9093,V6://[::1]:9094
         advertised.listeners=INSIDE://kafka-7:19092,CONTROLLER://localhost:9093
         listener.security.protocol.map=INSIDE:PLAINTEXT,V6:PLAINTEXT,SSL:SSL,CONTROLLER:PLAINTEXT
         num.network.threads=3",
    )
    .unwrap();
    let advertised: Vec<_> = config.listeners.iter().map(|l| l.advertised.to_string()).collect();
    assert_eq!(advertised, ["kafka-7:19092", ":9093", "[::1]:9094"]);
    assert_eq!(
        (config.node_id, config.ignored_keys),
        (NodeId(7), vec!["num.network.threads".into()])
    );
}

#[test]
fn each_bad_setting_names_its_remedy() {
    for (setting, remedy) in [
        ("node.id=one", "a whole number from 0"),
        ("node.id=1\nbroker.id=2", "keep one"),
        ("listeners=localhost:9092", "as NAME://host:port"),
        ("listeners=PLAINTEXT://localhost:99999", "as host:port"),
        ("listeners=SSL://:9093", "listener SSL: ssl.keystore.location"),
        ("listeners=SASL_PLAINTEXT://:9093", "has no keytab"),
        ("listeners=SASL_PLAINTEXT://:9093\nsasl.enabled.mechanisms=PLAIN", "user_NAME"),
        ("listeners=SASL_PLAINTEXT://:9093\nsasl.enabled.mechanisms=OAUTHBEARER", "jwks"),
        ("principal.builder.class=com.example.Mine", "ssl.principal.mapping.rules"),
        ("node.id=${env:ID}", "add it to config.providers"),
        ("listeners=OUT://:9093", "or OUT:PLAINTEXT"),
        ("listeners=PLAINTEXT://0.0.0.0:9092", "advertised.listeners"),
        ("listeners=CONTROLLER://:9093", "add PLAINTEXT://:9092"),
        ("process.roles=both", "broker, controller or broker,controller"),
        ("process.roles=broker", "list every controller"),
        ("process.roles=controller", "add CONTROLLER://:9093"),
        ("process.roles=controller\nlisteners=CONTROLLER://:1,PLAINTEXT://:2", "is no broker"),
        ("process.roles=broker\ncontroller.quorum.voters=1@a:1", "change node.id"),
        ("controller.quorum.voters=1@a:1,2@b:1", "add CONTROLLER://:9093"),
        ("controller.quorum.voters=2@a:1,3@b:1", "add node 1"),
        ("controller.quorum.voters=1@a:1,1@b:1", "twice"),
        ("controller.quorum.voters=a:1", "as id@host:port"),
        ("controller.quorum.bootstrap.servers=127.0.0.1:1,127.0.0.1:2", "add CONTROLLER://:9093"),
        ("authorizer.class.name=com.example.Mine", "StandardAuthorizer"),
        ("zookeeper.connect=localhost:2181", "through a mirror"),
        ("log.dirs= ", "name a folder"),
        ("group.max.session.timeout.ms=10", "at most group.max.session.timeout.ms"),
        ("group.consumer.session.timeout.ms=5000", "below group.consumer.session.timeout.ms"),
        ("group.consumer.assignors=,", "uniform, range or both"),
    ] {
        let error = config(setting).unwrap_err().to_string();
        assert!(error.contains(remedy), "{setting}: {error}");
    }
}

#[test]
fn variables_map_to_keys_as_in_kafkas_images() {
    let key = sources::key_of_variable;
    assert_eq!(key("KAFKA_LOG_DIRS").as_deref(), Some("log.dirs"));
    assert_eq!(key("KAFKA_A__B___C").as_deref(), Some("a_b-c"));
    assert_eq!((key("KAFKA_HEAP_OPTS"), key("PATH")), (None, None));
}

fn with_variables(variables: &[(&str, &str)]) -> Result<BrokerConfig, ConfigError> {
    let environment = variables.iter().map(|(name, value)| (name.into(), value.into()));
    BrokerConfig::from_sources(Default::default(), environment, &[])
}

const MAP: ConfigKey<Option<String>> = keys::LISTENER_SECURITY_PROTOCOL_MAP;
const PLAIN: &str = "sasl.enabled.mechanisms=PLAIN\nsasl.jaas.config=Plain required user_a=hunter;";

#[test]
fn a_listener_is_never_open_for_want_of_a_protocol() {
    let both = "listeners=SASL_PLAINTEXT://:1,CONTROLLER://:2";
    let broker =
        "process.roles=broker\ncontroller.quorum.voters=2@a:1\nlisteners=SASL_PLAINTEXT://:1";
    for (lines, words) in [
        (both.into(), "listener CONTROLLER has no protocol"),
        (format!("{both}\n{MAP}=SASL_PLAINTEXT:SASL_PLAINTEXT"), "CONTROLLER has no protocol"),
        (format!("{broker}\nsasl.mechanism.inter.broker.protocol=PLAIN"), "has no protocol"),
        (format!("{MAP}=PLAINTEX:SASL_PLAINTEXT"), "PLAINTEXT has no protocol"),
        (format!("{MAP}=PLAINTEXT:PLAINTEXT,plaintext:SASL_PLAINTEXT"), "two protocols"),
        (format!("{MAP}=PLAINTEXT:PLAINTEXT,A=SSL"), "as NAME:PLAINTEXT"),
    ] {
        let lines =
            format!("{PLAIN}\n{lines}").replace("required ", "required username=a password=b ");
        let error = config(&lines).unwrap_err().to_string();
        assert!(error.contains(words), "{lines}: {error}");
    }
}

#[test]
fn no_key_that_asks_for_protection_is_ignored() {
    for (line, words) in [
        ("ssl.client.auht=required", "write ssl.client.auth"),
        ("SSL_CLIENT_AUTH.=required", "write ssl.client.auth"),
        ("authorizer.classname=a", "write authorizer.class.name"),
        ("autorizer.class.name=a", "write authorizer.class.name"),
        ("listener=SASL_SSL://:1", "write listeners"),
        ("listner.name.a.ssl.client.auth=required", "after listener.name.NAME"),
        ("listener.name.plaintext.ssl.client.auht=required", "write ssl.client.auth"),
        ("listener.name.typo.ssl.client.auth=required", "one of plaintext"),
        ("listener.name.PLAINTEXT.ssl.client.auth=required", "in lower case"),
        ("listener.name.plaintext.plain.ssl.client.auth=required", "only before a sasl key"),
        ("listener.name.plaintext.scram.sasl.jaas.config=hunter", "fits no listener"),
        ("listener.name.plaintext.authorizer.class.name=a", "write authorizer.class.name"),
        ("listener.name.plaintext.ssl.client.auth=required", "that listener is PLAINTEXT"),
        ("ssl.client.auth=required", "no listener is SSL"),
        ("sasl.enabled.mechanisms=PLAIN", "no listener is SASL_SSL"),
        ("security.protocol=SASL_SSL", "a client's key"),
        ("security.inter.broker.protocol=SSL\ninter.broker.listener.name=PLAINTEXT", "keep one"),
        ("super.users=User:admin", "set authorizer.class.name"),
        ("allow.everyone.if.no.acl.found=false", "set authorizer.class.name"),
        ("create.topic.policy.class.name=a.B", "no Java classes"),
        ("max.connections.per.ip.overrides=no such host:1", "give its address"),
        ("delete.topics.enable=false", "write delete.topic.enable"),
        ("require.authentication=true", "use Kafka's key"),
        ("user_admin=\"hunter\"", "use Kafka's key"),
        ("controller.quorum.voter=1@a:1,2@b:1", "write controller.quorum.voters"),
        ("quorum.voters=1@a:1,2@b:1", "list every controller"),
        ("controller.quorum.auto.join.enable=true", "add-controller"),
    ] {
        let error = config(line).expect_err(line).to_string();
        let key = line.split('=').next().unwrap();
        assert!(error.starts_with(key) && error.contains(words), "{line}: {error}");
        assert!(!error.contains("hunter"), "{error}");
    }
    let sasl_only = format!("{PLAIN}\nlisteners=SASL_SSL://:1\nssl.client.auth=required");
    let error = config(&sasl_only).unwrap_err().to_string();
    assert!(error.contains("set listener.name.sasl_ssl.ssl.client.auth"), "{error}");
}

#[test]
fn a_clients_protocol_may_stand_in_the_file_if_every_listener_for_clients_has_it() {
    let secured =
        format!("{PLAIN}\nsecurity.protocol=SASL_PLAINTEXT\nlisteners=SASL_PLAINTEXT://:1");
    assert_eq!(config(&secured).unwrap().ignored_keys, ["security.protocol"]);
    let error = config(&format!("{secured},PLAINTEXT://:2")).unwrap_err().to_string();
    assert!(error.contains("a client's key"), "{error}");
}

#[test]
fn harmless_keys_are_only_warned_of() {
    let lines = "zookeeper.connection.timeout.ms=18000
        zookeeper.set.acl=true
        zookeeper.ssl.client.enable=true
        password.encoder.secret=a
        inter.broker.protocol.version=2.8
        control.plane.listener.name=A
        advertised.host.name=a
        advertised.listener=PLAINTEXT://a:1
        ssl.protocol=TLSv1.3
        sasl.kerberos.kinit.cmd=kinit
        controller.quorum.append.linger.ms=25
        listener.name.ssl.num.network.threads=1
        replica.selector.class=com.example.Selector
        confluent.metrics.reporter.security.protocol=SSL
        MIIEvHunter=";
    let ignored = config(lines).unwrap().ignored_keys;
    assert!(ignored.len() == 15 && !ignored.concat().contains("Hunter"), "{ignored:?}");
}

#[test]
fn bitnamis_variables_are_obeyed_or_refused() {
    let config = with_variables(&[
        ("KAFKA_CFG_LISTENERS", "SASL_PLAINTEXT://:9092"),
        ("KAFKA_CFG_SASL_ENABLED_MECHANISMS", "SCRAM-SHA-256"),
        ("KAFKA_OPTS", "-Djava.security.egd=file:/dev/urandom"),
        ("KAFKA_JMX_OPTS", "-Dcom.sun.management.jmxremote.ssl=true -Djavax.net.ssl.keyStore=a"),
        ("JAVA_TOOL_OPTIONS", "-Djavax.net.ssl.trustStore=a"),
        ("KAFKA_LOG4J_LOGGERS", "kafka.authorizer.logger=INFO"),
        ("KAFKA_SERVICE_PORT_TCP_SASL", "9092"),
        ("KAFKA_TLS_PORT", "tcp://127.0.0.1:9093"),
    ]);
    assert_eq!(config.unwrap().security.in_force().gates["SASL_PLAINTEXT"].mechanisms.len(), 1);

    for (name, value, words) in [
        ("KAFKA_CLIENT_USERS", "ann", "user_NAME"),
        ("KAFKA_CLIENT_PASSWORDS_FILE", "a", "use Kafka's key"),
        ("KAFKA_INTER_BROKER_PASSWORD", "hunter", "sasl.jaas.config"),
        ("KAFKA_TLS_CLIENT_AUTH", "required", "use ssl.client.auth"),
        ("KAFKA_TLS_CLIENT_CLIENT_AUTH", "required", "use Kafka's key"),
        ("KAFKA_SSL_KEYSTORE_FILENAME", "a", "no listener is SSL"),
        ("KAFKA_SSL_KEY_CREDENTIALS", "hunter", "put it into /etc/kafka/secrets"),
        ("KAFKA_CFG_SSL_CLIENT_AUHT", "required", "write ssl.client.auth"),
        ("KAFKA_CFG_SASL_ENABLED_MECHANISMS", "PLAIN", "no listener is SASL_SSL"),
        ("KAFKA_CFG_LOG_DIRS", "elsewhere", "keep one"),
        ("KAFKA_INITIAL_CONTROLLERS", "1@a:1:b", "--initial-controllers"),
        ("KAFKA_OPTS", "-Xmx1g -Djava.security.auth.login.config=a", "cannot read a"),
        ("JAVA_TOOL_OPTIONS", "-Djava.security.auth.login.config=a", "cannot read a"),
        ("ALLOW_PLAINTEXT_LISTENER", "no", "secure it"),
    ] {
        let error = with_variables(&[("KAFKA_LOG_DIRS", "data"), (name, value)]);
        let error = error.expect_err(name).to_string();
        assert!(error.starts_with(name) && error.contains(words), "{error}");
        assert!(!error.contains("hunter"), "{error}");
    }
}

#[test]
fn an_empty_variable_erases_no_protection_and_a_default_may_be_spelt_out() {
    let file = [("authorizer.class.name".into(), super::security::STANDARD_AUTHORIZER.into())];
    let empty = [("KAFKA_AUTHORIZER_CLASS_NAME".into(), "".into())];
    let error = BrokerConfig::from_sources(file.into(), empty.clone(), &[]).unwrap_err();
    assert!(error.to_string().contains("would erase the file's authorizer.class.name"), "{error}");
    assert!(BrokerConfig::from_sources([].into(), empty, &[]).is_ok());
    assert!(config("sasl.enabled.mechanisms=GSSAPI").is_ok());
}

#[test]
fn a_controller_that_is_pointed_at_another_node_founds_no_cluster() {
    let stock = "advertised.listeners=PLAINTEXT://localhost:9092,CONTROLLER://localhost:9093";
    for (bind, more, server, is_alone) in [
        (":9093", stock, "localhost:9093", true),
        ("127.0.0.1:9093", "", "localhost:9093", true),
        (":9093", "advertised.listeners=CONTROLLER://192.0.2.1:1", "192.0.2.1:1", true),
        (":9095", "", "localhost:9093", false),
        (":9095", stock, "localhost:9093", false),
        ("127.0.0.2:9093", "", "127.0.0.1:9093", false),
        (":9093", stock, "192.0.2.1:9093", false),
        (":9093", "", "localhost:9093,localhost:9095", false),
    ] {
        let lines = format!(
            "listeners=PLAINTEXT://:9092,CONTROLLER://{bind}\n{more}\ncontroller.quorum.bootstrap.servers={server}"
        );
        assert_eq!(config(&lines).unwrap().quorum.is_alone, is_alone, "{lines}");
    }
    let lines = "listeners=PLAINTEXT://:9092,CONTROLLER://:9095
        controller.quorum.voters=1@localhost:9095
        controller.quorum.bootstrap.servers=localhost:9093";
    assert!(config(lines).unwrap_err().to_string().contains("a second cluster"));
}

#[test]
fn cluster_id_names_the_cluster_unless_the_file_names_another() {
    let id = |config: BrokerConfig| config.storage.cluster_id;
    assert_eq!(id(with_variables(&[("CLUSTER_ID", "ours")]).unwrap()).as_deref(), Some("ours"));
    assert_eq!(id(with_variables(&[("CLUSTER_ID", "")]).unwrap()), None);
    assert!(with_variables(&[("CLUSTER_ID", "a"), ("KAFKA_CLUSTER_ID", "b")]).is_err());
    let (file, variable) =
        ([("cluster.id".into(), "a".into())], [("CLUSTER_ID".into(), "b".into())]);
    assert!(BrokerConfig::from_sources(file.into(), variable, &[]).is_err());
}

#[test]
fn a_jaas_file_serves_the_listeners_that_have_no_entry_of_their_own() {
    let folder = tempfile::tempdir().unwrap();
    let (path, plain) =
        (folder.path().join("jaas.conf"), ferry_security::Mechanism::Plain.login_module());
    std::fs::write(&path, format!("KafkaServer {{ {plain} required user_ann=\"${{secret}}\"; }};"))
        .unwrap();
    let options =
        format!("-Xmx1g -Djava.security.auth.login.config={} -Dsecret=hunter", path.display());
    let variables = [
        ("KAFKA_OPTS", &*options),
        ("KAFKA_LISTENERS", "A://:1,B://:2"),
        ("KAFKA_LISTENER_SECURITY_PROTOCOL_MAP", "A:SASL_PLAINTEXT,B:SASL_PLAINTEXT"),
        ("KAFKA_SASL_ENABLED_MECHANISMS", "PLAIN"),
        ("KAFKA_LISTENER_NAME_B_PLAIN_SASL_JAAS_CONFIG", "Plain required user_bob=b;"),
    ];
    let merged = with_variables(&variables).unwrap().origin.merged;
    assert!(merged["listener.name.a.plain.sasl.jaas.config"].contains(r#""user_ann"="hunter""#));
    assert!(!merged["listener.name.b.plain.sasl.jaas.config"].contains("ann"));
    assert!(with_variables(&variables[..1]).unwrap_err().to_string().contains("protects nothing"));
    let controller = [
        variables[0],
        ("KAFKA_PROCESS_ROLES", "controller"),
        ("KAFKA_LISTENERS", "CONTROLLER://:9093"),
    ];
    assert!(!with_variables(&controller).unwrap().roles.broker);
}
