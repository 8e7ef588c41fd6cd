//! `migrate plan`: what a run would do, and what would go wrong. It changes nothing.

use std::collections::BTreeSet;

use super::{Job, until_interrupted};
use crate::failure::Result;
use crate::migration::Migration;
use crate::playbook::{Action, FenceMethod, Playbook};
use crate::preflight;
use crate::report::words::{self, number};
use crate::report::{Event, Report, StepState, StepStatus};
use crate::steps;

pub async fn plan(job: &Job, report: &Report) -> Result<()> {
    let (playbook, history) = (&job.playbook, job.history()?);
    let whole = Migration::new(playbook, report).focused_on(job.wave.as_ref());
    let part = history.settle(playbook).in_wave(job.wave.as_deref());
    let migration = whole.for_part(&part);
    migration.announce();
    until_interrupted(async {
        whole.refuse_strangers(&history).await?;
        report.heading("Topics");
        steps::list_topics(&migration, &migration.source.topics().await?);

        report.heading("Steps");
        for step in job.steps() {
            let index = step.number - 1;
            let done = history.done(step).filter(|_| !history.is_left(step, playbook));
            let (state, message) = match done {
                Some(done) => (StepState::Done, done.outcome.message.clone()),
                None => {
                    (StepState::Pending, effect(&step.action) + &place_in_pause(playbook, index))
                }
            };
            let (wave, message) = (step.wave.clone(), Some(message));
            report.emit(Event::Step(&StepStatus {
                number: step.number,
                step: step.name,
                wave,
                state,
                message,
            }));
        }

        report.heading("Preflight");
        let ignore: BTreeSet<_> = playbook.actions().flat_map(ignored).collect();
        let outcome =
            preflight::examine(&migration, &history).await?.conclude(&migration, &ignore)?;
        let message = &format!("Found {}. Nothing was changed.", outcome.message);
        report.emit(Event::Planned { message, next: &job.command("run") });
        Ok(())
    })
    .await
}

fn ignored(action: &Action) -> BTreeSet<String> {
    match action {
        Action::Preflight { ignore } => ignore.clone(),
        _ => BTreeSet::new(),
    }
}

fn place_in_pause(playbook: &Playbook, index: usize) -> String {
    let limit = playbook.max_pause.map(|it| format!(" of up to {}", words::duration(it)));
    let begins = playbook.pauses().any(|pause| pause.first == index);
    match (begins, playbook.pauses().any(|pause| pause.last == index)) {
        (true, _) => format!(" [the pause{} begins]", limit.unwrap_or_default()),
        (_, true) => " [the pause ends]".to_owned(),
        _ => String::new(),
    }
}

fn effect(action: &Action) -> String {
    let fixed = match action {
        Action::Throttle { rate: Some(rate) } => {
            return format!("limits each broker to {} a second", words::bytes(*rate));
        }
        Action::WaitForLag { below, .. } => {
            return format!("waits for a lag below {}", number(*below));
        }
        Action::Confirm { question, .. } => return format!("asks: {question}"),
        Action::Run { command, .. } => return format!("runs: {}", command.trim()),
        Action::Throttle { rate: None } => "removes the throttle",
        Action::Preflight { .. } => "measures both clusters",
        Action::CreateMirror { .. } => "creates the mirror",
        Action::DiscoverTopics { .. } => "creates the topics, and starts the copy",
        Action::PauseMirror => "pauses the copy",
        Action::ResumeMirror => "resumes the copy",
        Action::CopyQuotas => "sets quotas on the destination",
        Action::CopyUsers { .. } => "creates SCRAM users on the destination",
        Action::SyncGroups => "copies the groups' positions",
        Action::MoveGroups { .. } => "readies groups to consume on the destination",
        Action::FenceSource(options) => match options.method {
            FenceMethod::Auto => "CHANGES THE SOURCE, if it has ACLs: denies writes",
            FenceMethod::Acls => "CHANGES THE SOURCE: denies writes",
            FenceMethod::SizeLimit => "CHANGES THE SOURCE: sets a size limit",
            FenceMethod::Watch => "watches the source for writes",
        },
        Action::UnfenceSource => "lets the source take writes again",
        Action::WaitForZeroLag { .. } => "waits for no lag on a quiet source",
        Action::StopMirror(options) if options.force => {
            "makes the copy writable, however far behind"
        }
        Action::StopMirror(_) => "makes the copy writable",
        Action::VerifyOffsets { .. } => "compares end offsets",
        Action::VerifyGroups => "compares the groups' positions",
        Action::VerifyData { .. } => "compares records",
        Action::VerifyConfigs => "compares topic configs",
        Action::VerifyAcls => "compares ACLs",
        Action::VerifyHandover => "checks that Apache Kafka could take the destination over",
        Action::VerifyRetired(_) => "waits until nobody uses the source",
        Action::DeleteMirror => "deletes the mirror; the topics stay",
    };
    fixed.to_owned()
}
