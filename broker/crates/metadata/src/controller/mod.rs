//! The controller's decisions: each checks a request against the image and emits records.

mod brokers;
mod configs;
mod delegation_tokens;
mod directories;
mod election;
#[cfg(test)]
mod leader_tests;
mod mirror;
mod partitions;
mod placement;
mod producer_ids;
mod reassignment;
mod security;
mod synchronous;
#[cfg(test)]
mod tests;
mod topics;

use ferry_wire::ApiError;
use kafka_protocol::ResponseError;

pub use brokers::{Heartbeat, HeartbeatReply};
pub use configs::ConfigChange;
pub use election::Election;
pub use mirror::{SourceTopic, Takeover};
pub use partitions::IsrChange;
pub use placement::{Placement, ReplicaAssignment};
pub use topics::NewTopic;

use crate::config::{MIN_INSYNC_REPLICAS, Resource};
use crate::records::FeatureLevel;
use crate::{ClusterImage, Record, features};

/// One decision in the making. Its records go into the log as one batch, so all or none of them
/// take effect.
#[derive(Debug)]
pub struct Controller {
    /// A private copy, on which later steps of the decision see the earlier ones.
    image: ClusterImage,
    records: Vec<Record>,
}

impl Controller {
    pub fn new(image: &ClusterImage) -> Self {
        Self { image: image.clone(), records: Vec::new() }
    }

    /// The cluster as it will be if the records so far commit.
    pub fn image(&self) -> &ClusterImage {
        &self.image
    }

    pub fn into_records(self) -> Vec<Record> {
        self.records
    }

    /// Sets a new cluster's feature levels, and its default `min.insync.replicas`. It leaves alone
    /// what a cluster has already.
    pub fn bootstrap(&mut self, min_insync_replicas: usize) {
        if self.image.feature_level(features::METADATA_VERSION) == 0 {
            features::bootstrap_records().into_iter().for_each(|record| self.emit(record));
        }
        let mut defaults = self.image.configs(&Resource::AllBrokers).clone();
        defaults.entry(MIN_INSYNC_REPLICAS.into()).or_insert(min_insync_replicas.to_string());
        self.emit_configs(&Resource::AllBrokers, &defaults);
    }

    /// Turns a feature on, or raises its level. Going back could strand records of the higher level.
    pub fn raise_feature(&mut self, name: &str, level: i16) -> Result<(), ApiError> {
        let current = self.image.feature_level(name);
        let lacking = self.image.brokers().find(|broker| !broker.supports(name, level));
        let fault = match lacking {
            _ if level == current => return Ok(()),
            _ if level < current => {
                format!("it is at level {current}, and Ferry does not downgrade")
            }
            _ if !features::supports(name, level) => "this controller lacks that level".into(),
            Some(broker) => format!("broker {} lacks that level", broker.id),
            None => {
                self.emit(Record::FeatureLevel(FeatureLevel { name: name.into(), level }));
                return Ok(());
            }
        };
        Err(ApiError::new(
            ResponseError::InvalidUpdateVersion,
            format!("Cannot set {name} to {level}: {fault}."),
        ))
    }

    /// Runs several steps, and keeps their records only if all succeed.
    pub fn atomically<T, E>(
        &mut self,
        steps: impl FnOnce(&mut Self) -> Result<T, E>,
    ) -> Result<T, E> {
        let mut attempt = Self::new(&self.image);
        let value = steps(&mut attempt)?;
        self.image = attempt.image;
        self.records.append(&mut attempt.records);
        Ok(value)
    }

    /// Forgets the records so far, for a request that only asks whether it would succeed.
    pub fn discard_records(&mut self) {
        self.records.clear();
    }

    fn emit(&mut self, record: Record) {
        self.image.replay(&record).expect("a decision checks the image before it emits a record");
        self.records.push(record);
    }
}
