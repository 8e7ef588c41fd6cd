//! The loopback relay through which librdkafka reads a secured cluster.

use std::collections::BTreeMap;

use ferry_client::{Cluster, Properties};
use ferry_wire::security::{Acl, Operation, ResourceType};
use kafka_protocol::messages::{MetadataRequest, ProduceRequest};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use super::{Secured, assert_rejected, client_config, connect, login};
use crate::support::{PATIENCE, eventually};

struct Relay {
    address: String,
    user: String,
    password: String,
    cluster: Cluster,
}

impl Relay {
    fn to(secured: &Secured, settings: Properties) -> Self {
        let cluster = Cluster::new(client_config(&secured.address, settings));
        let given = BTreeMap::from_iter(cluster.librdkafka_settings().unwrap());
        let [address, user, password] =
            ["bootstrap.servers", "sasl.username", "sasl.password"].map(|key| given[key].clone());
        Self { address, user, password, cluster }
    }

    fn login(&self) -> Properties {
        login("PLAIN", &self.user, &self.password)
    }
}

/// Ann may do anything with the topic `t`, which holds one record.
async fn start() -> Secured {
    let users = r#"LoginModule required user_ann="hunter2";"#;
    let settings = [
        ("sasl.enabled.mechanisms", "PLAIN"),
        ("listener.name.sasl_plaintext.plain.sasl.jaas.config", users),
    ];
    let secured = Secured::start("SASL_PLAINTEXT", &settings).await;
    secured.node.create_topic("t", 1, &[]).await;
    secured.node.write("t", 0, &["a"]).await;
    let acl = Acl::allow("User:ann", Operation::All, ResourceType::Topic, "t");
    secured.node.cluster.create_acls(&[acl]).await.unwrap();
    secured
}

#[tokio::test]
async fn it_carries_reads_and_nothing_else_while_its_cluster_lives() {
    let secured = start().await;
    let relay = Relay::to(&secured, login("PLAIN", "ann", "hunter2"));
    let reader = connect(&relay.address, relay.login()).await.unwrap();
    assert_eq!(reader.read("t", 0, 0).await, ["a"]);
    let brokers = reader.connection.send(&MetadataRequest::default()).await.unwrap().brokers;
    assert_eq!(format!("{}:{}", brokers[0].host, brokers[0].port), relay.address);
    assert!(reader.connection.send(&ProduceRequest::default().with_acks(1)).await.is_err());

    let reader = connect(&relay.address, relay.login()).await.unwrap();
    drop(relay.cluster);
    eventually("the relay hangs up", async || reader.connection.is_closed().then_some(())).await;
}

#[tokio::test]
async fn it_serves_nobody_without_its_own_password() {
    let secured = start().await;
    let mut settings = login("PLAIN", "ann", "hunter2");
    settings.insert("socket.connection.setup.timeout.ms".into(), "2000".into());
    let relay = Relay::to(&secured, settings.clone());
    let other = Relay::to(&secured, settings);
    assert!(relay.address.starts_with("127.0.0.1:"));
    for wrong in [other.login(), login("PLAIN", "ann", "hunter2")] {
        assert!(connect(&relay.address, wrong).await.is_err());
    }
    let anonymous = connect(&relay.address, Properties::new()).await.unwrap();
    assert!(anonymous.connection.send(&MetadataRequest::default()).await.is_err());

    let mut silent = TcpStream::connect(&relay.address).await.unwrap();
    let read = tokio::time::timeout(PATIENCE, silent.read(&mut [0])).await;
    assert_eq!(read.unwrap().unwrap(), 0, "a connection that never logs in is closed");
}

#[tokio::test]
async fn it_tells_why_the_broker_cannot_be_reached() {
    let secured = start().await;
    let relay = Relay::to(&secured, login("PLAIN", "ann", "hunter3"));
    assert_rejected(&relay.address, relay.login(), &[&secured.address, "password"]).await;
}
