//! What `handover` asks of a config. The tests against real Kafka do the rest.

use ferry_broker::{Broker, BrokerConfig};

#[tokio::test]
async fn a_node_that_was_alone_needs_kafkas_keys_and_a_controller_listener() {
    let data = tempfile::tempdir().unwrap();
    let config = |settings: &[(&str, &str)]| {
        BrokerConfig::standalone(&data, settings.iter().copied()).unwrap()
    };
    Broker::start(config(&[])).await.unwrap().shutdown().await.unwrap();
    let refusal = |settings: &[(&str, &str)]| {
        ferry_broker::handover(&config(settings)).err().map(|error| error.to_string())
    };

    assert!(refusal(&[]).unwrap().contains("add node.id"));
    let mut settings = vec![
        ("node.id", "1"),
        ("process.roles", "broker,controller"),
        ("controller.quorum.voters", "1@127.0.0.1:9093"),
        ("controller.listener.names", "CONTROLLER"),
        ("offsets.topic.replication.factor", "1"),
        ("transaction.state.log.replication.factor", "1"),
        ("transaction.state.log.min.isr", "1"),
    ];
    assert!(refusal(&settings).unwrap().contains("add CONTROLLER://HOST:PORT to listeners"));
    settings.push(("listeners", "PLAINTEXT://127.0.0.1:9092,CONTROLLER://127.0.0.1:9093"));
    assert_eq!(refusal(&settings), None);
}
