use super::*;

fn config(lines: &str) -> Result<BrokerConfig, ConfigError> {
    let pairs = lines.lines().filter_map(|line| line.trim().split_once('='));
    BrokerConfig::from_settings(pairs.map(|(key, value)| (key.into(), value.into())))
}

#[test]
fn with_no_settings_it_is_one_node_on_localhost() {
    let config = config("").unwrap();
    assert_eq!(config.listeners[0].advertised.to_string(), "localhost:9092");
    assert_eq!((config.log_dirs, config.metadata_dir), (vec!["data".into()], "data".into()));
}

#[test]
fn a_kraft_configuration_works_and_its_idle_keys_are_listed() {
    let config = config(
        "process.roles=controller, broker
         broker.id=7
         controller.quorum.voters=7@localhost:9093
         listeners=inside://:9092,CONTROLLER://:9093,V6://[::1]:9094
         advertised.listeners=INSIDE://kafka-7:19092,CONTROLLER://localhost:9093
         listener.security.protocol.map=INSIDE:PLAINTEXT,V6:PLAINTEXT,SSL:SSL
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
        ("listeners=localhost:9092", "as NAME://host:port"),
        ("listeners=PLAINTEXT://localhost:99999", "as host:port"),
        ("listeners=SSL://:9093", "listener SSL: ssl.keystore.location"),
        ("listeners=SASL_PLAINTEXT://:9093", "do not serve GSSAPI"),
        ("listeners=SASL_PLAINTEXT://:9093\nsasl.enabled.mechanisms=PLAIN", "user_NAME"),
        ("listeners=SASL_PLAINTEXT://:9093\nsasl.enabled.mechanisms=OAUTHBEARER", "jwks"),
        ("principal.builder.class=com.example.Mine", "ssl.principal.mapping.rules"),
        ("node.id=${env:ID}", "add it to config.providers"),
        ("listeners=OUT://:9093", "add OUT:PLAINTEXT"),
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
        ("controller.quorum.bootstrap.servers=a:1,b:1", "list every controller"),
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
