//! The life of one shard: load it, serve in rounds, and load it again if anything fails.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use ferry_coordinator::Shard;
use ferry_wire::{LeaderEpoch, Now};
use futures::FutureExt;
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, sleep_until};

use super::driver::{Job, Seat};
use super::load::load;
use crate::node::blocking;

/// Jobs that share one turn on a blocking thread.
const MAX_JOBS_PER_ROUND: usize = 512;
/// The pause before loading again doubles from the first to the last while failures go on.
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const LAST_BACKOFF: Duration = Duration::from_secs(10);

type Refresh<S> = dyn Fn(&mut S, Now) + Send + Sync;

pub(super) struct Hooks<S: Shard> {
    pub new_shard: Box<dyn Fn(i32, LeaderEpoch) -> S + Send + Sync>,
    pub refresh: Box<Refresh<S>>,
    pub on_action: Box<dyn Fn(i32, LeaderEpoch, S::Action) + Send + Sync>,
}

/// Returns when the seat is lost.
pub(super) async fn run<S: Shard>(
    seat: Seat,
    hooks: Arc<Hooks<S>>,
    mut jobs: mpsc::Receiver<Job<S>>,
    serving: watch::Sender<bool>,
) {
    let mut backoff = FIRST_BACKOFF;
    loop {
        let started = Instant::now();
        // The shard is thrown away after a panic, so nothing half changed is seen again.
        let outcome = AssertUnwindSafe(serve(&seat, &hooks, &mut jobs, &serving)).catch_unwind();
        let outcome =
            outcome.await.unwrap_or_else(|_| Err(anyhow!("it crashed; this is a bug in Ferry")));
        serving.send_replace(false);
        let Err(error) = outcome else { return };
        if seat.check().is_err() {
            return;
        }
        let partition = seat.partition.name();
        tracing::error!(%partition, "a coordinator failed, and will reload its state: {error:#}");
        // Their callers hear of it now rather than after the pause.
        while jobs.try_recv().is_ok() {}
        if started.elapsed() > LAST_BACKOFF {
            backoff = FIRST_BACKOFF;
        }
        sleep(backoff).await;
        backoff = (backoff * 2).min(LAST_BACKOFF);
    }
}

async fn serve<S: Shard>(
    seat: &Seat,
    hooks: &Arc<Hooks<S>>,
    jobs: &mut mpsc::Receiver<Job<S>>,
    serving: &watch::Sender<bool>,
) -> anyhow::Result<()> {
    let index = seat.partition.name().partition;
    let [latest, committed] = [(); 2].map(|()| (hooks.new_shard)(index, seat.epoch));
    let own_seat = seat.clone();
    let mut driver =
        blocking(move || load(own_seat, latest, committed)).await.context("cannot load")?;
    serving.send_replace(true);
    loop {
        let changed = seat.partition.changed();
        for action in driver.release()? {
            (hooks.on_action)(index, seat.epoch, action);
        }

        let mut round = Vec::new();
        let deadline = driver.next_deadline();
        tokio::select! {
            biased;
            count = jobs.recv_many(&mut round, MAX_JOBS_PER_ROUND) => if count == 0 {
                return Ok(());
            },
            () = sleep_until(deadline.unwrap_or_else(Instant::now).into()), if deadline.is_some() => {}
            () = changed => continue,
        }
        let hooks = hooks.clone();
        driver = blocking(move || {
            (hooks.refresh)(&mut driver.shard, Now::read());
            driver.run_round(round).map(|()| driver)
        })
        .await?;
    }
}
