//! One step of one partition, on its way to be done.

use std::sync::Arc;

use ferry_env::blocking;
use ferry_metadata::records::TopicMirror;
use ferry_wire::LeaderEpoch;
use ferry_wire::mirror::VouchedLog;
use futures::{StreamExt, stream};

use super::lifecycle::steps::Step;
use crate::copy::MirrorLeader;
use crate::protocol::state::StateKey;

/// Syncs mostly wait for the disk, which does better with several at once.
pub(crate) const LOGS_AT_ONCE: usize = 32;

pub(crate) struct StepTask {
    pub leader: Arc<MirrorLeader>,
    pub topic_mirror: Arc<TopicMirror>,
    /// The leader epoch under which the step was chosen.
    pub epoch: LeaderEpoch,
    pub step: Step,
}

impl StepTask {
    pub fn vouched_log(&self) -> Option<VouchedLog> {
        self.topic_mirror.vouched_log(self.leader.name().partition)
    }

    pub fn key(&self) -> StateKey {
        let TopicMirror { mirror, topic_id, .. } = &*self.topic_mirror;
        let partition = self.leader.name().partition;
        StateKey { mirror: mirror.clone(), topic_id: *topic_id, partition }
    }
}

pub(crate) async fn on_each_log<T: Send + 'static>(
    tasks: &[StepTask],
    work: fn(&MirrorLeader, Step) -> T,
) -> Vec<T> {
    let jobs: Vec<_> = tasks.iter().map(|task| (task.leader.clone(), task.step.clone())).collect();
    let run = |(leader, step): (Arc<MirrorLeader>, Step)| blocking(move || work(&leader, step));
    stream::iter(jobs).map(run).buffered(LOGS_AT_ONCE).collect().await
}
