//! The controller's side of mirroring: each [`MirrorChange`] is one decision.

pub(crate) mod acls;
mod forwarding;
mod mirror_back;
mod stop;
mod synchronous;

use std::collections::HashSet;

use ferry_metadata::records::{Mirror, TopicSelection};
use ferry_metadata::{ClusterImage, Controller, SourceTopic, Takeover};
use ferry_wire::mirror::{ChangedTopic, DesiredState, ForwardingState, SteerAction};
use ferry_wire::{ApiError, Timestamp};
use kafka_protocol::ResponseError;

use crate::protocol::behaviour::SIZE_LIMIT;
use crate::protocol::calls::{
    Alteration, ChangeMirrorResponse, EpochRaise, Follow, FoundTopic, MirrorChange, Release,
    Restart, RestartedTopic, Start, Steer,
};
use crate::protocol::choice::{Choice, invalid, refuse_all};
use crate::protocol::config::MirrorConfig;
use crate::protocol::failure::{MAX_SOURCE_EPOCH, fence_epoch};

/// One start is one batch of the metadata log.
const MAX_PARTITIONS_PER_START: usize = 50_000;
/// This is the size of a transaction marker. A fence lets nothing larger in.
const FENCE_SIZE_LIMIT: i32 = 78;

impl MirrorChange {
    pub fn decide(
        self,
        controller: &mut Controller,
        mirror: &str,
    ) -> Result<ChangeMirrorResponse, ApiError> {
        let mut response = ChangeMirrorResponse::default();
        let bears_on_mode = matches!(
            self,
            Self::Alter(_)
                | Self::Start(_)
                | Self::Restart(_)
                | Self::Follow(_)
                | Self::Steer(_)
                | Self::Forward(_)
        );
        match self {
            Self::Create(new) => response.existed = !controller.create_mirror(new)?,
            Self::Alter(alteration) => {
                controller.change_mirror(mirror, |mirror| alter(mirror, alteration))?;
            }
            Self::Pin(id) => controller.change_mirror(mirror, |mirror| {
                mirror.source_cluster_id.get_or_insert(id);
                Ok(())
            })?,
            Self::Start(request) => response.topics = start(controller, mirror, request)?,
            Self::Restart(request) => response.topics = restart(controller, mirror, request)?,
            Self::Follow(request) => follow(controller, mirror, request, &mut response)?,
            Self::Stop(topics) => {
                response.topics = stop::stop(controller, mirror, topics)?;
                forwarding::follow_stop(controller, mirror)?;
                synchronous::follow_stop(controller, mirror)?;
            }
            Self::Steer(request) => response.topics = steer(controller, mirror, request)?,
            Self::Acls(changes) => response.errors = acls::apply(controller, mirror, changes)?,
            Self::Delete => controller.delete_mirror(mirror)?,
            Self::RaiseEpochs(raises) => raise_epochs(controller, raises)?,
            Self::Release(request) => response.errors.extend(release(controller, request)),
            Self::MoveProducerIds(range) => {
                controller.move_producer_ids_to_range(range.broker, range.first);
            }
            Self::Forward(request) => {
                response.topics = forwarding::forward(controller, mirror, request)?;
            }
            Self::Unforward(topics) => {
                response.topics = forwarding::unforward(controller, mirror, topics)?;
            }
            Self::DeleteForwardedTopic(name) => {
                controller.delete_forwarded_topic(mirror, &name)?;
            }
            Self::StartBack(request) => mirror_back::start(controller, request)?,
            Self::StopBack(request) => mirror_back::stop(controller, request)?,
            Self::NoteGapBack(gap) => mirror_back::note_gap(controller, mirror, gap)?,
            Self::BeginSwitch(switch) => forwarding::begin_switch(controller, mirror, switch)?,
            Self::MoveSwitch(request) => forwarding::move_switch(controller, mirror, &request)?,
            Self::DecideSwitch(request) => {
                response.topics = forwarding::decide_switch(controller, mirror, request)?;
            }
            Self::Attach(request) => response.attachment = controller.attach_mirror(&request)?,
            Self::Detach(it) => {
                let count = controller.detach_mirror(mirror, it.time, it.only_coordinators)?;
                response.detached_count = count as i32;
            }
            Self::RenewTerm(ended) => synchronous::renew_term(controller, mirror, ended)?,
            Self::Conclude(topics) => synchronous::conclude(controller, mirror, topics)?,
        }
        if bears_on_mode {
            synchronous::follow_mode(controller, mirror)?;
            mirror_back::forget_old_gaps(controller, mirror)?;
        }
        let image = controller.image();
        response.source_cluster_id =
            image.mirror(mirror).ok().and_then(|mirror| mirror.source_cluster_id.clone());
        response.metadata_end = image.end_offset();
        Ok(response)
    }
}

fn alter(mirror: &mut Mirror, alteration: Alteration) -> Result<(), ApiError> {
    let Alteration { before, after, source_cluster_id } = alteration;
    if mirror.settings != before && mirror.settings != after {
        return Err(invalid("The mirror was altered meanwhile; try again."));
    }
    let (old, new) = (MirrorConfig::parse(&mirror.settings)?, MirrorConfig::parse(&after)?);
    if new.topics_include() != old.topics_include() {
        mirror.selections.retain(|selection| selection.include != old.topics_include());
        mirror.selections.extend(new.selection());
    }
    mirror.settings = after;
    mirror.source_cluster_id = source_cluster_id.or(mirror.source_cluster_id.take());
    Ok(())
}

impl FoundTopic {
    pub fn source_topic(&self) -> SourceTopic {
        SourceTopic {
            name: self.name.clone(),
            id: self.id,
            partitions: self.leader_epochs.len() as i32,
            configs: self.configs.iter().map(|it| (it.key.clone(), it.value.clone())).collect(),
            min_insync_replicas: Some(self.min_insync_replicas).filter(|count| *count > 0),
        }
    }

    fn changed(&self, changed: bool) -> ChangedTopic {
        let partition_count = self.leader_epochs.len() as i32;
        ChangedTopic { name: self.name.clone(), partition_count, changed }
    }
}

/// Takes up the topics of one decision.
struct Intake<'a> {
    mirror: &'a str,
    config: MirrorConfig,
    now: Timestamp,
    new_partitions: usize,
}

impl<'a> Intake<'a> {
    fn new(image: &ClusterImage, mirror: &'a str, now: Timestamp) -> Result<Self, ApiError> {
        let config = MirrorConfig::parse(&image.mirror(mirror)?.settings)?;
        Ok(Self { mirror, config, now, new_partitions: 0 })
    }

    /// A topic that is first seen behind its fence has no earlier size limit to keep.
    fn unfenced(&self, found: &FoundTopic) -> SourceTopic {
        let mut source = found.source_topic();
        let limit = source.configs.get(SIZE_LIMIT).and_then(|limit| limit.parse::<i32>().ok());
        let is_frozen = self.config.frozen_topics.find(&found.name).is_some();
        if is_frozen && limit.is_some_and(|limit| limit <= FENCE_SIZE_LIMIT) {
            source.configs.remove(SIZE_LIMIT);
        }
        source
    }

    /// Returns false if the topic was running already.
    fn start(
        &mut self,
        controller: &mut Controller,
        found: &FoundTopic,
        force: bool,
        may_reuse: bool,
    ) -> Result<bool, ApiError> {
        let (source, name) = (self.unfenced(found), &found.name);
        match controller.takeover(self.mirror, &source)? {
            Takeover::Create => self.create(controller, found)?,
            Takeover::Reuse if !may_reuse => {
                return Err(invalid(format!("Topic '{name}' changed meanwhile; try again.")));
            }
            Takeover::Reuse => {
                controller.restart_mirror_topic(self.mirror, &source, force, self.now)?;
            }
            Takeover::Replace if force => {
                controller.delete_topic(controller.topic(name)?.id)?;
                self.create(controller, found)?;
            }
            Takeover::Replace => {
                let message = format!(
                    "Another topic named '{name}' exists on the destination. Exclude it, or start \
                     it with --force to delete it here and copy the source's."
                );
                return Err(ApiError::new(ResponseError::TopicAlreadyExists, message));
            }
            Takeover::Running => {
                if force {
                    controller.force_mirror_topic(self.mirror, name)?;
                }
                self.follow(controller, found)?;
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn create(&mut self, controller: &mut Controller, found: &FoundTopic) -> Result<(), ApiError> {
        let total = self.new_partitions + found.leader_epochs.len();
        if total > MAX_PARTITIONS_PER_START {
            let message = format!("Start up to {MAX_PARTITIONS_PER_START} partitions at a time.");
            return Err(ApiError::new(ResponseError::PolicyViolation, message));
        }
        let (source, factor) = (self.unfenced(found), found.replication_factor);
        controller.start_mirror_topic(self.mirror, &source, found.spare_id, factor, self.now)?;
        self.new_partitions = total;
        let forwarded = &controller.image().mirror(self.mirror)?.forwarding.selections;
        if self.config.selects(forwarded, &found.name) {
            let (state, fence) = (ForwardingState::Forwarded, Default::default());
            controller.set_forwarding(self.mirror, &found.name, state, fence)?;
        }
        Ok(())
    }

    fn follow(&self, controller: &mut Controller, found: &FoundTopic) -> Result<(), ApiError> {
        let (topic, mut source) = (controller.topic(&found.name)?, found.source_topic());
        let is_running = |desired| desired == DesiredState::Mirroring && !found.in_doubt;
        let Some(topic_mirror) =
            topic.mirror.as_ref().filter(|topic_mirror| is_running(topic_mirror.desired))
        else {
            return Ok(());
        };
        // Decided here, so that a refresh which began before the freeze cannot get past it.
        let switch = &controller.image().mirror(self.mirror)?.forwarding.switch;
        if self.config.frozen_topics.find(&found.name).is_some() || switch.has_topic(&found.name) {
            source.configs.remove(SIZE_LIMIT);
            let is_copied = topic_mirror.copied_configs.iter().any(|name| name == SIZE_LIMIT);
            if let Some(limit) = topic.configs.get(SIZE_LIMIT).filter(|_| is_copied) {
                source.configs.insert(SIZE_LIMIT.into(), limit.clone());
            }
        }
        controller.follow_source_topic(self.mirror, &source)?;
        // A log that was here before is aligned by its own epoch, so only its leader may raise that.
        if topic.mirror.as_ref().is_some_and(|topic_mirror| topic_mirror.reused) {
            return Ok(());
        }
        // An election on an idle partition of the source shows in no batch.
        for (ours, theirs) in topic.partitions.iter().zip(&found.leader_epochs) {
            let plausible = theirs.known().filter(|epoch| *epoch <= MAX_SOURCE_EPOCH);
            if let Some(epoch) = plausible.and_then(|it| fence_epoch(it, ours.leader_epoch)) {
                controller.raise_leader_epoch(topic.id, ours.index, epoch)?;
            }
        }
        Ok(())
    }
}

/// Starts every topic, or none, and keeps the selection for later topics.
fn start(
    controller: &mut Controller,
    mirror: &str,
    Start { selection, force, reused, now, topics }: Start,
) -> Result<Vec<ChangedTopic>, ApiError> {
    let mut intake = Intake::new(controller.image(), mirror, now)?;
    let (mut started, mut refusals) = (Vec::new(), Vec::new());
    let reused: HashSet<_> = reused.into_iter().collect();
    for found in &topics {
        match intake.start(controller, found, force, reused.contains(&found.name)) {
            Ok(changed) => started.push(found.changed(changed)),
            Err(error) => refusals.push(error),
        }
    }
    refuse_all(refusals)?;
    controller.change_mirror(mirror, |mirror| {
        if !mirror.selections.contains(&selection) {
            mirror.selections.push(selection);
        }
        Ok(started)
    })
}

/// Restarts every topic that the caller vouches for, or none.
fn restart(
    controller: &mut Controller,
    mirror: &str,
    Restart { now, topics }: Restart,
) -> Result<Vec<ChangedTopic>, ApiError> {
    let intake = Intake::new(controller.image(), mirror, now)?;
    let (mut started, mut refusals) = (Vec::new(), Vec::new());
    for RestartedTopic { found, vouched } in topics {
        match controller.restart_vouched_topic(mirror, &intake.unfenced(&found), vouched, now) {
            Ok(changed) => started.push(found.changed(changed)),
            Err(error) => refusals.push(error),
        }
    }
    refuse_all(refusals).map(|()| started)
}

/// Brings running topics up to date, and starts new ones. It never takes over an existing topic.
fn follow(
    controller: &mut Controller,
    mirror: &str,
    Follow { selections, now, topics }: Follow,
    response: &mut ChangeMirrorResponse,
) -> Result<(), ApiError> {
    let mut intake = Intake::new(controller.image(), mirror, now)?;
    // A stop since the survey may have taken a selection back.
    let still_selected =
        !selections.is_empty() && controller.image().mirror(mirror)?.selections == selections;
    for found in &topics {
        let topic_mirror =
            controller.image().topic(&found.name).and_then(|topic| topic.mirror.as_ref());
        let outcome = if topic_mirror.is_some_and(|topic_mirror| topic_mirror.mirror == mirror) {
            intake.follow(controller, found)
        } else if still_selected {
            intake.create(controller, found).map(|()| response.topics.push(found.changed(true)))
        } else {
            Ok(())
        };
        response.errors.extend(outcome.err().map(|error| error.message));
    }
    Ok(())
}

fn steer(
    controller: &mut Controller,
    mirror: &str,
    Steer { action, topics }: Steer,
) -> Result<Vec<ChangedTopic>, ApiError> {
    let mut steered = Vec::new();
    for (mut topic, desired) in Choice::parse(topics)?.topics(controller.image(), mirror)? {
        let name = &topic.name;
        topic.changed = match action {
            SteerAction::Unknown => return Err(invalid("This cluster knows no such action.")),
            SteerAction::Recover => controller.recover_mirror_topic(mirror, name)?,
            _ if desired == DesiredState::Stopped => false,
            SteerAction::Pause => {
                controller.set_desired_state(mirror, name, DesiredState::Paused)?
            }
            SteerAction::Resume => {
                controller.set_desired_state(mirror, name, DesiredState::Mirroring)?
            }
        };
        steered.push(topic);
    }
    Ok(steered)
}

fn raise_epochs(controller: &mut Controller, raises: Vec<EpochRaise>) -> Result<(), ApiError> {
    for EpochRaise { topic_id, partition, from, to } in raises {
        let topic = controller.image().topic_by_id(topic_id);
        if topic
            .and_then(|topic| topic.partition(partition))
            .is_some_and(|it| it.leader_epoch == from)
        {
            controller.raise_leader_epoch(topic_id, partition, to)?;
        }
    }
    Ok(())
}

/// Returns a warning, if there is one.
fn release(controller: &mut Controller, request: Release) -> Option<String> {
    for topic in request.topics {
        controller.release_mirror_partitions(
            topic.topic_id,
            topic.run,
            &topic.partitions,
            &topic.cuts,
        );
    }
    // The reset keeps Ferry right without this, so an absurd id must not hold up the stop.
    let highest = request.highest_producer_id.known()?;
    let error = controller.move_producer_ids_past(request.broker, highest).err()?;
    Some(format!("new producer ids may repeat mirrored ones: {error}"))
}

impl MirrorConfig {
    /// The topics that the settings themselves start.
    pub fn selection(&self) -> Option<TopicSelection> {
        let include = Some(self.topics_include()).filter(|include| !include.is_empty())?;
        Some(TopicSelection { include: include.into(), exclude: String::new() })
    }
}
