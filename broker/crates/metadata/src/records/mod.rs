//! The records of `__cluster_metadata`, in the versions of `metadata.version` 27.

mod broker;
pub(crate) mod directory;
mod mirror;
mod partition;
mod security;
mod synchronous;

use bytes::Bytes;
use ferry_wire::fields::{Field, Reader, Writer, encoded};
use ferry_wire::security::ScramCredential;
use ferry_wire::{NodeId, ProducerId, TopicId, WireError, wire_struct};

pub use broker::{Broker, BrokerChange, BrokerFeature, BrokerRemoval, Endpoint};
pub use directory::ReplicaHealth;
pub use mirror::{
    Forwarding, Mirror, MirrorBack, Switch, SwitchedGroup, TopicMirror, TopicSelection,
};
pub(crate) use mirror::{MirrorCreation, MirrorRecord, MirroredAcl, RevokedAcl};
pub use partition::{Partition, PartitionChange};
pub use security::{
    AclEntry, AclRemoval, CredentialRemoval, DelegationToken, QuotaChange, TokenRemoval,
};
pub use synchronous::{AwaitedMirror, Conclusion, DecidedCommit, SyncMirror};

use crate::config::Resource;

/// The tag under which mirror metadata rides in Kafka's own records. Apache Kafka skips unknown
/// tags, but exits on an unknown record type.
const MIRROR_TAG: u32 = 12790;

const FRAME_VERSION: u32 = 1;

wire_struct! {
    #[derive(Debug)]
    pub struct TopicCreation {
        pub name: String,
        pub id: TopicId,
    }

    #[derive(Debug)]
    pub struct TopicRemoval {
        pub id: TopicId,
    }

    /// Sets a config, or with no value removes it.
    #[derive(Debug)]
    pub struct ConfigEntry {
        pub resource_type: i8,
        pub resource_name: String,
        pub name: String,
        pub value: Option<String>,
    }

    /// Empties the lists of eligible leaders, after a change of `min.insync.replicas`.
    #[derive(Debug)]
    pub struct EligibleClearance {
        /// The topic's name. An empty one stands for every topic.
        pub topic: String,
    }

    #[derive(Debug)]
    pub struct FeatureLevel {
        pub name: String,
        pub level: i16,
    }
}

impl ConfigEntry {
    pub(crate) fn new(resource: &Resource, name: &str, value: Option<&String>) -> Self {
        let (resource_type, resource_name) = resource.to_wire();
        Self { resource_type, resource_name, name: name.into(), value: value.cloned() }
    }
}

/// Every id below `next` is taken.
#[derive(Debug, Clone, PartialEq)]
pub struct ProducerIds {
    pub broker: NodeId,
    pub broker_epoch: i64,
    pub next: ProducerId,
    /// This field is Ferry's own. Blocks that start below this are void, since mirrored data may
    /// use them.
    pub floor: Option<ProducerId>,
}

impl Field for ProducerIds {
    fn write(&self, out: &mut Writer) {
        out.put(&self.broker).put(&self.broker_epoch).put(&self.next);
        out.tags(&[(MIRROR_TAG, self.floor.as_ref().map(encoded))]);
    }

    fn read(input: &mut Reader<'_>) -> Result<Self, WireError> {
        let mut ids = Self {
            broker: input.get()?,
            broker_epoch: input.get()?,
            next: input.get()?,
            floor: None,
        };
        input.tags(|tag, field| {
            if tag == MIRROR_TAG {
                ids.floor = Some(field.get()?);
            }
            Ok(())
        })?;
        Ok(ids)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum RecordError {
    #[error(
        "metadata record type {kind}, version {version} is unknown to this release of Ferry; \
         start the release, or the Apache Kafka, that wrote it"
    )]
    Unknown { kind: u32, version: u32 },
    #[error("a metadata record is damaged: {0}")]
    Damaged(#[from] WireError),
}

macro_rules! records {
    ($($variant:ident($type:ty) = $kind:literal, version $version:literal $(from $oldest:literal)?;)*) => {
        #[derive(Debug, Clone, PartialEq)]
        pub enum Record {
            $($variant($type),)*
        }

        impl Record {
            /// The value of the log record that holds it.
            pub fn encode(&self) -> Bytes {
                let mut out = Writer::new(true);
                out.varint(FRAME_VERSION);
                match self {
                    $(Self::$variant(body) => out.varint($kind).varint($version).put(body),)*
                }
                .take()
            }

            pub fn decode(value: &[u8]) -> Result<Self, RecordError> {
                let mut input = Reader::new(value, true);
                if input.varint()? != FRAME_VERSION {
                    return Err(WireError::malformed("unknown frame version").into());
                }
                match (input.varint()?, input.varint()?) {
                    $(($kind, $($oldest..=)? $version) => Ok(Self::$variant(input.get()?)),)*
                    (kind, version) => Err(RecordError::Unknown { kind, version }),
                }
            }
        }
    };
}

records! {
    RegisterBroker(Broker) = 0, version 3;
    UnregisterBroker(BrokerRemoval) = 1, version 0;
    Topic(TopicCreation) = 2, version 0;
    Partition(Partition) = 3, version 2;
    Config(ConfigEntry) = 4, version 0;
    PartitionChange(PartitionChange) = 5, version 2;
    RemoveTopic(TopicRemoval) = 9, version 0;
    DelegationToken(DelegationToken) = 10, version 0;
    ScramCredential(ScramCredential) = 11, version 0;
    FeatureLevel(FeatureLevel) = 12, version 0;
    ClientQuota(QuotaChange) = 14, version 0;
    ProducerIds(ProducerIds) = 15, version 0;
    BrokerChange(BrokerChange) = 17, version 2 from 0;
    Acl(AclEntry) = 18, version 0;
    RemoveAcl(AclRemoval) = 19, version 0;
    NoOp(NoOp) = 20, version 0;
    RemoveScramCredential(CredentialRemoval) = 22, version 0;
    RemoveDelegationToken(TokenRemoval) = 26, version 0;

    // Only Apache Kafka writes these, when it leads a quorum that Ferry is in.
    BeginTransaction(Unread) = 23, version 0;
    EndTransaction(Unread) = 24, version 0;
    RegisterController(Unread) = 27, version 0;
    ClearEligible(EligibleClearance) = 28, version 0;
    UnregisterController(Unread) = 29, version 0;
}

/// A record that changes nothing that Ferry knows of. Kafka's controllers register again if a
/// snapshot lacks them.
#[derive(Debug, Clone, PartialEq)]
pub struct Unread(Bytes);

impl Field for Unread {
    fn write(&self, out: &mut Writer) {
        out.raw(&self.0);
    }

    fn read(input: &mut Reader<'_>) -> Result<Self, WireError> {
        Ok(Self(Bytes::copy_from_slice(input.raw(input.rest().len())?)))
    }
}

/// A record that means nothing to Apache Kafka. It carries mirror metadata for Ferry.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct NoOp {
    pub mirror: Option<Bytes>,
}

impl Field for NoOp {
    fn write(&self, out: &mut Writer) {
        out.tags(&[(MIRROR_TAG, self.mirror.clone())]);
    }

    fn read(input: &mut Reader<'_>) -> Result<Self, WireError> {
        let mut mirror = None;
        input.tags(|tag, field| {
            if tag == MIRROR_TAG {
                mirror = Some(Bytes::copy_from_slice(field.rest()));
            }
            Ok(())
        })?;
        Ok(Self { mirror })
    }
}

#[cfg(test)]
mod tests {
    use ferry_wire::LeaderEpoch;
    use uuid::Uuid;

    use super::*;

    #[test]
    fn a_feature_level_has_kafkas_bytes() {
        let record = Record::FeatureLevel(FeatureLevel { name: "a".into(), level: 27 });
        assert_eq!(&record.encode()[..], b"\x01\x0c\x00\x02a\x00\x1b\x00");
    }

    #[test]
    fn records_with_tags_survive_a_round_trip() {
        let topic_id = TopicId(Uuid::from_u128(77));
        let records = [
            Record::RegisterBroker(Broker {
                rack: Some("r1".into()),
                log_dirs: vec![Uuid::from_u128(500)],
                ..Broker::default()
            }),
            Record::BrokerChange(BrokerChange {
                id: NodeId(1),
                epoch: 4,
                fenced: Some(false),
                in_controlled_shutdown: true,
                log_dirs: None,
            }),
            Record::Partition(Partition {
                topic_id,
                replicas: vec![NodeId(1), NodeId(2)],
                leader_epoch: LeaderEpoch(35),
                eligible: vec![NodeId(2)],
                ..Partition::default()
            }),
            Record::PartitionChange(PartitionChange {
                topic_id,
                index: 3,
                isr: Some(vec![NodeId(2)]),
                leader: Some(NodeId::NONE),
                eligible: Some(vec![]),
                ..PartitionChange::default()
            }),
            Record::NoOp(NoOp::default()),
        ];
        for record in records {
            assert_eq!(Record::decode(&record.encode()), Ok(record));
        }
    }

    #[test]
    fn an_unknown_record_is_named() {
        let unknown = RecordError::Unknown { kind: 99, version: 0 };
        assert_eq!(Record::decode(b"\x01\x63\x00\x00"), Err(unknown));
    }
}
