//! What the metadata makes of this broker for one partition.

use std::sync::Arc;
use std::time::Duration;

use ferry_env::clock;
use ferry_metadata::{Topic, records};
use ferry_wire::batch::ProduceRules;
use ferry_wire::{ApiError, LeaderEpoch, NodeId, Offset};

use crate::replication::Leader;

/// Any role may follow any other.
#[derive(Debug)]
pub(crate) enum Role {
    /// The partition has no leader, or its log is closed or not fit to lead yet.
    Idle,
    Leading(Arc<Leadership>, Box<Leader>),
    Following(Following),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Following {
    pub leader: NodeId,
    pub epoch: LeaderEpoch,
    /// It decides the fetcher, so a change must void what the previous one has in flight.
    pub mirrored: bool,
}

#[derive(Debug)]
pub struct Leadership {
    pub epoch: LeaderEpoch,
    pub topic: Arc<Topic>,
    pub rules: Arc<ProduceRules>,
}

impl Leadership {
    /// Refuses a request that was meant for another epoch. `None` stands for any epoch.
    pub fn check_epoch(&self, expected: Option<LeaderEpoch>) -> Result<(), ApiError> {
        crate::replication::check_epoch(expected, self.epoch).map_err(|kind| {
            ApiError::new(kind, format!("The partition's leader epoch is {}.", self.epoch))
        })
    }

    /// Refuses a client's write to a partition that a mirror holds.
    pub fn check_writable(&self, partition: i32) -> Result<(), ApiError> {
        self.topic
            .mirror
            .as_ref()
            .map_or(Ok(()), |mirror| mirror.check_writable(&self.topic.name, partition))
    }
}

/// The metadata of one partition that has a replica here.
#[derive(Clone, Copy)]
pub(crate) struct PartitionMetadata<'a> {
    pub me: NodeId,
    pub topic: &'a Arc<Topic>,
    pub state: &'a records::Partition,
    pub rules: &'a Arc<ProduceRules>,
    pub min_isr: usize,
    pub max_lag: Duration,
}

impl PartitionMetadata<'_> {
    pub fn leads(&self) -> bool {
        self.state.leader == self.me
    }
}

impl Role {
    pub fn take_on(&mut self, metadata: PartitionMetadata<'_>, log_end: Offset) {
        let PartitionMetadata { topic, state, rules, min_isr, max_lag, .. } = metadata;
        let epoch = state.leader_epoch;
        let before = match self {
            Self::Idle => None,
            Self::Leading(leadership, _) => Some(leadership.epoch),
            Self::Following(following) => Some(following.epoch),
        };
        assert!(before <= Some(epoch), "the leader epoch of {} has fallen", topic.name_of(state));
        if !metadata.leads() {
            let mirrored = topic.is_mirrored(state.index);
            *self = state.leader.known().map_or(Self::Idle, |leader| {
                Self::Following(Following { leader, epoch, mirrored })
            });
            return;
        }
        let mut followers = match std::mem::replace(self, Self::Idle) {
            Self::Leading(_, mut followers) => {
                followers.update(state.clone(), min_isr, log_end, clock::instant());
                followers
            }
            Self::Idle | Self::Following(_) => {
                Box::new(Leader::new(state.clone(), min_isr, max_lag, log_end, clock::instant()))
            }
        };
        // A failback frees the high watermark, and then cuts the writes that were waiting for it.
        if followers.mirror.term().is_some() && topic.is_mirrored(state.index) {
            followers.about_to_truncate();
        }
        followers.mirror.set_term(topic.awaited_by(state.index).map(|mirror| mirror.term));
        *self = Self::Leading(
            Arc::new(Leadership { epoch, topic: topic.clone(), rules: rules.clone() }),
            followers,
        );
    }
}
