//! The controller's driver: runs one decision at a time, commits its records, and replays them.

use std::sync::Arc;

use ferry_metadata::{ClusterImage, Controller};
use ferry_wire::{ApiError, Offset};
use kafka_protocol::ResponseError;
use tokio::sync::{Mutex, mpsc, watch};

use crate::node::{Lifetime, blocking};
use crate::quorum::{CommitError, MetadataLog};

/// Committed images that the broker has yet to apply. Past this, decisions wait.
const MAX_UNAPPLIED: usize = 16;

pub(crate) struct ControllerHandle {
    /// `None` once closed, or once the log can no longer be trusted.
    active: Arc<Mutex<Option<Active>>>,
    committed: mpsc::Sender<ClusterImage>,
    applied: watch::Receiver<Arc<ClusterImage>>,
    lifetime: Arc<Lifetime>,
}

struct Active {
    log: MetadataLog,
    image: ClusterImage,
}

fn stopping() -> ApiError {
    ApiError::new(ResponseError::NotController, "The controller is shutting down.")
}

impl ControllerHandle {
    /// Also returns the stream of committed images, which `applied` is to follow.
    pub fn new(
        log: MetadataLog,
        image: ClusterImage,
        applied: watch::Receiver<Arc<ClusterImage>>,
        lifetime: Arc<Lifetime>,
    ) -> (Self, mpsc::Receiver<ClusterImage>) {
        let (committed, images) = mpsc::channel(MAX_UNAPPLIED);
        (
            Self {
                active: Arc::new(Mutex::new(Some(Active { log, image }))),
                committed,
                applied,
                lifetime,
            },
            images,
        )
    }

    /// Returns once the decision's records are committed and this broker has applied them.
    /// A decision that fails leaves no record.
    pub async fn decide<T: Send + 'static>(
        &self,
        decision: impl FnOnce(&mut Controller) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let mut slot = self.active.clone().lock_owned().await;
        let publish = self.committed.clone().reserve_owned().await.map_err(|_| stopping())?;
        let lifetime = self.lifetime.clone();
        let decided = blocking(move || -> Result<(Result<T, ApiError>, Offset), ApiError> {
            let active = slot.as_mut().ok_or_else(stopping)?;
            let mut controller = Controller::new(&active.image);
            let answer = decision(&mut controller);
            let records = controller.into_records();
            if answer.is_ok() && !records.is_empty() {
                match active.log.commit(&records, &mut active.image) {
                    Ok(()) => drop(publish.send(active.image.clone())),
                    Err(CommitError::NotWritten(error)) => return Err(error),
                    Err(CommitError::Fatal(cause)) => {
                        *slot = None;
                        lifetime.fail(format!("{cause:#}"));
                        return Err(stopping());
                    }
                }
            }
            Ok((answer, active.image.end_offset()))
        });
        // A refusal waits too: whoever hears "already exists" must then find the topic.
        let (answer, seen) = decided.await?;
        let mut applied = self.applied.clone();
        tokio::select! {
            Ok(_) = applied.wait_for(|image| image.end_offset() >= seen) => answer,
            () = self.committed.closed() => Err(stopping()),
        }
    }

    /// Decides on each item separately, and commits those that succeed together.
    pub async fn decide_each<I: Send + 'static, T: Send + 'static>(
        &self,
        items: Vec<I>,
        validate_only: bool,
        mut decision: impl FnMut(&mut Controller, I) -> Result<T, ApiError> + Send + 'static,
    ) -> Vec<Result<T, ApiError>> {
        let count = items.len();
        let decided = self.decide(move |controller| {
            let each = items
                .into_iter()
                .map(|item| controller.atomically(|controller| decision(controller, item)));
            let results = each.collect();
            if validate_only {
                controller.discard_records();
            }
            Ok(results)
        });
        decided.await.unwrap_or_else(|error| (0..count).map(|_| Err(error.clone())).collect())
    }

    /// Blocks until a running decision has ended.
    pub fn close(&self) -> anyhow::Result<()> {
        self.active.blocking_lock().take().map_or(Ok(()), |active| active.log.close())
    }
}
