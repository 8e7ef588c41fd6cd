//! The admin calls of cluster mirroring. Kafka has not settled their API keys, so ours start at
//! 12790. Each is flexible from version 0, and −1 stands for "unknown" in every number.

use std::collections::BTreeMap;
use std::fmt;

use bytes::Bytes;

use crate::message::coded;
pub use crate::status::Status;
use crate::synchronous::{SyncMirrorListing, SyncStatus, Withdrawal};
use crate::{LeaderEpoch, Offset, ProducerId, Timestamp, TopicId, wire_api, wire_struct};

/// The protocol type of the group that is a migration's lease, and the start of that group's name.
/// No application owns such a group.
pub const LEASE_PROTOCOL_TYPE: &str = "ferry-migrate";

wire_api!(12790, CreateMirrorRequest => CreateMirrorResponse);
wire_api!(12791, StartMirrorRequest => StartMirrorResponse);
wire_api!(12792, StopMirrorRequest => StopMirrorResponse);
wire_api!(12793, DeleteMirrorRequest => DeleteMirrorResponse);
wire_api!(12794, ListMirrorsRequest => ListMirrorsResponse);
wire_api!(12795, DescribeMirrorsRequest => DescribeMirrorsResponse);
wire_api!(12796, SyncMirrorGroupsRequest => SyncMirrorGroupsResponse);
wire_api!(12797, AlterMirrorRequest => AlterMirrorResponse);
wire_api!(12798, SteerMirrorRequest => SteerMirrorResponse);
wire_api!(12893, RestartMirrorRequest => RestartMirrorResponse);

/// A tagged field of a partition in a Fetch response to a follower: the offset at which a mirrored
/// log ends, when it has no batch from the fetched offset on.
pub const GAP_END_TAG: u32 = 12790;

/// Which log a ListOffsets or OffsetForLeaderEpoch request is about, if its partition is mirrored.
/// It travels in a tagged field, which Apache Kafka ignores. Without one, the answer waits until
/// the copy has all that its source has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Whose {
    /// The copy, however far behind it is.
    Copy = 0,
    /// The mirror's source, also after the stop. Only its end can be asked for.
    Source = 1,
    /// The log at the head of a chain of mirrors. Only its end can be asked for.
    Origin = 2,
}

impl Whose {
    const TAG: i32 = 12790;

    pub fn to_tags(self) -> BTreeMap<i32, Bytes> {
        [(Self::TAG, Bytes::from(vec![self as u8]))].into()
    }

    pub fn from_tags(tags: &BTreeMap<i32, Bytes>) -> Option<Self> {
        let value = tags.get(&Self::TAG)?;
        [Self::Copy, Self::Source, Self::Origin].into_iter().find(|it| **value == [*it as u8])
    }
}

coded! {
    unknown = -1;

    /// Where a partition is in its life. `Unknown` until its leader has loaded or stored a state.
    /// The legal transitions are with the lifecycle, in `ferry-mirror`.
    MirrorState {
        LogAlignment = 0 "LOG_ALIGNMENT",
        EpochFencing = 1 "EPOCH_FENCING",
        Mirroring = 2 "MIRRORING",
        Pausing = 3 "PAUSING",
        Paused = 4 "PAUSED",
        Stopping = 5 "STOPPING",
        Stopped = 6 "STOPPED",
        Failed = 7 "FAILED",
        UleRecovery = 8 "ULE_RECOVERY",
    }

    /// What the operator last asked of a topic.
    DesiredState {
        Mirroring = 0 "MIRRORING",
        Paused = 1 "PAUSED",
        Stopped = 2 "STOPPED",
    }

    SteerAction {
        /// Fetching and syncing stop, and the topics stay read-only.
        Pause = 0 "PAUSE",
        Resume = 1 "RESUME",
        /// FAILED partitions try again. One that the source trimmed goes on past the loss.
        Recover = 2 "RECOVER",
    }

    /// Why a partition failed. The first three are retried, up to the attempt limit.
    FailureKind {
        /// The source could not be reached, or answered with an error.
        SourceUnavailable = 0 "SOURCE_UNAVAILABLE",
        CorruptData = 1 "CORRUPT_DATA",
        /// This cluster could not write its log or its metadata.
        Destination = 2 "DESTINATION",
        SourceClusterChanged = 3 "SOURCE_CLUSTER_CHANGED",
        SourceTopicDeleted = 4 "SOURCE_TOPIC_DELETED",
        SourceTopicRecreated = 5 "SOURCE_TOPIC_RECREATED",
        /// The source no longer has records that we copied from it.
        Diverged = 6 "DIVERGED",
        /// The source deleted records before we copied them.
        SourceTrimmed = 7 "SOURCE_TRIMMED",
        /// The source mirrors the topic from this cluster.
        Loop = 8 "LOOP",
        /// The copy could begin only by destroying records here, and the start was not forced.
        NeedsForce = 9 "NEEDS_FORCE",
        /// The source deleted a key, and dropped its tombstone before we copied it.
        MissedTombstone = 10 "MISSED_TOMBSTONE",
    }

    /// What a sync did with one committed offset.
    OffsetOutcome {
        /// The destination has the source's offset.
        Synced = 0 "SYNCED",
        /// The offset lay below the destination's log, and was raised to its start.
        ClampedToStart = 1 "CLAMPED_TO_START",
        /// The offset lay past what is copied, and was lowered to the end of the copy.
        ClampedToEnd = 2 "CLAMPED_TO_END",
        /// It was skipped, because the group has members on the destination.
        GroupActive = 3 "GROUP_ACTIVE",
        /// It was skipped, because the group has committed this partition on the destination.
        CommittedOnDestination = 4 "COMMITTED_ON_DESTINATION",
        /// It was skipped, because the partition has not begun to copy or no longer matches its
        /// source.
        PartitionNotReady = 5 "PARTITION_NOT_READY",
    }
}

coded! {
    unknown = 0;

    /// Where a topic's writes go. It is `Unknown` for a topic that is only mirrored, or stopped.
    ForwardingState {
        /// They go to the source.
        Forwarded = 1 "FORWARDED",
        /// A switch has ended the forwarding, so they stay here.
        Switched = 2 "SWITCHED",
    }
}

wire_struct! {
    #[derive(Eq)]
    pub struct MirrorSetting {
        pub key: String,
        pub value: String,
    }

    /// Any broker takes it, and contacts the source itself. Repeating a call is harmless. The same
    /// name with other settings is refused with DUPLICATE_RESOURCE.
    #[derive(Debug)]
    pub struct CreateMirrorRequest {
        pub mirror: String,
        pub settings: Vec<MirrorSetting>,
        /// Checks the settings and contacts the source, but stores nothing.
        pub validate_only: bool,
    }

    #[derive(Debug)]
    pub struct CreateMirrorResponse {
        pub status: Status,
        /// The mirror was there already, with these very settings.
        pub existed: bool,
        /// It is absent if the source has not been reached yet, and a warning then says why.
        pub source_cluster_id: Option<String>,
        pub warnings: Vec<String>,
    }

    /// Any broker takes it. It starts the source's topics that match, and those that come to match
    /// later. If one of them cannot be started, none is. Repeating a call is harmless.
    #[derive(Debug)]
    pub struct StartMirrorRequest {
        pub mirror: String,
        /// These are regular expressions, separated by commas. Each must match a whole name.
        pub include: String,
        pub exclude: String,
        /// Allows the start to destroy data on the destination.
        pub force: bool,
        /// Allows it to take up a topic that exists here. A failback needs no such leave.
        pub restart: bool,
    }

    #[derive(Debug)]
    pub struct StartMirrorResponse {
        pub status: Status,
        pub topics: Vec<ChangedTopic>,
        /// These topics' logs were here already. LOG_ALIGNMENT cuts them back to match the source.
        pub reused: Vec<String>,
        pub warnings: Vec<String>,
    }

    /// Any broker takes it. It mirrors topics that exist here, on the caller's word of how each log
    /// relates to the source's. If one is not as the caller saw it, none is started. It selects no
    /// later topics. Repeating a call is harmless.
    #[derive(Debug)]
    pub struct RestartMirrorRequest {
        pub mirror: String,
        pub topics: Vec<VouchedTopic>,
    }

    #[derive(Debug)]
    pub struct VouchedTopic {
        pub name: String,
        /// This is the topic's id on the destination.
        pub topic_id: TopicId,
        /// There is one for each of its partitions on the destination, in their order.
        pub logs: Vec<VouchedLog>,
    }

    /// What the caller of a restart knows of a log on the destination.
    #[derive(Debug, Copy, Eq)]
    pub struct VouchedLog {
        /// Below it, the log was copied from the source. It is 0 if nothing was.
        pub cut: Offset,
        /// The log's end, with what its followers lack. Nothing from here on may be destroyed.
        pub end: Offset,
        /// The source has the records from `cut` to `end` at other offsets, so cutting them is no loss.
        pub is_on_source: bool,
    }

    #[derive(Debug)]
    pub struct RestartMirrorResponse {
        pub status: Status,
        pub topics: Vec<ChangedTopic>,
        pub warnings: Vec<String>,
    }

    #[derive(Debug)]
    pub struct ChangedTopic {
        pub name: String,
        pub partition_count: i32,
        /// It is false if the topic was already as the request asks.
        pub changed: bool,
    }

    /// Any broker takes it. It syncs groups one last time if the source answers, then begins the
    /// stop. The topics are writable once all their partitions are described as STOPPED.
    #[derive(Debug)]
    pub struct StopMirrorRequest {
        pub mirror: String,
        /// These are patterns, as in a start. Without them every topic stops, and discovery ends
        /// too.
        pub topics: Option<String>,
    }

    #[derive(Debug)]
    pub struct StopMirrorResponse {
        pub status: Status,
        pub topics: Vec<ChangedTopic>,
        /// How the last group sync went. Its failure does not hold up the stop.
        pub group_sync: Status,
        pub groups: Vec<GroupSync>;
        0 => pub withdrawal: Withdrawal,
    }

    /// Any broker takes it, and partitions follow a moment later. A stopped topic is left as it is.
    #[derive(Debug)]
    pub struct SteerMirrorRequest {
        pub mirror: String,
        pub action: SteerAction,
        /// These are patterns, as in a start. Without them every topic is meant.
        pub topics: Option<String>,
    }

    #[derive(Debug)]
    pub struct SteerMirrorResponse {
        pub status: Status,
        pub topics: Vec<ChangedTopic>,
    }

    /// Any broker takes it. It sets these settings and keeps the others.
    #[derive(Debug)]
    pub struct AlterMirrorRequest {
        pub mirror: String,
        pub settings: Vec<MirrorSetting>,
    }

    #[derive(Debug)]
    pub struct AlterMirrorResponse {
        pub status: Status,
        pub warnings: Vec<String>,
    }

    /// Any broker takes it. It is refused until every partition is STOPPED. The topics stay.
    #[derive(Debug)]
    pub struct DeleteMirrorRequest {
        pub mirror: String,
    }

    #[derive(Debug)]
    pub struct DeleteMirrorResponse {
        pub status: Status;
        0 => pub warnings: Vec<String>,
    }

    /// Any broker takes it.
    #[derive(Debug)]
    pub struct ListMirrorsRequest {
        /// Without a name, every mirror is listed. An unknown name gives an empty list.
        pub mirror: Option<String>,
    }

    #[derive(Debug)]
    pub struct ListMirrorsResponse {
        pub status: Status,
        pub mirrors: Vec<MirrorListing>;
        /// The mirror on another cluster for which this one waits, or did until it was detached.
        0 => pub awaited: Vec<SyncMirrorListing>,
    }

    #[derive(Debug)]
    pub struct MirrorListing {
        pub name: String,
        pub source_bootstrap: String,
        pub source_cluster_id: Option<String>,
        pub topic_count: i32,
        pub stopped_topic_count: i32,
    }

    /// It goes to every broker, and each answers for the partitions that it leads.
    #[derive(Debug)]
    pub struct DescribeMirrorsRequest {
        /// Without a name, every mirror is described. An unknown name gives RESOURCE_NOT_FOUND.
        pub mirror: Option<String>,
    }

    #[derive(Debug)]
    pub struct DescribeMirrorsResponse {
        pub status: Status,
        pub mirrors: Vec<MirrorDescription>,
    }

    #[derive(Debug)]
    pub struct MirrorDescription {
        pub name: String,
        /// When topics, configs and groups were last all brought up to date.
        pub last_refresh: Timestamp,
        /// What went wrong in the latest attempt to do so.
        pub refresh_errors: Vec<String>,
        pub topics: Vec<MirroredTopic>;
        /// They are in the order of their names.
        0 => pub mirrored_back: Vec<PartitionMirroredBack>,
        1 => pub gaps_back: Vec<GapBack>,
    }

    /// Offsets that were empty here before they could be mirrored back. One entry spans all such of
    /// its kind in a partition.
    #[derive(Debug)]
    pub struct GapBack {
        pub topic: String,
        pub topic_id: TopicId,
        pub partition: i32,
        pub offsets: OffsetRange,
        /// Retention or DeleteRecords emptied them, and not compaction.
        pub is_trimmed: bool,
    }

    /// One partition that is mirrored back. Only its leader knows more than its name.
    #[derive(Debug)]
    pub struct PartitionMirroredBack {
        pub topic: String,
        pub partition: i32,
        /// The source has every earlier offset.
        pub source_offset: Offset,
        /// The last stable offset here, which is as far as the source can get.
        pub destination_offset: Offset,
        pub error_message: Option<String>,
        /// The source has something else at this offset, so the partition has stopped for good.
        pub diverged_at: Offset,
    }

    #[derive(Debug)]
    pub struct MirroredTopic {
        pub name: String,
        pub topic_id: TopicId,
        /// It rises with each start of the topic.
        pub run: Offset,
        pub desired_state: DesiredState,
        pub partition_count: i32,
        pub partitions: Vec<MirroredPartition>;
        0 => pub forwarding: ForwardingState,
        1 => pub sync: SyncStatus,
    }

    #[derive(Debug)]
    pub struct MirroredPartition {
        pub partition: i32,
        pub state: MirrorState,
        /// This is the epoch of the leader that answered.
        pub leader_epoch: LeaderEpoch,
        /// The source's high watermark. It is unknown before the first fetch, and once it is stale.
        pub source_offset: Offset,
        /// The destination's high watermark. Once there is a cut, it is the cut.
        pub destination_offset: Offset,
        /// The oldest record that is not copied reached the source at most this long ago, unless it
        /// was there before this leader took the partition up.
        pub lag_ms: i64,
        /// How many attempts have failed since the last good fetch.
        pub retry_attempt: i32,
        /// It has a meaning only if there is an `error_message`.
        pub failure: FailureKind,
        pub error_message: Option<String>,
        /// The partition is FAILED and will not be retried.
        pub needs_operator: bool,
        /// How many bytes this leader has copied since it took the partition up.
        pub bytes_copied: i64,
        /// How many batches it has converted since then from a format older than Kafka 0.11.
        pub converted_batches: i64,
        /// The copy came late to offsets that the source had compacted away, and its keys have not
        /// been found equal to the source's since. Its lag is not shown as zero meanwhile.
        pub may_miss_tombstones: bool,
        /// Transactions that the copied log has begun and not ended.
        pub open_transactions: Vec<OpenTransaction>,
        /// What the source deleted before it was copied, oldest first.
        pub lost_ranges: Vec<OffsetRange>,
        /// What this run cut from the local log so as to match the source, oldest first.
        pub truncated_ranges: Vec<OffsetRange>,
        /// A stop sets this to the offset after the last mirrored one. The stop's markers lie from
        /// here.
        pub cut_offset: Offset,
        /// A stop sets this to the leader epoch of the last mirrored batch, if there was one.
        pub cut_epoch: LeaderEpoch;
        /// Since when the copy has all that the source acknowledges. It is 0 if it may lack some.
        0 => pub synchronous_since: Timestamp,
    }

    /// Where a stop ended a copy. Up to there the two logs were equal.
    #[derive(Debug, Copy, Eq)]
    pub struct MirrorCut {
        pub partition: i32,
        pub offset: Offset,
        /// This is the leader epoch of the last mirrored batch, if it had one.
        pub epoch: LeaderEpoch,
        /// The end of the stop's own markers. It is `offset` if no transaction was open.
        pub sealed_end: Offset,
        /// The copy's leader epoch at the stop. All that was written there since has a later one.
        pub stop_epoch: LeaderEpoch,
    }

    #[derive(Debug, Copy, Eq)]
    pub struct OpenTransaction {
        pub producer_id: ProducerId,
        pub first_offset: Offset,
    }

    /// The offsets from `start` up to, but without, `end`.
    #[derive(Debug, Copy, Eq)]
    pub struct OffsetRange {
        pub start: Offset,
        pub end: Offset,
    }

    /// Any broker takes it.
    #[derive(Debug)]
    pub struct SyncMirrorGroupsRequest {
        pub mirror: String,
        /// Patterns that narrow the mirror's own group filter.
        pub groups: Option<String>;
        /// New topics are looked for first.
        0 => pub discover: bool,
    }

    #[derive(Debug)]
    pub struct SyncMirrorGroupsResponse {
        pub status: Status,
        pub groups: Vec<GroupSync>,
    }

    /// A group that has offsets on the source for a topic being mirrored, or could not be read.
    #[derive(Debug)]
    pub struct GroupSync {
        pub group: String,
        pub status: Status,
        pub offsets: Vec<OffsetSync>,
    }

    #[derive(Debug)]
    pub struct OffsetSync {
        pub topic: String,
        pub partition: i32,
        pub outcome: OffsetOutcome,
        pub source_offset: Offset,
        /// What the group has on the destination now, where the sync learned it.
        pub destination_offset: Offset,
    }
}

/// Leaves the value out, since it may be a secret.
impl fmt::Debug for MirrorSetting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}=…", self.key)
    }
}

impl PartitionMirroredBack {
    pub fn unknown(topic: &str, partition: i32) -> Self {
        Self {
            topic: topic.into(),
            partition,
            source_offset: Offset::NONE,
            destination_offset: Offset::NONE,
            error_message: None,
            diverged_at: Offset::NONE,
        }
    }

    pub fn lag(&self) -> Option<i64> {
        Some((self.destination_offset.known()? - self.source_offset.known()?).max(0))
    }
}

impl MirroredPartition {
    /// A partition of which nothing is known. Unlike the default, it claims no offset.
    pub fn unknown(partition: i32) -> Self {
        Self {
            partition,
            leader_epoch: LeaderEpoch::NONE,
            lag_ms: -1,
            source_offset: Offset::NONE,
            destination_offset: Offset::NONE,
            cut_offset: Offset::NONE,
            cut_epoch: LeaderEpoch::NONE,
            ..Self::default()
        }
    }

    /// How many offsets the copy is behind; unknown whenever either side's offset is.
    pub fn lag(&self) -> Option<i64> {
        Some((self.source_offset.known()? - self.destination_offset.known()?).max(0))
    }
}

impl fmt::Display for OffsetRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} to {}", self.start, self.end + -1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fields::{Reader, encoded};
    use crate::frame::{decode_request, encode_request};

    #[test]
    fn a_request_keeps_its_bytes() {
        let request = StopMirrorRequest { mirror: "m".into(), topics: Some("a".into()) };
        let frame = encode_request(&request, 0, 7, "c").unwrap();
        assert_eq!(&frame[4..], b"\x31\xf8\0\0\0\0\0\x07\0\x01c\0\x02m\x02a\0");
        assert_eq!(decode_request::<StopMirrorRequest>(frame.slice(4..), 0).unwrap().1, request);
    }

    #[test]
    fn a_state_from_a_newer_broker_reads_as_unknown() {
        assert_eq!(&encoded(&MirrorState::Stopped)[..], [6]);
        assert_eq!(&encoded(&MirrorState::Unknown)[..], [0xff]);
        assert_eq!(Reader::new(&[99], true).get(), Ok(MirrorState::Unknown));
    }

    #[test]
    fn lag_is_unknown_without_a_source_offset() {
        let mut partition = MirroredPartition::unknown(0);
        partition.destination_offset = Offset(5);
        assert_eq!(partition.lag(), None);
        partition.source_offset = Offset(8);
        assert_eq!(partition.lag(), Some(3));
    }

    #[test]
    fn settings_hide_their_values() {
        let setting = MirrorSetting { key: "sasl.jaas.config".into(), value: "hunter2".into() };
        assert!(!format!("{setting:?}").contains("hunter2"));
    }
}
