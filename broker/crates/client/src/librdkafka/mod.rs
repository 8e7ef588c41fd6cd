//! Lets librdkafka reach a cluster with this client's settings.

mod relay;

use ferry_security::Mechanism;
pub(crate) use relay::Relay;

use crate::{Cluster, ConfigError};

impl Cluster {
    /// The settings by which librdkafka connects and logs in as this client does. They hold
    /// secrets, and work while a clone of this cluster lives. Needs a tokio runtime.
    pub fn librdkafka_settings(&self) -> Result<Vec<(&'static str, String)>, ConfigError> {
        let (config, security) = (self.config(), &self.config().security);
        let (mut servers, mut protocol) =
            (config.bootstrap_servers.clone(), security.protocol.to_string());
        let (mut settings, mut tls) =
            (vec![("client.id", config.client_id.clone())], security.tls.as_ref());
        let mut login = security.credentials.as_ref().and_then(|credentials| {
            credentials
                .user_and_password()
                .map(|(user, password)| (credentials.mechanism, user, password))
        });
        // What librdkafka cannot do itself, the relay does for it.
        if security.credentials.is_some() && login.is_none()
            || tls.is_some_and(|it| it.is_narrowed())
        {
            let relay = self.relay();
            servers =
                servers.iter().map(|server| relay.door_to(server)).collect::<Result<_, _>>()?;
            (protocol, tls) = ("SASL_PLAINTEXT".into(), None);
            login = Some((Mechanism::Plain, relay::USER, relay.password()));
        }
        if let Some((mechanism, user, password)) = login {
            settings.push(("sasl.mechanism", mechanism.name().into()));
            settings.extend([("sasl.username", user.into()), ("sasl.password", password.into())]);
        }
        settings
            .extend([("bootstrap.servers", servers.join(",")), ("security.protocol", protocol)]);
        settings
            .extend(tls.map(|tls| tls.librdkafka_settings()).transpose()?.into_iter().flatten());
        Ok(settings)
    }
}
