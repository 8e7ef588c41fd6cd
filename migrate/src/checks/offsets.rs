//! `verify_offsets`: each partition's copy starts and ends where the source does.

use std::time::Duration;

use ferry_wire::TopicPartition;
use tokio::time::{Instant, sleep};

use super::Verdict;
use crate::account::{Account, Aspects, Kind};
use crate::failure::{Finding, Result};
use crate::journal::History;
use crate::migration::Migration;
use crate::report::words::count;
use crate::survey::unequal_ends;

const POLL_INTERVAL: Duration = Duration::from_millis(200);

pub async fn verify(
    migration: &Migration<'_>,
    history: &History,
    timeout: Duration,
) -> Result<Verdict> {
    let account = super::look(migration, history, Aspects::NONE).await?;
    let mut verdict =
        Verdict::of(&account, &[Kind::Topic, Kind::Partition], account.offsets_claim(None));
    if account.pairs.values().any(|pair| pair.cut.is_none()) {
        verdict.differences.extend(compare_mirrored(migration, &account, timeout).await?);
        let partitions = count(account.pairs.len(), "partition");
        verdict.outcome.message =
            format!("{partitions} copied up to the source's end, before the stop");
    }
    Ok(verdict)
}

/// While producers write, the copy is held to where the source ended when the check began.
async fn compare_mirrored(
    migration: &Migration<'_>,
    account: &Account,
    timeout: Duration,
) -> Result<Vec<Finding>> {
    let live = account.pairs.iter().filter(|(_, pair)| pair.cut.is_none());
    let places: Vec<_> = live.map(|(place, _)| place.clone()).collect();
    let goal = |place: &TopicPartition| account.pairs[place].source.end;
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
