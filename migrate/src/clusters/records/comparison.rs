//! Gives each partition what it needs next, a fetch or librdkafka, until none needs anything.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use ferry_client::ClientError;
use ferry_wire::{Offset, TopicPartition};
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::batches::Outcome;
use super::decoder::Decoder;
use super::fetch::{Exchanged, Fate, Fetchers};
use super::queue::{Queue, Ticket};
use super::sample;
use super::task::{Decoding, Method, Need, Read, Task, Witness};
use crate::clusters::cluster::Cluster;
use crate::clusters::migration::Migration;
use crate::failure::{Failure, Result};
use crate::finding::Finding;
use crate::journal::{ByPartition, Compared};
use crate::judge::{Cleanup, Pair};
use crate::playbook::Side;
use crate::words;

/// Each has up to four readers, with their threads, connections and queues.
const DECODERS: usize = 4;
/// librdkafka holds a batch whole, with some 300 bytes beside each record. So the decoders that
/// work at once share this many records among their batches.
const RECORDS_AT_ONCE: i64 = 100_000;
const TICK: Duration = Duration::from_millis(100);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// A quota that others have used up frees itself within its window.
const LEAST_QUOTA_PATIENCE: Duration = Duration::from_secs(30);

enum Done {
    Exchange([String; 2], Ticket, Exchanged),
    Decoding(Box<(Decoder, Task, Result<Option<Finding>>)>),
}

/// Dropping it ends all of its work.
pub struct Comparison {
    /// They are in the order of `SIDES`.
    clusters: [Cluster; 2],
    fetchers: Fetchers,
    /// These need a fetch, once their leaders are known.
    unrouted: Vec<(Task, Read)>,
    route_at: Instant,
    queue: Queue,
    undecoded: VecDeque<(Task, Decoding)>,
    idle_decoders: Vec<Decoder>,
    /// The most records that one batch has had so far.
    fullest_batch: i64,
    under_way: JoinSet<Done>,
    /// Whose quota has refused every exchange, and since when.
    pub throttled: Option<(Side, Instant)>,
    patience: Duration,
    /// The offsets that each partition had left at the start.
    extents: Vec<(TopicPartition, Offset, Offset)>,
    is_deep: bool,
    /// Progress that the caller has not yet taken.
    fresh: Arc<Mutex<ByPartition<Compared>>>,
    /// The first difference in each partition that has one.
    pub differences: Vec<Finding>,
    /// The partitions that need librdkafka, if the method does without.
    pub left: Vec<TopicPartition>,
    _cancel_on_drop: DropGuard,
}

impl Comparison {
    /// Plans to go on from `progress`.
    pub async fn plan(
        migration: &Migration<'_>,
        fetchers: &Fetchers,
        pairs: &BTreeMap<TopicPartition, Pair>,
        progress: &ByPartition<Compared>,
        method: Method,
    ) -> Result<Self> {
        fetchers.release_buffers();
        let topics = BTreeSet::from_iter(pairs.keys().map(|partition| &*partition.topic));
        let cleanups = cleanups(migration, topics).await?;
        let task = |(partition, pair): (&TopicPartition, &Pair)| {
            let progress = progress.get(partition).copied().unwrap_or_default();
            Task::new(partition.clone(), *pair, cleanups[&*partition.topic], progress, method)
        };
        let mut tasks = Vec::from_iter(pairs.iter().map(task));
        // Read in pieces, a compacted log would cast doubt on keys that one reading proves.
        tasks.retain(|task| {
            let is_unread = task.progress == Compared::default();
            method.decodes || !(task.cleanup.is_compacted && is_unread && !task.keeps_up())
        });
        if method.witness == Witness::Sample {
            sample::choose(&mut tasks, &migration.playbook.name);
        }
        // The largest is last and goes first, so that it is not left alone at the end.
        tasks.sort_by_key(|task| task.bytes_in(task.unread().end - task.unread().start));

        let clusters = [migration.source.clone(), migration.destination.clone()];
        let cancel = CancellationToken::new();
        let is_deep = method.witness == Witness::All;
        let extent = |task: &Task| {
            let reached = if is_deep { task.progress.deep.next } else { task.progress.next };
            (task.partition.clone(), task.common_start().max(reached), task.end())
        };
        let decoder = |_| Decoder::new(clusters.each_ref(), &cancel);
        let mut comparison = Self {
            idle_decoders: (0..DECODERS).map(decoder).collect(),
            fullest_batch: 1,
            clusters,
            fetchers: fetchers.clone(),
            unrouted: Vec::new(),
            route_at: Instant::now(),
            queue: Queue::new(),
            undecoded: VecDeque::new(),
            under_way: JoinSet::new(),
            throttled: None,
            patience: migration.playbook.patience.max(LEAST_QUOTA_PATIENCE),
            extents: tasks.iter().map(extent).collect(),
            is_deep,
            fresh: Arc::default(),
            differences: Vec::new(),
            left: Vec::new(),
            _cancel_on_drop: cancel.drop_guard(),
        };
        for task in tasks {
            let known = progress.get(&task.partition).copied().unwrap_or_default();
            comparison.place(task, None, Some(known));
        }
        Ok(comparison)
    }

    /// Works for a moment. Returns whether the comparison has ended.
    pub async fn advance(&mut self) -> Result<bool> {
        let tick = Instant::now() + TICK;
        loop {
            if !self.unrouted.is_empty() && Instant::now() >= self.route_at {
                self.route().await?;
            }
            self.start_work();
            if self.under_way.is_empty() && self.unrouted.is_empty() && self.queue.is_empty() {
                return Ok(true);
            }
            tokio::select! {
                biased;
                () = sleep_until(tick) => return Ok(false),
                Some(done) = self.under_way.join_next() => {
                    self.finish(done.map_err(Failure::unfinished)?)?;
                }
            }
        }
    }

    pub fn take_progress(&mut self) -> ByPartition<Compared> {
        std::mem::take(&mut self.fresh.lock())
    }

    /// How many offsets `progress` covers of those that were left at the start, and how many
    /// those were.
    pub fn extent(&self, progress: &ByPartition<Compared>) -> (i64, i64) {
        let (mut done, mut total) = (0_i64, 0_i64);
        for (partition, from, to) in &self.extents {
            let reached = |it: &Compared| if self.is_deep { it.deep.next } else { it.next };
            let reached = progress.get(partition).map_or(*from, reached);
            done = done.saturating_add((reached - *from).max(0));
            total = total.saturating_add((*to - *from).max(0));
        }
        (done, total)
    }

    /// Puts a task where it gets what it needs. Progress that equals `known` is no news.
    fn place(&mut self, mut task: Task, leaders: Option<&[String; 2]>, known: Option<Compared>) {
        let need = task.need();
        if known != Some(task.progress) {
            self.fresh.lock().0.insert(task.partition.clone(), task.progress);
        }
        match (need, leaders) {
            (Need::Bytes(read), Some(leaders)) => self.queue.push(leaders.clone(), task, read),
            (Need::Bytes(read), None) => self.unrouted.push((task, read)),
            (Need::Decoder(work), _) if task.method.decodes => {
                self.undecoded.push_back((task, work))
            }
            (Need::Decoder(_), _) => self.left.push(task.partition),
            (Need::Nothing, _) => {}
        }
    }

    async fn route(&mut self) -> Result<()> {
        let tasks = std::mem::take(&mut self.unrouted);
        let partitions = Vec::from_iter(tasks.iter().map(|(task, _)| task.partition.clone()));
        let fresh = tasks.iter().any(|(task, _)| task.troubled_since.is_some());
        let leaders = async |cluster: &Cluster| {
            let found = cluster.client.leader_addresses(&partitions, fresh).await;
            found.unwrap_or_else(|error| vec![Err(error); partitions.len()])
        };
        let (sources, copies) =
            tokio::join!(leaders(&self.clusters[0]), leaders(&self.clusters[1]));
        for ((task, read), leaders) in tasks.into_iter().zip(sources.into_iter().zip(copies)) {
            match leaders {
                (Ok(source), Ok(copy)) => self.queue.push([source, copy], task, read),
                (Err(error), _) => self.try_again(task, Side::Source, error)?,
                (_, Err(error)) => self.try_again(task, Side::Destination, error)?,
            }
        }
        Ok(())
    }

    /// Errors may go on for as long as they may in any other call to that cluster.
    fn try_again(&mut self, mut task: Task, side: Side, error: ClientError) -> Result<()> {
        let cluster = &self.clusters[usize::from(side == Side::Destination)];
        let troubled_for = task.troubled_since.get_or_insert_with(Instant::now).elapsed();
        if !error.is_retriable() || troubled_for > cluster.client.config().api_timeout {
            let what = format!("cannot read the {side}: {error}");
            let message = Finding::at(&task.partition, task.progress.next, what).message;
            return Err(Failure { message, ..cluster.failure(error) });
        }
        if self.unrouted.is_empty() {
            self.route_at = Instant::now() + RETRY_PAUSE;
        }
        let known = task.progress;
        self.place(task, None, Some(known));
        Ok(())
    }

    fn start_work(&mut self) {
        while let Some((exchange, ticket)) = self.queue.take() {
            let leaders = exchange.leaders.clone();
            let exchanged = self.fetchers.clone().exchange(exchange);
            self.under_way.spawn(async move { Done::Exchange(leaders, ticket, exchanged.await) });
        }
        while DECODERS - self.idle_decoders.len() < decoders_for(self.fullest_batch)
            && let Some((mut task, work)) = self.undecoded.pop_front()
            && let Some(decoder) = self.idle_decoders.pop()
        {
            let fresh = Arc::clone(&self.fresh);
            self.under_way.spawn_blocking(move || {
                let partition = task.partition.clone();
                let report = |progress| _ = fresh.lock().0.insert(partition.clone(), progress);
                let result = decoder.perform(&mut task, work, &report);
                report(task.progress);
                Done::Decoding(Box::new((decoder, task, result)))
            });
        }
    }

    fn finish(&mut self, done: Done) -> Result<()> {
        match done {
            Done::Exchange(leaders, ticket, exchanged) => self.absorb(&leaders, ticket, exchanged),
            Done::Decoding(decoded) => {
                let (decoder, task, result) = *decoded;
                self.idle_decoders.push(decoder);
                match result? {
                    Some(difference) => self.differences.push(difference),
                    None => self.place(task, None, None),
                }
                Ok(())
            }
        }
    }

    fn absorb(
        &mut self,
        leaders: &[String; 2],
        ticket: Ticket,
        exchanged: Exchanged,
    ) -> Result<()> {
        let Exchanged { mut fates, largest_batch, fullest_batch } = exchanged;
        self.fullest_batch = self.fullest_batch.max(fullest_batch);
        let refused = fates.iter().find_map(|(task, fate)| match fate {
            Fate::Throttled(side) => Some((task, *side)),
            _ => None,
        });
        let is_least = ticket.is_least(largest_batch);
        self.queue.finish(ticket, largest_batch, refused.is_some());
        let has_advanced = fates.iter().any(|it| matches!(it.1, Fate::Compared(Outcome::Advanced)));
        let refused = refused.filter(|_| !has_advanced);
        let since = self.throttled.map_or_else(Instant::now, |(_, since)| since);
        self.throttled = refused.map(|(_, side)| (side, since));
        if let Some((task, side)) = refused.filter(|_| is_least && since.elapsed() > self.patience)
        {
            let what = format!("a quota of the {side} lets not even one batch through");
            let message = Finding::at(&task.partition, task.progress.next, what).message;
            return Err(Failure::unfinished(message).remedy(format!(
                "Raise `consumer_byte_rate` for this client until ten seconds of it hold a batch \
                 of {}, and run again.",
                words::bytes(largest_batch)
            )));
        }
        // Those that got nothing are placed last, and so go first.
        fates.reverse();
        fates.sort_by_key(|(_, fate)| matches!(fate, Fate::Compared(Outcome::Starved)));
        for (mut task, fate) in fates {
            match fate {
                Fate::Troubled(side, error) => self.try_again(task, side, error)?,
                Fate::Compared(Outcome::Differs(difference)) => {
                    self.fresh.lock().0.insert(task.partition, task.progress);
                    self.differences.push(difference);
                }
                Fate::Compared(_) | Fate::Throttled(_) => {
                    task.troubled_since = None;
                    self.place(task, Some(leaders), None);
                }
            }
        }
        Ok(())
    }
}

fn decoders_for(fullest_batch: i64) -> usize {
    (RECORDS_AT_ONCE / fullest_batch).clamp(1, DECODERS as i64) as usize
}

pub(super) async fn cleanups<'a>(
    migration: &Migration<'_>,
    topics: impl IntoIterator<Item = &'a str>,
) -> Result<BTreeMap<&'a str, Cleanup>> {
    let topics: Vec<_> = topics.into_iter().collect();
    let (source, destination) = tokio::try_join!(
        migration.source.topic_configs(topics.clone()),
        migration.destination.topic_configs(topics.clone())
    )?;
    let of = |name: &'a str| (name, Cleanup::new(name, &source[name], &destination[name]));
    Ok(topics.into_iter().map(of).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fewer_decoders_work_at_once_on_batches_of_many_records() {
        let decoders = [1, 10_000, 25_000, 50_000, 100_000, i32::MAX.into()].map(decoders_for);
        assert_eq!(decoders, [4, 4, 4, 2, 1, 1]);
    }
}
