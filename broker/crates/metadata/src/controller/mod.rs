//! The controller's decisions: each checks a request against the image and emits records.

mod brokers;
mod configs;
mod mirror;
mod placement;
mod producer_ids;
#[cfg(test)]
mod tests;
mod topics;

pub use configs::ConfigChange;
pub use mirror::SourceTopic;
pub use placement::{Placement, ReplicaAssignment};
pub use producer_ids::PRODUCER_ID_BLOCK;
pub use topics::NewTopic;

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

    /// Sets a new cluster's feature levels. Does nothing to one that has them.
    pub fn bootstrap(&mut self) {
        if self.image.feature_level(features::METADATA_VERSION) == 0 {
            features::bootstrap_records().into_iter().for_each(|record| self.emit(record));
        }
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
