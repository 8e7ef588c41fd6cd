use std::time::Duration;

use ferry_wire::NodeId;

#[derive(Debug, Clone)]
pub struct QuorumConfig {
    /// A node that is not among the voters is an observer.
    pub id: NodeId,
    pub voters: Vec<NodeId>,
    pub timeouts: Timeouts,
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
