//! `fence_source` and `unfence_source`.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::clusters::{Migration, fence};
use crate::failure::Result;
use crate::journal::{Entry, Journal, Outcome, Turn};
use crate::judge;
use crate::judge::fence::SIZE_LIMIT_RISKS;
use crate::playbook::{FenceMethod, FenceOptions, Side, list_of_names};
use crate::words::{self, count};

const LIFT_TIMEOUT: Duration = Duration::from_secs(60);
/// The source is what matters when a fence is lifted, and the destination may be the reason why.
const THAW_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn fence_source(
    migration: &Migration<'_>,
    journal: &mut Journal,
    options: &FenceOptions,
) -> Result<Outcome> {
    let source = &migration.source;
    let topics = migration.selected_topics().await?;
    if topics.is_empty() {
        return Err(judge::nothing_selected(migration.playbook));
    }
    let mut fence = journal.history().cutover().source_fence.clone();
    let method = fence::plan(source, &topics, options, &mut fence).await?;
    if !fence.is_empty() {
        if journal.history().cutover().source_fence.is_empty() {
            // Configs and ACLs stand still from here on, so they must be up to date.
            freeze(migration, journal).await?;
            migration.refresh_mirror(Some("")).await?;
        }
        journal.record(Entry::FenceDecided { side: Side::Source, fence: fence.clone() })?;
        freeze(migration, journal).await?;
        let recorded = &journal.history().cutover().source_fence;
        assert!(*recorded == fence, "a fence is in the journal before it is raised");
        fence::raise(source, &fence, options.timeout).await?;
    }
    let stillness = fence::await_stillness(source, &topics, &fence, options);
    let partitions = migration.while_observing_source(stillness).await?;

    let topics = count(topics.len(), "topic");
    let quiet_for = words::duration(options.quiet_for);
    let still = format!("{} took no write for {quiet_for}", count(partitions, "partition"));
    Ok(match method {
        FenceMethod::SizeLimit => Outcome::new(format!("put a size limit on {topics}; {still}"))
            .warnings(vec![SIZE_LIMIT_RISKS.to_owned()]),
        FenceMethod::Acls => {
            Outcome::new(format!("denied all but super users to write to {topics}; {still}"))
        }
        FenceMethod::Auto | FenceMethod::Watch => {
            let why = match options.method {
                FenceMethod::Auto => "it has no authorizer, so watching is all that can be done",
                _ => "the playbook asks only to watch it",
            };
            let warning = format!("nothing stops a later write to the source: {why}");
            Outcome::new(format!("changed nothing; {still}")).warnings(vec![warning])
        }
    })
}

pub async fn unfence_source(migration: &Migration<'_>, journal: &mut Journal) -> Result<Outcome> {
    let fence = journal.history().cutover().source_fence.clone();
    if fence.is_empty() {
        return Ok(Outcome::new("this migration has no fence on the source"));
    }
    fence::lift(&migration.source, &fence, LIFT_TIMEOUT).await?;
    journal.record(Entry::Unfenced)?;

    let destination = migration.destination.impatient(THAW_TIMEOUT);
    let hurried = Migration { destination, ..migration.clone() };
    let thawed = async {
        hurried.identify(journal.history(), false).await?;
        freeze(&hurried, journal).await
    };
    let warning = thawed.await.err().map(|failure| {
        format!("the mirror copies no change to these topics' configs or ACLs yet: {failure}")
    });
    let message = format!("lifted the fence from {}", count(fence.topics().len(), "topic"));
    Ok(Outcome::new(message).warnings(warning.into_iter().collect()))
}

/// Keeps the mirror from copying a fence, which would lock the destination's writers out.
pub(super) async fn freeze(migration: &Migration<'_>, journal: &mut Journal) -> Result<()> {
    // The setting lists the fences of all waves.
    let _turn = journal.turn(Turn::Mirror).await?;
    let history = journal.history();
    if migration.listing().await?.is_none() {
        return Ok(());
    }
    let fenced: BTreeSet<_> = history.cutovers().flat_map(|it| it.source_fence.topics()).collect();
    let setting = [("frozen.topics".to_owned(), list_of_names(fenced))].into();
    let altered =
        migration.destination.client.alter_mirror(&migration.playbook.name, &setting).await;
    altered.map(drop).map_err(|error| migration.destination.failure(error))
}
