//! `verify_data`'s side of `migrate worker`: it waits for the bulk, and takes the results.

use std::collections::BTreeMap;
use std::time::Duration;

use ferry_wire::TopicPartition;
use tokio::time::{Instant, sleep};

use crate::clusters::Migration;
use crate::clusters::workers::Results;
use crate::failure::Result;
use crate::journal::{ByPartition, Compared, Entry, History, Journal};
use crate::judge::Pair;
use crate::words::{self, count};

/// The run reads this much sooner than the workers would come round to it.
const SMALL_REST: u64 = 16 << 20;
/// It is assumed for a partition of which nothing has been read.
const LARGE_RECORD_BYTES: u64 = 16 << 10;
/// It is longer than a dead worker's session, and than a worker's longest pause.
const STALL_TIME: Duration = Duration::from_secs(45);
/// The run can do without the workers, so their topic must not hold a cutover up.
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Whatever is then left, and any difference that a worker has met, the run reads itself.
pub(super) async fn take_their_results(
    migration: &Migration<'_>,
    journal: &mut Journal,
    marks: &BTreeMap<TopicPartition, String>,
    deep: bool,
    timeout: Duration,
) -> Result<()> {
    let destination = migration.destination.impatient(CALL_TIMEOUT);
    let opened = Results::open(&destination, &migration.playbook.name).await;
    let Ok(Some(mut results)) = opened.inspect_err(|failure| warn(migration, failure)) else {
        return Ok(());
    };
    let hurried = Migration { destination, ..migration.clone() };
    let waited = wait(&hurried, journal.history(), &mut results, marks, deep, timeout).await;
    if let Err(failure) = waited {
        warn(migration, &failure);
    }
    let news = news_of(&results, journal.history(), |it| migration.playbook.topics.matches(it));
    if news.is_empty() {
        return Ok(());
    }
    let known = |partition| journal.history().compared.get(partition).map_or(0, |it| it.equal);
    let records: u64 = news.iter().map(|(at, it)| it.equal.saturating_sub(known(at))).sum();
    if records > 0 {
        migration.reporter.note(format!("workers have compared {}", count(records, "record")));
    }
    journal.record(Entry::DataCompared(news))
}

fn warn(migration: &Migration<'_>, cause: &dyn std::fmt::Display) {
    migration.reporter.warn(format!("going on without the workers: {cause}"));
}

/// Where the workers have come further than the journal, in the copies that the journal knows.
pub(super) fn news_of(
    results: &Results,
    history: &History,
    is_chosen: impl Fn(&str) -> bool,
) -> ByPartition<Compared> {
    let chosen = history.copies.iter().filter(|(partition, _)| {
        is_chosen(&partition.topic) && !history.differences.contains_key(partition)
    });
    let news = chosen.filter_map(|(partition, mark)| {
        let own = history.compared.get(partition).copied().unwrap_or_default();
        let merged = own.merged_with(results.get(partition, mark)?.compared);
        (merged != own).then(|| (partition.clone(), merged))
    });
    news.collect()
}

/// Returns once the workers have read nearly all that the copy has now, or will not.
async fn wait(
    migration: &Migration<'_>,
    history: &History,
    results: &mut Results,
    marks: &BTreeMap<TopicPartition, String>,
    deep: bool,
    timeout: Duration,
) -> Result<()> {
    let mut goals = migration.mirrored_pairs(&Vec::from_iter(marks.keys().cloned())).await;
    goals.retain(|partition, _| !history.differences.contains_key(partition));
    let mut meter = migration.reporter.meter();
    let began = Instant::now();
    let (mut total, mut least, mut advanced_at) = (None, u64::MAX, began);
    loop {
        results.refresh().await?;
        let (mut offsets, mut bytes) = (0_u64, 0_u64);
        for (partition, pair) in &goals {
            let theirs = results.get(partition, &marks[partition]);
            if theirs.is_some_and(|it| it.differs) {
                continue;
            }
            let own = history.compared.get(partition).copied().unwrap_or_default();
            let both = theirs.map_or(own, |it| own.merged_with(it.compared));
            let left = offsets_left(pair, &both, deep);
            let each = both.bytes_per_record().unwrap_or(LARGE_RECORD_BYTES);
            offsets = offsets.saturating_add(left);
            bytes = bytes.saturating_add(left.saturating_mul(each));
        }
        if bytes <= SMALL_REST || began.elapsed() > timeout {
            return Ok(());
        }
        let workers = migration.count_workers().await?;
        if workers == 0 {
            return Ok(());
        }
        if offsets < least {
            (least, advanced_at) = (offsets, Instant::now());
        }
        if advanced_at.elapsed() > STALL_TIME {
            let time = words::duration(STALL_TIME);
            let hint =
                if deep { "; were they started before the playbook had `deep`?" } else { "" };
            warn(migration, &format!("they have got no further in {time}{hint}"));
            return Ok(());
        }
        let signed = |offsets: u64| i64::try_from(offsets).unwrap_or(i64::MAX);
        let total = signed(*total.get_or_insert(offsets));
        meter.update(total - signed(offsets), total, Some(count(workers, "worker")));
        sleep(POLL_INTERVAL.max(began.elapsed() / 50).min(Duration::from_secs(2))).await;
    }
}

fn offsets_left(pair: &Pair, compared: &Compared, deep: bool) -> u64 {
    let start = pair.source.start.max(pair.destination.start);
    let end = pair.source.end.min(pair.destination.end);
    let left = |reached| (end - start.max(reached)).max(0).unsigned_abs();
    left(compared.next) + if deep { left(compared.deep.next) } else { 0 }
}
