//! A source's decisions on the synchronous mirror that it waits for.

use std::collections::{BTreeMap, BTreeSet};

use ferry_wire::synchronous::{AttachMirrorRequest, Attachment, PartitionId};
use ferry_wire::{ApiError, Offset, Timestamp, TopicId};
use kafka_protocol::ResponseError;

use super::Controller;
use crate::Topic;
use crate::names::{MIRROR_STATE_TOPIC, check_topic_name, is_internal};
use crate::records::{AwaitedMirror, MirrorRecord, SyncMirror};

const MAX_CLUSTER_ID_BYTES: usize = 249;

impl Controller {
    /// Returns what had become of the request's term.
    pub fn attach_mirror(&mut self, request: &AttachMirrorRequest) -> Result<Attachment, ApiError> {
        let AttachMirrorRequest { mirror, cluster_id, term, .. } = request;
        if check_topic_name(mirror).is_err() || cluster_id.len() > MAX_CLUSTER_ID_BYTES {
            let message = "The mirror's name or its cluster's id is not valid.";
            return Err(ApiError::new(ResponseError::InvalidRequest, message));
        }
        let stored = self.image.sync_mirror().cloned();
        let own = stored.as_ref().filter(|it| (&it.mirror, &it.cluster_id) == (mirror, cluster_id));
        let attachment = match own.filter(|own| own.term == *term) {
            Some(own) if own.is_attached => Attachment::Attached,
            Some(own) if own.detached_at != Timestamp::NONE => Attachment::Detached,
            _ => Attachment::Unknown,
        };
        let entry = |term, is_attached| SyncMirror {
            mirror: mirror.clone(),
            cluster_id: cluster_id.clone(),
            term,
            is_attached,
            detached_at: Timestamp::NONE,
        };
        if request.withdraws_through > Offset(0) {
            if attachment == Attachment::Detached {
                // The term is over already, and a repeated stop must hear how it ended.
                self.stop_awaiting(|_| true);
                return Ok(attachment);
            }
            // A late copy of the call must not end a term that has begun since.
            if own.map_or(stored.is_none(), |own| own.term <= request.withdraws_through) {
                self.begin_afresh(entry(request.withdraws_through, false));
            }
            return Ok(attachment);
        }
        let is_in_force =
            |it: &&SyncMirror| it.is_attached || self.image.awaiting_partition_count() > 0;
        if let Some(other) = stored.as_ref().filter(|_| own.is_none()).filter(is_in_force) {
            return Err(refusal(format!(
                "The source waits for mirror '{0}' of cluster {1}, and can wait for only one. Stop \
                 that mirror, or run kafka-cluster-mirrors --detach --mirror {0} on the source.",
                other.mirror, other.cluster_id
            )));
        }
        match own {
            _ if *term <= Offset(0) => return Err(refusal("The call names no term.".into())),
            Some(own) if own.term > *term => {
                return Err(refusal(format!(
                    "The source has heard from a later mirror named '{mirror}' of a cluster with \
                     this id, as after that cluster was rebuilt. Run kafka-cluster-mirrors --detach \
                     --mirror {mirror} on the source, and give the new mirror another name."
                )));
            }
            _ if request.validate_only => {}
            Some(own) if own.term == *term && !own.is_attached => {}
            _ => {
                if attachment != Attachment::Attached {
                    self.begin_afresh(entry(*term, true));
                }
                self.await_mirror(&entry(*term, true), &request.partitions);
            }
        }
        Ok(attachment)
    }

    /// Lets the partitions go on without the mirror, and returns how many had waited.
    pub fn detach_mirror(
        &mut self,
        mirror: &str,
        now: Timestamp,
        only_coordinators: bool,
    ) -> Result<usize, ApiError> {
        let stored = self.image.sync_mirror().cloned();
        let Some(stored) = stored.filter(|it| it.mirror == mirror) else {
            let message = format!(
                "This cluster has never waited for a mirror named '{mirror}'. Give --detach to the \
                 mirror's source, where kafka-cluster-mirrors --list names it."
            );
            return Err(ApiError::new(ResponseError::ResourceNotFound, message));
        };
        let count = self.image.awaiting_partition_count();
        let detached_at = if stored.is_attached { now } else { stored.detached_at };
        self.stop_awaiting(|topic| !only_coordinators || is_internal(&topic.name));
        self.set_sync_mirror(SyncMirror { is_attached: false, detached_at, ..stored });
        Ok(count - self.image.awaiting_partition_count())
    }

    /// A topic cannot wait for a mirror while it is a copy itself. In a failback, the mirror that it
    /// waits for has stopped. The other topics go on waiting, which keeps forgotten producers out.
    pub(super) fn hand_over_awaiting_topic(
        &mut self,
        mirror: &str,
        topic: &Topic,
        now: Timestamp,
    ) -> Result<(), ApiError> {
        let source = self.image.mirror(mirror)?.source_cluster_id.as_ref();
        let Some((_, stored)) = topic.awaited.as_ref().zip(self.image.sync_mirror()) else {
            return Ok(());
        };
        if source != Some(&stored.cluster_id) {
            return Err(refusal(format!(
                "Topic '{}' waits for the synchronous mirror '{}' of cluster {}. Stop that mirror, \
                 or run kafka-cluster-mirrors --detach here.",
                topic.name, stored.mirror, stored.cluster_id
            )));
        }
        if stored.is_attached {
            let ended = SyncMirror { is_attached: false, detached_at: now, ..stored.clone() };
            self.emit(MirrorRecord::SyncMirror(ended).into());
        }
        // The coordinators must be free to store the offsets that come back.
        self.stop_awaiting(|other| other.id == topic.id || is_internal(&other.name));
        Ok(())
    }

    fn begin_afresh(&mut self, mirror: SyncMirror) {
        self.stop_awaiting(|_| true);
        self.set_sync_mirror(mirror);
    }

    fn set_sync_mirror(&mut self, mirror: SyncMirror) {
        if self.image.sync_mirror() != Some(&mirror) {
            self.emit(MirrorRecord::SyncMirror(mirror).into());
        }
    }

    fn stop_awaiting(&mut self, is_chosen: impl Fn(&Topic) -> bool) {
        let topics = self.image.topics().filter(|it| it.awaited.is_some() && is_chosen(it));
        for topic_id in Vec::from_iter(topics.map(|topic| topic.id)) {
            let nothing = AwaitedMirror { topic_id, ..AwaitedMirror::default() };
            self.emit(MirrorRecord::Awaited(nothing).into());
        }
    }

    /// It passes over a partition that is a copy, since its writes are acknowledged elsewhere.
    fn await_mirror(&mut self, mirror: &SyncMirror, partitions: &[PartitionId]) {
        let mut added = BTreeMap::<TopicId, BTreeSet<i32>>::new();
        for &PartitionId { topic_id, partition } in partitions {
            let Some(topic) = self.image.topic_by_id(topic_id) else { continue };
            let is_own = topic.partition(partition).is_some() && !topic.is_mirrored(partition);
            if is_own && &*topic.name != MIRROR_STATE_TOPIC && topic.awaited_by(partition).is_none()
            {
                let before = topic.awaited.iter().flat_map(|it| &it.partitions).copied();
                added.entry(topic_id).or_insert_with(|| before.collect()).insert(partition);
            }
        }
        for (topic_id, partitions) in added {
            let SyncMirror { mirror, cluster_id, term, .. } = mirror.clone();
            let partitions = Vec::from_iter(partitions);
            let awaited = AwaitedMirror { topic_id, mirror, cluster_id, term, partitions };
            self.emit(MirrorRecord::Awaited(awaited).into());
        }
    }
}

fn refusal(message: String) -> ApiError {
    ApiError::new(ResponseError::PolicyViolation, message)
}
