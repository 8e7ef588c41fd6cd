//! What dynamic configs make of a node's rules for connections.

use ferry_metadata::config::{Layers, Overrides, is_dynamic_listener_key, keys};
use ferry_security::Settings;

use super::security::take_keys;
use super::{BrokerConfig, ConfigError, ConnectionRules, Listener, in_force, listeners, may_show};

pub(crate) fn bears_on_rules(key: &str) -> bool {
    let others = [
        keys::LISTENERS.name(),
        keys::LISTENER_SECURITY_PROTOCOL_MAP.name(),
        keys::MAX_CONNECTIONS_PER_IP_OVERRIDES.name(),
        keys::SASL_MECHANISM_INTER_BROKER_PROTOCOL.name(),
    ];
    is_dynamic_listener_key(key) || others.contains(&key)
}

/// The dynamic configs that bear on the rules, from those of all brokers and the node's own.
pub(crate) fn rule_overrides(shared: &Overrides, own: &Overrides) -> Overrides {
    let bearing = shared.iter().chain(own).filter(|(key, _)| bears_on_rules(key));
    bearing.map(|(key, value)| (key.clone(), value.clone())).collect()
}

impl BrokerConfig {
    /// Reads the files that the rules name, and so blocks the thread.
    pub(crate) fn rules_with(&self, overrides: &Overrides) -> Result<ConnectionRules, ConfigError> {
        self.with_overrides(overrides, |layers, _, secure_keys| {
            self.rules(layers, secure_keys, self.added_and_kept(layers)?)
        })
    }

    /// Also refuses whatever a start would refuse in the file. It blocks the thread.
    pub(crate) fn check_overrides(
        &self,
        overrides: &Overrides,
    ) -> Result<ConnectionRules, ConfigError> {
        self.with_overrides(overrides, |layers, file, secure_keys| {
            let listeners = self.added_and_kept(layers)?;
            let all = [&self.listeners[..], &listeners].concat();
            in_force::check(layers, secure_keys, file, (self.roles, &all))?;
            self.rules(layers, secure_keys, listeners)
        })
    }

    fn added_and_kept(&self, layers: &Layers<'_>) -> Result<Vec<Listener>, ConfigError> {
        let (roles, alone) = (self.roles, self.quorum.is_alone);
        listeners::parse_changed(&self.settings(), layers, roles, alone)
    }

    fn rules(
        &self,
        layers: &Layers<'_>,
        keys: &Settings,
        mut listeners: Vec<Listener>,
    ) -> Result<ConnectionRules, ConfigError> {
        let between_nodes = (&*self.inter_broker_listener, &*self.quorum.listener);
        let mut rules =
            ConnectionRules::new(layers, keys, &listeners, between_nodes, self.quorum.is_alone)?;
        listeners.retain(|listener| self.listeners.iter().all(|it| it.name != listener.name));
        rules.added = listeners;
        Ok(rules)
    }

    /// Gives `work` the file's keys and the secure ones, with the overrides on top.
    fn with_overrides<T>(
        &self,
        overrides: &Overrides,
        work: impl FnOnce(&Layers<'_>, &Overrides, &Settings) -> Result<T, ConfigError>,
    ) -> Result<T, ConfigError> {
        let mut resolved = overrides.clone();
        // The right to change configs is no right to the node's files and variables.
        self.security.providers.clone().for_others().resolve(&mut resolved).map_err(ConfigError)?;
        // A message may quote a value, unless it is of a key that holds secrets.
        let is_provided = |key: &&String| resolved[*key] != overrides[*key].trim_ascii();
        let quotable = overrides.keys().filter(is_provided).find(|key| may_show(key, "")).cloned();
        let (mut file, mut secure_keys) = (self.file.clone(), (*self.security.keys).clone());
        secure_keys.extend(take_keys(&mut resolved));
        file.extend(resolved);
        work(&Layers::of_file(&file), &file, &secure_keys).map_err(|error| match quotable {
            Some(key) => ConfigError(format!(
                "the settings cannot be used, and the cause could show what a provider gives for \
                 {key}; write that value out to see it"
            )),
            None => error,
        })
    }
}
