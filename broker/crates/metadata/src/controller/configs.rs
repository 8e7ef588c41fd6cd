//! Changing the configs of topics, groups and brokers.

use ferry_wire::ApiError;
use kafka_protocol::ResponseError;

use super::{Controller, Election};
use crate::Record;
use crate::config::{self, Kind, MIN_INSYNC_REPLICAS, Overrides, Resource, list_items};
use crate::records::ConfigEntry;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ConfigChange {
    Set(String),
    Delete,
    /// Adds items to a list.
    Append(String),
    /// Takes items from a list.
    Subtract(String),
}

impl ConfigChange {
    /// Returns the overrides that the changes leave. They are not checked yet.
    pub fn apply(
        resource: &Resource,
        current: &Overrides,
        changes: impl IntoIterator<Item = (String, Self)>,
    ) -> Result<Overrides, ApiError> {
        let mut configs = current.clone();
        for (name, change) in changes {
            let value = match change {
                Self::Delete => {
                    configs.remove(&name);
                    continue;
                }
                Self::Set(value) => value,
                Self::Append(added) => edit_list(resource, &configs, &name, &added, true)?,
                Self::Subtract(taken) => edit_list(resource, &configs, &name, &taken, false)?,
            };
            configs.insert(name, value);
        }
        Ok(configs)
    }
}

impl Controller {
    /// Applies all of the changes or none.
    #[cfg(test)]
    pub(super) fn alter_configs(
        &mut self,
        resource: &Resource,
        changes: impl IntoIterator<Item = (String, ConfigChange)>,
    ) -> Result<(), ApiError> {
        let configs = ConfigChange::apply(resource, self.image.configs(resource), changes)?;
        self.replace_configs(resource, &configs)
    }

    /// Makes `configs` the resource's only overrides.
    pub fn replace_configs(
        &mut self,
        resource: &Resource,
        configs: &Overrides,
    ) -> Result<(), ApiError> {
        if let Resource::Topic(name) = resource {
            self.topic(name)?;
        }
        // What only Apache Kafka knows, and has stored, must not block every other change.
        let (current, mut checked) = (self.image.configs(resource), configs.clone());
        checked.retain(|name, value| {
            current.get(name) != Some(value) || config::alterable_definition(resource, name).is_ok()
        });
        config::check(resource, &checked)?;
        let min_isr = (
            self.image.configs(resource).get(MIN_INSYNC_REPLICAS),
            configs.get(MIN_INSYNC_REPLICAS),
        );
        if let (Resource::Broker(_), (_, Some(_))) | (Resource::AllBrokers, (Some(_), None)) =
            (resource, min_isr)
        {
            let message = format!(
                "{MIN_INSYNC_REPLICAS} must have one value for all brokers: set it with --entity-default."
            );
            return Err(ApiError::new(ResponseError::InvalidConfig, message));
        }
        self.emit_configs(resource, configs);
        Ok(())
    }

    pub(super) fn emit_configs(&mut self, resource: &Resource, wanted: &Overrides) {
        let current = self.image.configs(resource).clone();
        let removed = current.keys().filter(|name| !wanted.contains_key(*name));
        let changed = wanted.keys().filter(|name| current.get(*name) != wanted.get(*name));
        for name in removed.chain(changed) {
            self.emit(Record::Config(ConfigEntry::new(resource, name, wanted.get(name))));
        }
        // Under a lower minimum, records commit that the eligible replicas lack.
        if current.get(MIN_INSYNC_REPLICAS) != wanted.get(MIN_INSYNC_REPLICAS) {
            self.update_partitions(
                |partition| {
                    !(partition.eligible.is_empty() && partition.last_known_eligible.is_empty())
                },
                Election::IfNeeded,
                |_| {},
            );
        }
    }
}

fn edit_list(
    resource: &Resource,
    configs: &Overrides,
    name: &str,
    items: &str,
    append: bool,
) -> Result<String, ApiError> {
    let definition = config::alterable_definition(resource, name)?;
    if !matches!(definition.kind, Kind::List | Kind::ListOf(_) | Kind::Replicas) {
        let message = format!("{name} is not a list: set it instead.");
        return Err(ApiError::new(ResponseError::InvalidConfig, message));
    }
    let current = configs.get(name).map(String::as_str).or(definition.default).unwrap_or_default();
    let mut list: Vec<_> = list_items(current).collect();
    for item in list_items(items) {
        if !append {
            list.retain(|listed| *listed != item);
        } else if !list.contains(&item) {
            list.push(item);
        }
    }
    Ok(list.join(","))
}
