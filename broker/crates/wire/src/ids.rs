//! Newtypes for the numbers and names that are easy to mix up.

use std::fmt;
use std::ops::{Add, Sub};
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use kafka_protocol::messages::TopicName;
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use crate::WireError;
use crate::fields::{Field, Reader, Writer};

macro_rules! number {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub $inner);

        impl $name {
            /// The wire's way to say "none".
            pub const NONE: Self = Self(-1);

            /// Returns `None` for any negative value.
            pub fn known(self) -> Option<Self> {
                (self.0 >= 0).then_some(self)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl Add<$inner> for $name {
            type Output = Self;

            fn add(self, step: $inner) -> Self {
                Self(self.0.saturating_add(step))
            }
        }

        impl Field for $name {
            fn write(&self, out: &mut Writer) {
                self.0.write(out);
            }

            fn read(input: &mut Reader<'_>) -> Result<Self, WireError> {
                input.get().map(Self)
            }
        }
    };
}

number!(
    /// A position in a partition.
    Offset(i64)
);
number!(
    /// Counts a partition's (or the quorum's) leader changes.
    LeaderEpoch(i32)
);
number!(NodeId(i32));
number!(ProducerId(i64));
number!(ProducerEpoch(i16));

impl LeaderEpoch {
    /// The epoch to which a mirror's stop leaps from this one. Every log takes a leap so long to
    /// mean that the producers before it belong to another cluster, and forgets them.
    ///
    /// KIP-1279 says that with a control record. But some clients hand any record to the
    /// application, and fail on a batch that has none. An epoch takes no offset, and still reaches
    /// every replica and every mirror. Elections do not make such a leap between two writes.
    pub fn after_stop(self) -> Self {
        self + 100_000
    }

    /// The epoch to which a switch leaps from this one. It too marks the end of a copy, but the
    /// producers live on, since they have been writing through this cluster.
    pub fn after_switch(self) -> Self {
        self + 50_000
    }
}

impl ProducerId {
    /// Apache Kafka counts its ids from zero, and never comes this far.
    const FIRST_IN_A_RANGE: i64 = 1 << 62;
    const RANGE_BITS: u32 = 40;
    /// The last range is no cluster's. Records that go back to a source are written under its ids.
    pub const FIRST_OF_REPLAYS: Self = Self(i64::MAX >> Self::RANGE_BITS << Self::RANGE_BITS);

    /// The first of the ids that only this cluster gives out, so that its producers can write to
    /// another cluster.
    pub fn range_of_cluster(cluster_id: &str) -> Self {
        // The last range is left out, so that every range has an end.
        let ranges = (Self::FIRST_IN_A_RANGE >> Self::RANGE_BITS) - 1;
        let number = i64::from(crc32c::crc32c(cluster_id.as_bytes())) % ranges;
        Self(Self::FIRST_IN_A_RANGE + (number << Self::RANGE_BITS))
    }

    /// The first id of the cluster's range that this id lies in, if it lies in any.
    pub fn range(self) -> Option<Self> {
        let first = self.0 >> Self::RANGE_BITS << Self::RANGE_BITS;
        (self.0 >= Self::FIRST_IN_A_RANGE).then_some(Self(first))
    }
}

impl Sub for Offset {
    type Output = i64;

    fn sub(self, earlier: Self) -> i64 {
        self.0.saturating_sub(earlier.0)
    }
}

/// Tells a topic from an earlier one of the same name. Displays as Kafka prints it.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TopicId(pub Uuid);

impl TopicId {
    pub const NONE: Self = Self(Uuid::nil());

    pub fn known(self) -> Option<Self> {
        (self != Self::NONE).then_some(self)
    }
}

impl fmt::Display for TopicId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format_uuid(self.0))
    }
}

impl fmt::Debug for TopicId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Field for TopicId {
    fn write(&self, out: &mut Writer) {
        self.0.write(out);
    }

    fn read(input: &mut Reader<'_>) -> Result<Self, WireError> {
        input.get().map(Self)
    }
}

/// Displays as `topic-partition`, which is also its folder's name.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TopicPartition {
    pub topic: Arc<str>,
    pub partition: i32,
}

impl TopicPartition {
    pub fn new(topic: impl Into<Arc<str>>, partition: i32) -> Self {
        Self { topic: topic.into(), partition }
    }
}

impl fmt::Display for TopicPartition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.topic, self.partition)
    }
}

/// Kafka's text form of an id: 22 characters of URL-safe base64.
pub fn format_uuid(id: Uuid) -> String {
    URL_SAFE_NO_PAD.encode(id.as_bytes())
}

pub fn parse_uuid(text: &str) -> Option<Uuid> {
    Uuid::from_slice(&URL_SAFE_NO_PAD.decode(text).ok()?).ok()
}

/// A fresh id whose text does not start with a dash, which command lines would take for a flag.
pub fn random_uuid() -> Uuid {
    loop {
        let id = Uuid::new_v4();
        if !format_uuid(id).starts_with('-') {
            return id;
        }
    }
}

/// A string as messages carry it.
pub fn text(value: impl Into<String>) -> StrBytes {
    StrBytes::from_string(value.into())
}

pub fn topic_name(name: &str) -> TopicName {
    TopicName(text(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_print_as_kafka_prints_them() {
        let metadata_topic = Uuid::from_u128(1);
        assert_eq!(format_uuid(metadata_topic), "AAAAAAAAAAAAAAAAAAAAAQ");
        assert_eq!(parse_uuid("AAAAAAAAAAAAAAAAAAAAAQ"), Some(metadata_topic));
        assert_eq!(parse_uuid("AAAA"), None);
    }
}
