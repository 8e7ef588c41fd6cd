//! `migrate approve`: answers the question at which a run waits.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::job::Job;
use crate::failure::{Failure, Result};
use crate::journal::{Entry, History, How, Journal, Running};
use crate::playbook::Step;
use crate::report::{Event, Reporter};
use crate::steps;
use crate::words::{self, some_of};

/// A run looks for an approval ten times a second.
const PICK_UP_TIME: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const MAX_NAME_LENGTH: usize = 200;

#[derive(clap::Args)]
pub struct ApproveOptions {
    /// Whom to record as the approver, beside your account
    #[arg(long, value_name = "NAME", value_parser = parse_name)]
    by: Option<String>,
    /// Refuse unless this is the step that waits, so that a repeat answers no later question
    #[arg(long, value_name = "NUMBER")]
    step: Option<usize>,
}

fn parse_name(text: &str) -> std::result::Result<String, String> {
    let name = text.trim();
    if name.is_empty() || name.chars().count() > MAX_NAME_LENGTH || name.contains(char::is_control)
    {
        return Err(format!("write a name of up to {MAX_NAME_LENGTH} characters, on one line"));
    }
    Ok(name.to_owned())
}

pub async fn approve(job: &Job, options: &ApproveOptions, reporter: &Reporter) -> Result<()> {
    if !job.history()?.cutovers().any(|it| it.progress.has_begun()) {
        let message = format!("{} has no journal of a run", job.state_dir.display());
        return Err(Failure::bad_input(message).remedy("Give the --state-dir that the run has."));
    }
    let mut journal = Journal::open(&job.state_dir, &job.playbook.name)?;
    journal.enter(&job.wave);
    journal.decide(|history| {
        let (step, question) = waiting(job, history, options)?;
        let mut approval = steps::approval(Some(step.number), question, How::Approve);
        approval.by.clone_from(&options.by);
        Ok(Some(Entry::Approved(approval)))
    })?;
    let given = journal.history().approvals.last().expect("it has just been recorded").clone();
    let index = journal.history().cutover().progress.finished.len();

    // The run may have ended in the same moment, and then asks again.
    let began = Instant::now();
    loop {
        let is_running = Running::look(&job.state_dir).has(job.wave.as_ref());
        journal.refresh()?;
        let progress = &journal.history().cutover().progress;
        // A pause that is called off at once takes the step back, after a later one has failed.
        if progress.finished.len() > index
            || progress.failed.as_ref().is_some_and(|it| it.0 > index)
        {
            break;
        }
        if !is_running || began.elapsed() > PICK_UP_TIME {
            return Err(Failure::unfinished("the approval is recorded, but the run has not gone on")
                .remedy("If that run was suspended, let it go on. If it has ended, the next one asks again."));
        }
        sleep(POLL_INTERVAL).await;
    }
    reporter.emit(Event::Approved(&(&given).into()));
    Ok(())
}

/// The step of the job's wave at which a live run waits, and its question.
fn waiting<'a>(
    job: &'a Job,
    history: &'a History,
    options: &ApproveOptions,
) -> Result<(&'a Step, &'a str)> {
    let running = Running::look(&job.state_dir);
    let steps = job.playbook.steps.iter().filter(|step| running.has(step.wave.as_ref()));
    let all: Vec<_> =
        steps.filter_map(|step| Some((step, history.attempt_at(step)?.question()?))).collect();
    let Some((step, (question, _))) = all.iter().find(|(step, _)| step.wave == job.wave) else {
        let of =
            job.wave.as_ref().map_or("outside the waves".to_owned(), |it| format!("of wave {it}"));
        let of = if job.playbook.waves.is_empty() { "of this migration".to_owned() } else { of };
        let others =
            some_of(all.iter().map(|(step, _)| job.command_in("approve", step.wave.as_ref())));
        let remedy = if all.is_empty() {
            "Only a run that is waiting can be answered. `migrate status` shows where it stands."
                .to_owned()
        } else {
            format!("Others are waiting: {others}")
        };
        return Err(Failure::unfinished(format!("no run waits at a question {of}")).remedy(remedy));
    };
    if let Some(wanted) = options.step.filter(|number| *number != step.number) {
        let message = format!(
            "step {} is waiting, not step {wanted}: {}",
            step.number,
            words::printable(question)
        );
        return Err(Failure::unfinished(message).remedy("Nothing was approved."));
    }
    Ok((step, question))
}
