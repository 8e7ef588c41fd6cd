//! What the two clusters of a synchronous mirror store of it.

use ferry_wire::{Offset, ProducerEpoch, ProducerId, Timestamp, TopicId, wire_struct};

wire_struct! {
    /// On a source: the mirror that it waits for, or last did. It has only one at a time.
    #[derive(Debug, Eq)]
    pub struct SyncMirror {
        pub mirror: String,
        /// The id of the cluster that runs it.
        pub cluster_id: String,
        /// Its newest term. No earlier one can begin any more.
        pub term: Offset,
        /// The term is still on.
        pub is_attached: bool,
        /// When an operator ended the term. It is unknown if none did.
        pub detached_at: Timestamp,
    }

    /// On a source: the partitions of a topic that commit nothing until that mirror has it. It names
    /// the mirror again, so that a partition's leader needs only its topic.
    #[derive(Debug, Eq)]
    pub struct AwaitedMirror {
        pub topic_id: TopicId,
        pub mirror: String,
        pub cluster_id: String,
        pub term: Offset,
        /// They are in rising order. A record without any removes the entry.
        pub partitions: Vec<i32>,
    }

    /// On the mirror: how a stop has settled a topic's transactions and groups.
    #[derive(Debug, Eq)]
    pub struct Conclusion {
        pub is_reached: bool,
        /// Since when transactions and group commits had been synchronous. It is 0 if they were not.
        pub commits_since: Timestamp,
        /// The transactions that the source had decided to commit, and may not have marked yet.
        pub commits: Vec<DecidedCommit>,
        /// Some of the groups that could not be given the source's last offsets.
        pub skipped_groups: Vec<String>,
    }

    #[derive(Debug, Copy, Eq)]
    pub struct DecidedCommit {
        pub partition: i32,
        pub producer_id: ProducerId,
        /// The epoch of the transaction's records.
        pub producer_epoch: ProducerEpoch,
    }
}
