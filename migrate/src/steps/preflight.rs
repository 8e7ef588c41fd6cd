//! `preflight`: the step that says what would go wrong, before anything changes.

use std::collections::BTreeSet;

use super::Probing;
use crate::clusters::Migration;
use crate::failure::Result;
use crate::journal::{History, Outcome};
use crate::report::Event;

pub async fn preflight(
    migration: &Migration<'_>,
    history: &History,
    ignore: &BTreeSet<String>,
    probing: Probing,
) -> Result<Outcome> {
    let mut examination = migration.examine(history, probing).await?;
    let outcome = examination.conclude(ignore);
    examination.advice.iter().for_each(|advice| migration.reporter.emit(Event::Advice(advice)));
    examination.unseen().for_each(|message| migration.reporter.emit(Event::Unseen { message }));
    outcome
}
