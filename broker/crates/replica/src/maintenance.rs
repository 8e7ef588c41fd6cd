//! The periodic work on every log: syncing, retention, producer expiry and compaction.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use ferry_env::{Lifetime, blocking, clock};
use ferry_log::{Log, LogError, SourceHolds, SyncJob};
use ferry_metadata::config::{ConfigKey, keys};
use ferry_wire::TopicId;

use crate::manager::ReplicaManager;
use crate::mirror_source::MirrorSource;
use crate::partition::Partition;

/// How long a partition whose upkeep failed is left alone, so that it cannot starve the others or
/// flood the log. It is short, because a full disk may soon have room again.
const RETRY_AFTER: Duration = Duration::from_secs(30);
/// For a longer `flush.ms` it is enough that the other tasks touch every log within minutes.
const RARE_FLUSH: Duration = Duration::from_secs(24 * 60 * 60);

pub(crate) fn start(
    lifetime: &Arc<Lifetime>,
    replicas: &Arc<ReplicaManager>,
    mirror_source: &Arc<dyn MirrorSource>,
) {
    let start = |name, first, interval, work: fn(&mut MaintenanceTask)| {
        let task = MaintenanceTask {
            replicas: replicas.clone(),
            mirror_source: mirror_source.clone(),
            name,
            stop: Arc::default(),
            failed: HashMap::new(),
        };
        lifetime.spawn_vital(name, task.repeat(first, interval, work));
    };
    let interval = keys::LOG_FLUSH_SCHEDULER_INTERVAL_MS;
    start("syncing", interval, interval, sync);
    let interval = keys::LOG_RETENTION_CHECK_INTERVAL_MS;
    start("retention", keys::LOG_INITIAL_TASK_DELAY_MS, interval, enforce_retention);
    let interval = keys::PRODUCER_ID_EXPIRATION_CHECK_INTERVAL_MS;
    start("producer expiry", interval, interval, expire_producers);
    if replicas.settings.get(keys::LOG_CLEANER_ENABLE) {
        let interval = keys::LOG_CLEANER_BACKOFF_MS;
        start("compaction", interval, interval, compact);
        let interval = keys::MIRROR_LOG_CLEANER_BACKOFF_MS;
        start("compaction of copies", interval, interval, compact_copies);
    }
}

/// Waits for as long as the config says, which may change meanwhile.
async fn rest(replicas: &ReplicaManager, time: ConfigKey<Duration>) {
    let (began, mut images) = (clock::instant(), replicas.metadata.subscribe());
    loop {
        let left = replicas.settings.get(time).saturating_sub(clock::since(began));
        tokio::select! {
            () = tokio::time::sleep(left) => return,
            Ok(()) = images.changed(), if time.is_dynamic() && !left.is_zero() => {}
        }
    }
}

/// One kind of upkeep, which has a thread to itself while it runs.
struct MaintenanceTask {
    replicas: Arc<ReplicaManager>,
    mirror_source: Arc<dyn MirrorSource>,
    name: &'static str,
    stop: Arc<AtomicBool>,
    /// When each partition's last attempt failed, if it did.
    failed: HashMap<(TopicId, i32), Instant>,
}

struct SetOnDrop(Arc<AtomicBool>);

impl Drop for SetOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl MaintenanceTask {
    async fn repeat(
        mut self,
        first: ConfigKey<Duration>,
        interval: ConfigKey<Duration>,
        work: fn(&mut Self),
    ) {
        // Stopping the node drops this future, but would not by itself stop the thread.
        let _stop = SetOnDrop(self.stop.clone());
        rest(&self.replicas, first).await;
        loop {
            let round = move || {
                let replicas = self.replicas.clone();
                let _running = replicas.maintaining.read();
                work(&mut self);
                self.forget_deleted();
                let failing =
                    replicas.metrics.failing_upkeep.get_or_create(&[("task", self.name)]).clone();
                failing.set(self.failed.len() as i64);
                self
            };
            self = blocking(round).await;
            rest(&self.replicas, interval).await;
        }
    }

    /// Returns whether the work was done.
    fn attempt(
        &mut self,
        partition: &Partition,
        work: impl FnOnce() -> Result<(), LogError>,
    ) -> bool {
        let key = (partition.topic_id(), partition.name().partition);
        let resting =
            self.failed.get(&key).is_some_and(|failed| clock::since(*failed) < RETRY_AFTER);
        let has_failed = partition.reader().has_failed();
        if resting || has_failed || self.stop.load(Ordering::Relaxed) {
            return false;
        }
        let Err(error) = work() else {
            self.failed.remove(&key);
            return true;
        };
        // Deleting a partition pulls its files away from under the work.
        let present = self.replicas.get(partition.name());
        if present.is_some_and(|present| present.topic_id() == partition.topic_id()) {
            tracing::error!(
                "{} of {} failed, and will be retried: {error}",
                self.name,
                partition.name()
            );
            self.failed.insert(key, clock::instant());
        }
        false
    }

    fn for_each(&mut self, work: impl Fn(&Partition) -> Result<(), LogError>) {
        for partition in self.replicas.all() {
            self.attempt(&partition, || work(&partition));
        }
    }

    fn forget_deleted(&mut self) {
        let image = self.replicas.metadata.image();
        self.failed.retain(|(topic, _), _| image.topic_by_id(*topic).is_some());
    }
}

/// Writers wait for none of this: the sync itself runs without the log's owner.
fn sync(task: &mut MaintenanceTask) {
    task.for_each(|partition| {
        let job = partition.unless_at_rest(|log| {
            let job = due_sync(partition, log);
            let offsets = log.offsets();
            let may_flush =
                log.config().flush_interval < RARE_FLUSH && log.recovery_point() < offsets.end;
            let is_at_rest =
                matches!(job, Ok(None)) && !may_flush && offsets.high_watermark == offsets.end;
            (job, is_at_rest)
        });
        let Some(job) = job.transpose()?.flatten() else { return Ok(()) };
        let synced = job.run();
        partition.with_log(|log| log.finish_sync(synced))
    });
}

fn due_sync(partition: &Partition, log: &mut Log) -> Result<Option<SyncJob>, LogError> {
    // A mirror's stop must sync every log, and applications wait for that.
    let index = partition.name().partition;
    let will_stop = partition.leadership().is_ok_and(|it| it.topic.is_mirrored(index));
    Ok(log.due_sync(clock::wall())?.or_else(|| will_stop.then(|| log.folder_sync())?))
}

fn enforce_retention(task: &mut MaintenanceTask) {
    task.for_each(|partition| {
        let segments = partition.with_log(|log| log.enforce_retention(clock::wall()))?.count();
        if segments > 0 {
            let start = partition.reader().offsets().start.0;
            tracing::info!(partition = %partition.name(), segments, start, "deleted old segments");
        }
        Ok(())
    });
}

fn expire_producers(task: &mut MaintenanceTask) {
    let after = task.replicas.settings.get(keys::PRODUCER_ID_EXPIRATION_MS);
    task.for_each(|partition| {
        partition.with_log(|log| log.expire_producers(clock::wall(), after));
        Ok(())
    });
}

/// Gives each due partition one pass, the dirtiest first, until none is due.
fn compact(task: &mut MaintenanceTask) {
    let (replicas, stop) = (task.replicas.clone(), task.stop.clone());
    let mut progress = true;
    while std::mem::take(&mut progress) {
        let memory = replicas.settings.get(keys::LOG_CLEANER_DEDUPE_BUFFER_SIZE);
        let dirtiness =
            |partition: Arc<Partition>| Some((compaction_due(&partition, false)?, partition));
        let mut due: Vec<_> = replicas.all().into_iter().filter_map(dirtiness).collect();
        due.sort_by(|a, b| b.0.total_cmp(&a.0));
        let is_due = |&(topic, index): &(TopicId, i32)| {
            due.iter().any(|(_, due)| (due.topic_id(), due.name().partition) == (topic, index))
        };
        task.failed.retain(|key, _| is_due(key));
        for (_, partition) in &due {
            let Some(_turn) = partition.compacting.try_lock() else { continue };
            let work = || compact_once(partition, memory, &stop, &mut |_| true);
            progress |= task.attempt(partition, work);
        }
    }
}

/// Gives each due copy one pass. It stays due until its source has been compacted too.
fn compact_copies(task: &mut MaintenanceTask) {
    let (source, stop) = (task.mirror_source.clone(), task.stop.clone());
    let memory = task.replicas.settings.get(keys::LOG_CLEANER_DEDUPE_BUFFER_SIZE);
    task.for_each(|partition| {
        let turn = compaction_due(partition, true).and_then(|_| partition.compacting.try_lock());
        let Some(_turn) = turn else { return Ok(()) };
        let Some(mut may_hold) = source.holdings(partition) else { return Ok(()) };
        compact_once(partition, memory, &stop, &mut may_hold)
    });
}

fn compaction_due(partition: &Partition, mirrored: bool) -> Option<f64> {
    // A move would have to copy every segment again.
    if partition.place().future.is_some() {
        return None;
    }
    let now = clock::wall();
    partition.with_log(|log| log.compaction_due(now).filter(|_| log.is_mirrored() == mirrored))
}

fn compact_once(
    partition: &Partition,
    memory: usize,
    stop: &AtomicBool,
    source: SourceHolds<'_>,
) -> Result<(), LogError> {
    let pass = partition.with_log(|log| log.plan_compaction(memory, clock::wall()));
    let Some(mut pass) = pass else { return Ok(()) };
    let mut freed = 0;
    while let Some(mut cleaned) = pass.run_following(stop, source)? {
        freed += cleaned.bytes_freed();
        if !partition.with_log(|log| log.install(&mut cleaned))? {
            return Ok(());
        }
    }
    if !stop.load(Ordering::Relaxed) {
        tracing::info!(partition = %partition.name(), bytes_freed = freed, "compacted");
    }
    Ok(())
}
