//! The life of one shard: load it, serve in rounds, and load it again if anything fails.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use ferry_coordinator::Shard;
use ferry_env::{blocking, clock};
use ferry_wire::{LeaderEpoch, Now};
use futures::FutureExt;
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, sleep_until};

use super::driver::{Job, ShardLeadership};
use super::load::load;

/// This many jobs share one turn on a blocking thread.
const MAX_JOBS_PER_ROUND: usize = 512;
/// The pause before loading again doubles from the first to the last while failures go on.
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const LAST_BACKOFF: Duration = Duration::from_secs(10);

type Refresh<S> = dyn Fn(&mut S, Now) + Send + Sync;

/// What differs between the coordinators.
pub struct ShardHooks<S: Shard> {
    /// It makes an empty shard. It is called again after any failure.
    pub new_shard: Box<dyn Fn() -> S + Send + Sync>,
    /// It tells a shard of the world outside, before each round of requests.
    pub refresh: Box<Refresh<S>>,
    /// It gets a shard's actions in order, with its partition and leader epoch. It must not block.
    pub on_action: Box<dyn Fn(i32, LeaderEpoch, S::Action) + Send + Sync>,
}

/// Returns when the leadership is lost.
pub(super) async fn run<S: Shard>(
    leadership: ShardLeadership,
    hooks: Arc<ShardHooks<S>>,
    mut jobs: mpsc::Receiver<Job<S>>,
    serving: watch::Sender<bool>,
) {
    let mut backoff = FIRST_BACKOFF;
    loop {
        let started = clock::instant();
        // The shard is thrown away after a panic, so nothing half changed is seen again.
        let outcome =
            AssertUnwindSafe(serve(&leadership, &hooks, &mut jobs, &serving)).catch_unwind();
        let outcome =
            outcome.await.unwrap_or_else(|_| Err(anyhow!("it crashed; this is a bug in Ferry")));
        serving.send_replace(false);
        let Err(error) = outcome else { return };
        if leadership.check().is_err() {
            return;
        }
        let partition = leadership.partition.name();
        tracing::error!(%partition, "a coordinator failed, and will reload its state: {error:#}");
        // Their callers hear of it now rather than after the pause.
        while jobs.try_recv().is_ok() {}
        if clock::since(started) > LAST_BACKOFF {
            backoff = FIRST_BACKOFF;
        }
        sleep(backoff).await;
        backoff = (backoff * 2).min(LAST_BACKOFF);
    }
}

async fn serve<S: Shard>(
    leadership: &ShardLeadership,
    hooks: &Arc<ShardHooks<S>>,
    jobs: &mut mpsc::Receiver<Job<S>>,
    serving: &watch::Sender<bool>,
) -> anyhow::Result<()> {
    let index = leadership.partition.name().partition;
    let [latest, committed] = [(); 2].map(|()| (hooks.new_shard)());
    let own_leadership = leadership.clone();
    let mut driver =
        blocking(move || load(own_leadership, latest, committed)).await.context("cannot load")?;
    serving.send_replace(true);
    loop {
        let changed = leadership.partition.changed();
        for action in driver.release()? {
            (hooks.on_action)(index, leadership.epoch, action);
        }

        let mut round = Vec::new();
        let deadline = driver.next_deadline();
        tokio::select! {
            biased;
            count = jobs.recv_many(&mut round, MAX_JOBS_PER_ROUND) => if count == 0 {
                return Ok(());
            },
            () = sleep_until(deadline.unwrap_or_else(clock::instant).into()), if deadline.is_some() => {}
            () = changed => continue,
        }
        let hooks = hooks.clone();
        driver = blocking(move || {
            (hooks.refresh)(&mut driver.shard, clock::now());
            driver.run_round(round).map(|()| driver)
        })
        .await?;
    }
}
