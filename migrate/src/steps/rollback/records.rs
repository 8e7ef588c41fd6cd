//! Brings the records of one wave back, each partition by its way.

use std::cell::Cell;
use std::time::Duration;

use ferry_mirror::replay::{CONNECTIONS, Logs, RemoteLog, SETTLING_TIME};
use futures::{StreamExt, stream};
use tokio::time::{Instant, timeout};

use super::copy_back::Pass;
use super::look::{AT_ONCE, Look, Rollback};
use super::replay::ReplayPass;
use super::survey::Survey;
use crate::clusters::writer::{self, Writer};
use crate::failure::{Failure, Result};
use crate::journal::{ByPartition, Entry, Journal, Position};
use crate::judge::rollback::Way;

const METER_INTERVAL: Duration = Duration::from_millis(200);

impl Rollback<'_> {
    pub(super) async fn copy_records(
        &self,
        look: &Look,
        survey: &Survey,
        wave: &Option<String>,
        journal: &mut Journal,
    ) -> Result<()> {
        let migration = self.migration;
        let fresh = &look.assessment.work.fresh;
        let mut bases = journal.history().cutover().copy_back_from.clone().unwrap_or_default();
        let was_interrupted = !bases.is_empty();
        let due = look.partitions().filter(|(partition, back, _, new)| {
            back.wave == *wave
                && (back.next < new.end
                    || fresh.contains(partition)
                    || bases.contains_key(partition))
        });
        let due: Vec<_> = due.collect();
        if due.is_empty() {
            return Ok(());
        }
        for (partition, _, old, _) in &due {
            // What an earlier attempt wrote for a topic that has since been replaced is no copy.
            if fresh.contains(partition)
                && journal.history().returned.partitions.contains_key(partition)
            {
                bases.0.remove(partition);
            }
            bases.0.entry((*partition).clone()).or_insert(Position(old.written));
        }
        journal.record(Entry::CopyBackDecided(bases.clone()))?;
        let begun = due.iter().filter(|it| fresh.contains(it.0));
        journal
            .record(Entry::ReturnBegun(begun.map(|it| (it.0.clone(), it.1.clone())).collect()))?;

        let size =
            due.iter().map(|(_, back, _, new)| (new.end - back.next.max(new.start)).max(0)).sum();
        let produces = survey.ways.values().any(|way| *way != Way::Replay);
        let producer = if produces && size > 0 {
            writer::new_producer(&migration.source).await?
        } else {
            None
        };
        let metadata = migration.source.metadata_with_errors().await?.0;
        let clients = Vec::from_iter((0..CONNECTIONS).map(|_| {
            [&migration.source, &migration.destination]
                .map(|it| ferry_client::Cluster::new(it.client.config().clone()))
        }));
        let (history, done) = (journal.history(), Cell::new(0));
        let unsettled_until =
            Instant::now() + if was_interrupted { SETTLING_TIME } else { Duration::ZERO };
        let passes = stream::iter(due.into_iter().zip(clients.iter().cycle()));
        let passes = passes.map(async |((partition, back, source, destination), [old, new])| {
            let (mut back, base, done) = (back.clone(), bases[partition].0, &done);
            let logs = Logs {
                source: old,
                partition,
                destination: &RemoteLog(new, partition),
                cut: back.scanned,
            };
            let replay =
                ReplayPass { migration, logs, source, destination, base, unsettled_until, done };
            // With nothing to write, the other way takes note of the source's own records.
            let has_backlog =
                back.scanned.min(back.next) < destination.end && back.next <= destination.end;
            let may_shift = match survey.ways.get(partition) {
                Some(Way::Replay) if has_backlog => {
                    return Ok((partition.clone(), replay.run(back).await?));
                }
                way => way == Some(&Way::Produce { may_shift: true }),
            };
            let was_mirrored_back = history.may_be_mirrored_back(&partition.topic);
            let base = if may_shift {
                replay.hand_over(&mut back, was_mirrored_back).await?
            } else {
                base
            };
            let limits = &look.limits(&partition.topic);
            let writer = Writer::new(&migration.source, &metadata, partition, limits, producer);
            let pass = Pass {
                migration,
                partition,
                limits,
                writer,
                source,
                destination,
                base,
                may_shift,
                done,
            };
            Ok::<_, Failure>((partition.clone(), pass.run(back).await?))
        });
        let results = {
            // One partition's failure cuts no other's write short.
            let mut passes = std::pin::pin!(passes.buffer_unordered(AT_ONCE).collect::<Vec<_>>());
            let mut meter = migration.reporter.meter();
            loop {
                match timeout(METER_INTERVAL, &mut passes).await {
                    Ok(results) => break results,
                    Err(_) => meter.update(done.get().min(size), size, None),
                }
            }
        };
        let finished: ByPartition<_> = results.iter().flatten().cloned().collect();
        journal.record(Entry::Returned(finished))?;
        results.into_iter().find_map(Result::err).map_or(Ok(()), Err)
    }
}
