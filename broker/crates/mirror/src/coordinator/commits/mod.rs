//! Makes group commits and transactions synchronous.
//!
//! The source's coordinators answer, and write a transaction's markers, only once their own logs
//! have committed. So it is enough that those logs wait for the mirror as any other partition does.
//!
//! | Part | Job |
//! |---|---|
//! | [`follower`] | Keeps a reader on each broker that leads such a log, and knows when all have caught up |
//! | [`reader`] | Fetches the logs of one broker, has them stored, and confirms them |
//! | [`store`] | Writes the copy to `__mirror_state` |
//! | [`conclusion`] | At the stop, gives the groups their offsets and the partitions their commits |

mod conclusion;
mod follower;
mod reader;
mod store;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use ferry_metadata::ClusterImage;
use ferry_wire::{ApiError, Offset, Timestamp};
use parking_lot::Mutex;

use super::ClusterMirrorCoordinator;
use crate::source::SourceCluster;

const RETRY_INTERVAL: Duration = Duration::from_millis(200);

/// What `--describe` says of a mirror's commits.
#[derive(Default)]
pub(crate) struct CommitStatus {
    /// The term in which they are synchronous, and since when.
    synchronous: Mutex<Option<(Offset, Timestamp)>>,
    /// The last error of each task that has not succeeded since.
    errors: Mutex<BTreeMap<String, String>>,
}

impl CommitStatus {
    pub fn synchronous_since(&self, term: Offset) -> Option<Timestamp> {
        self.synchronous.lock().filter(|it| it.0 == term).map(|it| it.1)
    }

    pub fn errors(&self) -> Vec<String> {
        let distinct = BTreeSet::from_iter(self.errors.lock().values().cloned());
        distinct.iter().map(|error| format!("mode=sync: {error}")).collect()
    }

    fn note<T>(&self, task: &str, outcome: Result<T, ApiError>) -> Option<T> {
        let mut errors = self.errors.lock();
        match &outcome {
            Ok(_) => _ = errors.remove(task),
            Err(ApiError { message, .. }) => {
                if errors.insert(task.into(), message.clone()).is_none() {
                    tracing::warn!("a synchronous mirror cannot {task}: {message}");
                }
            }
        }
        outcome.ok()
    }
}

/// What a mirror's coordinator has to do in a term.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Duty {
    Follow(Offset),
    Conclude(Offset),
}

impl ClusterMirrorCoordinator {
    pub(super) async fn follow_commits(
        self: Arc<Self>,
        source: Arc<SourceCluster>,
        status: Arc<CommitStatus>,
    ) {
        let mut images = self.channel.metadata.subscribe();
        loop {
            let duty = self.duty(&images.borrow_and_update().clone(), &source.mirror);
            let work = async {
                let Some(duty) = duty else { return std::future::pending().await };
                loop {
                    let outcome = match duty {
                        Duty::Follow(term) => follower::follow(&self, &source, term, &status).await,
                        Duty::Conclude(term) => self.conclude(&source, term).await,
                    };
                    status.note("store commits", outcome);
                    tokio::time::sleep(RETRY_INTERVAL).await;
                }
            };
            let has_changed = images.wait_for(|image| self.duty(image, &source.mirror) != duty);
            tokio::select! {
                () = work => {}
                changed = has_changed => if changed.is_err() { return },
            }
            *status.synchronous.lock() = None;
            status.errors.lock().clear();
        }
    }

    fn duty(&self, image: &ClusterImage, mirror: &str) -> Option<Duty> {
        let may_have_term = image.mirror(mirror).is_ok_and(|mirror| mirror.has_been_synchronous);
        if !may_have_term || !self.channel.is_coordinator(image, mirror) {
            return None;
        }
        let stopping = image.topics_of_mirror(mirror).find(|(_, it)| it.awaits_conclusion());
        let conclusion = stopping.map(|(_, topic_mirror)| Duty::Conclude(topic_mirror.term));
        conclusion.or_else(|| image.sync_term(mirror).map(Duty::Follow))
    }
}
