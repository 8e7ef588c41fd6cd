//! Logins, rights and quotas.

mod admin;
mod delegation_tokens;
mod dynamic;
mod every_api;
mod files;
mod issuer;
mod mirror;
mod msk_iam;
#[path = "../../../fuzz/src/security.rs"]
mod parsers;
mod relay;
mod sasl;
mod synchronous;
mod tls;
mod walk;

use ferry_client::{ClientConfig, ClientError, Cluster, Connection, Properties};
use tokio::net::TcpSocket;

use crate::support::{Client, TestNode};

const AUTHORIZER: (&str, &str) =
    ("authorizer.class.name", "org.apache.kafka.metadata.authorizer.StandardAuthorizer");

/// With its address.
fn reserve_port() -> (TcpSocket, String) {
    let socket = crate::support::reserve_port();
    let address = socket.local_addr().unwrap().to_string();
    (socket, address)
}

fn properties(pairs: &[(&str, &str)]) -> Properties {
    pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
}

fn login(mechanism: &str, user: &str, password: &str) -> Properties {
    let line = format!(r#"LoginModule required username="{user}" password="{password}";"#);
    properties(&[
        ("security.protocol", "SASL_PLAINTEXT"),
        ("sasl.mechanism", mechanism),
        ("sasl.jaas.config", &line),
    ])
}

fn client_config(address: &str, mut settings: Properties) -> ClientConfig {
    settings.insert("bootstrap.servers".into(), address.into());
    ClientConfig::from_properties(&settings).unwrap()
}

async fn connect(address: &str, settings: Properties) -> Result<Client, ClientError> {
    let config = client_config(address, settings);
    let connection = Connection::connect(address, &config).await?;
    Ok(Client { address: address.into(), cluster: Cluster::new(config), connection })
}

/// Asserts that the failure is final, and one line with these words.
async fn assert_rejected(address: &str, settings: Properties, words: &[&str]) {
    let error = connect(address, settings).await.err().expect("it was let in");
    let line = error.to_string();
    assert!(!error.is_retriable() && !line.contains('\n') && !line.contains("hunter"), "{line}");
    assert!(words.iter().all(|it| line.contains(it)), "{line}");
}

/// A node with an authorizer, whose plain listener is for the test's own super user.
struct Secured {
    node: TestNode,
    /// Of the listener that is named after its protocol.
    address: String,
    _port: TcpSocket,
}

impl Secured {
    async fn start(protocol: &str, settings: &[(&str, &str)]) -> Self {
        let (_port, address) = reserve_port();
        let listeners = format!("PLAINTEXT://127.0.0.1:0,{protocol}://{address}");
        let own = [AUTHORIZER, ("listeners", &listeners), ("super.users", "User:ANONYMOUS")];
        Self { node: TestNode::with(&[&own, settings].concat()).await, address, _port }
    }

    /// As a denial names it.
    async fn principal_of(&self, client: &Client) -> String {
        let denial = client.produce("nothing", 0, crate::support::batch(&["a"])).await;
        denial.error_message.unwrap().split_once(" lacks ").unwrap().0.into()
    }
}

#[test]
fn the_parsers_survive_every_cut_and_every_damaged_byte() {
    for seed in parsers::seeds() {
        for place in 0..seed.len() {
            parsers::run(&seed[..place]);
            for byte in [0, 0x84, 0xff] {
                parsers::run(&[&seed[..place], &[byte], &seed[place + 1..]].concat());
            }
        }
    }
}
