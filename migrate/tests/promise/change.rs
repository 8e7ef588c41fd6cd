//! What applications, operators and accidents do to a cluster.

use std::fmt;
use std::ops::Range;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use ferry_wire::security::Acl;
use ferry_wire::{Timestamp, TopicPartition};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Source,
    Destination,
}

#[derive(Debug, Clone)]
pub enum Change {
    Create {
        topic: String,
        partitions: i32,
    },
    Delete {
        topic: String,
    },
    Grow {
        topic: String,
        partitions: i32,
    },
    /// No two records of a run have the same serial number.
    Write {
        place: TopicPartition,
        serials: Range<u32>,
    },
    /// A consumer joins the group and leaves again, as it must to read.
    Join {
        group: String,
    },
    Commit {
        group: String,
        place: TopicPartition,
        offset: i64,
    },
    DeleteGroup {
        group: String,
    },
    Trim {
        place: TopicPartition,
        before: i64,
    },
    Alter {
        topic: String,
        key: &'static str,
        value: Option<&'static str>,
    },
    Grant(Acl),
    Revoke(Acl),
    Quota {
        user: String,
        rate: Option<u32>,
    },
    AddUser {
        user: String,
    },
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Write { place, serials } => write!(f, "Write records {serials:?} to {place}"),
            Self::Commit { group, place, offset } => {
                write!(f, "Commit {offset} for {group} in {place}")
            }
            Self::Trim { place, before } => write!(f, "Trim {place} before {before}"),
            Self::Grant(acl) => write!(f, "Grant {acl}"),
            Self::Revoke(acl) => write!(f, "Revoke {acl}"),
            _ => write!(f, "{self:?}"),
        }
    }
}

/// The key, value and timestamp of the record with this serial number. It is so small that,
/// alone in its batch, it passes a size limit that is meant as a fence.
pub fn record(serial: u32) -> (String, String, Timestamp) {
    // Recent enough that no retention takes a record.
    static TIME: LazyLock<SystemTime> =
        LazyLock::new(|| SystemTime::now() - Duration::from_secs(600));
    (format!("k{serial}"), format!("v{serial}"), Timestamp::from(*TIME))
}
