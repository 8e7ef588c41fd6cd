//! What one broker asks of another about the clients that it forwards. Each task may be repeated.

use ferry_wire::forwarding::{DirectWrite, ForwardedClient};
use ferry_wire::mirror::Status;
use ferry_wire::{Offset, ProducerEpoch, ProducerId, Timestamp, wire_struct};

use super::tagged::tagged_enum;

tagged_enum! {
    /// The steps of a switch name it by its id, and are refused once it is over.
    ForwardingTask: Nothing,
    /// Says what the broker knows of these topics and groups.
    1: Report(ReportScope),
    /// Asks a group's coordinator whether a transaction must commit for it on the source.
    2: LocateGroup(String),
    /// Asks a transactional id's coordinator whether its transaction is open on the source.
    3: LocateTransaction(TransactionName),
    /// Waits for the switch's open transactions, and for their markers.
    4: EndTransactions(uuid::Uuid),
    /// Waits for the switch's writes and group calls that are on their way to the source.
    5: Drain(uuid::Uuid),
    /// Imports the switch's groups that the broker coordinates.
    6: StageGroups(uuid::Uuid),
    7: UnstageGroups(uuid::Uuid),
}

wire_struct! {
    pub struct ForwardingTaskRequest {
        pub metadata_end: Offset,
        pub task: ForwardingTask,
    }

    pub struct ReportScope {
        pub topics: Vec<String>,
        pub groups: Vec<String>,
    }

    pub struct TransactionName {
        pub transactional_id: String,
        pub producer_id: ProducerId,
        pub producer_epoch: ProducerEpoch,
    }

    /// Each task fills in only what it is about.
    pub struct ForwardingTaskResponse {
        pub status: Status,
        pub has_authorizer: bool,
        /// It names each of the broker's copies that writes could not be forwarded to now.
        pub obstacles: Vec<String>,
        pub clients: Vec<ForwardedClient>,
        /// There is one for each partition that the broker leads.
        pub writes: Vec<DirectWrite>,
        /// There is one for each group that the broker coordinates.
        pub groups: Vec<GroupReport>,
        /// The groups that already read the topics here, though those are not forwarded yet.
        pub early_groups: Vec<String>,
        /// The groups that the switch must move too.
        pub new_groups: Vec<String>,
        pub is_on_source: bool,
        /// When the transaction began, which tells it from the producer's others.
        pub started: Timestamp,
    }

    pub struct GroupReport {
        pub group: String,
        /// It lives here, so nothing of it is relayed.
        pub is_in_use: bool,
        /// The members whose calls the source has lately accepted through this broker.
        pub members: Vec<String>,
        pub commits: i64,
    }
}
