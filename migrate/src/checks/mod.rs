//! The checks. They change nothing on either cluster.

mod acls;
mod configs;
mod data;
mod groups;
mod handover;
mod offsets;
mod retired;
mod scope;

use crate::failure::{Failure, Finding, Result};
use crate::journal::Outcome;
use crate::report::words::count;
pub use acls::verify as acls;
pub use configs::{verify as configs, why_dropped};
pub use data::{Halt, Reader, conclusion as data_conclusion, librdkafka_client, verify as data};
pub use groups::{commits_since, still_committing, verify as groups};
pub use handover::verify as handover;
pub use offsets::verify as offsets;
pub use retired::{is_application_topic, verify as retired};
pub use scope::{Scope, short_of_cut};

pub struct Verdict {
    pub differences: Vec<Finding>,
    /// Its message is true only if there is no difference.
    pub outcome: Outcome,
}

impl Verdict {
    pub fn into_outcome(self) -> Result<Outcome> {
        match self.differences.is_empty() {
            true => Ok(self.outcome),
            false => Err(differences_found(self.differences.len()).findings(self.differences)),
        }
    }
}

pub fn differences_found(differences: usize) -> Failure {
    Failure::found(format!("found {} between the clusters", count(differences, "difference")))
        .remedy("Keep the source until each one is put right or understood.")
}
