//! Certificates, logins and limits that change while a node runs.

use ferry_client::ConfigResource;
use ferry_wire::security::{EntityName, QuotaEntity};
use ferry_wire::topic_name;
use kafka_protocol::ResponseError::{InvalidRequest, ThrottlingQuotaExceeded};
use kafka_protocol::messages::CreateTopicsRequest;
use kafka_protocol::messages::create_topics_request::CreatableTopic;

use super::tls::Authority;
use super::*;
use crate::configs::{BROKER, alter, entry};
use crate::support::{TestCluster, eventually};

const OWN: (i8, &str) = (BROKER, "1");
const USERS: &str = "listener.name.sasl_plaintext.plain.sasl.jaas.config";

#[tokio::test]
async fn a_changed_list_of_users_is_hidden_and_outlives_a_restart() {
    let line = |user: &str| format!(r#"LoginModule required user_{user}="hunter2";"#);
    let settings = [("sasl.enabled.mechanisms", "PLAIN"), (USERS, &line("ann"))];
    let Secured { node, address, _port } = Secured::start("SASL_PLAINTEXT", &settings).await;
    let lets_in = async |user| connect(&address, login("PLAIN", user, "hunter2")).await.ok();
    for (resource, value) in [((BROKER, ""), &*line("bob")), (OWN, "LoginModule required;")] {
        assert_eq!(alter(&node, resource, USERS, Some(value), 1).await, InvalidRequest.code());
    }
    assert!(lets_in("ann").await.is_some());

    assert_eq!(alter(&node, OWN, USERS, Some(&line("bob")), 1).await, 0);
    eventually("Bob is let in", async || lets_in("bob").await).await;
    let node = node.restart().await;
    assert!(lets_in("ann").await.is_none() && lets_in("bob").await.is_some());
    let described = entry(&node, OWN, USERS, 4).await;
    assert!(described.is_sensitive && described.synonyms.len() == 2);
    assert!(!format!("{described:?}").contains("hunter2"));

    assert_eq!(alter(&node, OWN, USERS, None, 1).await, 0);
    eventually("Ann is let in again", async || lets_in("ann").await).await;
}

#[tokio::test]
async fn a_listener_takes_a_new_certificate_unless_it_cannot_be_used() {
    const KEY: &str = "listener.name.ssl.ssl.keystore.key";
    let (old, new) = (Authority::new("old"), Authority::new("new"));
    let secured = Secured::start("SSL", &[("ssl.keystore.key", &old.valid("broker"))]).await;
    let renewed = new.valid("broker");
    for (key, value) in [
        (KEY, "no key"),
        ("ssl.keystore.key", &renewed),
        ("listener.name.other.ssl.keystore.key", &renewed),
    ] {
        assert_eq!(alter(&secured.node, OWN, key, Some(value), 1).await, InvalidRequest.code());
    }
    connect(&secured.address, old.client("")).await.unwrap();

    assert_eq!(alter(&secured.node, OWN, KEY, Some(&renewed), 1).await, 0);
    let trusting_new = async || connect(&secured.address, new.client("")).await.ok();
    eventually("the new certificate is shown", trusting_new).await;
    assert_rejected(&secured.address, old.client(""), &["unknown authority"]).await;
}

#[tokio::test]
async fn a_broker_that_is_no_controller_takes_limits_for_single_addresses() {
    const KEY: &str = "max.connections.per.ip.overrides";
    let cluster = TestCluster::with_roles(&["controller", "broker"], &[]).await;
    let (open, address) = (cluster.client(1).await, cluster.address(1));
    assert_eq!(alter(&open, OWN, KEY, Some("127.0.0.1"), 1).await, InvalidRequest.code());
    assert_eq!(alter(&open, OWN, KEY, Some("127.0.0.1:0"), 1).await, 0);
    let attempt = async || connect(&address, Properties::new()).await;
    eventually("the address is kept out", async || attempt().await.err()).await;
    assert_eq!(alter(&open, OWN, KEY, None, 1).await, 0);
    eventually("it is let in", async || attempt().await.ok()).await;
}

#[tokio::test]
async fn an_address_over_its_quota_of_new_connections_is_held_back_or_closed() {
    let node = TestNode::start().await;
    let ip = |name| QuotaEntity { ip: Some(name), ..QuotaEntity::default() };
    let quota = |entity, key: &str| [(entity, [(key.to_owned(), 1.0)].into())].into();
    for (entity, key) in [
        (ip(EntityName::Default), "producer_byte_rate"),
        (ip(EntityName::Named("no address".into())), "connection_creation_rate"),
        (QuotaEntity::user("ann"), "connection_creation_rate"),
    ] {
        node.cluster.set_quotas(&quota(entity, key)).await.unwrap_err();
    }
    let own = ip(EntityName::Named("127.0.0.1".into()));
    node.cluster.set_quotas(&quota(own, "connection_creation_rate")).await.unwrap();
    let attempts = (0..60).map(|_| connect(&node.address, Properties::new()));
    let admitted = futures::future::join_all(attempts).await.iter().flatten().count();
    assert!((10..60).contains(&admitted), "{admitted}");
}

#[tokio::test]
async fn a_client_over_its_quota_of_mutations_is_refused_and_told_how_long() {
    let cluster = TestCluster::with_roles(&["controller", "broker"], &[]).await;
    let limit = [("controller_mutation_rate".to_owned(), 0.001)].into();
    cluster.admin().set_quotas(&[(QuotaEntity::user("ANONYMOUS"), limit)].into()).await.unwrap();
    for (name, version, error) in
        [("a", 7, 0), ("b", 7, ThrottlingQuotaExceeded.code()), ("c", 5, 0)]
    {
        // A connection would wait as it is told.
        let client = cluster.client(1).await;
        let topic = CreatableTopic::default().with_name(topic_name(name));
        let topics = vec![topic.with_num_partitions(2).with_replication_factor(1)];
        let answer =
            client.send(&CreateTopicsRequest::default().with_topics(topics), version).await;
        assert_eq!(answer.topics[0].error_code, error, "{name}");
        assert!(answer.throttle_time_ms > 1_000_000, "{name}");
    }
}

#[tokio::test]
async fn a_refusal_does_not_show_what_a_provider_gave() {
    let folder = tempfile::tempdir().unwrap();
    let (allowed, secrets) = (folder.path().to_str().unwrap(), folder.path().join("secrets"));
    std::fs::write(&secrets, "pw=hunter2").unwrap();
    let store = folder.path().join("broker.pem");
    std::fs::write(&store, Authority::new("authority").valid("broker")).unwrap();
    for paths in ["", allowed] {
        let settings = [
            ("ssl.keystore.location", store.to_str().unwrap()),
            ("config.providers", "file"),
            (
                "config.providers.file.class",
                "org.apache.kafka.common.config.provider.FileConfigProvider",
            ),
            ("config.providers.file.param.allowed.paths", paths),
        ];
        let secured = Secured::start("SSL", &settings).await;
        let key = "listener.name.ssl.ssl.keystore.location".to_owned();
        let change = [(key, Some(format!("${{file:{}:pw}}", secrets.display())))].into();
        let changes = [(ConfigResource::Broker(ferry_wire::NodeId(1)), change)].into();
        let answers = secured.node.cluster.alter_configs(&changes).await;
        let refusal = answers.all().unwrap_err().to_string();
        assert!(refusal.contains("keystore.location") && !refusal.contains("hunter"), "{refusal}");
    }
}

#[tokio::test]
async fn the_mechanism_by_which_the_nodes_log_in_cannot_be_disabled() {
    let line = r#"LoginModule required username="node" password="a" user_node="a";"#;
    let settings = [
        ("listener.security.protocol.map", "PLAINTEXT:PLAINTEXT,CONTROLLER:SASL_PLAINTEXT"),
        ("sasl.mechanism.controller.protocol", "PLAIN"),
        ("sasl.enabled.mechanisms", "PLAIN"),
        ("sasl.jaas.config", line),
    ];
    let other = [
        ("sasl.enabled.mechanisms", "SCRAM-SHA-512"),
        ("controller.quorum.voters", "1@a:1,2@b:1"),
        ("listeners", "PLAINTEXT://a:2,CONTROLLER://a:1"),
    ];
    let at_start =
        ferry_broker::BrokerConfig::standalone("unused", [&settings[..], &other].concat());
    assert!(at_start.unwrap_err().to_string().contains("would not take PLAIN"));

    let mut cluster = TestCluster::stopped(&["broker,controller"; 2], &settings);
    cluster.start_nodes(&[0, 1]).await;
    let (node, key) = (cluster.client(1).await, "listener.name.controller.sasl.enabled.mechanisms");
    assert_eq!(alter(&node, OWN, key, Some("SCRAM-SHA-512"), 1).await, InvalidRequest.code());
    assert_eq!(alter(&node, OWN, key, Some("PLAIN,SCRAM-SHA-512"), 1).await, 0);
}

#[tokio::test]
async fn a_broker_over_its_rate_of_new_connections_lets_the_next_wait() {
    const KEY: &str = "max.connection.creation.rate";
    let node = TestNode::with(&[("quota.window.num", "2")]).await;
    assert_eq!(alter(&node, OWN, KEY, Some("5"), 1).await, 0);
    let began = std::time::Instant::now();
    for _ in 0..25 {
        connect(&node.address, Properties::new()).await.unwrap();
    }
    // Ten may come at once. A slow machine can only make the others later.
    assert!(began.elapsed().as_secs() >= 2, "{:?}", began.elapsed());
}
