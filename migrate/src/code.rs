//! The codes of findings. Scripts and a playbook's `accept` rely on their names.

use std::fmt;

use serde::{Serialize, Serializer};

use crate::playbook::KnownCodes;

macro_rules! codes {
    (
        settled { $($settled:ident $name:literal,)* }
        open { $($open:ident $label:literal $remedy:literal,)* }
        preflight { $($advice:ident $word:literal,)* }
    ) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Code {
            $($settled,)*
            $($open,)*
            $($advice,)*
        }

        impl Code {
            /// These codes leave a finding open, and so can be accepted.
            pub const OPEN: &[Self] = &[$(Self::$open),*];

            #[cfg(test)]
            pub const SETTLED: &[Self] = &[$(Self::$settled),*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$settled => $name,)*
                    $(Self::$open => $label,)*
                    $(Self::$advice => $word,)*
                }
            }

            pub fn remedy(self) -> Option<&'static str> {
                match self {
                    $(Self::$open => Some($remedy),)*
                    _ => None,
                }
            }
        }
    };
}

codes! {
    settled {
        ChangedOnDestination "changed_on_destination",
        Clamped "clamped",
        Copied "copied",
        Equal "equal",
        Excluded "excluded",
        Mirrored "mirrored",
        MovedOn "moved_on",
        Retired "retired",
        Returned "returned",
        Unchanged "unchanged",
        Waiting "waiting",
    }
    open {
        AclMissing "acl_missing" "Create the ACL on the destination, or delete it on the source.",
        AclRevoked "acl_revoked" "Delete the ACL on the destination.",
        Authorizer "authorizer"
            "Give the destination the source's authorizer.class.name and allow.everyone.if.no.acl.found.",
        Behind "behind" "Stop the source's producers, and let the copy catch up.",
        BrokerSetting "broker_setting" "Give the destination's brokers the source's value.",
        CommittedAfterCut "committed_after_cut"
            "Move that consumer, and set its position on the destination with kafka-consumer-groups.",
        ConfigDiffers "config_differs" "Give the topic the same value on both clusters.",
        DestinationFenced "destination_fenced"
            "Delete the ACL that denies User:* to write, and any beside it that allows User:* everything. A rollback leaves them, as does a migration away from there.",
        Hidden "hidden"
            "Grant this client Describe on the cluster, and Read and DescribeConfigs on every selected topic.",
        LeadersDisagree "leaders_disagree"
            "Give the source's brokers the same default, or set the value on the topic.",
        NeverCopied "never_copied" "Copy those records from the source yourself.",
        NotCopying "not_copying" "`migrate status` shows what holds the mirror up.",
        NotMoved "not_moved"
            "Add a wave that takes the topic, or move it with a playbook of its own.",
        OpenTransaction "open_transaction" "Let the transaction end or time out.",
        PasswordUnseen "password_unseen"
            "Give `source.zookeeper`, or make sure yourself that the passwords are the same.",
        Permission "permission" "Grant this client the rights that docs/security.md lists.",
        PositionDiffers "position_differs"
            "Stop the group's consumers on the destination, and reset or delete its offsets there. Use `move_groups` for consumers that move early.",
        PositionMissing "position_missing"
            "Stop the group's consumers on the destination, so that the mirror can set its position. After the cut, set it with kafka-consumer-groups.",
        QuotaDiffers "quota_differs" "Give both clusters the same quota.",
        RecordsDiffer "records_differ" "Keep both clusters as they are, to find the cause.",
        RecordsMissing "records_missing" "Keep the source, which still has those records.",
        TombstoneMissed "tombstone_missed"
            "`migrate verify` names any such key. If it names none, accept this.",
        TopicMissing "topic_missing" "Find out who deleted the topic, and keep the source if it still has it.",
        TopicReplaced "topic_replaced" "Find out who deleted the topic, and which one to keep.",
        TopicVanished "topic_vanished"
            "Stop the topic with kafka-cluster-mirrors, and delete it on the destination.",
        UnreadDropped "unread_dropped" "Let the group read those records from the source.",
        Unseen "unseen" "Bring that part of the cluster back, and run this again.",
        Unsupported "unsupported" "Ferry cannot carry it over. Remove it from the source.",
        UserDiffers "user_differs" "Give the user the same password on both clusters, or delete it on both.",
        WrittenAfterCut "written_after_cut"
            "Stop that producer, and copy its records to the destination yourself.",

        // Only a rollback has these, and the run after it.
        AclNotReturned "acl_not_returned" "Make the same change to the source's ACLs.",
        ConfigNotReturned "config_not_returned"
            "Give the source's topic that value, or grant this client AlterConfigs on it. If the source has no such config, accept this.",
        CopiedTwice "copied_twice" "Compare the two logs yourself before you accept this.",
        HeadersLost "headers_lost"
            "Raise the topic's message.format.version on the source. If you accept this, records go back without headers.",
        KeyNotDeleted "key_not_deleted"
            "If you accept this, those keys keep their old values on the source, until you write tombstones for them there.",
        KeyMissing "key_missing"
            "Set cleanup.policy=delete on the source's topic. If you accept this, those records stay behind.",
        NotReturned "not_returned"
            "Create the topics and partitions that the source lacks, stop the destination's producers, and roll back again.",
        OffsetsShifted "offsets_shifted"
            "Mend the cause if you can. If you accept this, the committed records go back at other offsets, and the offset map translates them.",
        OnlyOnDestination "only_on_destination"
            "Save those records if you need them. If you accept this, moving the topic again removes them.",
        PositionNotReturned "position_not_returned"
            "Stop the group's consumers, and give it the same position on both clusters with kafka-consumer-groups.",
        PositionRewound "position_rewound"
            "Let the group read on, or move it forward with kafka-consumer-groups.",
        QuotaNotReturned "quota_not_returned" "Make the same change to the source's quotas.",
        RecordTooLarge "record_too_large"
            "Raise the topic's max.message.bytes on the source. If you accept this, those records stay behind.",
        RecordsLost "records_lost" "No rollback can bring those records back.",
        StillConsumed "still_consumed" "Stop the applications on both clusters.",
        TimestampRefused "timestamp_refused"
            "Raise the topic's limits on timestamps on the source. If you accept this, those records stay behind.",
        TimestampsChanged "timestamps_changed"
            "Set message.timestamp.type=CreateTime on the source's topic. If you accept this, records go back with new timestamps.",
        TooFewReplicas "too_few_replicas"
            "Bring the source's replicas back, or lower the topic's min.insync.replicas.",
        TopicDeleted "topic_deleted" "Delete the topic on the source too, or keep it as it was at the cut.",
        UserNotReturned "user_not_returned"
            "Make the same change to the source's users: no password can be read from the destination.",
        WrittenOnBoth "written_on_both" "Write the right value of each such key to the source.",
    }
    preflight {
        ActiveGroups "active_groups",
        Disk "disk",
        DroppedConfig "dropped_config",
        Fence "fence",
        Hook "hook",
        Identity "identity",
        NameClash "name_clash",
        NoLeader "no_leader",
        OldFormat "old_format",
        ReplicationFactor "replication_factor",
        Retention "retention",
        Selection "selection",
        Torn "torn",
        Transactions "transactions",
        Unreachable "unreachable",
        Version "version",
        WayBack "way_back",
        Zookeeper "zookeeper",
        ZookeeperGroups "zookeeper_groups",
    }
}

impl Code {
    /// The codes that a preflight gives, and that its `ignore` therefore takes.
    pub const IGNORABLE: &[Self] = &[
        Self::ActiveGroups,
        Self::Authorizer,
        Self::BrokerSetting,
        Self::DestinationFenced,
        Self::Disk,
        Self::DroppedConfig,
        Self::Fence,
        Self::Hidden,
        Self::Hook,
        Self::Identity,
        Self::NameClash,
        Self::NoLeader,
        Self::OldFormat,
        Self::Permission,
        Self::ReplicationFactor,
        Self::Retention,
        Self::Selection,
        Self::Torn,
        Self::Transactions,
        Self::Unreachable,
        Self::Unseen,
        Self::Unsupported,
        Self::Version,
        Self::WayBack,
        Self::Zookeeper,
        Self::ZookeeperGroups,
    ];

    /// Whether it leaves a finding of an account open.
    pub fn is_open(self) -> bool {
        self.remedy().is_some()
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl Serialize for Code {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(self.name())
    }
}

/// The codes that a playbook may name.
pub fn known_to_playbooks() -> KnownCodes {
    let names = |codes: &[Code]| codes.iter().map(|code| code.name()).collect();
    KnownCodes { in_accept: names(Code::OPEN), in_ignore: names(Code::IGNORABLE) }
}
