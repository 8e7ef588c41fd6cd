//! `wait_for_lag`, `wait_for_zero_lag`, and the watch that all waits share.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::clusters::Migration;
use crate::clusters::clients::BlockingClients;
use crate::failure::{Failure, Result};
use crate::finding::Finding;
use crate::journal::Outcome;
use crate::judge::progress::{MirrorProgress, unequal_ends};
use crate::report::Meter;
use crate::words::{self, count, number};

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(100);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How often the mirror is told of partitions that it has not found yet.
const REMINDER_INTERVAL: Duration = Duration::from_secs(5);

/// Measures the copy again and again until a deadline, and gives up on one that cannot get there.
pub(super) struct Watch<'a> {
    migration: &'a Migration<'a>,
    meter: Meter<'a>,
    began: Instant,
    timeout: Duration,
    failing_since: Option<Instant>,
    reminded: Option<Instant>,
    blocking: Option<BlockingClients>,
}

impl<'a> Watch<'a> {
    pub fn new(migration: &'a Migration<'a>, timeout: Duration) -> Self {
        let meter = migration.reporter.meter();
        let began = Instant::now();
        Self {
            migration,
            meter,
            began,
            timeout,
            failing_since: None,
            reminded: None,
            blocking: None,
        }
    }

    /// Makes the watch name the source's clients that hold it up.
    pub fn naming_clients(self) -> Self {
        Self { blocking: Some(BlockingClients::new(&self.migration.source)), ..self }
    }

    /// The obstacles at which the wait gives up, each with the clients behind it.
    pub async fn named(&mut self, obstacles: Vec<Finding>) -> Vec<Finding> {
        match &mut self.blocking {
            Some(blocking) => blocking.named(obstacles).await,
            None => obstacles,
        }
    }

    pub async fn progress(&mut self) -> Result<MirrorProgress> {
        let progress = self.migration.progress().await?;
        self.refuse_failed(&progress)?;
        progress.mirror.refuse_stopped()?;
        // Left alone, the mirror looks for new topics only once a minute.
        if progress.has_unmirrored()
            && self.reminded.is_none_or(|at| at.elapsed() > REMINDER_INTERVAL)
        {
            self.reminded = Some(Instant::now());
            self.migration
                .start_mirror(false)
                .await?
                .iter()
                .for_each(|w| self.migration.reporter.warn(w));
        }
        Ok(progress)
    }

    /// Shows what holds the wait up, and pauses. Returns false once time is up.
    pub async fn pause(&mut self, progress: &MirrorProgress, obstacles: &[Finding]) -> bool {
        if let Some(blocking) = &mut self.blocking {
            blocking.note(obstacles);
        }
        let waiting_for = obstacles.first().map(|first| {
            let named = self.blocking.as_ref().map(|blocking| blocking.message(first));
            let message = named.unwrap_or_else(|| first.message.clone());
            match obstacles.len() - 1 {
                0 => message,
                more => format!("{message} (and {} more)", number(more)),
            }
        });
        self.meter.update(progress.size() - progress.lag(), progress.size(), waiting_for);
        let waited = self.began.elapsed();
        if waited >= self.timeout {
            return false;
        }
        // Polls are quick at a cutover, where moments count, and light on the source during a long
        // copy.
        sleep((waited / 20).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL)).await;
        true
    }

    pub fn timed_out(
        &self,
        goal: &str,
        progress: &MirrorProgress,
        obstacles: Vec<Finding>,
    ) -> Failure {
        progress.mirror.refresh_errors.iter().for_each(|error| self.migration.reporter.warn(error));
        Failure::unfinished(format!(
            "timed out after {} waiting for {goal}",
            words::duration(self.timeout)
        ))
        .findings(obstacles)
    }

    fn refuse_failed(&mut self, progress: &MirrorProgress) -> Result<()> {
        let for_good = progress.failing(|copy| copy.needs_operator);
        let failing = progress.failing(|_| true);
        if !for_good.is_empty() {
            let message =
                format!("the mirror has FAILED on {}", count(for_good.len(), "partition"));
            return Err(Failure::unfinished(message).findings(for_good).remedy(
                "See \"Failures\" in docs/mirroring.md. If the source has deleted a topic, stop it \
                 with kafka-cluster-mirrors and delete it on the destination too.",
            ));
        }
        let Some(first) = failing.first() else {
            self.failing_since = None;
            return Ok(());
        };
        let since = *self.failing_since.get_or_insert_with(|| {
            self.migration.reporter.warn(format!("the mirror is retrying {}", first.message));
            Instant::now()
        });
        if since.elapsed() > self.migration.playbook.patience {
            let message =
                format!("the mirror keeps failing on {}", count(failing.len(), "partition"));
            return Err(Failure::unfinished(message)
                .findings(failing)
                .remedy("It goes on retrying by itself; remove the cause."));
        }
        Ok(())
    }
}

/// Waits until every selected partition is being copied.
pub(super) async fn until_copying(
    migration: &Migration<'_>,
    timeout: Duration,
) -> Result<MirrorProgress> {
    let mut watch = Watch::new(migration, timeout);
    loop {
        let progress = watch.progress().await?;
        let obstacles = progress.not_copying();
        if obstacles.is_empty() {
            return Ok(progress);
        }
        if !watch.pause(&progress, &obstacles).await {
            return Err(watch.timed_out("the copy to start", &progress, obstacles));
        }
    }
}

/// Waits until the copy has all that the source has now, however much comes meanwhile.
pub(super) async fn until_caught_up(migration: &Migration<'_>, timeout: Duration) -> Result<()> {
    let mut watch = Watch::new(migration, timeout);
    let mut goals = None;
    loop {
        let progress = watch.progress().await?;
        let goals = goals.get_or_insert_with(|| progress.source.clone());
        let mut obstacles = progress.not_copying();
        obstacles.extend(progress.in_doubt());
        obstacles.extend(progress.mirror.partitions.iter().filter_map(|(partition, copy)| {
            let goal = goals.get(partition)?.end;
            let copied = copy.destination_offset;
            unequal_ends(partition, goal, copied).filter(|_| copied < goal)
        }));
        if obstacles.is_empty() {
            return Ok(());
        }
        if !watch.pause(&progress, &obstacles).await {
            return Err(watch.timed_out("the copy to catch up", &progress, obstacles));
        }
    }
}

pub async fn for_lag(migration: &Migration<'_>, below: i64, timeout: Duration) -> Result<Outcome> {
    let mut watch = Watch::new(migration, timeout);
    loop {
        let progress = watch.progress().await?;
        let mut obstacles = progress.not_copying();
        obstacles.extend(progress.in_doubt());
        if obstacles.is_empty() && progress.lag() < below {
            let message = format!("the lag is {}, below {}", number(progress.lag()), number(below));
            return Ok(Outcome::new(message).warnings(progress.mirror.losses()));
        }
        obstacles.extend(progress.unequal());
        if !watch.pause(&progress, &obstacles).await {
            let goal = format!("a lag below {}", number(below));
            return Err(watch.timed_out(&goal, &progress, obstacles).remedy(format!(
                "The lag is {}. Run again to wait longer, or raise `timeout`.",
                number(progress.lag())
            )));
        }
    }
}

pub async fn for_zero_lag(
    migration: &Migration<'_>,
    quiet_for: Duration,
    timeout: Duration,
) -> Result<Outcome> {
    let mut watch = Watch::new(migration, timeout).naming_clients();
    let mut progress = watch.progress().await?;
    let mut surveyed_at = Instant::now();
    let mut quiet_since = Instant::now();
    let mut last_writes = Vec::new();
    loop {
        let is_quiet = surveyed_at.saturating_duration_since(quiet_since) >= quiet_for;
        let mut obstacles = progress.obstacles(migration.playbook);
        if obstacles.is_empty() && is_quiet {
            let message = format!(
                "{} with no lag, no open transaction and no write for {}",
                count(progress.source.len(), "partition"),
                words::duration(quiet_for)
            );
            return Ok(Outcome::new(message).warnings(progress.mirror.losses()));
        }
        if !is_quiet {
            obstacles.extend_from_slice(&last_writes);
        }
        if obstacles.is_empty() {
            let message = format!("{} must pass with no write", words::duration(quiet_for));
            obstacles.push(Finding::new(message));
        }
        if !watch.pause(&progress, &obstacles).await {
            let obstacles = watch.named(obstacles).await;
            return Err(watch.timed_out("zero lag on a quiet source", &progress, obstacles).remedy(
                "Stop the source's producers and let their transactions end, or raise `timeout`.",
            ));
        }
        // It is taken before the copy is measured, so that a slow answer does not count as quiet
        // time.
        surveyed_at = Instant::now();
        let earlier = std::mem::replace(&mut progress, watch.progress().await?);
        let writes = progress.written_since(&earlier.source);
        if !writes.is_empty() {
            last_writes = writes;
            quiet_since = Instant::now();
        }
    }
}
