//! A broker's partitions and their roles, like `broker/src/replicas` and `api/produce.rs`.

use std::cell::{Cell, RefCell, RefMut};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use ferry_metadata::ClusterImage;
use ferry_metadata::records::{Partition, TopicMirror};
use ferry_replication::Leader;
use ferry_wire::batch::BatchBuilder;
use ferry_wire::{LeaderEpoch, NodeId, Offset, TopicId};
use kafka_protocol::ResponseError;
use uuid::Uuid;

use super::{Answer, Host, REQUEST_TIMEOUT, millis, mirror};
use crate::checks::Sight;
use crate::machine::Log;

const MAX_LAG: Duration = millis(1500);

/// Each has one partition.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Topic {
    Plain,
    MirrorStates,
    Mirrored,
}

impl Topic {
    pub fn id(self) -> TopicId {
        TopicId(Uuid::from_u128(100 + self as u128))
    }

    pub fn name(self) -> String {
        format!("{self:?}")
    }

    pub fn partition(self, image: &ClusterImage) -> Option<&Partition> {
        image.topic_by_id(self.id())?.partition(0)
    }

    pub fn tie(self, image: &ClusterImage) -> Option<&Arc<TopicMirror>> {
        image.topic_by_id(self.id())?.mirror.as_ref()
    }
}

/// A broker's `log.dirs`, which outlasts its processes.
#[derive(Default)]
pub struct Folder {
    pub id: Cell<Uuid>,
    /// The incarnation that last started on it.
    pub user: Cell<Uuid>,
    /// The mark of a clean shutdown.
    pub clean_epoch: Cell<Option<i64>>,
    /// The mark of a process that ran since the machine last had its power cut.
    pub boot_epoch: Cell<Option<i64>>,
    /// It takes no batch.
    pub is_full: Cell<bool>,
    pub replicas: [RefCell<Replica>; 3],
}

#[derive(Default)]
pub struct Replica {
    pub log: Log,
    pub leader: Option<Leader>,
    pub following: Option<(NodeId, LeaderEpoch)>,
    pub tie: Option<Arc<TopicMirror>>,
}

impl Replica {
    pub fn leading(&mut self) -> Answer<(&mut Leader, &mut Log)> {
        Ok((self.leader.as_mut().ok_or(ResponseError::NotLeaderOrFollower)?, &mut self.log))
    }

    pub fn is_mirrored(&self) -> bool {
        self.tie.as_ref().is_some_and(|tie| tie.holds(0))
    }

    pub fn give_up_role(&mut self) {
        (self.leader, self.following) = (None, None);
    }
}

impl Host {
    pub fn replica(&self, topic: Topic) -> RefMut<'_, Replica> {
        self.folder.replicas[topic as usize].borrow_mut()
    }

    /// Moves a leader's high watermark as far as its followers allow.
    pub(super) fn commit(&self, topic: Topic) {
        let mut replica = self.replica(topic);
        let Ok((leader, log)) = replica.leading() else { return };
        let before = log.high_watermark;
        if let Some(end) = leader.committed(log.end, self.now()).filter(|end| *end > before) {
            trace!("{}: commits {topic:?} up to {end}", self.id);
            log.set_high_watermark(end);
            let epoch = leader.partition().leader_epoch;
            self.outside.checks.borrow_mut().committed(topic, epoch, log, before);
        }
    }

    /// `None` while it is too early to say whether what was appended in `epoch` commits.
    pub(super) fn fate(&self, topic: Topic, epoch: LeaderEpoch, end: Offset) -> Option<Answer<()>> {
        match self.replica(topic).leading() {
            Ok((leader, log)) if leader.keeps_writes_of(epoch) => {
                (log.high_watermark >= end).then_some(Ok(()))
            }
            _ => Some(Err(ResponseError::NotLeaderOrFollower)),
        }
    }
}

pub async fn follow_metadata(host: Rc<Host>) {
    loop {
        let is_behind = || !Rc::ptr_eq(&host.committed.borrow(), &host.applied.borrow());
        host.tasks.until(|| is_behind().then_some(())).await;
        host.hand_off().await;
        apply(&host);
    }
}

pub fn apply(host: &Rc<Host>) {
    let image = host.committed();
    for &topic in host.outside.topics {
        match topic.partition(&image).filter(|state| state.replicas.contains(&host.id)) {
            Some(state) => take_on(host, topic, state, &image),
            None => *host.replica(topic) = Replica::default(),
        }
        host.commit(topic);
    }
    host.applied.replace(image);
    mirror::follow_image(host);
}

fn take_on(host: &Host, topic: Topic, state: &Partition, image: &ClusterImage) {
    let (replica, epoch) = (&mut *host.replica(topic), state.leader_epoch);
    replica.tie = topic.tie(image).cloned();
    if state.leader != host.id {
        (replica.leader, replica.following) = (None, state.leader.known().map(|id| (id, epoch)));
        return;
    }
    if replica.log.is_end_in_doubt {
        return replica.give_up_role();
    }
    if !replica.is_mirrored() {
        replica.log.begin_epoch(epoch);
    }
    let (min_isr, end) = (image.min_insync_replicas(topic.id()), replica.log.end);
    if replica.leader.as_ref().is_none_or(|leader| leader.partition().leader_epoch != epoch) {
        trace!("{}: leads {topic:?} in epoch {epoch}, from {end}", host.id);
        if !state.is_online(host.id) {
            host.outside.sights.note(Sight::LastResortLeader);
        }
        let mut checks = host.outside.checks.borrow_mut();
        checks.elected(topic, host.id, epoch);
        checks.holds_committed(topic, epoch, &replica.log, &host.outside.source.borrow());
    }
    match &mut replica.leader {
        Some(leader) => leader.update(state.clone(), min_isr, end, host.now()),
        none => *none = Some(Leader::new(state.clone(), min_isr, MAX_LAG, end, host.now())),
    }
    replica.following = None;
}

/// A client's write with `acks=all`.
pub async fn produce(host: Rc<Host>, topic: Topic, values: Vec<[u8; 8]>) -> Answer<()> {
    let mark = {
        let replica = &mut *host.replica(topic);
        let tie = replica.tie.clone();
        let (leader, log) = replica.leading()?;
        tie.iter().try_for_each(|tie| tie.check_writable("", 0)).map_err(|error| error.kind)?;
        if !leader.has_enough_replicas() {
            return Err(ResponseError::NotEnoughReplicas);
        }
        if host.folder.is_full.get() {
            return Err(ResponseError::KafkaStorageError);
        }
        if let Some(tie) = tie {
            let epoch = leader.partition().leader_epoch;
            crate::checks::taking_a_write(log, epoch, host.mirrors.fetches_for(tie.run));
        }
        let mut batch = BatchBuilder::new(host.tasks.now().wall);
        for value in &values {
            batch.push(None, Some(value));
        }
        log.append_as_leader(batch.finish(), leader.partition().leader_epoch)
    };
    trace!("{}: takes {mark:?} for {topic:?}", host.id);
    host.commit(topic);
    let fate = host.tasks.within(REQUEST_TIMEOUT * 5, || host.fate(topic, mark.epoch, mark.next));
    fate.await.unwrap_or(Err(ResponseError::RequestTimedOut))?;
    host.outside.sights.note(Sight::Acknowledgement);
    host.outside.checks.borrow_mut().acknowledged(topic, mark);
    Ok(())
}
