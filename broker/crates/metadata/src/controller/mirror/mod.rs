//! Creating mirrors, and starting and stopping their topics.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use ferry_wire::forwarding::TopicFence;
use ferry_wire::mirror::{DesiredState, ForwardingState, MirrorCut, VouchedTopic};
use ferry_wire::{ApiError, Offset, Timestamp, TopicId};
use kafka_protocol::ResponseError;

use super::{Controller, NewTopic, Placement};
use crate::Topic;
use crate::config::{MIN_INSYNC_REPLICAS, Overrides, Resource};
use crate::names::check_topic_name;
use crate::records::{Mirror, MirrorCreation, MirrorRecord, TopicMirror, TopicSelection};

const MAX_MIRRORS: usize = 1_000;
const MAX_SELECTIONS: usize = 1_000;
/// This bounds all of one mirror's patterns together, since one record holds them.
const MAX_SELECTION_BYTES: usize = 2 << 20;

/// What the destination takes over from a topic of the source.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SourceTopic {
    pub name: String,
    /// The topic's id on the source. It is [`TopicId::NONE`] if the source has no topic ids.
    pub id: TopicId,
    pub partitions: i32,
    pub configs: Overrides,
    /// The value that the stop applies. `None` leaves the destination's in force.
    pub min_insync_replicas: Option<i32>,
}

/// What starting a source's topic would do to the destination's of that name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Takeover {
    /// The destination has no topic of that name.
    Create,
    /// This mirror is copying it already.
    Running,
    /// It is the same topic. Its logs stay, as far as they match the source's.
    Reuse,
    /// It is another topic, which would have to go.
    Replace,
}

impl Controller {
    /// Returns false if the mirror is there already, with the same settings.
    pub fn create_mirror(&mut self, mirror: Mirror) -> Result<bool, ApiError> {
        let name = &mirror.name;
        check_topic_name(name).map_err(|_| {
            invalid(format!(
                "{name:?} cannot name a mirror: use up to 249 letters, digits, '.', '_' and '-'."
            ))
        })?;
        match self.image.mirror(name) {
            Ok(existing) if existing.settings == mirror.settings => Ok(false),
            Ok(_) => Err(ApiError::new(
                ResponseError::DuplicateResource,
                format!("Mirror '{name}' exists with other settings: alter it, or use a new name."),
            )),
            Err(_) if self.image.mirrors().count() >= MAX_MIRRORS => {
                Err(invalid(format!("There are {MAX_MIRRORS} mirrors already; delete some.")))
            }
            Err(_) => self.put_mirror(mirror).map(|()| true),
        }
    }

    /// Changes a mirror's settings, pinned cluster id or selections.
    pub fn change_mirror<T>(
        &mut self,
        name: &str,
        change: impl FnOnce(&mut Mirror) -> Result<T, ApiError>,
    ) -> Result<T, ApiError> {
        let before = self.image.mirror(name)?.clone();
        let mut mirror = Mirror::clone(&before);
        let answer = change(&mut mirror)?;
        if mirror != *before {
            self.put_mirror(mirror)?;
        }
        Ok(answer)
    }

    fn put_mirror(&mut self, mirror: Mirror) -> Result<(), ApiError> {
        let size = |selection: &TopicSelection| selection.include.len() + selection.exclude.len();
        if mirror.selections.len() > MAX_SELECTIONS
            || mirror.selections.iter().map(size).sum::<usize>() > MAX_SELECTION_BYTES
        {
            return Err(invalid(format!(
                "Mirror '{}' would have over {MAX_SELECTIONS} lists, or {MAX_SELECTION_BYTES} \
                 bytes, of patterns. Use wider patterns, or a second mirror.",
                mirror.name
            )));
        }
        self.emit(MirrorRecord::Mirror(mirror).into());
        Ok(())
    }

    pub fn delete_mirror(&mut self, name: &str) -> Result<(), ApiError> {
        self.image.mirror(name)?;
        if let Some((topic, _)) = self.image.topics_of_mirror(name).find(|(_, t)| !t.is_stopped()) {
            let message =
                format!("Mirror '{name}' still holds topic '{}': stop it first.", topic.name);
            return Err(ApiError::new(ResponseError::PolicyViolation, message));
        }
        self.emit(MirrorRecord::RemoveMirror(name.into()).into());
        Ok(())
    }

    pub fn takeover(&self, mirror: &str, source: &SourceTopic) -> Result<Takeover, ApiError> {
        let Some(topic) = self.image.topic(&source.name) else { return Ok(Takeover::Create) };
        if let Some(topic_mirror) =
            topic.mirror.as_ref().filter(|topic_mirror| !topic_mirror.is_stopped())
        {
            let is_ours =
                topic_mirror.mirror == mirror && topic_mirror.desired != DesiredState::Stopped;
            return if is_ours { Ok(Takeover::Running) } else { Err(name_taken(mirror, topic)) };
        }
        let was_copied_from_it = (self.image.earlier_topic_mirror(mirror, topic))
            .is_some_and(|topic_mirror| !ids_differ(topic_mirror.source_topic_id, source.id));
        if topic.id != source.id && !was_copied_from_it {
            return Ok(Takeover::Replace);
        }
        check_partition_count(topic, source).map(|()| Takeover::Reuse)
    }

    /// Returns whether a restart that the caller vouches for would take the topic up, or it runs
    /// already. Its id need not be the source's: the caller knows that the two belong together.
    pub fn vouched_takeover(
        &self,
        mirror: &str,
        source: &SourceTopic,
        vouched: &VouchedTopic,
    ) -> Result<Takeover, ApiError> {
        let topic = self.topic(&source.name)?;
        let changed = |what: &str| {
            let message = format!("Topic '{}' {what} since it was looked at.", topic.name);
            Err(ApiError::new(ResponseError::TopicAlreadyExists, message))
        };
        if topic.id != vouched.topic_id {
            return changed("has been deleted and made again");
        }
        if self.takeover(mirror, source)? == Takeover::Running {
            return Ok(Takeover::Running);
        }
        if topic.partitions.len() != vouched.logs.len() {
            return changed("has got another number of partitions");
        }
        check_partition_count(&topic, source).map(|()| Takeover::Reuse)
    }

    /// Makes a topic read-only, for its leaders to align it. See [`Takeover::Reuse`].
    pub fn restart_mirror_topic(
        &mut self,
        mirror: &str,
        source: &SourceTopic,
        force: bool,
        now: Timestamp,
    ) -> Result<(), ApiError> {
        let topic = self.topic(&source.name)?;
        let earlier = self.image.earlier_topic_mirror(mirror, &topic).cloned().unwrap_or_default();
        self.begin_run(mirror, source, TopicMirror { force, vouched: Vec::new(), ..earlier }, now)
    }

    /// Like [`Self::restart_mirror_topic`], for logs that the caller vouches for. Returns false if
    /// it runs already.
    pub fn restart_vouched_topic(
        &mut self,
        mirror: &str,
        source: &SourceTopic,
        vouched: VouchedTopic,
        now: Timestamp,
    ) -> Result<bool, ApiError> {
        if self.vouched_takeover(mirror, source, &vouched)? == Takeover::Running {
            return Ok(false);
        }
        let topic = self.topic(&source.name)?;
        let mut earlier =
            self.image.earlier_topic_mirror(mirror, &topic).cloned().unwrap_or_default();
        if ids_differ(earlier.source_topic_id, source.id) {
            earlier.source_topic_id = source.id;
            earlier.cuts.clear();
        }
        let topic_mirror = TopicMirror { force: false, vouched: vouched.logs, ..earlier };
        self.begin_run(mirror, source, topic_mirror, now).map(|()| true)
    }

    fn begin_run(
        &mut self,
        mirror: &str,
        source: &SourceTopic,
        inherited: TopicMirror,
        now: Timestamp,
    ) -> Result<(), ApiError> {
        let topic = self.topic(&source.name)?;
        self.hand_over_awaiting_topic(mirror, &topic, now)?;
        let topic_mirror = TopicMirror {
            topic_id: topic.id,
            mirror: mirror.into(),
            run: self.image.end_offset(),
            started: now,
            desired: DesiredState::Mirroring,
            partition_count: topic.partitions.len() as i32,
            reused: true,
            forwarding: ForwardingState::Unknown,
            fence: TopicFence::default(),
            term: Offset(0),
            conclusion: Default::default(),
            ..inherited
        };
        self.emit(MirrorRecord::Topic(topic_mirror).into());
        self.follow_source_topic(mirror, source)
    }

    /// Lets a running topic's partitions that wait for `--force` go on.
    pub fn force_mirror_topic(&mut self, mirror: &str, name: &str) -> Result<(), ApiError> {
        let (_, topic_mirror) = self.mirror_topic(mirror, name)?;
        if topic_mirror.reused && !topic_mirror.force {
            let recoveries = topic_mirror.recoveries.wrapping_add(1);
            let forced =
                TopicMirror { force: true, recoveries, ..TopicMirror::clone(&topic_mirror) };
            self.replace_topic_mirror(&topic_mirror, forced);
        }
        Ok(())
    }

    /// Creates the topic with its configs, read-only from its first moment. `spare_id` serves if
    /// the source has none.
    pub fn start_mirror_topic(
        &mut self,
        mirror: &str,
        source: &SourceTopic,
        spare_id: TopicId,
        replication_factor: i16,
        now: Timestamp,
    ) -> Result<(), ApiError> {
        self.image.mirror(mirror)?;
        if let Some(topic) = self.image.topic(&source.name) {
            return Err(name_taken(mirror, topic));
        }
        let (id, run) = (source.id.known().unwrap_or(spare_id), self.image.end_offset());
        self.create_topic(&NewTopic {
            name: source.name.clone(),
            id,
            placement: Placement::Spread { partitions: source.partitions, replication_factor },
            configs: source.configs.clone(),
        })?;
        self.emit(MirrorRecord::Creation(MirrorCreation { topic_id: id, offset: run }).into());
        let topic_mirror =
            TopicMirror { topic_id: id, mirror: mirror.into(), run, ..Default::default() };
        let topic_mirror =
            TopicMirror { started: now, desired: DesiredState::Mirroring, ..topic_mirror };
        self.emit(MirrorRecord::Topic(following(topic_mirror, source)).into());
        Ok(())
    }

    /// Follows the source's partition count and configs. It does nothing to a topic that is paused
    /// or stopped, nor if the source's topic is another one by now.
    pub fn follow_source_topic(
        &mut self,
        mirror: &str,
        source: &SourceTopic,
    ) -> Result<(), ApiError> {
        let (topic, topic_mirror) = self.mirror_topic(mirror, &source.name)?;
        let replaced = source.partitions < topic_mirror.partition_count
            || ids_differ(topic_mirror.source_topic_id, source.id);
        if topic_mirror.desired != DesiredState::Mirroring || replaced {
            return Ok(());
        }
        self.atomically(|controller| {
            let mut configs = topic.configs.clone();
            configs.retain(|name, _| !topic_mirror.copied_configs.contains(name));
            configs.extend(source.configs.clone());
            controller.replace_configs(&Resource::Topic(source.name.clone()), &configs)?;
            if source.partitions > topic_mirror.partition_count {
                controller.grow_topic(&topic, source.partitions, None)?;
            }
            controller.replace_topic_mirror(
                &topic_mirror,
                following(TopicMirror::clone(&topic_mirror), source),
            );
            Ok(())
        })
    }

    /// Returns false if the topic was wanted in that state already.
    pub fn set_desired_state(
        &mut self,
        mirror: &str,
        name: &str,
        desired: DesiredState,
    ) -> Result<bool, ApiError> {
        let (topic, topic_mirror) = self.mirror_topic(mirror, name)?;
        if topic_mirror.desired == desired {
            return Ok(false);
        }
        if topic_mirror.desired == DesiredState::Stopped {
            return Err(name_taken(mirror, &topic));
        }
        if desired == DesiredState::Paused && topic.forwarding() == ForwardingState::Forwarded {
            return Err(invalid(format!(
                "Topic '{name}' is forwarded, and a pause would make its writes fail. Run \
                 kafka-cluster-mirrors --unforward first."
            )));
        }
        let mut stopping = Vec::new();
        if desired == DesiredState::Stopped {
            stopping.extend(0..topic_mirror.partition_count);
            if topic_mirror.min_insync_replicas > 0 {
                let replicas = topic.partitions.first().map_or(1, |first| first.replicas.len());
                let wanted = topic_mirror.min_insync_replicas.min(replicas as i32);
                let mut configs = topic.configs.clone();
                configs.insert(MIN_INSYNC_REPLICAS.into(), wanted.to_string());
                self.emit_configs(&Resource::Topic(name.into()), &configs);
            }
        }
        let forwarding = ForwardingState::Unknown;
        self.replace_topic_mirror(
            &topic_mirror,
            TopicMirror { desired, stopping, forwarding, ..TopicMirror::clone(&topic_mirror) },
        );
        Ok(true)
    }

    /// Sets where a topic's writes go. Returns false if they went there already.
    pub fn set_forwarding(
        &mut self,
        mirror: &str,
        name: &str,
        forwarding: ForwardingState,
        fence: TopicFence,
    ) -> Result<bool, ApiError> {
        let (_, topic_mirror) = self.mirror_topic(mirror, name)?;
        let changed = TopicMirror { forwarding, fence, ..TopicMirror::clone(&topic_mirror) };
        self.replace_topic_mirror(&topic_mirror, changed);
        Ok(topic_mirror.forwarding != forwarding)
    }

    /// Deletes the copy of a topic that a client has deleted on the source, through this cluster.
    pub fn delete_forwarded_topic(&mut self, mirror: &str, name: &str) -> Result<(), ApiError> {
        if !self.image.is_forwarded(name) {
            return Ok(());
        }
        let (topic, topic_mirror) = self.mirror_topic(mirror, name)?;
        let ended =
            TopicMirror { desired: DesiredState::Stopped, ..TopicMirror::clone(&topic_mirror) };
        self.replace_topic_mirror(&topic_mirror, ended);
        self.delete_topic(topic.id).map(drop)
    }

    /// Has the topic's failed partitions try again. Returns false if it has stopped.
    pub fn recover_mirror_topic(&mut self, mirror: &str, name: &str) -> Result<bool, ApiError> {
        let (_, topic_mirror) = self.mirror_topic(mirror, name)?;
        if topic_mirror.is_stopped() {
            return Ok(false);
        }
        let recoveries = topic_mirror.recoveries.wrapping_add(1);
        self.replace_topic_mirror(
            &topic_mirror,
            TopicMirror { recoveries, ..TopicMirror::clone(&topic_mirror) },
        );
        Ok(true)
    }

    /// Makes partitions writable, once their leader has finished their stop in this `run`.
    pub fn release_mirror_partitions(
        &mut self,
        topic: TopicId,
        run: Offset,
        partitions: &[i32],
        cuts: &[MirrorCut],
    ) {
        let topic_mirror = self.image.topic_by_id(topic).and_then(|topic| topic.mirror.clone());
        let Some(topic_mirror) = topic_mirror.filter(|topic_mirror| topic_mirror.run == run) else {
            return;
        };
        let released: HashSet<_> = partitions.iter().collect();
        let stopping =
            topic_mirror.stopping.iter().filter(|i| !released.contains(i)).copied().collect();
        // A late repeat must not replace the cut of a partition that is writable already.
        let new = cuts.iter().filter(|cut| topic_mirror.holds(cut.partition));
        let cuts: BTreeMap<_, _> =
            topic_mirror.cuts.iter().chain(new).map(|cut| (cut.partition, *cut)).collect();
        let cuts = cuts.into_values().collect();
        self.replace_topic_mirror(
            &topic_mirror,
            TopicMirror { stopping, cuts, ..TopicMirror::clone(&topic_mirror) },
        );
    }

    /// Changes what a mirror keeps of one of its topics.
    pub fn change_topic_mirror(
        &mut self,
        mirror: &str,
        name: &str,
        change: impl FnOnce(&mut TopicMirror),
    ) -> Result<(), ApiError> {
        let (_, before) = self.mirror_topic(mirror, name)?;
        let mut after = TopicMirror::clone(&before);
        change(&mut after);
        self.replace_topic_mirror(&before, after);
        Ok(())
    }

    fn replace_topic_mirror(&mut self, before: &TopicMirror, after: TopicMirror) {
        if after != *before {
            self.emit(MirrorRecord::Topic(after).into());
        }
    }

    fn mirror_topic(
        &self,
        mirror: &str,
        name: &str,
    ) -> Result<(Arc<Topic>, Arc<TopicMirror>), ApiError> {
        let topic = self.topic(name)?;
        let topic_mirror =
            topic.mirror.clone().filter(|topic_mirror| topic_mirror.mirror == mirror);
        let topic_mirror = topic_mirror
            .ok_or_else(|| invalid(format!("'{name}' is not in mirror '{mirror}'.")))?;
        Ok((topic, topic_mirror))
    }
}

fn check_partition_count(topic: &Topic, source: &SourceTopic) -> Result<(), ApiError> {
    if topic.partitions.len() > source.partitions as usize {
        return Err(invalid(format!(
            "Topic '{}' has more partitions here than on the source. Add them there, or delete it \
             here.",
            topic.name
        )));
    }
    Ok(())
}

fn ids_differ(a: TopicId, b: TopicId) -> bool {
    a.known().zip(b.known()).is_some_and(|(a, b)| a != b)
}

fn following(topic_mirror: TopicMirror, source: &SourceTopic) -> TopicMirror {
    TopicMirror {
        // An id that first appears when the source is upgraded is adopted.
        source_topic_id: topic_mirror.source_topic_id.known().unwrap_or(source.id),
        partition_count: source.partitions,
        copied_configs: source.configs.keys().cloned().collect(),
        min_insync_replicas: source.min_insync_replicas.unwrap_or(-1),
        ..topic_mirror
    }
}

fn name_taken(mirror: &str, topic: &Topic) -> ApiError {
    let name = &topic.name;
    let message = match topic.mirror.as_deref() {
        Some(topic_mirror) if !topic_mirror.is_stopped() && topic_mirror.mirror != mirror => {
            format!(
                "Topic '{name}' is being copied by mirror '{}'; exclude it.",
                topic_mirror.mirror
            )
        }
        Some(topic_mirror) if !topic_mirror.is_stopped() => {
            format!("Topic '{name}' is still stopping; wait until it is STOPPED.")
        }
        _ => format!(
            "Topic '{name}' exists on the destination. Exclude it, or name it in \
             kafka-cluster-mirrors --start."
        ),
    };
    ApiError::new(ResponseError::TopicAlreadyExists, message)
}

fn invalid(message: String) -> ApiError {
    ApiError::new(ResponseError::InvalidRequest, message)
}

#[cfg(test)]
mod tests;
