//! Finds the value in force among a topic's overrides, the brokers' and the defaults.

use std::borrow::Cow;

use super::key::{ConfigKey, ConfigValue, Scope};
use super::{Definition, Overrides};

/// Where a value comes from. The numbers are those of DescribeConfigs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Topic = 1,
    ThisBroker = 2,
    AllBrokers = 3,
    File = 4,
    Default = 5,
    Logger = 6,
    Group = 8,
}

/// One candidate for a config's value.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Setting<'a> {
    /// The name under which it was set.
    pub name: &'static str,
    pub text: &'a str,
    pub source: Source,
    factor: i64,
}

impl<'a> Setting<'a> {
    /// The value in the unit of the config that was asked for.
    pub fn value(&self) -> Cow<'a, str> {
        let text = self.text.trim();
        match text.parse::<i64>() {
            // A negative number means "no limit" in any unit.
            Ok(number @ 0..) if self.factor > 1 => {
                number.saturating_mul(self.factor).to_string().into()
            }
            _ => text.into(),
        }
    }
}

/// The configs in force for a broker, or for a topic on that broker.
#[derive(Debug, Clone, Copy)]
pub struct Layers<'a> {
    /// The overrides of a topic or a group.
    own: Option<(Source, &'a Overrides)>,
    broker: [(Source, Option<&'a Overrides>); 3],
}

impl<'a> Layers<'a> {
    /// Makes the layers of only what the broker was started with.
    pub fn of_file(file: &'a Overrides) -> Self {
        let broker =
            [(Source::ThisBroker, None), (Source::AllBrokers, None), (Source::File, Some(file))];
        Self { own: None, broker }
    }

    /// Adds what the metadata log sets for this broker and for all brokers.
    pub(crate) fn with_dynamic(mut self, own: &'a Overrides, shared: &'a Overrides) -> Self {
        self.broker[0].1 = Some(own);
        self.broker[1].1 = Some(shared);
        self
    }

    /// Adds a topic's overrides. From here on, [`Self::settings`] takes the definitions of topic configs.
    pub fn for_topic(self, overrides: &'a Overrides) -> Self {
        Self { own: Some((Source::Topic, overrides)), ..self }
    }

    /// The same, for a group.
    pub fn for_group(self, overrides: &'a Overrides) -> Self {
        Self { own: Some((Source::Group, overrides)), ..self }
    }

    /// Every value that the config has, the one in force first.
    pub fn settings(&self, definition: &Definition) -> Vec<Setting<'a>> {
        let own_name = [(definition.name, 1)];
        let broker_names = if self.own.is_some() { definition.synonyms } else { &own_name };
        let lookup = |layer: Option<&'a Overrides>, (name, factor), source| {
            Some(Setting { name, text: layer?.get(name)?, source, factor })
        };
        let mut found = Vec::from_iter(
            self.own.and_then(|(source, own)| lookup(Some(own), own_name[0], source)),
        );
        for name in broker_names {
            found.extend(
                self.broker.iter().filter_map(|&(source, layer)| lookup(layer, *name, source)),
            );
        }
        let name = broker_names.first().map_or(definition.name, |(name, _)| name);
        found.extend(definition.default.map(|text| Setting {
            name,
            text,
            source: Source::Default,
            factor: 1,
        }));
        found
    }

    /// The value as it was written. It is `None` for a config that is not set and has no default.
    pub fn text<T>(&self, key: ConfigKey<T>) -> Option<Cow<'a, str>> {
        static NO_OVERRIDES: Overrides = Overrides::new();
        let own = match key.scope {
            Scope::Broker => None,
            Scope::Topic => self.own.or(Some((Source::Topic, &NO_OVERRIDES))),
        };
        Self { own, ..*self }.text_of(key.definition)
    }

    /// Like [`Self::text`], for a config that is known only at run time.
    pub fn text_of(&self, definition: &Definition) -> Option<Cow<'a, str>> {
        self.settings(definition).first().map(Setting::value)
    }

    /// A topic's key that is read without [`Self::for_topic`] gives the broker's default for it.
    pub fn get<T: ConfigValue>(&self, key: ConfigKey<T>) -> T {
        T::read(self.text(key).as_deref()).expect("a value is checked when it is set")
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::config::{BROKER_CONFIGS, TOPIC_CONFIGS, topic_definition, topic_keys};

    fn overrides(pairs: &[(&str, &str)]) -> Overrides {
        pairs.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect()
    }

    #[test]
    fn a_topic_falls_back_on_the_broker_in_its_own_unit() {
        let none = Overrides::new();
        let retention = |file: &[(&str, &str)], topic: &Overrides| {
            Layers::of_file(&overrides(file)).for_topic(topic).get(topic_keys::RETENTION_MS)
        };
        assert_eq!(retention(&[], &none), Some(604_800_000));
        assert_eq!(retention(&[("log.retention.hours", "2")], &none), Some(7_200_000));
        assert_eq!(retention(&[("log.retention.hours", "-1")], &none), None);
        assert_eq!(
            retention(&[("log.retention.hours", "2"), ("log.retention.ms", "5")], &none),
            Some(5)
        );
        assert_eq!(
            retention(&[("log.retention.ms", "5")], &overrides(&[("retention.ms", " 9 ")])),
            Some(9)
        );
    }

    #[test]
    fn a_negative_zero_reads_as_zero() {
        let (file, topic) = (Overrides::new(), overrides(&[("flush.ms", "-0")]));
        assert_eq!(topic_definition("flush.ms").unwrap().check("-0"), Ok(()));
        assert_eq!(
            Layers::of_file(&file).for_topic(&topic).get(topic_keys::FLUSH_MS),
            Duration::ZERO
        );
    }

    #[test]
    fn every_default_is_legal_and_every_name_unique() {
        for definition in TOPIC_CONFIGS.iter().chain(BROKER_CONFIGS.iter()) {
            assert_eq!(definition.default.map_or(Ok(()), |value| definition.check(value)), Ok(()));
        }
        assert!(BROKER_CONFIGS.windows(2).all(|pair| pair[0].name < pair[1].name));
    }
}
