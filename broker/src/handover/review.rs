//! The config as Apache Kafka would get it, and the findings that mend it one by one.

use std::fmt;
use std::str::FromStr;

use ferry_client::Providers;
use ferry_metadata::ClusterImage;
use ferry_metadata::config::list_items;
use ferry_raft::VoterSet;
use ferry_security::Settings;
use ferry_wire::handover::{Consequence, HandoverFinding};

use crate::config::{BrokerConfig, may_show};

pub(super) const PROVIDERS: &str = "config.providers";
pub(super) const PROVIDER_PACKAGE: &str = "org.apache.kafka.common.config.provider";

/// A release of Apache Kafka that a node can be handed over to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct KafkaVersion(u8);

impl KafkaVersion {
    /// Kafka 4.2 and 4.3 are held to the rules of both 4.1 and 4.4.
    pub(super) const NEWEST_KNOWN: Self = Self(4);
    pub(super) const OLDEST: Self = Self(1);
}

impl FromStr for KafkaVersion {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let minor = text.strip_prefix("4.").and_then(|rest| rest.split('.').next()?.parse().ok());
        let known = minor.map(Self).filter(|it| (Self::OLDEST..=Self::NEWEST_KNOWN).contains(it));
        known.ok_or_else(|| "name a release of Apache Kafka from 4.1 to 4.4".into())
    }
}

impl fmt::Display for KafkaVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "4.{}", self.0)
    }
}

pub(super) struct Review<'a> {
    pub config: &'a BrokerConfig,
    pub image: &'a ClusterImage,
    /// The voters that the log names. It is `None` for a static quorum.
    pub dynamic_voters: Option<&'a VoterSet>,
    version: Option<KafkaVersion>,
    /// The settings as they are written in the file, once the findings so far are heeded. Values
    /// may be secrets.
    pub written: Settings,
    /// The same settings, with what the config providers give in place of their references.
    pub values: Settings,
    findings: Vec<HandoverFinding>,
}

impl<'a> Review<'a> {
    pub fn new(
        config: &'a BrokerConfig,
        image: &'a ClusterImage,
        voters: &'a VoterSet,
        version: Option<KafkaVersion>,
    ) -> Self {
        let origin = &config.origin;
        let mut written = origin.file.clone();
        for key in origin.outside.keys() {
            written.extend(origin.merged.get(key).map(|value| (key.clone(), value.trim().into())));
        }
        let providers = Providers::declared_in(&origin.merged).unwrap_or_default();
        let resolved = |(key, value): (&String, &String)| {
            let resolved = providers.resolve_text(value);
            (key.clone(), resolved.as_ref().unwrap_or(value).trim().to_owned())
        };
        let values = written.iter().map(resolved).collect();
        let dynamic_voters = Some(voters).filter(|it| it.is_dynamic());
        Self { config, image, dynamic_voters, version, written, values, findings: Vec::new() }
    }

    pub fn has_other_voters(&self) -> bool {
        self.dynamic_voters
            .map_or(!self.config.quorum.is_alone, |it| it.ids() != [self.config.node_id])
    }

    pub fn finish(self) -> Vec<HandoverFinding> {
        // Two listeners that share a key give the same finding.
        let mut findings = Vec::new();
        for finding in self.findings {
            if !findings.contains(&finding) {
                findings.push(finding);
            }
        }
        findings
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.values.get(key).map(String::as_str)
    }

    pub fn list(&self, key: &str) -> Vec<String> {
        list_items(self.get(key).unwrap_or_default()).map(String::from).collect()
    }

    /// The key from which a listener takes a setting: its own, or else the general one.
    pub fn key_for(&self, listener: &str, key: &str) -> String {
        let own = own_key(listener, key);
        if self.values.contains_key(&own) { own } else { key.into() }
    }

    /// Returns whether the target may be a release before 4.4.
    pub fn may_be_older(&self) -> bool {
        self.version != Some(KafkaVersion::NEWEST_KNOWN)
    }

    /// Records a finding. Its edits follow.
    pub fn find(&mut self, consequence: Consequence, message: impl Into<String>) -> &mut Self {
        let message = message.into();
        self.findings.push(HandoverFinding { consequence, message, ..Default::default() });
        self
    }

    fn last(&mut self) -> &mut HandoverFinding {
        self.findings.last_mut().expect("an edit follows its finding")
    }

    pub fn of_cluster(&mut self) -> &mut Self {
        self.last().is_of_cluster = true;
        self
    }

    pub fn conditional(&mut self) -> &mut Self {
        self.last().is_conditional = true;
        self
    }

    /// Marks the finding as one that does not hold for Kafka 4.4.
    pub fn only_older(&mut self) -> &mut Self {
        if self.version.is_none() {
            self.last().message += " For Kafka 4.4, pass --kafka-version 4.4 instead.";
            self.conditional();
        }
        self
    }

    /// Adds a line. The value is printed, so it must be no secret.
    pub fn set(&mut self, key: &str, value: &str) -> &mut Self {
        self.values.insert(key.into(), value.into());
        self.write(key, value)
    }

    /// Adds a line that leaves the value in force as it is.
    pub fn write(&mut self, key: &str, written: &str) -> &mut Self {
        self.written.insert(key.into(), written.into());
        self.last().add.push(ferry_client::property_line(key, written));
        self
    }

    /// Adds an item to a list, and keeps any reference that the list is written with.
    pub fn append(&mut self, key: &str, separator: char, item: &str) -> &mut Self {
        let joined = |list: Option<&String>| match list.map(|it| it.trim_end_matches(separator)) {
            None | Some("") => item.to_owned(),
            Some(list) => format!("{list}{separator}{item}"),
        };
        let (value, written) = (joined(self.values.get(key)), joined(self.written.get(key)));
        self.values.insert(key.into(), value);
        self.write(key, &written)
    }

    pub fn remove(&mut self, key: &str) -> &mut Self {
        self.values.remove(key);
        self.written.remove(key);
        self.last().remove.push(key.into());
        self
    }

    /// Gives `key` the value of `from`. A secret is not printed: the line has Kafka read it from
    /// where it is.
    pub fn copy(&mut self, from: &str, key: &str) -> &mut Self {
        let (written, origin) = (self.written[from].clone(), &self.config.origin);
        self.values.insert(key.into(), self.values[from].clone());
        if may_show(from, &written) {
            return self.write(key, &written);
        }
        let path = origin.path.as_ref().and_then(|path| std::path::absolute(path).ok());
        let path = path.map(|it| it.display().to_string()).filter(|it| !it.contains([':', '}']));
        // Kafka does not resolve a reference that it gets by another.
        match path.filter(|_| origin.file.get(from) == self.values.get(from)) {
            Some(path) => {
                self.last().message += &format!(
                    " The lines have Kafka read the secret from {from} in this file, so keep that key, or copy its value instead."
                );
                self.provide("thisfile", "FileConfigProvider");
                self.write(key, &format!("${{thisfile:{path}:{from}}}"))
            }
            None => {
                self.last().message += &format!(" Add {key} with the value of {from}.");
                self.written.insert(key.into(), written);
                self
            }
        }
    }

    /// Declares one of Kafka's config providers, unless it is declared.
    pub fn provide(&mut self, name: &str, class: &str) -> &mut Self {
        if self.list(PROVIDERS).iter().any(|it| it == name) {
            return self;
        }
        self.append(PROVIDERS, ',', name);
        self.set(&format!("{PROVIDERS}.{name}.class"), &format!("{PROVIDER_PACKAGE}.{class}"))
    }
}

pub(super) fn own_key(listener: &str, key: &str) -> String {
    format!("listener.name.{}.{key}", listener.to_lowercase())
}
