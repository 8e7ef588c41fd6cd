//! `verify_offsets`: each partition's copy starts and ends where the source does.

use std::time::Duration;

use ferry_wire::TopicPartition;
use tokio::time::{Instant, sleep};

use super::{Scope, Verdict};
use crate::failure::{Finding, Result};
use crate::journal::Outcome;
use crate::migration::Migration;
use crate::report::words::count;
use crate::survey::unequal_ends;

const POLL_INTERVAL: Duration = Duration::from_millis(200);

pub async fn verify(
    migration: &Migration<'_>,
    scope: &Scope,
    timeout: Duration,
) -> Result<Verdict> {
    let mut differences = scope.findings.clone();
    differences.extend(compare_mirrored(migration, scope, timeout).await?);

    let mut warnings = scope.warnings.clone();
    for (place, pair) in &scope.pairs {
        let end = pair.cut.map_or(pair.source.end, |cut| cut.copied);
        let dropped = pair.destination.start.min(end) - pair.source.start;
        if dropped > 0 {
            let dropped = count(dropped, "offset");
            let what = format!("the destination has dropped {dropped} that the source still has");
            warnings.push(Finding::at(place, pair.source.start, what).message);
        }
    }
    let partitions = count(scope.pairs.len(), "partition");
    let message = match scope.is_at_cut() {
        true => format!("{partitions} copied up to the cut; the source took no record after it"),
        false => format!("{partitions} copied up to the source's end, before the stop"),
    };
    Ok(Verdict { differences, outcome: Outcome::proof(message).warnings(warnings) })
}

/// While producers write, the copy is held to where the source ended when the check began.
async fn compare_mirrored(
    migration: &Migration<'_>,
    scope: &Scope,
    timeout: Duration,
) -> Result<Vec<Finding>> {
    let live = scope.pairs.iter().filter(|(_, pair)| pair.cut.is_none());
    let places: Vec<_> = live.map(|(place, _)| place.clone()).collect();
    let goal = |place: &TopicPartition| scope.pairs[place].source.end;
    let deadline = Instant::now() + timeout;
    let copies = loop {
        let copies = migration.destination.bounds(&places).await?;
        if Instant::now() >= deadline || copies.iter().all(|(place, copy)| copy.end >= goal(place))
        {
            break copies;
        }
        sleep(POLL_INTERVAL).await;
    };
    // Asked after the copy, the source can be behind it only if it lost records.
    let source = migration.source.bounds(&places).await?;
    let unequal = copies.iter().filter_map(|(place, copy)| {
        unequal_ends(place, copy.end.max(goal(place)).min(source[place].end), copy.end)
    });
    Ok(unequal.collect())
}
