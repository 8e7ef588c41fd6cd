//! An embedded cluster, with a client that may do anything to it.

mod apply;
mod read;

use ferry_broker::{Broker, BrokerConfig};
use ferry_client::{ClientConfig, ClientError, Properties};
use tempfile::TempDir;
use tokio::runtime::{Builder, Runtime};

use crate::change::Change;
use crate::contents::Contents;

/// Each cluster knows `migrate` by another name, or copied ACLs would add to its rights.
pub const SOURCE_USER: &str = "reader";
pub const DESTINATION_USER: &str = "mover";
const PASSWORD: &str = "open-sesame";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Security {
    /// No logins, and no authorizer.
    None,
    /// Everyone may use what has no ACL, and `migrate` is a super user.
    OpenByDefault,
    /// Nobody may do more than the ACLs say, and `migrate` has only what the manual lists.
    LeastRights,
}

impl Security {
    pub fn login(self, user: &str) -> Properties {
        if self == Self::None {
            return Properties::new();
        }
        let line = format!(r#"PlainLoginModule required username="{user}" password="{PASSWORD}";"#);
        let login = [
            ("security.protocol", "SASL_PLAINTEXT"),
            ("sasl.mechanism", "PLAIN"),
            ("sasl.jaas.config", &line),
        ];
        login.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
    }

    fn broker_settings(self) -> Vec<(&'static str, String)> {
        if self == Self::None {
            return Vec::new();
        }
        let users = ["admin", SOURCE_USER, DESTINATION_USER];
        let passwords = users.map(|user| format!(r#"user_{user}="{PASSWORD}""#)).join(" ");
        let is_open = self == Self::OpenByDefault;
        let super_users = users.map(|user| format!("User:{user}"));
        let authorizer = "org.apache.kafka.metadata.authorizer.StandardAuthorizer";
        vec![
            ("listener.security.protocol.map", "PLAINTEXT:SASL_PLAINTEXT".into()),
            ("sasl.enabled.mechanisms", "PLAIN".into()),
            ("sasl.mechanism.inter.broker.protocol", "PLAIN".into()),
            (
                "sasl.jaas.config",
                format!(r#"Plain required username="admin" password="{PASSWORD}" {passwords};"#),
            ),
            ("authorizer.class.name", authorizer.into()),
            ("allow.everyone.if.no.acl.found", is_open.to_string()),
            ("super.users", if is_open { super_users.join(";") } else { super_users[0].clone() }),
        ]
    }
}

pub struct Cluster {
    pub address: String,
    has_authorizer: bool,
    client: ferry_client::Cluster,
    broker: Option<Broker>,
    runtime: Runtime,
    _data: TempDir,
}

impl Cluster {
    pub fn start(security: Security, more: &[(&'static str, &str)]) -> Self {
        let usual = [
            ("auto.create.topics.enable", "false"),
            ("group.initial.rebalance.delay.ms", "0"),
            ("offsets.topic.num.partitions", "2"),
            ("mirror.state.topic.num.partitions", "2"),
        ];
        let settings = usual.iter().chain(more).map(|(key, value)| (*key, value.to_string()));
        let data = TempDir::new().unwrap();
        let config = BrokerConfig::standalone(&data, settings.chain(security.broker_settings()));
        let runtime = Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
        let broker = runtime.block_on(Broker::start(config.unwrap())).unwrap();
        let address = broker.bootstrap_servers().to_owned();
        let mut login = security.login("admin");
        login.insert("bootstrap.servers".into(), address.clone());
        Self {
            address,
            has_authorizer: security != Security::None,
            client: ferry_client::Cluster::new(ClientConfig::from_properties(&login).unwrap()),
            broker: Some(broker),
            runtime,
            _data: data,
        }
    }

    /// Returns once the change shows.
    pub fn apply(&self, change: &Change) -> Result<(), ClientError> {
        self.runtime.block_on(apply::apply(&self.client, change.clone()))
    }

    pub fn read(&self) -> Contents {
        self.runtime.block_on(read::read(&self.client, self.has_authorizer)).unwrap()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if let Some(broker) = self.broker.take().filter(|_| !std::thread::panicking()) {
            self.runtime.block_on(broker.shutdown()).unwrap();
        }
    }
}
