//! `migrate status`: the steps from the journal, and the partitions from the destination.

use std::cmp::Reverse;

use ferry_wire::TopicPartition;
use ferry_wire::mirror::MirroredPartition;

use super::{Job, summary, until_interrupted};
use crate::failure::Result;
use crate::journal::{History, Journal};
use crate::migration::{Migration, Mirror};
use crate::report::words::{count, number};
use crate::report::{Event, PartitionStatus, Report, RunState, StepState};

pub async fn status(job: &Job, report: &Report) -> Result<()> {
    let is_running = Journal::is_in_use(&job.state_dir);
    let history = job.history()?;
    // First what needs no cluster, so that it is there to read even if the destination is down.
    show_steps(job, &history, is_running, report);

    let migration = Migration::new(&job.playbook, report);
    let mirror = until_interrupted(async {
        migration.identify(&history, false).await?;
        migration.mirror_if_any().await
    })
    .await?;
    if let Some(mirror) = &mirror {
        show_partitions(mirror, report);
    }

    let (done, all) = (history.finished.len(), job.playbook.steps.len());
    let (state, phrase) = if done == all {
        (RunState::Finished, "has finished".to_owned())
    } else if is_running {
        (RunState::Running, format!("is running step {} of {all}", done + 1))
    } else if done == 0 && history.attempt.is_none() {
        (RunState::NotStarted, "has not started".to_owned())
    } else {
        (RunState::Unfinished, format!("is halted after {done} of {}", count(all, "step")))
    };
    let (lag, about_mirror) = match &mirror {
        Some(mirror) if !mirror.is_stopping => describe_lag(mirror),
        _ if history.stop.is_some() => (None, summary::mirror_state(&history).to_owned()),
        Some(_) => (None, "The mirror has been told to stop.".to_owned()),
        None => (None, "The destination has no mirror of that name.".to_owned()),
    };
    let message = &format!("{} {phrase}. {about_mirror}", job.playbook.name);
    let next =
        matches!(state, RunState::NotStarted | RunState::Unfinished).then(|| job.resume_command());
    report.emit(Event::Status { state, message, lag, next: next.as_deref() });
    Ok(())
}

fn show_steps(job: &Job, history: &History, is_running: bool, report: &Report) {
    for (index, step) in job.playbook.steps.iter().enumerate() {
        let attempt = history.attempt.as_ref();
        let attempt = attempt.filter(|it| index == history.finished.len() && it.step == step.name);
        let (state, message) = match (history.finished.get(index), attempt.map(|it| &it.failure)) {
            (Some(finished), _) => (StepState::Done, Some(&*finished.outcome.message)),
            (None, None) => (StepState::Pending, None),
            (None, Some(Some(failure))) => (StepState::Failed, Some(&**failure)),
            (None, Some(None)) if is_running => (StepState::Running, None),
            (None, Some(None)) => (StepState::Interrupted, None),
        };
        report.emit(Event::Step { number: index + 1, step: step.name, state, message });
    }
}

/// The worst first, since people are shown only the first few.
fn show_partitions(mirror: &Mirror, report: &Report) {
    let mut rows: Vec<_> = mirror.partitions.iter().map(|(place, copy)| row(place, copy)).collect();
    rows.sort_by_key(|row| Reverse((row.error.is_some(), row.lag.unwrap_or(i64::MAX))));
    rows.iter().for_each(|row| report.emit(Event::Partition(row)));
    mirror.refresh_errors.iter().chain(&mirror.losses()).for_each(|warning| report.warn(warning));
}

fn row(place: &TopicPartition, copy: &MirroredPartition) -> PartitionStatus {
    PartitionStatus {
        topic: place.topic.to_string(),
        partition: place.partition,
        state: copy.state.to_string(),
        source_offset: copy.source_offset.known().map(|offset| offset.0),
        destination_offset: copy.destination_offset.known().map(|offset| offset.0),
        lag: copy.lag(),
        error: copy.error_message.clone(),
    }
}

fn describe_lag(mirror: &Mirror) -> (Option<i64>, String) {
    let partitions = count(mirror.partitions.len(), "partition");
    let unknown = mirror.partitions.values().filter(|copy| copy.lag().is_none()).count();
    let lag =
        mirror.partitions.values().filter_map(MirroredPartition::lag).fold(0, i64::saturating_add);
    match unknown {
        _ if mirror.partitions.is_empty() => (None, "The mirror has no topic yet.".to_owned()),
        0 => (Some(lag), format!("The total lag of {partitions} is {}.", number(lag))),
        _ => (None, format!("The lag is unknown for {} of {partitions}.", number(unknown))),
    }
}
