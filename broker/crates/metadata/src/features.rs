//! The feature levels that Ferry implements.

use crate::records::{FeatureLevel, Record};

pub const METADATA_VERSION: &str = "metadata.version";
pub const TRANSACTION_VERSION: &str = "transaction.version";

#[derive(Debug, Clone, Copy)]
pub struct Feature {
    pub name: &'static str,
    pub min: i16,
    /// The highest level. A new cluster starts at it.
    pub max: i16,
}

pub const SUPPORTED: &[Feature] = &[
    // Kafka 4.1.
    Feature { name: METADATA_VERSION, min: 27, max: 27 },
    // KIP-966: who may lead once the ISR is empty.
    Feature { name: "eligible.leader.replicas.version", min: 0, max: 1 },
    // The consumer protocol of KIP-848.
    Feature { name: "group.version", min: 0, max: 1 },
    // KIP-890: every transaction bumps its producer's epoch.
    Feature { name: TRANSACTION_VERSION, min: 0, max: 2 },
];

/// KIP-853: the voters are kept in the log. The quorum holds its level, and no record of metadata does.
pub const KRAFT: Feature = Feature { name: "kraft.version", min: 0, max: 1 };

/// Every feature, as a node reports them.
pub fn all() -> impl Iterator<Item = &'static Feature> {
    SUPPORTED.iter().chain([&KRAFT])
}

/// Level 0 means "off", which every version supports.
pub fn supports(name: &str, level: i16) -> bool {
    match SUPPORTED.iter().find(|feature| feature.name == name) {
        Some(feature) => (feature.min..=feature.max).contains(&level),
        None => level == 0,
    }
}

/// The first records of a new cluster.
pub fn bootstrap_records() -> Vec<Record> {
    let level = |feature: &Feature| FeatureLevel { name: feature.name.into(), level: feature.max };
    SUPPORTED.iter().map(level).map(Record::FeatureLevel).collect()
}
