//! `migrate plan`: what a run would do, and what would go wrong. It changes nothing.

use std::collections::{BTreeMap, BTreeSet};

use super::job::Job;
use super::signals::until_interrupted;
use crate::clusters::Migration;
use crate::failure::Result;
use crate::judge::{Disks, Topics};
use crate::playbook::{Action, FenceMethod, Playbook, covers};
use crate::report::{Event, Reporter, StepState, StepStatus, WaveSize};
use crate::steps;
use crate::words::{self, number};

pub async fn plan(job: &Job, reporter: &Reporter) -> Result<()> {
    let playbook = &job.playbook;
    let history = job.history()?;
    let whole = Migration::new(playbook, reporter).focused_on(job.wave.as_ref());
    let settled = history.settle(playbook);
    let part = settled.in_wave(job.wave.as_deref());
    let migration = whole.for_part(&part);
    migration.announce();
    until_interrupted(async {
        whole.refuse_other_clusters(&history).await?;
        reporter.heading("Topics");
        let topics = migration.source.topics().await?;
        steps::list_topics(&migration, &topics);
        if !settled.waves.is_empty() {
            let disks = migration.source.disks().await?;
            show_waves(&settled, job.wave.as_ref(), &topics, disks.as_ref(), |_| None, reporter);
        }

        reporter.heading("Steps");
        let mut marks = pause_marks(playbook);
        for step in job.steps() {
            let index = step.number - 1;
            let done = history.done(step).filter(|_| !history.is_left(step, playbook));
            let (state, message) = match done {
                Some(done) => (StepState::Done, done.outcome.message.clone()),
                None => (
                    StepState::Pending,
                    effect(&step.action) + &marks.remove(&index).unwrap_or_default(),
                ),
            };
            let wave = step.wave.clone();
            let message = Some(message);
            reporter.emit(Event::Step(&StepStatus {
                number: step.number,
                step: step.name,
                wave,
                state,
                message,
            }));
        }

        reporter.heading("Preflight");
        let ignore: BTreeSet<_> = playbook.actions().flat_map(ignored).collect();
        // The steps before the waves start the copy of all topics, whichever wave is run first.
        let starts_all = playbook.leading_steps().iter().any(|step| {
            matches!(step.action, Action::Preflight { .. } | Action::DiscoverTopics { .. })
                && history.is_left(step, playbook)
        });
        let examined = if starts_all { &whole } else { &migration };
        let outcome =
            steps::preflight(examined, &history, &ignore, steps::Probing::Forbidden).await?;
        let message = &format!("Found {}. Nothing was changed.", outcome.message);
        reporter.emit(Event::Planned { message, next: &job.command("run") });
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

/// Shows the owner and size of each wave, or of the `only` one.
pub(super) fn show_waves<'a>(
    playbook: &Playbook,
    only: Option<&String>,
    topics: &Topics,
    disks: Option<&Disks>,
    groups: impl Fn(usize) -> Option<&'a [String]>,
    reporter: &Reporter,
) {
    let mut bytes = BTreeMap::<&str, u64>::new();
    for (partition, size) in disks.iter().flat_map(|disks| &disks.sizes) {
        let sum = bytes.entry(&partition.topic).or_default();
        *sum = sum.saturating_add(*size);
    }
    let mut shares = BTreeMap::<_, Vec<_>>::new();
    for topic in topics.keys() {
        shares.entry(playbook.wave_of(topic).map(|it| &it.name)).or_default().push(topic.clone());
    }
    reporter.heading("Waves");
    let waves = playbook.waves.iter().enumerate();
    for (index, wave) in waves.filter(|(_, wave)| covers(only, Some(&wave.name))) {
        let own = shares.remove(&Some(&wave.name)).unwrap_or_default();
        let sizes = own.iter().filter_map(|topic| bytes.get(&**topic).copied());
        let size = WaveSize {
            owner: wave.owner.clone(),
            partitions: own.iter().map(|topic| topics[topic]).sum(),
            bytes: disks.map(|_| sizes.fold(0, u64::saturating_add)),
        };
        let name = &wave.name;
        let groups = groups(index);
        reporter.emit(Event::Wave { name, topics: &own, groups, size: Some(&size) });
    }
}

/// What to say after the steps that begin and end a pause, by their indexes.
fn pause_marks(playbook: &Playbook) -> BTreeMap<usize, String> {
    let limit = playbook.max_pause.map(|it| format!(" of up to {}", words::duration(it)));
    let begins = format!(" [the pause{} begins]", limit.unwrap_or_default());
    let ends = playbook.pauses().map(|pause| (pause.last, " [the pause ends]".to_owned()));
    ends.chain(playbook.pauses().map(|pause| (pause.first, begins.clone()))).collect()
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
        Action::ForwardClients { .. } => "lets applications use either cluster",
        Action::WaitForClients { .. } => "waits until no client uses the source directly",
        Action::SwitchOver { fence: FenceMethod::Watch, .. } => "makes the destination the truth",
        Action::SwitchOver { .. } => {
            "CHANGES THE SOURCE: fences it, and makes the destination the truth"
        }
        Action::MirrorBack { .. } => "CHANGES THE SOURCE: keeps writing the new records to it",
        Action::VerifyOffsets { .. } => "compares end offsets",
        Action::VerifyGroups => "compares the groups' positions",
        Action::VerifyData { deep: true, .. } => "compares records, and decodes each one",
        Action::VerifyData { .. } => "compares records",
        Action::VerifyConfigs => "compares topic configs",
        Action::VerifyAcls => "compares ACLs",
        Action::VerifyHandover => "checks that Apache Kafka could take the destination over",
        Action::VerifyRetired(_) => "waits until nobody uses the source",
        Action::DeleteMirror => "deletes the mirror; the topics stay",
    };
    fixed.to_owned()
}
