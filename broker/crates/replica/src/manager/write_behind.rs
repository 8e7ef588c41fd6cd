//! Holds a mirror's copy to the pace of the disk. Left to itself, the kernel gathers gigabytes and
//! then queues them all, and the quorum's syncs wait for seconds behind them. Even the few
//! seconds of live traffic that it writes at once stall appends, which forwarded writes wait for.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use ferry_env::blocking;
use ferry_wire::TopicPartition;
use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;

use crate::partition::Partition;

const MIB: usize = 1 << 20;
/// Smaller writes are live traffic, which must not wait.
const MIN_BULK_WRITE: usize = MIB / 4;
/// A log is synced in the background once it has this much of such traffic.
const LIVE_PORTION: usize = MIB;
/// The most that one sync puts ahead of others in the disk's queue.
const MAX_PER_LOG: usize = 128 * MIB;
/// This is the size of a default segment, which any broker syncs at once when it rolls.
const MAX_PER_NODE: usize = 1024 * MIB;
/// Larger syncs take turns. Smaller ones are mostly latency, so they gain by overlapping.
const MAX_SHARED_SYNC: usize = 8 * MIB;

#[derive(Default)]
pub struct WriteBehind {
    unsynced: Mutex<Unsynced>,
    live: Mutex<HashMap<TopicPartition, (Weak<Partition>, usize)>>,
    live_portion_is_due: Notify,
    turn: Mutex<()>,
    /// It is read-locked by each sync, so that closing can wait for it.
    closed: RwLock<bool>,
}

#[derive(Default)]
struct Unsynced {
    logs: HashMap<TopicPartition, Share>,
    total: usize,
    writes: u64,
}

struct Share {
    partition: Weak<Partition>,
    bytes: usize,
    first_write: u64,
}

impl WriteBehind {
    /// Counts a write, and syncs logs until the limits hold again. It blocks, but holds up no log.
    pub fn wrote(&self, partition: &Arc<Partition>, bytes: usize) {
        if bytes < MIN_BULK_WRITE {
            return self.count_live(partition, bytes);
        }
        let due = self.unsynced.lock().add(partition, bytes);
        for Share { partition, bytes, .. } in due {
            let _turn = (bytes > MAX_SHARED_SYNC).then(|| self.turn.lock());
            self.sync(&partition);
        }
    }

    fn count_live(&self, partition: &Arc<Partition>, bytes: usize) {
        if bytes == 0 {
            return;
        }
        let mut live = self.live.lock();
        let (log, unsynced) = live.entry(partition.name().clone()).or_default();
        *log = Arc::downgrade(partition);
        *unsynced += bytes;
        if *unsynced >= LIVE_PORTION {
            self.live_portion_is_due.notify_one();
        }
    }

    /// Syncs live traffic in small portions, one log at a time. It never returns.
    pub async fn trickle(self: Arc<Self>) {
        loop {
            self.live_portion_is_due.notified().await;
            let this = self.clone();
            blocking(move || this.sync_live_portions()).await;
        }
    }

    fn sync_live_portions(&self) {
        let is_due = |_: &_, (log, unsynced): &mut (Weak<Partition>, usize)| {
            *unsynced >= LIVE_PORTION || log.strong_count() == 0
        };
        let due = Vec::from_iter(self.live.lock().extract_if(is_due));
        due.iter().for_each(|(_, (log, _))| self.sync(log));
    }

    fn sync(&self, partition: &Weak<Partition>) {
        let closed = self.closed.read();
        let Some(partition) = partition.upgrade().filter(|_| !*closed) else { return };
        let synced = partition.with_log(|log| log.full_sync()).run();
        // A failed sync fails the log, and its next write or sync says so.
        drop(partition.with_log(|log| log.finish_sync(synced)));
    }

    /// Lets the syncs that are under way end, and starts no more. Returns false if that takes longer.
    pub(crate) fn close(&self, patience: std::time::Duration) -> bool {
        self.closed.try_write_for(patience).map(|mut closed| *closed = true).is_some()
    }
}

impl Unsynced {
    /// Takes out the logs that must now be synced.
    fn add(&mut self, partition: &Arc<Partition>, bytes: usize) -> Vec<Share> {
        self.writes += 1;
        let empty = Share { partition: Weak::new(), bytes: 0, first_write: self.writes };
        let log = self.logs.entry(partition.name().clone()).or_insert(empty);
        log.partition = Arc::downgrade(partition);
        log.bytes += bytes;
        self.total += bytes;
        let mut due = Vec::new();
        if log.bytes >= MAX_PER_LOG {
            due.extend(self.take(partition.name()));
        }
        // The oldest go first, or the shares of a finished copy would stay and leave the next one
        // no room.
        while self.total > MAX_PER_NODE
            && let Some((oldest, _)) = self.logs.iter().min_by_key(|(_, log)| log.first_write)
        {
            due.extend(self.take(&oldest.clone()));
        }
        due
    }

    fn take(&mut self, name: &TopicPartition) -> Option<Share> {
        self.logs.remove(name).inspect(|log| self.total -= log.bytes)
    }
}

#[cfg(test)]
mod tests {
    use ferry_log::{FileCache, Log, LogConfig, Recovery};
    use ferry_wire::batch::BatchBuilder;
    use ferry_wire::{Now, Offset, TopicId};
    use tempfile::TempDir;

    use super::*;

    /// Each holds one record that is not on disk yet.
    fn partitions(count: i32) -> (TempDir, Vec<Arc<Partition>>) {
        let (folder, files, now) = (TempDir::new().unwrap(), FileCache::new(64), Now::read().wall);
        let open = |index| {
            let (name, id) =
                (TopicPartition::new("orders", index), TopicId(ferry_wire::random_uuid()));
            let (dir, config) = (folder.path().join(name.to_string()), LogConfig::default());
            let mut log = Log::open(dir, id, config, &files, Recovery::default(), now).unwrap();
            let batch = BatchBuilder::new(now).push(None, Some(b"x")).finish();
            log.append_as_mirror(&batch, now).unwrap();
            Arc::new(Partition::new(name, id, 0, log))
        };
        let partitions = (0..count).map(open).collect();
        (folder, partitions)
    }

    fn synced(partitions: &[Arc<Partition>]) -> Vec<i32> {
        let is_synced = |it: &&Arc<Partition>| it.with_log(|log| log.recovery_point() > Offset(0));
        partitions.iter().filter(is_synced).map(|it| it.name().partition).collect()
    }

    #[test]
    fn a_log_is_synced_at_its_limit_and_live_traffic_does_not_count() {
        let (pace, (_folder, logs)) = (WriteBehind::default(), partitions(2));
        (0..10_000).for_each(|_| pace.wrote(&logs[0], MIN_BULK_WRITE - 1));
        (0..127).for_each(|_| pace.wrote(&logs[1], MIB));
        assert_eq!(synced(&logs), [0; 0]);
        pace.wrote(&logs[1], MIB);
        assert_eq!(synced(&logs), [1]);
    }

    #[test]
    fn live_traffic_is_synced_apart_from_its_writer_once_a_log_has_a_portion() {
        let (pace, (_folder, logs)) = (WriteBehind::default(), partitions(2));
        (0..8).for_each(|_| pace.wrote(&logs[0], LIVE_PORTION / 8));
        (0..7).for_each(|_| pace.wrote(&logs[1], LIVE_PORTION / 8));
        assert_eq!(synced(&logs), [0; 0]);
        pace.sync_live_portions();
        assert_eq!(synced(&logs), [0]);
    }

    #[test]
    fn the_oldest_share_is_synced_at_the_limit_of_the_node() {
        let (pace, (_folder, logs)) = (WriteBehind::default(), partitions(11));
        logs[..10].iter().for_each(|log| pace.wrote(log, 100 * MIB));
        pace.wrote(&logs[3], 24 * MIB);
        assert_eq!(synced(&logs), [0; 0]);
        pace.wrote(&logs[10], MIB);
        assert_eq!(synced(&logs), [0]);
        pace.wrote(&logs[10], 99 * MIB);
        assert_eq!(synced(&logs), [0]);
    }

    #[test]
    fn the_small_shares_of_a_finished_copy_make_room_for_the_next() {
        let (pace, (_folder, logs)) = (WriteBehind::default(), partitions(33));
        logs[..32].iter().for_each(|log| pace.wrote(log, 32 * MIB));
        pace.wrote(&logs[32], 64 * MIB);
        assert_eq!(synced(&logs), [0, 1]);
    }

    #[test]
    fn nothing_is_synced_once_closed() {
        let (pace, (_folder, logs)) = (WriteBehind::default(), partitions(1));
        assert!(pace.close(std::time::Duration::ZERO));
        pace.wrote(&logs[0], MAX_PER_LOG);
        assert_eq!(synced(&logs), [0; 0]);
    }

    #[test]
    fn a_deleted_log_gives_up_its_share() {
        let (pace, (_folder, mut logs)) = (WriteBehind::default(), partitions(9));
        logs.drain(..8).for_each(|log| pace.wrote(&log, 127 * MIB));
        pace.wrote(&logs[0], 100 * MIB);
        assert_eq!(synced(&logs), [0; 0]);
        assert_eq!(pace.unsynced.lock().total, (7 * 127 + 100) * MIB);
    }
}
