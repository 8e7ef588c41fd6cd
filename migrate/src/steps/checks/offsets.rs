//! `verify_offsets`: each partition's copy starts and ends where the source does.

use std::time::Duration;

use ferry_wire::TopicPartition;
use tokio::time::{Instant, sleep};

use super::{Verdict, look};
use crate::clusters::Migration;
use crate::failure::Result;
use crate::finding::Finding;
use crate::journal::History;
use crate::judge::progress::unequal_ends;
use crate::judge::{Account, Aspects, Kind};
use crate::words::count;

const POLL_INTERVAL: Duration = Duration::from_millis(200);

pub async fn verify_offsets(
    migration: &Migration<'_>,
    history: &History,
    timeout: Duration,
) -> Result<Verdict> {
    let account = look(migration, history, Aspects::NONE).await?;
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
    let partitions: Vec<_> = live.map(|(partition, _)| partition.clone()).collect();
    let goal = |partition: &TopicPartition| account.pairs[partition].source.end;
    let deadline = Instant::now() + timeout;
    let copies = loop {
        let copies = migration.destination.bounds(&partitions).await?;
        if Instant::now() >= deadline
            || copies.iter().all(|(partition, copy)| copy.end >= goal(partition))
        {
            break copies;
        }
        sleep(POLL_INTERVAL).await;
    };
    // The source is asked after the copy, so it can be behind it only if it lost records.
    let source = migration.source.bounds(&partitions).await?;
    let unequal = copies.iter().filter_map(|(partition, copy)| {
        unequal_ends(partition, copy.end.max(goal(partition)).min(source[partition].end), copy.end)
    });
    Ok(unequal.collect())
}
