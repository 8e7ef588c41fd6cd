//! `wait_for_lag`, `wait_for_zero_lag`, and the watch that all waits share.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::mirror;
use crate::clients::Holders;
use crate::failure::{Failure, Finding, Result};
use crate::journal::Outcome;
use crate::migration::Migration;
use crate::report::Meter;
use crate::report::words::{self, count, number};
use crate::survey::{Survey, unequal_ends};

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(100);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How often the mirror is told of partitions that it has not found yet.
const REMINDER_INTERVAL: Duration = Duration::from_secs(5);

/// Surveys the copy again and again until a deadline, and gives up on one that cannot get there.
pub(super) struct Watch<'a> {
    migration: &'a Migration<'a>,
    meter: Meter<'a>,
    began: Instant,
    timeout: Duration,
    failing_since: Option<Instant>,
    reminded: Option<Instant>,
    holders: Option<Holders>,
}

impl<'a> Watch<'a> {
    pub fn new(migration: &'a Migration<'a>, timeout: Duration) -> Self {
        let (meter, began) = (migration.report.meter(), Instant::now());
        Self {
            migration,
            meter,
            began,
            timeout,
            failing_since: None,
            reminded: None,
            holders: None,
        }
    }

    /// For a wait that the source's clients can hold up.
    pub fn naming_clients(self) -> Self {
        Self { holders: Some(Holders::new(&self.migration.source)), ..self }
    }

    /// The obstacles at which the wait gives up, each with the clients behind it.
    pub async fn named(&mut self, obstacles: Vec<Finding>) -> Vec<Finding> {
        match &mut self.holders {
            Some(holders) => holders.named(obstacles).await,
            None => obstacles,
        }
    }

    pub async fn survey(&mut self) -> Result<Survey> {
        let survey = Survey::take(self.migration).await?;
        self.refuse_failed(&survey)?;
        survey.mirror.refuse_stopped()?;
        // Left alone, the mirror looks for new topics only once a minute.
        if survey.has_unmirrored()
            && self.reminded.is_none_or(|at| at.elapsed() > REMINDER_INTERVAL)
        {
            self.reminded = Some(Instant::now());
            mirror::start(self.migration, false)
                .await?
                .iter()
                .for_each(|w| self.migration.report.warn(w));
        }
        Ok(survey)
    }

    /// Shows what holds the wait up, and pauses. Returns false once time is up.
    pub async fn pause(&mut self, survey: &Survey, obstacles: &[Finding]) -> bool {
        if let Some(holders) = &mut self.holders {
            holders.note(obstacles);
        }
        let waiting_for = obstacles.first().map(|first| {
            let named = self.holders.as_ref().map(|holders| holders.message(first));
            let message = named.unwrap_or_else(|| first.message.clone());
            match obstacles.len() - 1 {
                0 => message,
                more => format!("{message} (and {} more)", number(more)),
            }
        });
        self.meter.update(survey.size() - survey.lag(), survey.size(), waiting_for);
        let waited = self.began.elapsed();
        if waited >= self.timeout {
            return false;
        }
        // Quick at a cutover, where moments count, and light on the source during a long copy.
        sleep((waited / 20).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL)).await;
        true
    }

    fn timed_out(&self, goal: &str, survey: &Survey, obstacles: Vec<Finding>) -> Failure {
        survey.mirror.refresh_errors.iter().for_each(|error| self.migration.report.warn(error));
        Failure::unfinished(format!(
            "timed out after {} waiting for {goal}",
            words::duration(self.timeout)
        ))
        .findings(obstacles)
    }

    fn refuse_failed(&mut self, survey: &Survey) -> Result<()> {
        let (for_good, failing) =
            (survey.failing(|copy| copy.needs_operator), survey.failing(|_| true));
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
            self.migration.report.warn(format!("the mirror is retrying {}", first.message));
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
pub(super) async fn until_copying(migration: &Migration<'_>, timeout: Duration) -> Result<Survey> {
    let mut watch = Watch::new(migration, timeout);
    loop {
        let survey = watch.survey().await?;
        let obstacles = survey.not_copying();
        if obstacles.is_empty() {
            return Ok(survey);
        }
        if !watch.pause(&survey, &obstacles).await {
            return Err(watch.timed_out("the copy to start", &survey, obstacles));
        }
    }
}

/// Waits until the copy has all that the source has now, however much comes meanwhile.
pub(super) async fn until_caught_up(migration: &Migration<'_>, timeout: Duration) -> Result<()> {
    let mut watch = Watch::new(migration, timeout);
    let mut goals = None;
    loop {
        let survey = watch.survey().await?;
        let goals = goals.get_or_insert_with(|| survey.source.clone());
        let mut obstacles = survey.not_copying();
        obstacles.extend(survey.in_doubt());
        obstacles.extend(survey.mirror.partitions.iter().filter_map(|(place, copy)| {
            let (goal, copied) = (goals.get(place)?.end, copy.destination_offset);
            unequal_ends(place, goal, copied).filter(|_| copied < goal)
        }));
        if obstacles.is_empty() {
            return Ok(());
        }
        if !watch.pause(&survey, &obstacles).await {
            return Err(watch.timed_out("the copy to catch up", &survey, obstacles));
        }
    }
}

pub async fn for_lag(migration: &Migration<'_>, below: i64, timeout: Duration) -> Result<Outcome> {
    let mut watch = Watch::new(migration, timeout);
    loop {
        let survey = watch.survey().await?;
        let mut obstacles = survey.not_copying();
        obstacles.extend(survey.in_doubt());
        if obstacles.is_empty() && survey.lag() < below {
            let message = format!("the lag is {}, below {}", number(survey.lag()), number(below));
            return Ok(Outcome::new(message).warnings(survey.mirror.losses()));
        }
        obstacles.extend(survey.unequal());
        if !watch.pause(&survey, &obstacles).await {
            let goal = format!("a lag below {}", number(below));
            return Err(watch.timed_out(&goal, &survey, obstacles).remedy(format!(
                "The lag is {}. Run again to wait longer, or raise `timeout`.",
                number(survey.lag())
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
    let mut survey = watch.survey().await?;
    let (mut surveyed_at, mut quiet_since) = (Instant::now(), Instant::now());
    let mut last_writes = Vec::new();
    loop {
        let is_quiet = surveyed_at.saturating_duration_since(quiet_since) >= quiet_for;
        let mut obstacles = survey.not_copying();
        obstacles.extend(survey.unequal());
        obstacles.extend(survey.in_doubt());
        obstacles.extend(survey.open_transactions(migration.playbook));
        if obstacles.is_empty() && is_quiet {
            let message = format!(
                "{} with no lag, no open transaction and no write for {}",
                count(survey.source.len(), "partition"),
                words::duration(quiet_for)
            );
            return Ok(Outcome::new(message).warnings(survey.mirror.losses()));
        }
        if !is_quiet {
            obstacles.extend_from_slice(&last_writes);
        }
        if obstacles.is_empty() {
            let message = format!("{} must pass with no write", words::duration(quiet_for));
            obstacles.push(Finding::new(message));
        }
        if !watch.pause(&survey, &obstacles).await {
            let obstacles = watch.named(obstacles).await;
            return Err(watch.timed_out("zero lag on a quiet source", &survey, obstacles).remedy(
                "Stop the source's producers and let their transactions end, or raise `timeout`.",
            ));
        }
        // Taken before the survey, so that a slow answer does not count as quiet time.
        surveyed_at = Instant::now();
        let earlier = std::mem::replace(&mut survey, watch.survey().await?);
        let writes = survey.written_since(&earlier.source);
        if !writes.is_empty() {
            (last_writes, quiet_since) = (writes, Instant::now());
        }
    }
}
