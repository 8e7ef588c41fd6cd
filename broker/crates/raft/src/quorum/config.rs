use std::time::Duration;

use ferry_wire::NodeId;

use crate::{Voter, VoterSet};

#[derive(Debug, Clone)]
pub struct QuorumConfig {
    /// This node, as it would be listed. It is an observer while it is not among the voters.
    pub local: Voter,
    /// They are the voters until the log names others. The set may be empty.
    pub static_voters: VoterSet,
    /// How many other addresses may lead to the leader. Requests to them go to
    /// [`bootstrap_id`](Self::bootstrap_id).
    pub bootstrap_servers: usize,
    pub timeouts: Timeouts,
}

impl QuorumConfig {
    /// As in Kafka, a bootstrap server has a made-up id until it has said who leads.
    pub fn bootstrap_id(place: usize) -> NodeId {
        NodeId(-2 - place as i32)
    }
}

/// The `controller.quorum.*` keys.
#[derive(Debug, Clone, Copy)]
pub struct Timeouts {
    /// `election.timeout.ms`
    pub election: Duration,
    /// `election.backoff.max.ms`
    pub election_backoff_max: Duration,
    /// `fetch.timeout.ms`
    pub fetch: Duration,
    /// `request.timeout.ms`
    pub request: Duration,
    /// `retry.backoff.ms`
    pub retry_backoff: Duration,
}

impl Timeouts {
    /// Returns how long a leader may hold a fetch for which it has nothing.
    pub fn fetch_wait(&self) -> Duration {
        (self.fetch / 4).min(Duration::from_millis(500))
    }

    /// Returns how long a leader goes on without hearing from a majority.
    pub(super) fn check_quorum(&self) -> Duration {
        self.fetch * 3 / 2
    }
}
