//! Which steps keep the applications waiting.

use super::action::Action;
use super::step::Step;

/// The steps that bound a pause, by their indexes in the playbook.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Pause {
    /// The step that stops the applications.
    pub first: usize,
    /// The promotion.
    pub stop: usize,
    /// The step that redirects them.
    pub last: usize,
}

/// Finds one pause for each promotion. A failover has none: its outage began before the playbook
/// did.
pub(super) fn find(steps: &[Step]) -> impl Iterator<Item = Pause> {
    let is_promotion = |step: &Step| matches!(&step.action, Action::StopMirror(it) if !it.force);
    (0..steps.len()).filter(move |at| is_promotion(&steps[*at])).map(|stop| around(steps, stop))
}

fn around(steps: &[Step], stop: usize) -> Pause {
    let is_near = |at: &usize| steps[*at].wave == steps[stop].wave && !is_bulk(&steps[*at].action);
    let is_hook = |at: &usize| steps[*at].action.hands_over();
    // The nearest comes first.
    let before: Vec<_> = (0..stop).rev().take_while(is_near).collect();
    let named = |name| before.iter().copied().find(|at| steps[*at].name == name);
    let closing = named("fence_source").or(named("wait_for_zero_lag")).unwrap_or(stop);
    Pause {
        first: before.iter().copied().filter(|at| *at < closing).find(is_hook).unwrap_or(closing),
        stop,
        last: (stop + 1..steps.len()).take_while(is_near).find(is_hook).unwrap_or(stop),
    }
}

/// Nobody would keep applications stopped through these.
fn is_bulk(action: &Action) -> bool {
    matches!(
        action,
        Action::CreateMirror { .. }
            | Action::DiscoverTopics { .. }
            | Action::WaitForLag { .. }
            | Action::UnfenceSource
            | Action::MirrorBack { .. }
            | Action::VerifyRetired(_)
            | Action::VerifyHandover
    )
}
