//! What the waves would tear apart.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::ties::{self, Kind, Tie};
use super::{Advice, Examination, Facts, Severity};
use crate::account::Focus;
use crate::checks::is_application_topic;
use crate::playbook::Playbook;
use crate::report::words::some_of;

pub const CODE: &str = "torn";

/// The fields are part of the JSON format.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Tear {
    pub kind: Kind,
    pub subject: String,
    pub waves: BTreeSet<String>,
    pub topics: BTreeSet<String>,
}

pub(super) async fn examine(facts: &Facts<'_>, found: &mut Examination) {
    let (migration, playbook) = (facts.migration, &facts.settled);
    let wave = match &migration.focus {
        Focus::Only(wave) => Some(wave),
        Focus::AllBut(_) => migration.playbook.wave.as_ref(),
    };
    if playbook.waves.iter().all(|wave| facts.has_moved(wave)) {
        return;
    }
    let on_source = facts.source.topics.iter().filter(|(name, _)| is_application_topic(name));
    let topics = on_source.map(|(name, it)| (name.clone(), it.partitions.len())).collect();
    let ties = ties::find(&migration.source, &topics).await;
    let is_to_come = |wave: &String| facts.history.part(Some(wave)).promotion().is_none();
    let matters = |tear: &Tear| {
        wave.is_none_or(|it| tear.waves.contains(it)) && tear.waves.iter().any(is_to_come)
    };
    let torn = judge(playbook, &ties.all);
    found.advice.extend(torn.into_iter().filter(|it| it.tear.as_ref().is_some_and(matters)));
    found.unseen.extend(ties.unseen);
}

/// A warning for each tie that the playbook's waves break.
pub fn judge(playbook: &Playbook, ties: &[Tie]) -> Vec<Advice> {
    let mut found = Vec::new();
    for tie in ties {
        let mut shares = BTreeMap::<_, Vec<_>>::new();
        for topic in &tie.topics {
            shares.entry(playbook.wave_of(topic).map(|it| &it.name)).or_default().push(topic);
        }
        let places = some_of(shares.iter().map(|(wave, topics)| match wave {
            Some(wave) => format!("wave {wave} ({})", some_of(topics)),
            None => format!("no wave ({})", some_of(topics)),
        }));
        let waves: BTreeSet<_> = shares.keys().flatten().copied().collect();
        if shares.len() > 1 {
            let message = format!("{tie} has topics in {places}");
            found.push(warning(tie, waves.iter().copied(), message, remedy(tie.kind)));
        }

        let listing = tie.group().into_iter().flat_map(|group| playbook.waves_listing(group));
        let listing: Vec<_> = listing.map(|wave| &wave.name).collect();
        if !listing.is_empty() && !listing.iter().any(|wave| waves.contains(wave)) {
            let message = format!(
                "{tie} is in the `groups` of wave {}, but has its topics in {places}",
                some_of(&listing)
            );
            let remedy = "List it in the wave that has its topics. Its positions move with them.";
            found.push(warning(tie, waves.into_iter().chain(listing), message, remedy));
        }
    }
    found
}

fn warning<'a>(
    tie: &Tie,
    waves: impl Iterator<Item = &'a String>,
    message: String,
    remedy: &str,
) -> Advice {
    let tear = Tear {
        kind: tie.kind,
        subject: tie.name.clone(),
        waves: waves.cloned().collect(),
        topics: tie.topics.clone(),
    };
    Advice {
        severity: Severity::Warning,
        code: CODE,
        message,
        remedy: remedy.into(),
        tear: Some(tear),
    }
}

fn remedy(kind: Kind) -> &'static str {
    match kind {
        Kind::Group => "Put them in one wave, or give the group consumers on both clusters.",
        Kind::TransactionalId => "Put them in one wave: a transaction cannot span two clusters.",
        Kind::Streams => "Put them in one wave: a Streams application uses one cluster.",
        Kind::Connect => "Put them in one wave, or run a Connect cluster on each side.",
    }
}
