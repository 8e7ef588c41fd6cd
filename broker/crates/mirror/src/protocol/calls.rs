//! What nodes ask of each other to run a mirror. Each call may be repeated.
//!
//! A mirror's coordinator is the broker that leads its partition of `__mirror_state`. It keeps the
//! partitions' states, and it alone syncs configs, ACLs and groups, so that old values never
//! overwrite newer ones. A `metadata_end` is what the sender had seen, for the receiver to wait for.

use ferry_metadata::records::{Conclusion, Mirror, Switch, TopicSelection};
use ferry_wire::forwarding::{PromoteMirrorRequest, SwitchPhase};
use ferry_wire::mirror::{
    ChangedTopic, GapBack, GroupSync, MirrorCut, MirrorSetting, OffsetSync, Status, SteerAction,
    VouchedTopic,
};
use ferry_wire::mirror_back::{StartMirrorBackRequest, StopMirrorBackRequest};
use ferry_wire::synchronous::{AttachMirrorRequest, Attachment};
use ferry_wire::{
    LeaderEpoch, NodeId, Offset, ProducerId, Timestamp, TopicId, wire_api, wire_struct,
};

use super::state::{StateKey, StoredState};
use super::tagged::tagged_enum;
pub use super::tasks::*;

/// A response that may stand for an error.
pub trait Answer {
    fn status(&self) -> &Status;
}

macro_rules! calls {
    ($($key:literal: $request:ty => $response:ty,)*) => {$(
        wire_api!($key, $request => $response);

        impl Answer for $response {
            fn status(&self) -> &Status {
                &self.status
            }
        }
    )*};
}

calls! {
    12799: MirrorHistoryRequest => MirrorHistoryResponse,
    12800: ChangeMirrorRequest => ChangeMirrorResponse,
    12801: ReadMirrorStatesRequest => ReadMirrorStatesResponse,
    12802: WriteMirrorStatesRequest => WriteMirrorStatesResponse,
    12803: DescribeMirrorLogsRequest => DescribeMirrorLogsResponse,
    12804: StoreMirrorOffsetsRequest => StoreMirrorOffsetsResponse,
    12805: RefreshMirrorRequest => RefreshMirrorResponse,
    12806: ListMirrorOffsetsRequest => ListMirrorOffsetsResponse,
    12807: ForwardingTaskRequest => ForwardingTaskResponse,
    12808: RunSwitchRequest => RunSwitchResponse,
}

wire_struct! {
    /// Asks any broker of a source whether it has ever mirrored these topics from the cluster that
    /// asks.
    pub struct MirrorHistoryRequest {
        pub cluster_id: String,
        pub topics: Vec<String>,
    }

    pub struct MirrorHistoryResponse {
        pub status: Status,
        pub topics: Vec<TopicHistory>,
    }

    pub struct TopicHistory {
        pub name: String,
        pub mirror: String,
        /// The topic's id in the cluster that asks.
        pub source_topic_id: TopicId,
        pub stopped: bool,
        pub cuts: Vec<MirrorCut>,
    }

    /// Asks the active controller for one decision.
    pub struct ChangeMirrorRequest {
        pub mirror: String,
        pub change: MirrorChange,
    }

    pub struct ChangeMirrorResponse {
        pub status: Status,
        pub metadata_end: Offset,
        pub existed: bool,
        pub source_cluster_id: Option<String>,
        pub topics: Vec<ChangedTopic>,
        /// The errors of the parts that failed alone.
        pub errors: Vec<String>;
        0 => pub attachment: Attachment,
        1 => pub detached_count: i32,
    }

    /// Asks the mirror coordinator for partitions' states.
    pub struct ReadMirrorStatesRequest {
        pub mirror: String,
        pub keys: Vec<StateKey>,
    }

    pub struct ReadMirrorStatesResponse {
        pub status: Status,
        /// The states that exist.
        pub states: Vec<KeyedState>,
    }

    pub struct KeyedState {
        pub key: StateKey,
        pub state: StoredState,
    }

    /// Asks the mirror coordinator to store partitions' states.
    pub struct WriteMirrorStatesRequest {
        pub mirror: String,
        pub states: Vec<KeyedState>,
    }

    pub struct WriteMirrorStatesResponse {
        pub status: Status,
        /// Whether each state was stored. One that was fenced is not.
        pub taken: Vec<bool>,
    }

    /// Asks the partitions' leader how their logs stand to the source's.
    pub struct DescribeMirrorLogsRequest {
        pub metadata_end: Offset,
        pub partitions: Vec<PartitionName>,
        /// The leader waits, for a while, until each partition has heard from the source or has
        /// failed to.
        pub settle: bool,
    }

    pub struct PartitionName {
        pub topic: String,
        pub partition: i32,
    }

    pub struct DescribeMirrorLogsResponse {
        pub status: Status,
        /// The logs that the broker leads.
        pub logs: Vec<MirrorLogStatus>,
    }

    /// A log, and how it stands to the source's of the same name.
    pub struct MirrorLogStatus {
        pub name: PartitionName,
        pub leader_epoch: LeaderEpoch,
        pub start: Offset,
        pub high_watermark: Offset,
        pub end: Offset,
        /// It is being copied, and an offset of the source means the same record here.
        pub carries_over: bool,
        /// A recent fetch has shown that the source continues it.
        pub confirmed: bool,
        /// The source has turned out to be another log.
        pub refuted: bool;
        /// Its leader has loaded its state, without which it cannot say that it is synchronous.
        0 => pub is_loaded: bool,
        1 => pub is_synchronous: bool,
    }

    /// The mirror coordinator sends this to the groups' coordinator, which stores the offsets.
    pub struct StoreMirrorOffsetsRequest {
        pub mirror: String,
        pub mirror_coordinator: NodeId,
        pub metadata_end: Offset,
        /// The offsets must also be synced to disk.
        pub durable: bool,
        pub groups: Vec<GroupToStore>;
        /// They are the last offsets of a synchronous mirror, whose stop waits for them.
        0 => pub is_conclusion: bool,
    }

    pub struct GroupToStore {
        pub group: String,
        pub offsets: Vec<OffsetToStore>,
    }

    pub struct OffsetToStore {
        /// What to report once it is stored. Without a destination offset, there is nothing to store.
        /// Without a source offset, the source has none any more, and the one here is to go.
        pub account: OffsetSync,
        pub leader_epoch: LeaderEpoch,
        pub metadata: String,
        pub mirror_started: Timestamp,
    }

    pub struct StoreMirrorOffsetsResponse {
        pub status: Status,
        /// The result for each group, in the request's order.
        pub groups: Vec<GroupSync>,
    }

    /// The mirror coordinator asks each group coordinator which offsets would go if the source's
    /// did.
    pub struct ListMirrorOffsetsRequest {
        pub mirror: String,
        pub metadata_end: Offset,
        /// The groups to list. If it is absent, all groups are listed, without their partitions.
        pub groups: Option<Vec<String>>,
    }

    pub struct ListMirrorOffsetsResponse {
        pub status: Status,
        pub groups: Vec<HeldGroup>,
    }

    pub struct HeldGroup {
        pub group: String,
        pub partitions: Vec<PartitionName>,
    }

    /// Asks the mirror coordinator to sync now.
    pub struct RefreshMirrorRequest {
        pub mirror: String,
        pub metadata_end: Offset,
        /// The patterns of the groups to sync. If it is absent, all are synced.
        pub groups: Option<String>,
        pub topics: Option<String>,
        /// A stop follows, so no partition is added, and offsets must reach the disk.
        pub last: bool;
        /// New topics are looked for too.
        0 => pub discover: bool,
    }

    /// Passes an operator's call on to the mirror coordinator, which runs the switch.
    pub struct RunSwitchRequest {
        pub metadata_end: Offset,
        pub call: PromoteMirrorRequest,
    }

    pub struct RunSwitchResponse {
        pub status: Status,
        pub obstacles: Vec<String>,
        pub topics: Vec<ChangedTopic>,
    }

    pub struct RefreshMirrorResponse {
        pub status: Status,
        pub groups: Vec<GroupSync>,
    }
}

tagged_enum! {
    /// One decision of the controller.
    MirrorChange: Delete,
    1: Create(Mirror),
    2: Alter(Alteration),
    /// Pins the source's cluster id, unless one is pinned already.
    3: Pin(String),
    4: Start(Start),
    5: Follow(Follow),
    /// Stops the topics that match these patterns, or all topics if there are none.
    6: Stop(Option<String>),
    7: Steer(Steer),
    8: RaiseEpochs(Vec<EpochRaise>),
    9: Release(Release),
    10: Restart(Restart),
    20: Acls(Vec<AclChange>),
    21: MoveProducerIds(ProducerIdRange),
    22: Forward(Forward),
    /// Ends the forwarding of the topics that match these patterns, or of all if there are none.
    23: Unforward(Option<String>),
    24: DeleteForwardedTopic(String),
    25: BeginSwitch(Switch),
    26: MoveSwitch(SwitchMove),
    27: DecideSwitch(SwitchDecision),
    /// On a source, this and the next are about a mirror of another cluster.
    28: Attach(AttachMirrorRequest),
    29: Detach(Detachment),
    /// Begins a new term, if the mirror is still in this one.
    30: RenewTerm(Offset),
    31: Conclude(Vec<ConcludedTopic>),
    32: StartBack(StartMirrorBackRequest),
    33: StopBack(StopMirrorBackRequest),
    34: NoteGapBack(GapBack),
}

wire_struct! {
    pub struct Detachment {
        pub time: Timestamp,
        pub only_coordinators: bool,
    }

    pub struct ConcludedTopic {
        pub name: String,
        pub term: Offset,
        pub conclusion: Conclusion,
    }

    pub struct AclChange {
        /// The id of the ACL to create. A nil id removes the ACL.
        pub new_id: uuid::Uuid,
        pub acl: ferry_wire::security::Acl,
    }

    pub struct ProducerIdRange {
        pub broker: NodeId,
        pub first: ProducerId,
    }

    pub struct Forward {
        pub topics: Vec<String>,
        /// It takes the topics that the mirror finds later.
        pub selection: TopicSelection,
        pub is_source_open: bool,
    }

    pub struct SwitchMove {
        pub id: uuid::Uuid,
        /// The switch must be in this phase, unless it has made the move already.
        pub from: SwitchPhase,
        /// `Unknown` ends it, undecided.
        pub to: SwitchPhase,
        /// The switch moves these groups too.
        pub new_groups: Vec<String>,
        pub time: Timestamp,
    }

    pub struct SwitchDecision {
        pub id: uuid::Uuid,
        /// The operator's patterns, which must take no running topic but the switch's.
        pub topics: Option<String>,
        /// How many partitions have been found equal to the source's.
        pub partition_count: i32;
        0 => pub electing_groups: Vec<String>,
    }

    pub struct Alteration {
        pub before: Vec<MirrorSetting>,
        pub after: Vec<MirrorSetting>,
        pub source_cluster_id: Option<String>,
    }

    pub struct Start {
        pub selection: TopicSelection,
        pub force: bool,
        /// The existing topics that were found fit to be taken up. No other is.
        pub reused: Vec<String>,
        pub now: Timestamp,
        pub topics: Vec<FoundTopic>,
    }

    pub struct Restart {
        pub now: Timestamp,
        pub topics: Vec<RestartedTopic>,
    }

    pub struct RestartedTopic {
        pub found: FoundTopic,
        pub vouched: VouchedTopic,
    }

    pub struct Follow {
        /// The selections by which the new topics among them were found.
        pub selections: Vec<TopicSelection>,
        pub now: Timestamp,
        pub topics: Vec<FoundTopic>,
    }

    /// A topic of the source, as the destination should have it.
    pub struct FoundTopic {
        pub name: String,
        pub id: TopicId,
        /// The id of a new copy, if the source has no id.
        pub spare_id: TopicId,
        /// The source's leader epoch of each partition.
        pub leader_epochs: Vec<LeaderEpoch>,
        pub replication_factor: i16,
        pub configs: Vec<MirrorSetting>,
        pub min_insync_replicas: i32,
        /// A running topic of this name may be a copy of an earlier one, so it must not follow.
        pub in_doubt: bool,
    }

    pub struct Steer {
        pub action: SteerAction,
        pub topics: Option<String>,
    }

    pub struct EpochRaise {
        pub topic_id: TopicId,
        pub partition: i32,
        /// Nothing happens unless the partition has this epoch still.
        pub from: LeaderEpoch,
        pub to: LeaderEpoch,
    }

    pub struct Release {
        pub broker: NodeId,
        pub highest_producer_id: ProducerId,
        pub topics: Vec<ReleasedTopic>,
    }

    pub struct ReleasedTopic {
        pub topic_id: TopicId,
        pub run: Offset,
        pub partitions: Vec<i32>,
        pub cuts: Vec<MirrorCut>,
    }
}

impl RefreshMirrorRequest {
    /// Follows the source's topics, new ones too, and no group.
    pub(crate) fn of_topics(mirror: &str) -> Self {
        let groups = Some(String::new());
        Self { mirror: mirror.into(), groups, discover: true, ..Self::default() }
    }
}
