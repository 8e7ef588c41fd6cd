//! The journal's fences, as the clusters show them now. Nothing is said of one that was not seen.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::gaps;
use crate::clusters::cluster::Cluster;
use crate::clusters::migration::Migration;
use crate::failure::Result;
use crate::journal::{Cutover, Fence, History};
use crate::playbook::Side;
use crate::words::some_of;

/// A cluster that is down may be why the command ends.
const TIMEOUT: Duration = Duration::from_secs(3);

enum FenceState {
    InPlace,
    /// These topics lack it.
    Gaps(Vec<String>),
    Nothing,
}

/// What was seen of each wave's fences.
#[derive(Default)]
pub struct Fences(BTreeMap<Option<String>, Vec<(Side, FenceState)>>);

impl Fences {
    pub async fn look(migration: &Migration<'_>, history: &History) -> Self {
        let mut fences = Self::default();
        for cluster in
            [&migration.source, &migration.destination].map(|cluster| cluster.impatient(TIMEOUT))
        {
            let expected =
                ExpectedFences::on(cluster.side, history, |wave| migration.focus.takes(wave));
            let is_reached = !expected.0.is_empty() && cluster.pinned_id(history).await.is_ok();
            let gaps = if is_reached { expected.gaps(&cluster).await.ok() } else { None };
            for (wave, _) in expected.0 {
                let seen = match gaps.as_ref().and_then(|gaps| gaps.get(&wave)) {
                    Some(gaps) if gaps.is_empty() => FenceState::InPlace,
                    Some(gaps) => FenceState::Gaps(gaps.clone()),
                    None => FenceState::Nothing,
                };
                fences.0.entry(wave).or_default().push((cluster.side, seen));
            }
        }
        fences
    }

    /// Says how the wave's fences stand. Each sentence begins with a space.
    pub fn sentences(&self, wave: &Option<String>) -> String {
        let all = self.0.get(wave).into_iter().flatten().map(|(side, seen)| match seen {
            FenceState::InPlace => format!(" The {side} is fenced."),
            FenceState::Gaps(topics) => {
                format!(" The {side}'s fence is NOT in place on {}.", some_of(topics))
            }
            FenceState::Nothing => {
                format!(" The journal has a fence for the {side}, which could not be seen.")
            }
        });
        all.collect()
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.0.values().flatten().filter_map(|(side, seen)| match seen {
            FenceState::Gaps(topics) => Some(format!(
                "nothing stops a write to the {side}: its fence is not in place on {}",
                some_of(topics)
            )),
            FenceState::InPlace | FenceState::Nothing => None,
        })
    }
}

/// For each wave that has a fence on one side, the topics that lack it.
pub type Gaps = BTreeMap<Option<String>, Vec<String>>;

/// Each wave's fence on one side, by the journal.
pub struct ExpectedFences(Vec<(Option<String>, Fence)>);

impl ExpectedFences {
    pub fn on(side: Side, history: &History, is_wanted: impl Fn(Option<&String>) -> bool) -> Self {
        let parts = history.parts().filter(|(wave, _)| is_wanted(wave.as_ref()));
        let fences =
            parts.filter_map(|(wave, it)| Some((wave.clone(), widened(of(it, side)?, it))));
        Self(fences.collect())
    }

    /// The cluster is asked once, however many waves there are.
    pub async fn gaps(&self, cluster: &Cluster) -> Result<Gaps> {
        if self.0.is_empty() {
            return Ok(Gaps::new());
        }
        let mut all = Fence::default();
        for (_, fence) in &self.0 {
            all.denied.extend(fence.denied.iter().cloned());
            all.limited.extend(fence.limited.clone());
        }
        let gaps = BTreeSet::from_iter(gaps(cluster, &all).await?);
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
    for partition in cutover.stop.iter().flat_map(|stop| stop.cuts.keys()) {
        if fence.limited.is_empty() {
            wide.denied.insert(partition.topic.to_string());
        } else {
            wide.limited.entry(partition.topic.to_string()).or_default();
        }
    }
    wide
}
