//! What dynamic configs make of a node's rules for connections.

use ferry_metadata::config::{Layers, Overrides, is_dynamic_listener_key, keys};
use ferry_security::Settings;

use super::security::take_keys;
use super::{BrokerConfig, ConfigError, ConnectionRules, in_force};

/// The dynamic configs that bear on the rules, from those of all brokers and the node's own.
pub(crate) fn rule_overrides(shared: &Overrides, own: &Overrides) -> Overrides {
    let others = [
        keys::MAX_CONNECTIONS_PER_IP_OVERRIDES.name(),
        keys::SASL_MECHANISM_INTER_BROKER_PROTOCOL.name(),
    ];
    let all = shared.iter().chain(own);
    let bearing = all.filter(|(key, _)| is_dynamic_listener_key(key) || others.contains(&&***key));
    bearing.map(|(key, value)| (key.clone(), value.clone())).collect()
}

impl BrokerConfig {
    /// Reads the files that the rules name, and so blocks the thread.
    pub(crate) fn rules_with(&self, overrides: &Overrides) -> Result<ConnectionRules, ConfigError> {
        let (file, secure_keys) = self.overridden(overrides)?;
        let between_nodes = (&*self.inter_broker_listener, &*self.quorum.listener);
        let (layers, alone) = (Layers::of_file(&file), self.quorum.is_alone);
        ConnectionRules::new(&layers, &secure_keys, &self.listeners, between_nodes, alone)
    }

    /// Refuses whatever a start would refuse in the file. It blocks the thread.
    pub(crate) fn check_overrides(&self, overrides: &Overrides) -> Result<(), ConfigError> {
        let (file, secure_keys) = self.overridden(overrides)?;
        let listeners = (self.roles, &self.listeners[..]);
        in_force::check(&Layers::of_file(&file), &secure_keys, &file, listeners)?;
        self.rules_with(overrides).map(drop)
    }

    fn overridden(&self, overrides: &Overrides) -> Result<(Overrides, Settings), ConfigError> {
        let mut overrides = overrides.clone();
        self.security.providers.resolve(&mut overrides).map_err(ConfigError)?;
        let (mut file, mut secure_keys) = (self.file.clone(), (*self.security.keys).clone());
        secure_keys.extend(take_keys(&mut overrides));
        file.extend(overrides);
        Ok((file, secure_keys))
    }
}
