//! Mirrors in the image, and what they forbid.

use std::sync::Arc;

use ferry_wire::ApiError;
use ferry_wire::forwarding::SwitchPhase;
use ferry_wire::mirror::{DesiredState, ForwardingState, MirrorCut, VouchedLog};
use kafka_protocol::ResponseError;

use super::{ClusterImage, ReplayError, Topic};
use crate::records::{Mirror, MirrorRecord, Switch, TopicMirror};

impl TopicMirror {
    /// Returns whether the partition belongs to the mirror still: it is copied, paused or stopping.
    pub fn holds(&self, partition: i32) -> bool {
        self.desired != DesiredState::Stopped || self.stopping.binary_search(&partition).is_ok()
    }

    /// What the caller of a restart said of the partition's log.
    pub fn vouched_log(&self, partition: i32) -> Option<VouchedLog> {
        self.vouched.get(usize::try_from(partition).ok()?).copied()
    }

    /// Returns whether every partition is writable again.
    pub fn is_stopped(&self) -> bool {
        self.desired == DesiredState::Stopped && self.stopping.is_empty()
    }

    /// Refuses a client's write to a partition that the mirror holds.
    pub fn check_writable(&self, topic: &str, partition: i32) -> Result<(), ApiError> {
        match self.desired {
            _ if !self.holds(partition) => Ok(()),
            // Every client retries this error, and none takes it for a lost leader.
            DesiredState::Stopped => Err(ApiError::new(
                ResponseError::NotEnoughReplicas,
                format!("Mirror '{}' is stopping; '{topic}' is writable soon.", self.mirror),
            )),
            _ => Err(self.read_only(topic)),
        }
    }

    fn read_only(&self, topic: &str) -> ApiError {
        let message = format!(
            "Topic '{topic}' is read-only while mirror '{0}' copies it. To take it over, run \
             kafka-cluster-mirrors --stop --mirror {0} --topics {topic}",
            self.mirror
        );
        ApiError::new(ResponseError::PolicyViolation, message)
    }
}

impl Switch {
    pub fn is_under_way(&self) -> bool {
        self.phase != SwitchPhase::Unknown
    }

    pub fn has_topic(&self, name: &str) -> bool {
        self.topics.binary_search_by(|topic| topic.as_str().cmp(name)).is_ok()
    }

    pub fn has_group(&self, name: &str) -> bool {
        self.groups.binary_search_by(|group| group.as_str().cmp(name)).is_ok()
    }
}

impl Topic {
    pub fn forwarding(&self) -> ForwardingState {
        self.mirror.as_ref().map_or(ForwardingState::Unknown, |mirror| mirror.forwarding)
    }

    /// Returns whether a mirror holds the partition, so that only the mirror may append to it.
    pub fn is_mirrored(&self, partition: i32) -> bool {
        self.mirror.as_ref().is_some_and(|mirror| mirror.holds(partition))
    }

    /// Refuses to let the topic be grown, trimmed or deleted until its mirror has stopped.
    pub fn check_not_mirrored(&self) -> Result<(), ApiError> {
        match &self.mirror {
            Some(mirror) if !mirror.is_stopped() => Err(mirror.read_only(&self.name)),
            _ => Ok(()),
        }
    }
}

impl ClusterImage {
    pub fn mirror(&self, name: &str) -> Result<&Arc<Mirror>, ApiError> {
        self.mirrors.get(name).ok_or_else(|| {
            let message =
                format!("No mirror is named '{name}'; kafka-cluster-mirrors --list shows them.");
            ApiError::new(ResponseError::ResourceNotFound, message)
        })
    }

    /// Returns the mirrors, in the order of their names.
    pub fn mirrors(&self) -> impl Iterator<Item = &Arc<Mirror>> {
        self.mirrors.values()
    }

    /// Returns the one mirror that forwards, if any does.
    pub fn forwarding_mirror(&self) -> Option<&Arc<Mirror>> {
        self.mirrors().find(|mirror| mirror.forwarding.is_on)
    }

    /// Returns whether the topic's writes go to a source.
    pub fn is_forwarded(&self, topic: &str) -> bool {
        self.topic(topic).is_some_and(|topic| topic.forwarding() == ForwardingState::Forwarded)
    }

    /// A mirror's topics, the stopped ones too, in the order of their names.
    pub fn topics_of_mirror<'a>(
        &'a self,
        name: &'a str,
    ) -> impl Iterator<Item = (&'a Arc<Topic>, &'a TopicMirror)> {
        let mirrored = self.topics().filter_map(|topic| Some((topic, topic.mirror.as_deref()?)));
        mirrored.filter(move |(_, topic_mirror)| topic_mirror.mirror == name)
    }

    /// Returns the topic's place in a mirror, of any name, whose source is that cluster.
    pub fn topic_mirror_from<'a>(
        &self,
        topic: &'a Topic,
        cluster: &str,
    ) -> Option<&'a TopicMirror> {
        let topic_mirror = topic.mirror.as_deref()?;
        let source = self.mirrors.get(&topic_mirror.mirror)?.source_cluster_id.as_deref();
        (source == Some(cluster)).then_some(topic_mirror)
    }

    /// Returns the topic's place in an earlier mirror of the same cluster as `mirror`'s.
    pub(crate) fn earlier_topic_mirror<'a>(
        &self,
        mirror: &str,
        topic: &'a Topic,
    ) -> Option<&'a TopicMirror> {
        self.topic_mirror_from(topic, self.mirrors.get(mirror)?.source_cluster_id.as_deref()?)
    }

    /// Returns where earlier copies of the topic from the same cluster as `mirror`'s ended.
    pub fn earlier_cuts<'a>(&self, mirror: &str, topic: &'a Topic) -> &'a [MirrorCut] {
        self.earlier_topic_mirror(mirror, topic).map_or(&[], |topic_mirror| &topic_mirror.cuts)
    }

    pub(super) fn replay_mirror(&mut self, bytes: &[u8]) -> Result<(), ReplayError> {
        match MirrorRecord::decode(bytes)? {
            MirrorRecord::Mirror(mirror) => {
                self.mirrors.insert(mirror.name.clone(), Arc::new(mirror));
            }
            MirrorRecord::RemoveMirror(name) => {
                let ids: Vec<_> = self.topics_of_mirror(&name).map(|(topic, _)| topic.id).collect();
                for id in ids {
                    self.topic_mut(id)?.mirror = None;
                }
                self.mirrors.remove(&name);
                self.security.release_acls_of(&name);
            }
            MirrorRecord::Acl(acl) => self.security.note_mirrored(acl),
            MirrorRecord::RevokedAcl(acl) => self.security.note_revoked(acl),
            MirrorRecord::Creation(creation) => {
                self.topic_mut(creation.topic_id)?.created_at = Some(creation.offset);
            }
            MirrorRecord::SyncMirror(mirror) => self.sync_mirror = Some(Arc::new(mirror)),
            MirrorRecord::Awaited(awaited) => {
                let topic = self.topic_mut(awaited.topic_id)?;
                topic.awaited = (!awaited.partitions.is_empty()).then(|| Arc::new(awaited));
            }
            MirrorRecord::Topic(topic_mirror) => {
                let topic = self.topic_mut(topic_mirror.topic_id)?;
                topic.mirror = Some(Arc::new(topic_mirror));
            }
        }
        Ok(())
    }
}
