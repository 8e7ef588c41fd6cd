//! What the waves would tear apart.

use std::collections::{BTreeMap, BTreeSet};

use super::Examination;
use super::advice::{Advice, Severity, TornApplication};
use super::applications::{Application, ApplicationKind};
use super::facts::PreflightFacts;
use crate::code::Code;
use crate::playbook::Playbook;
use crate::words::some_of;

pub(super) fn examine(facts: &PreflightFacts<'_>, found: &mut Examination) {
    let is_to_come = |wave: &String| facts.history.part(Some(wave)).promotion().is_none();
    let matters = |torn: &TornApplication| {
        facts.wave.is_none_or(|it| torn.waves.contains(it)) && torn.waves.iter().any(is_to_come)
    };
    let torn = torn_applications(&facts.settled, &facts.applications.all);
    found.advice.extend(torn.into_iter().filter(|it| it.torn.as_ref().is_some_and(matters)));
    found.unseen.extend_from_slice(&facts.applications.unseen);
}

/// A warning for each application that the playbook's waves tear apart.
pub fn torn_applications(playbook: &Playbook, applications: &[Application]) -> Vec<Advice> {
    let mut found = Vec::new();
    for application in applications {
        let mut shares = BTreeMap::<_, Vec<_>>::new();
        for topic in &application.topics {
            shares.entry(playbook.wave_of(topic).map(|it| &it.name)).or_default().push(topic);
        }
        let spread = some_of(shares.iter().map(|(wave, topics)| match wave {
            Some(wave) => format!("wave {wave} ({})", some_of(topics)),
            None => format!("no wave ({})", some_of(topics)),
        }));
        let waves: BTreeSet<_> = shares.keys().flatten().copied().collect();
        if shares.len() > 1 {
            let message = format!("{application} has topics in {spread}");
            found.push(warning(
                application,
                waves.iter().copied(),
                message,
                remedy(application.kind),
            ));
        }

        let listing = application.group.iter().flat_map(|group| playbook.waves_listing(group));
        let listing: Vec<_> = listing.map(|wave| &wave.name).collect();
        if !listing.is_empty() && !listing.iter().any(|wave| waves.contains(wave)) {
            let message = format!(
                "{application} is in the `groups` of wave {}, but has its topics in {spread}",
                some_of(&listing)
            );
            let remedy = "List it in the wave that has its topics. Its positions move with them.";
            found.push(warning(application, waves.into_iter().chain(listing), message, remedy));
        }
    }
    found
}

fn warning<'a>(
    application: &Application,
    waves: impl Iterator<Item = &'a String>,
    message: String,
    remedy: &str,
) -> Advice {
    let torn = TornApplication {
        kind: application.kind,
        subject: application.name.clone(),
        waves: waves.cloned().collect(),
        topics: application.topics.clone(),
    };
    Advice {
        severity: Severity::Warning,
        code: Code::Torn,
        message,
        remedy: remedy.into(),
        torn: Some(torn),
    }
}

fn remedy(kind: ApplicationKind) -> &'static str {
    match kind {
        ApplicationKind::Group => {
            "Put them in one wave, or give the group consumers on both clusters."
        }
        ApplicationKind::TransactionalId => {
            "Put them in one wave: a transaction cannot span two clusters."
        }
        ApplicationKind::Streams => "Put them in one wave: a Streams application uses one cluster.",
        ApplicationKind::Connect => "Put them in one wave, or run a Connect cluster on each side.",
        ApplicationKind::Flink => {
            "Put them in one wave, or give its source and sink different addresses."
        }
        ApplicationKind::SchemaRegistry => "Put them in one wave: a registry uses one cluster.",
    }
}
