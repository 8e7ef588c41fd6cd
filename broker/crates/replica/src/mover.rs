//! Takes the logs that are moving between folders forward, a step of each in turn.

use std::sync::Arc;
use std::time::Duration;

use ferry_env::{blocking, clock};
use ferry_metadata::config::keys;
use tokio::time::sleep;

use crate::manager::ReplicaManager;
use crate::rate_limiter::RateLimiter;

/// This bounds what is unsynced, and what is copied while a log's writers wait.
const LARGEST_STEP: u64 = 8 << 20;
const TICK: Duration = Duration::from_millis(250);

pub(crate) async fn run(replicas: Arc<ReplicaManager>) {
    let mut limiter = RateLimiter::default();
    let rate = || replicas.settings.get(keys::REPLICA_ALTER_LOG_DIRS_IO_MAX_BYTES_PER_SECOND);
    loop {
        let moving = replicas.moves.partitions();
        if moving.is_empty() {
            replicas.moves.begun.notified().await;
        }
        let mut is_stuck = !moving.is_empty();
        for partition in moving {
            // The rate may be raised at any time.
            while let delay = limiter.delay(rate(), clock::instant())
                && !delay.is_zero()
            {
                sleep(delay.min(TICK)).await;
            }
            let (replicas, step) = (replicas.clone(), (rate() / 4).clamp(1, LARGEST_STEP));
            let copied = blocking(move || replicas.advance_move(&partition, step)).await;
            limiter.spend(copied.unwrap_or(0) as usize);
            is_stuck &= copied.is_none();
        }
        if is_stuck {
            sleep(TICK).await;
        }
    }
}
