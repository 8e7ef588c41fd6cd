//! The journal's fences, as the clusters show them now. Nothing is said of one that was not seen.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::failure::Result;
use crate::fence;
use crate::journal::{Cutover, Fence, History};
use crate::migration::Migration;
use crate::playbook::Side;
use crate::report::words::some_of;
use crate::site::Site;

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
            let expected = Expected::on(site.side, history, |wave| migration.focus.takes(wave));
            let is_reached = !expected.0.is_empty() && site.pinned_id(history).await.is_ok();
            let gaps = if is_reached { expected.gaps(&site).await.ok() } else { None };
            for (wave, _) in expected.0 {
                let seen = match gaps.as_ref().and_then(|gaps| gaps.get(&wave)) {
                    Some(gaps) if gaps.is_empty() => Seen::Standing,
                    Some(gaps) => Seen::Gaps(gaps.clone()),
                    None => Seen::Nothing,
                };
                fences.0.entry(wave).or_default().push((site.side, seen));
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

/// For each wave that has a fence on one side, the topics that lack it.
pub type Gaps = BTreeMap<Option<String>, Vec<String>>;

/// Each wave's fence on one side, by the journal.
pub struct Expected(Vec<(Option<String>, Fence)>);

impl Expected {
    pub fn on(side: Side, history: &History, is_wanted: impl Fn(Option<&String>) -> bool) -> Self {
        let parts = history.parts().filter(|(wave, _)| is_wanted(wave.as_ref()));
        let fences =
            parts.filter_map(|(wave, it)| Some((wave.clone(), widened(of(it, side)?, it))));
        Self(fences.collect())
    }

    /// The cluster is asked once, however many waves there are.
    pub async fn gaps(&self, site: &Site) -> Result<Gaps> {
        if self.0.is_empty() {
            return Ok(Gaps::new());
        }
        let mut all = Fence::default();
        for (_, fence) in &self.0 {
            all.denied.extend(fence.denied.iter().cloned());
            all.limited.extend(fence.limited.clone());
        }
        let gaps = BTreeSet::from_iter(fence::gaps(site, &all).await?);
        let each = self.0.iter().map(|(wave, fence)| {
            let own = fence.topics().into_iter().filter(|topic| gaps.contains(*topic));
            (wave.clone(), own.map(str::to_owned).collect())
        });
        Ok(each.collect())
    }
}

/// The journal's fence on that side. A restart takes the destination's away.
pub fn of(cutover: &Cutover, side: Side) -> Option<&Fence> {
    let fence = match side {
        Side::Source => Some(&cutover.source_fence),
        Side::Destination => cutover.destination_fence.as_ref(),
    };
    fence.filter(|fence| !fence.is_empty() && cutover.restart.is_none())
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
