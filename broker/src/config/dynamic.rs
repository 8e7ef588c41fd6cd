//! What dynamic configs make of a node's rules for connections.

use ferry_metadata::config::{Layers, Overrides, is_dynamic_listener_key, keys};
use ferry_security::Settings;

use super::security::take_keys;
use super::{BrokerConfig, ConfigError, ConnectionRules, in_force, may_show};

pub(crate) fn bears_on_rules(key: &str) -> bool {
    let others = [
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
        self.with_overrides(overrides, |layers, _, secure_keys| self.rules(layers, secure_keys))
    }

    /// Refuses whatever a start would refuse in the file, or would cut the nodes off from each
    /// other. It blocks the thread.
    pub(crate) fn check_overrides(&self, overrides: &Overrides) -> Result<(), ConfigError> {
        self.with_overrides(overrides, |layers, file, secure_keys| {
            in_force::check(layers, secure_keys, file, (self.roles, &self.listeners))?;
            let rules = self.rules(layers, secure_keys)?;
            for (listener, key) in [
                (&self.inter_broker_listener, keys::SASL_MECHANISM_INTER_BROKER_PROTOCOL),
                (&self.quorum.listener, keys::SASL_MECHANISM_CONTROLLER_PROTOCOL),
            ] {
                let offers = rules.gates.get(listener).map_or(&[][..], |it| &it.mechanisms);
                let used = layers.get(key);
                let is_offered = offers.iter().any(|offer| offer.mechanism.name() == used);
                if !is_offered && !offers.is_empty() && !self.quorum.is_alone {
                    return Err(ConfigError(format!(
                        "listener {listener} would not take {used}, with which the nodes log in; \
                         keep it enabled until every node has another {key}"
                    )));
                }
            }
            Ok(())
        })
    }

    fn rules(&self, layers: &Layers<'_>, keys: &Settings) -> Result<ConnectionRules, ConfigError> {
        let between_nodes = (&*self.inter_broker_listener, &*self.quorum.listener);
        ConnectionRules::new(layers, keys, &self.listeners, between_nodes, self.quorum.is_alone)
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
