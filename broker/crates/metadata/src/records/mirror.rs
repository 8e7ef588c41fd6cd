//! Mirror metadata: a kind, a version and a body, inside a tagged field of a `NoOpRecord`.

use std::fmt;

use ferry_wire::fields::{Reader, Writer};
use ferry_wire::forwarding::{SwitchPhase, TopicFence};
use ferry_wire::mirror::{
    DesiredState, ForwardingState, GapBack, MirrorCut, MirrorSetting, VouchedLog,
};
use ferry_wire::{Offset, Timestamp, TopicId, WireError, wire_struct};

use super::{AwaitedMirror, Conclusion, NoOp, Record, SyncMirror};

wire_struct! {
    /// A named link to a source cluster.
    pub struct Mirror {
        pub name: String,
        /// The settings, in the order of their keys.
        pub settings: Vec<MirrorSetting>,
        /// The source's cluster id. It is pinned at first contact.
        pub source_cluster_id: Option<String>,
        /// A new topic of the source is started if one of these takes it.
        pub selections: Vec<TopicSelection>;
        0 => pub forwarding: Forwarding,
        /// It has had a term, so its source may still wait for it.
        1 => pub has_been_synchronous: bool,
        2 => pub back: MirrorBack,
        /// They outlast `back`, since a rollback must tell of them.
        3 => pub gaps_back: Vec<GapBack>,
        4 => pub switched_groups: Vec<SwitchedGroup>,
    }

    /// A group that reads no topic, and has moved. It has no offsets by which to tell that once its
    /// members have left.
    #[derive(Debug)]
    pub struct SwitchedGroup {
        pub group: String,
        /// It lives here for as long as this topic, with which it moved, stays switched.
        pub topic: String,
    }

    /// What a mirror writes back to its source. While `topics` is empty, all fields are.
    #[derive(Debug)]
    pub struct MirrorBack {
        /// The stopped topics, in the order of their names.
        pub topics: Vec<String>,
        /// A topic's part of it is lifted when that topic first has something to write.
        pub fence: Vec<TopicFence>,
        /// A topic that no mirror has filled goes back too if one of these takes it.
        pub selections: Vec<TopicSelection>,
        /// These topics never do. They are in the order of their names.
        pub passed_over: Vec<String>,
    }

    /// How a mirror passes its clients' calls on to its source. Only one mirror does so at a time,
    /// since a call about a group or a transaction does not say which source it is for.
    #[derive(Debug)]
    pub struct Forwarding {
        /// It is set while any topic is forwarded. Otherwise all fields have their defaults.
        pub is_on: bool,
        /// A topic that the mirror creates is forwarded if one of these takes it.
        pub selections: Vec<TopicSelection>,
        /// The source lets everyone use what has no ACL.
        pub is_source_open: bool,
        pub switch: Switch;
        /// The fence of the last switch that was called off.
        0 => pub called_off: Vec<TopicFence>,
        1 => pub called_off_at: Timestamp,
    }

    /// A switch that is not decided. The decision removes it, and stops its topics.
    #[derive(Debug)]
    pub struct Switch {
        pub id: uuid::Uuid,
        pub phase: SwitchPhase,
        /// The topics to promote, in the order of their names.
        pub topics: Vec<String>,
        /// No other topic is forwarded, so every transactional id moves too.
        pub is_last: bool,
        /// The groups that move, in the order of their names. Until the decision they live on the
        /// source, whatever has been staged here.
        pub groups: Vec<String>,
        /// It is stored before it is raised, so that any broker can lift it.
        pub fence: Vec<TopicFence>,
    }

    /// Says that a mirror created an ACL, and so may remove it.
    #[derive(Debug)]
    pub(crate) struct MirroredAcl {
        pub id: uuid::Uuid,
        pub mirror: String,
    }

    /// Says that somebody deleted a grant on a topic which the mirror had stopped, so that the
    /// mirror does not copy it again.
    #[derive(Debug, Eq, PartialOrd, Ord)]
    pub(crate) struct RevokedAcl {
        pub mirror: String,
        pub acl: ferry_wire::security::Acl,
    }

    /// Says when a mirror created a topic. An earlier topic may have had the same id.
    #[derive(Debug)]
    pub(crate) struct MirrorCreation {
        pub topic_id: TopicId,
        pub offset: Offset,
    }

    /// Two comma-separated lists of patterns.
    #[derive(Debug, Eq)]
    pub struct TopicSelection {
        pub include: String,
        pub exclude: String,
    }

    /// A topic's place in its mirror, from the start until the mirror is deleted.
    #[derive(Debug, Eq)]
    pub struct TopicMirror {
        pub topic_id: TopicId,
        pub mirror: String,
        /// The metadata offset of the start. It tells this copy from an earlier one of the same
        /// topic, which would have the same id.
        pub run: Offset,
        pub started: Timestamp,
        /// The topic's id on the source. It is [`TopicId::NONE`] while the source has no topic ids.
        pub source_topic_id: TopicId,
        pub desired: DesiredState,
        /// It counts the requests to recover failed partitions.
        pub recoveries: i32,
        /// How many partitions are mirrored. After a stop, the topic may gain more.
        pub partition_count: i32,
        /// The partitions whose stop has begun and not ended, in rising order.
        pub stopping: Vec<i32>,
        /// The configs that the mirror set, and so may remove.
        pub copied_configs: Vec<String>,
        /// The value that the stop applies. It is −1 to leave the destination's in force.
        pub min_insync_replicas: i32,
        /// The topic was here before this start, so its logs may differ from the source's.
        pub reused: bool,
        /// The operator allows those logs to be destroyed.
        pub force: bool,
        /// Where the copy last ended, in the order of the partitions. A restart inherits them.
        pub cuts: Vec<MirrorCut>;
        /// What the caller of this run's restart said of each log, in the order of the partitions.
        0 => pub vouched: Vec<VouchedLog>,
        1 => pub forwarding: ForwardingState,
        /// What the switch has left on the source.
        2 => pub fence: TopicFence,
        /// With `mode=sync`, the term that all running topics share. A stop leaves it. Otherwise
        /// it is 0.
        3 => pub term: Offset,
        4 => pub conclusion: Conclusion,
    }
}

impl fmt::Debug for Mirror {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mirror").field("name", &self.name).finish_non_exhaustive()
    }
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum MirrorRecord {
    /// Creates or replaces a mirror.
    Mirror(Mirror),
    /// Removes a mirror. Its topics stay, as ordinary ones.
    RemoveMirror(String),
    /// Creates or replaces a topic's place in a mirror.
    Topic(TopicMirror),
    Acl(MirroredAcl),
    RevokedAcl(RevokedAcl),
    Creation(MirrorCreation),
    SyncMirror(SyncMirror),
    Awaited(AwaitedMirror),
}

impl MirrorRecord {
    pub(crate) fn decode(bytes: &[u8]) -> Result<Self, WireError> {
        let mut input = Reader::new(bytes, true);
        match (input.varint()?, input.varint()?) {
            (0, 0) => input.get().map(Self::Mirror),
            (1, 0) => input.get().map(Self::RemoveMirror),
            (2, 0) => input.get().map(Self::Topic),
            (3, 0) => input.get().map(Self::Acl),
            (4, 0) => input.get().map(Self::RevokedAcl),
            (5, 0) => input.get().map(Self::Creation),
            (6, 0) => input.get().map(Self::SyncMirror),
            (7, 0) => input.get().map(Self::Awaited),
            (kind, version) => Err(WireError::malformed(format!(
                "mirror record {kind}, version {version} is unknown to this release of Ferry"
            ))),
        }
    }
}

impl From<MirrorRecord> for Record {
    fn from(record: MirrorRecord) -> Self {
        let mut out = Writer::new(true);
        match &record {
            MirrorRecord::Mirror(mirror) => out.varint(0).varint(0).put(mirror),
            MirrorRecord::RemoveMirror(name) => out.varint(1).varint(0).put(name),
            MirrorRecord::Topic(topic) => out.varint(2).varint(0).put(topic),
            MirrorRecord::Acl(acl) => out.varint(3).varint(0).put(acl),
            MirrorRecord::RevokedAcl(acl) => out.varint(4).varint(0).put(acl),
            MirrorRecord::Creation(creation) => out.varint(5).varint(0).put(creation),
            MirrorRecord::SyncMirror(mirror) => out.varint(6).varint(0).put(mirror),
            MirrorRecord::Awaited(awaited) => out.varint(7).varint(0).put(awaited),
        };
        Self::NoOp(NoOp { mirror: Some(out.take()) })
    }
}
