//! Lets a librdkafka consumer read a cluster with this client's settings.

use super::Cluster;
use crate::ConfigError;
use crate::relay::{self, Relay};

impl Cluster {
    /// The settings by which a librdkafka consumer reads this cluster. It goes through a relay
    /// that this call starts.
    ///
    /// The settings hold the relay's password, and work while a clone of this cluster lives. The
    /// call needs a tokio runtime.
    pub fn librdkafka_settings(&self) -> Result<Vec<(&'static str, String)>, ConfigError> {
        let config = self.config();
        let client_id = ("client.id", config.client_id.clone());
        let relay = self.relay.get_or_init(|| Relay::new(config.clone()));
        let servers = config.bootstrap_servers.iter().map(|server| relay.address_for(server));
        let servers: Vec<_> = servers.collect::<Result<_, _>>()?;
        Ok(vec![
            client_id,
            ("bootstrap.servers", servers.join(",")),
            ("security.protocol", "SASL_PLAINTEXT".into()),
            ("sasl.mechanism", "PLAIN".into()),
            ("sasl.username", relay::USER.into()),
            ("sasl.password", relay.password().into()),
        ])
    }
}
