//! Refuses steps in an order that cannot work.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use super::action::Action;
use super::mistake::Mistake;
use super::step::Step;

/// How far the mirror has come. Each stage leads only to the next.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum MirrorStage {
    Absent,
    Created,
    Mirroring,
    Stopped,
    Deleted,
}

const ANY_STAGE: RangeInclusive<MirrorStage> = MirrorStage::Absent..=MirrorStage::Deleted;
const NO_STOP: [&str; 3] = ["forward_clients", "wait_for_clients", "switch_over"];

impl MirrorStage {
    /// The step that ends this stage.
    fn left_by(self) -> &'static str {
        match self {
            Self::Absent => "create_mirror",
            Self::Created => "discover_topics",
            Self::Mirroring => "stop_mirror",
            Self::Stopped | Self::Deleted => "delete_mirror",
        }
    }
}

/// The stages in which an action can run, and the one that it leads to.
fn rule(action: &Action) -> (RangeInclusive<MirrorStage>, Option<MirrorStage>) {
    use MirrorStage::{Absent, Created, Deleted, Mirroring, Stopped};
    match action {
        Action::CreateMirror { .. } => (Absent..=Absent, Some(Created)),
        Action::DiscoverTopics { .. } => (Created..=Mirroring, Some(Mirroring)),
        Action::WaitForLag { .. }
        | Action::WaitForZeroLag { .. }
        | Action::SyncGroups
        | Action::MoveGroups { .. }
        | Action::ForwardClients { .. }
        | Action::WaitForClients { .. }
        | Action::PauseMirror
        | Action::ResumeMirror => (Mirroring..=Mirroring, None),
        Action::StopMirror(_) | Action::SwitchOver { .. } => (Mirroring..=Mirroring, Some(Stopped)),
        Action::DeleteMirror => (Stopped..=Stopped, Some(Deleted)),
        Action::VerifyOffsets { .. }
        | Action::VerifyGroups
        | Action::VerifyData { .. }
        | Action::VerifyConfigs
        | Action::FenceSource(_)
        | Action::UnfenceSource => (Mirroring..=Deleted, None),
        Action::MirrorBack { .. } => (Stopped..=Stopped, None),
        Action::VerifyRetired(_) => (Stopped..=Deleted, None),
        Action::Confirm { .. }
        | Action::VerifyHandover
        | Action::Run { .. }
        | Action::Preflight { .. }
        | Action::Throttle { .. }
        | Action::CopyQuotas
        | Action::CopyUsers { .. }
        | Action::VerifyAcls => (ANY_STAGE, None),
    }
}

pub fn check(steps: &[Step]) -> Result<(), Mistake> {
    refuse_waiting_on_a_pause(steps)?;
    refuse_deleting_the_way_back(steps)?;
    refuse_what_sync_mode_forbids(steps)?;
    steps.chunk_by(|a, b| a.wave == b.wave).try_for_each(check_forwarding)?;
    let outside: Vec<_> = steps.iter().filter(|step| step.wave.is_none()).collect();
    let Some(first_wave) = steps.iter().position(|step| step.wave.is_some()) else {
        return check_stages(&outside);
    };
    let mut before = outside[..first_wave].to_vec();
    let cuts_over = |step: &&&Step| {
        ["fence_source", "move_groups", "stop_mirror"].contains(&step.name)
            || NO_STOP.contains(&step.name)
    };
    if let Some(step) = before.iter().find(cuts_over) {
        let problem = format!("`{}` cannot stand outside the waves", step.name);
        return Err(Mistake::new(step.line, problem, "Move it into each wave's `steps`."));
    }
    // A topic that a moved client makes must go to the source, and so be one that the mirror seeks.
    let forwards = steps.iter().find(|step| step.name == "forward_clients");
    let starts_the_copy = steps.iter().any(|step| step.name == "discover_topics");
    if let Some(step) = forwards.filter(|_| starts_the_copy)
        && !before.iter().any(|step| step.name == "discover_topics")
    {
        let problem = "`forward_clients` in a wave needs `discover_topics` before the waves";
        return Err(Mistake::new(step.line, problem, "Add it there."));
    }
    for wave in steps.chunk_by(|a, b| a.wave == b.wave).filter(|part| part[0].wave.is_some()) {
        let is_shared = |step: &&Step| ["create_mirror", "delete_mirror"].contains(&step.name);
        if let Some(step) = wave.iter().find(is_shared) {
            let problem = format!("`{}` cannot be in a wave: waves share one mirror", step.name);
            return Err(Mistake::new(step.line, problem, "Move it out of the wave."));
        }
        check_stages(&before.iter().copied().chain(wave).collect::<Vec<_>>())?;
        // Their own order has passed, so the first of each kind is all that later waves need.
        let mut kinds = HashSet::new();
        before.retain(|step| kinds.insert(step.name));
    }
    let last_wave = steps.iter().rfind(|step| step.wave.is_some()).map_or(0, |step| step.number);
    let is_misplaced = |step: &&&Step| match step.action {
        Action::DeleteMirror | Action::VerifyRetired(_) | Action::MirrorBack { .. } => {
            step.number < last_wave
        }
        _ => rule(&step.action).0 != ANY_STAGE,
    };
    match outside[first_wave..].iter().find(is_misplaced) {
        Some(step) => Err(Mistake::new(
            step.line,
            format!("`{}` cannot stand between or after waves", step.name),
            "Move it into each wave's `steps`. `mirror_back`, `verify_retired` and `delete_mirror` may follow the last wave.",
        )),
        None => Ok(()),
    }
}

/// The brokers would refuse these too, but perhaps only once the applications are stopped.
fn refuse_what_sync_mode_forbids(steps: &[Step]) -> Result<(), Mistake> {
    let is_sync = |step: &&Step| {
        let Action::CreateMirror { config } = &step.action else { return false };
        ["mode", "mirror.mode"]
            .iter()
            .any(|key| config.get(*key).is_some_and(|it| it.trim() == "sync"))
    };
    let Some(creation) = steps.iter().find(is_sync) else { return Ok(()) };
    let is_forbidden = |step: &&Step| {
        step.wave.is_some() || ["pause_mirror", "forward_clients"].contains(&step.name)
    };
    let Some(step) = steps.iter().find(is_forbidden) else { return Ok(()) };
    let what = if step.wave.is_some() { "waves".into() } else { format!("`{}`", step.name) };
    let problem = format!("a mirror with `mode: sync` (line {}) cannot have {what}", creation.line);
    Err(Mistake::new(
        step.line,
        problem,
        "Remove `mode: sync`. A cutover loses nothing without it.",
    ))
}

/// The brokers reach the source by the mirror's settings.
fn refuse_deleting_the_way_back(steps: &[Step]) -> Result<(), Mistake> {
    let mut running = Vec::<&Step>::new();
    for step in steps {
        match (&step.action, running.first()) {
            (Action::MirrorBack { .. }, _) => running.push(step),
            (Action::VerifyRetired(_), _) => {
                running.retain(|it| step.wave.is_some() && it.wave != step.wave)
            }
            (Action::DeleteMirror, Some(since)) => {
                let problem =
                    format!("`delete_mirror` would cut off `mirror_back` (line {})", since.line);
                return Err(Mistake::new(
                    step.line,
                    problem,
                    "Add `- verify_retired` above it, which ends that.",
                ));
            }
            _ => {}
        }
    }
    Ok(())
}

/// A paused mirror never catches up.
fn refuse_waiting_on_a_pause(steps: &[Step]) -> Result<(), Mistake> {
    let mut paused: Option<&Step> = None;
    for step in steps {
        match (&step.action, paused) {
            (Action::PauseMirror, _) => paused = Some(step),
            (Action::ResumeMirror, _) => paused = None,
            (Action::StopMirror(options), _) if options.force => paused = None,
            (action, Some(pause)) if rule(action).0 != ANY_STAGE => {
                let problem =
                    format!("`{}` cannot run while paused (line {})", step.name, pause.line);
                return Err(Mistake::new(step.line, problem, "Add `- resume_mirror` above it."));
            }
            _ => {}
        }
    }
    Ok(())
}

/// Between `forward_clients` and `switch_over`, applications depend on the copy and on the source.
fn check_forwarding(steps: &[Step]) -> Result<(), Mistake> {
    let (mut forwarding, mut fence) = (None::<&Step>, None::<&Step>);
    for step in steps {
        let refuse = |problem: String, remedy| Err(Mistake::new(step.line, problem, remedy));
        let name = step.name;
        match (name, forwarding, fence) {
            ("forward_clients", _, Some(Step { line, .. })) => {
                let problem =
                    format!("`{name}` cannot pass writes through the fence of line {line}");
                return refuse(problem, "Remove `fence_source`: `switch_over` fences by itself.");
            }
            ("forward_clients", ..) if steps.iter().any(|it| it.name == "move_groups") => {
                let problem = format!("`{name}` cannot relay the groups of `move_groups`");
                return refuse(
                    problem,
                    "Remove `move_groups`: forwarded consumers can move at any time.",
                );
            }
            ("forward_clients", ..) => forwarding = Some(step),
            ("wait_for_clients" | "switch_over", None, _) => {
                let problem = format!("`{name}` needs `forward_clients` first");
                return refuse(problem, "Add `- forward_clients` above it, in the same wave.");
            }
            ("switch_over", ..) => forwarding = None,
            ("fence_source" | "pause_mirror" | "stop_mirror", Some(since), _) => {
                let problem = format!(
                    "`{name}` would cut off the clients of `forward_clients` (line {})",
                    since.line
                );
                return refuse(
                    problem,
                    "Remove it. `switch_over` fences, moves the groups and stops.",
                );
            }
            ("fence_source", ..) => fence = Some(step),
            ("unfence_source", ..) => fence = None,
            _ => {}
        }
    }
    Ok(())
}

fn check_stages(steps: &[&Step]) -> Result<(), Mistake> {
    let find = |stage: MirrorStage| {
        let is_switch = |step: &Step| stage == MirrorStage::Mirroring && step.name == "switch_over";
        steps.iter().find(|step| step.name == stage.left_by() || is_switch(step))
    };
    let left_by = |stage: MirrorStage| find(stage).map_or(stage.left_by(), |step| step.name);
    // A playbook may take up a mirror that another one began, as a failover does.
    let first_stage = [MirrorStage::Absent, MirrorStage::Created, MirrorStage::Mirroring]
        .into_iter()
        .find(|s| find(*s).is_some());
    let mut stage = first_stage.unwrap_or(MirrorStage::Mirroring);

    for step in steps {
        let (allowed, next) = rule(&step.action);
        if first_stage.is_none() {
            stage = stage.max(*allowed.start());
        }
        if stage < *allowed.start() {
            let name = step.name;
            let needed = left_by(stage);
            let remedy = match find(stage) {
                Some(later) => format!("Move it below `{needed}` (line {}).", later.line),
                None => format!("Add `- {needed}` above it."),
            };
            return Err(Mistake::new(
                step.line,
                format!("`{name}` needs `{needed}` first"),
                remedy,
            ));
        }
        if stage > *allowed.end() {
            let name = step.name;
            let earlier = left_by(*allowed.end());
            let line = find(*allowed.end()).map_or(step.line, |earlier| earlier.line);
            let (problem, remedy) = if name == earlier {
                (format!("`{name}` comes twice, first on line {line}"), "Remove one.")
            } else {
                let problem = format!("`{name}` cannot come after `{earlier}` (line {line})");
                (problem, "Move it above that step, or remove it.")
            };
            return Err(Mistake::new(step.line, problem, remedy));
        }
        stage = next.unwrap_or(stage);
    }
    Ok(())
}
