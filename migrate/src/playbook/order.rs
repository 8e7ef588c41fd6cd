//! Refuses steps in an order that cannot work.

use std::ops::RangeInclusive;

use super::mistake::Mistake;
use super::step::{Action, Step};

/// How far the mirror has come. Each stage leads only to the next.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Absent,
    Created,
    Mirroring,
    Stopped,
    Deleted,
}

impl Stage {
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
fn rule(action: &Action) -> (RangeInclusive<Stage>, Option<Stage>) {
    use Stage::{Absent, Created, Deleted, Mirroring, Stopped};
    match action {
        Action::CreateMirror { .. } => (Absent..=Absent, Some(Created)),
        Action::DiscoverTopics { .. } => (Created..=Mirroring, Some(Mirroring)),
        Action::WaitForLag { .. } | Action::WaitForZeroLag { .. } | Action::SyncGroups => {
            (Mirroring..=Mirroring, None)
        }
        Action::StopMirror(_) => (Mirroring..=Mirroring, Some(Stopped)),
        Action::DeleteMirror => (Stopped..=Stopped, Some(Deleted)),
        Action::VerifyOffsets { .. } | Action::VerifyGroups | Action::VerifyData { .. } => {
            (Mirroring..=Deleted, None)
        }
        Action::Confirm { .. } | Action::Run { .. } => (Absent..=Deleted, None),
    }
}

pub fn check(steps: &[Step]) -> Result<(), Mistake> {
    let find = |stage: Stage| steps.iter().find(|step| step.name == stage.left_by());
    // A playbook may take up a mirror that another one began, as a failover does.
    let first_stage =
        [Stage::Absent, Stage::Created, Stage::Mirroring].into_iter().find(|s| find(*s).is_some());
    let mut stage = first_stage.unwrap_or(Stage::Mirroring);

    for step in steps {
        let (allowed, next) = rule(&step.action);
        if first_stage.is_none() && step.action == Action::DeleteMirror {
            stage = stage.max(Stage::Stopped);
        }
        if stage < *allowed.start() {
            let (name, needed) = (step.name, stage.left_by());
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
            let (name, earlier) = (step.name, allowed.end().left_by());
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
