//! Listeners that come and go while a broker runs.

use ferry_client::{ClientConfig, Connection};
use kafka_protocol::ResponseError::InvalidRequest;
use kafka_protocol::messages::MetadataRequest;

use crate::configs::{BROKER, alter};
use crate::support::*;

const OWN: (i8, &str) = (BROKER, "1");
const FILE: &str = "PLAINTEXT://127.0.0.1:0";

async fn connect(address: &str) -> Option<Connection> {
    Connection::connect(address, &ClientConfig::new(address).unwrap()).await.ok()
}

/// Returns once a client that comes in by this address is sent to it again.
async fn wait_until_advertised(address: &str) -> Connection {
    eventually("the listener is advertised", async || {
        let connection = connect(address).await?;
        let broker = connection.send(&MetadataRequest::default()).await.ok()?.brokers.pop()?;
        (format!("{}:{}", broker.host, broker.port) == address).then_some(connection)
    })
    .await
}

#[tokio::test]
async fn an_added_listener_is_advertised_outlives_a_restart_and_closes_its_connections() {
    let (node, port) = (TestNode::start().await, reserve_port());
    let address = port.local_addr().unwrap().to_string();
    let both = format!("{FILE},EXTRA://{address}");
    assert_eq!(alter(&node, OWN, "listeners", Some(&both), 1).await, InvalidRequest.code());
    let map = Some("PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,EXTRA:PLAINTEXT");
    assert_eq!(alter(&node, OWN, "listener.security.protocol.map", map, 1).await, 0);
    assert_eq!(alter(&node, OWN, "listeners", Some(&both), 1).await, 0);
    wait_until_advertised(&address).await;

    let node = node.restart().await;
    let connection = wait_until_advertised(&address).await;
    assert_eq!(alter(&node, OWN, "listeners", None, 1).await, 0);
    eventually("its connection is closed", async || connection.is_closed().then_some(())).await;
    eventually("its port is closed", async || connect(&address).await.is_none().then_some(()))
        .await;
    node.create_topic("t", 1, &[]).await;
}

#[tokio::test]
async fn a_change_that_would_cut_clients_off_or_cannot_work_is_refused() {
    const MAP: &str = "listener.security.protocol.map";
    let map = "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,EXTRA:PLAINTEXT,SSL:SSL";
    let node = TestNode::with(&[(MAP, map)]).await;
    for (resource, key, value) in [
        (OWN, "listeners", "EXTRA://127.0.0.1:0"),
        (OWN, "listeners", "PLAINTEXT://127.0.0.1:1"),
        (OWN, "listeners", &format!("{FILE},EXTRA://{}", node.address)),
        (OWN, "listeners", &format!("{FILE},CONTROLLER://127.0.0.1:0")),
        (OWN, "listeners", &format!("{FILE},SSL://127.0.0.1:0")),
        (OWN, MAP, "PLAINTEXT:SASL_PLAINTEXT,CONTROLLER:PLAINTEXT"),
        ((BROKER, ""), "listeners", FILE),
    ] {
        assert_eq!(
            alter(&node, resource, key, Some(value), 1).await,
            InvalidRequest.code(),
            "{value}"
        );
    }
}

#[tokio::test]
async fn a_listener_of_the_file_that_is_not_advertised_can_be_closed_and_opened_again() {
    let port = reserve_port();
    let address = port.local_addr().unwrap().to_string();
    let node = TestNode::with(&[
        ("listeners", &format!("{FILE},EXTRA://{address}")),
        ("advertised.listeners", FILE),
        (
            "listener.security.protocol.map",
            "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,EXTRA:PLAINTEXT",
        ),
    ])
    .await;
    assert_eq!(alter(&node, OWN, "listeners", Some(FILE), 1).await, 0);
    eventually("its port is closed", async || connect(&address).await.is_none().then_some(()))
        .await;
    let node = node.restart().await;
    assert!(connect(&address).await.is_none());
    assert_eq!(alter(&node, OWN, "listeners", None, 1).await, 0);
    wait_until_advertised(&address).await;
}
