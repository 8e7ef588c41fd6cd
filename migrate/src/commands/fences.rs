//! The journal's fences, as the clusters show them now. Nothing is said of one that was not seen.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::fence;
use crate::journal::{Cutover, Fence, History};
use crate::migration::Migration;
use crate::playbook::Side;
use crate::report::words::some_of;

/// A cluster that is down may be why the command ends.
const TIMEOUT: Duration = Duration::from_secs(3);

enum Seen {
    Standing,
    /// These topics lack it.
    Gaps(Vec<String>),
    Nothing,
}

/// By wave.
#[derive(Default)]
pub struct Fences(BTreeMap<Option<String>, Vec<(Side, Seen)>>);

impl Fences {
    pub async fn look(migration: &Migration<'_>, history: &History) -> Self {
        let mut fences = Self::default();
        for site in [&migration.source, &migration.destination].map(|site| site.impatient(TIMEOUT))
        {
            let mut is_reached = None;
            let parts = history.parts().filter(|(wave, _)| migration.focus.takes(wave.as_ref()));
            for (wave, cutover) in parts {
                let fence = match site.side {
                    Side::Source => Some(&cutover.source_fence),
                    Side::Destination => cutover.destination_fence.as_ref(),
                };
                // A restart takes the destination's fence away.
                let stands = |fence: &&Fence| !fence.is_empty() && cutover.restart.is_none();
                let Some(fence) = fence.filter(stands) else { continue };
                let fence = widened(fence, cutover);
                if is_reached.is_none() {
                    is_reached = Some(site.pinned_id(history).await.is_ok());
                }
                let gaps = if is_reached == Some(true) {
                    fence::gaps(&site, &fence).await.ok()
                } else {
                    None
                };
                let seen = match gaps {
                    Some(gaps) if gaps.is_empty() => Seen::Standing,
                    Some(gaps) => Seen::Gaps(gaps),
                    None => Seen::Nothing,
                };
                fences.0.entry(wave.clone()).or_default().push((site.side, seen));
            }
        }
        fences
    }

    /// Each begins with a space.
    pub fn sentences(&self, wave: &Option<String>) -> String {
        let all = self.0.get(wave).into_iter().flatten().map(|(side, seen)| match seen {
            Seen::Standing => format!(" The {side} is fenced."),
            Seen::Gaps(topics) => {
                format!(" The {side}'s fence is NOT in place on {}.", some_of(topics))
            }
            Seen::Nothing => {
                format!(" The journal has a fence for the {side}, which could not be seen.")
            }
        });
        all.collect()
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.0.values().flatten().filter_map(|(side, seen)| match seen {
            Seen::Gaps(topics) => Some(format!(
                "nothing stops a write to the {side}: its fence is not in place on {}",
                some_of(topics)
            )),
            Seen::Standing | Seen::Nothing => None,
        })
    }
}

/// A topic that appeared after the fence was raised has been promoted without it.
fn widened(fence: &Fence, cutover: &Cutover) -> Fence {
    let mut wide = fence.clone();
    for place in cutover.stop.iter().flat_map(|stop| stop.cuts.keys()) {
        if fence.limited.is_empty() {
            wide.denied.insert(place.topic.to_string());
        } else {
            wide.limited.entry(place.topic.to_string()).or_default();
        }
    }
    wide
}
