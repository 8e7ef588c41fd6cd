//! Carries librdkafka's reads to a cluster, with TLS or a login if that needs one.
//!
//! librdkafka is built without OpenSSL, so it has no TLS, and of SASL only PLAIN. The relay listens
//! on one loopback port for each broker, and sends what arrives there over a [`Connection`] of this
//! client. It puts its own ports in place of the brokers' addresses. The reply to a fetch may
//! lose batches at its end, to bound librdkafka's memory. The others pass byte for byte, so
//! librdkafka still parses and checks the records by itself.
//!
//! Every user of the machine can connect to a loopback port. The relay therefore asks for a random
//! password that never leaves this process, and it carries no request that changes a topic or a
//! group's offsets.
//!
//! [`Connection`]: crate::Connection

mod listeners;
mod portion;
mod requests;

use std::error::Error;
use std::fmt;
use std::sync::Arc;

use ferry_wire::random_uuid;
use tokio::sync::watch;

use self::listeners::Listeners;
pub(crate) use self::listeners::USER;
use crate::{ClientConfig, ConfigError};

type Failure = Box<dyn Error + Send + Sync>;

/// Dropping it closes its ports and its connections.
pub(crate) struct Relay {
    listeners: Arc<Listeners>,
    _open: watch::Sender<()>,
}

impl Relay {
    pub fn new(mut config: ClientConfig) -> Self {
        // librdkafka sets the limit, since a batch of any size must be readable.
        config.max_reply_bytes = i32::MAX as usize;
        let (open, closed) = watch::channel(());
        let password = random_uuid().simple().to_string();
        Self { listeners: Arc::new(Listeners::new(config, password, closed)), _open: open }
    }

    pub fn password(&self) -> &str {
        self.listeners.password()
    }

    /// The loopback address that stands for `broker`.
    pub fn address_for(&self, broker: &str) -> Result<String, ConfigError> {
        let address = self.listeners.address_for(broker).map_err(|error| ConfigError {
            key: "bootstrap.servers".into(),
            problem: format!("it needs a loopback port for librdkafka ({error}); allow one"),
        })?;
        Ok(address.to_string())
    }
}

impl fmt::Debug for Relay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Relay").finish_non_exhaustive()
    }
}
