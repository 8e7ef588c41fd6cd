//! What must hold of a copy at every moment, judged from the replicas' files.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU32, Ordering};

use bytes::Bytes;
use ferry_env::clock;
use ferry_mirror::StoredState;
use ferry_wire::Offset;
use ferry_wire::batch::{BatchBuilder, DECOMPRESSION_CEILING};
use ferry_wire::fields::Reader;
use ferry_wire::mirror::MirrorState;
use parking_lot::Mutex;
use rand::seq::IndexedRandom;

use super::PARTITION;
use crate::client::Client;
use crate::cluster::Cluster;
use crate::log_files::{self, BatchId, StoredBatch};
use crate::machine::disk;
use crate::machine::process::Host;
use crate::sights::Sight;
use crate::source::{Source, SourceServer, TOPIC, opens_transaction};

const LOCAL_WRITE: &str = "local-";

pub struct Checks {
    cluster: &'static Cluster,
    source: &'static SourceServer,
    /// The replicas that were written to since they were last checked.
    changed: Mutex<BTreeSet<Host>>,
    /// The chance that a broker dies just as it stores a partition's new state.
    crash_chance: Mutex<f64>,
    /// The acknowledged writes after a promotion. It is `None` once the operator has given them up.
    local_writes: Mutex<Option<Vec<(Offset, String)>>>,
    written: AtomicU32,
}

impl Checks {
    pub fn install(cluster: &'static Cluster, source: &'static SourceServer) -> &'static Self {
        let checks = &*Box::leak(Box::new(Self {
            cluster,
            source,
            changed: Mutex::default(),
            crash_chance: Mutex::new(*[0.0, 0.02, 0.08].choose(&mut rand::rng()).unwrap()),
            local_writes: Mutex::new(Some(Vec::new())),
            written: AtomicU32::new(0),
        }));
        disk::watch(Box::new(|host, partition, bytes| match partition {
            PARTITION => drop(checks.changed.lock().insert(host)),
            _ => checks.maybe_crash(host, bytes),
        }));
        checks
    }

    pub fn end_crashes(&self) {
        *self.crash_chance.lock() = 0.0;
    }

    fn maybe_crash(&self, host: Host, bytes: &[u8]) {
        if self.cluster.is_serving(host) && rand::random_bool(*self.crash_chance.lock()) {
            stored_state(bytes).into_iter().for_each(|state| Sight::CrashAt(state).note());
            self.cluster.kill(host);
        }
    }

    /// A forced start and a failback may remove what was written here.
    pub fn give_up_local_writes(&self) {
        self.local_writes.lock().take();
    }

    /// Tries to write to the copy, which works only once it is promoted.
    pub async fn write(&self, client: &mut Client) -> Option<()> {
        let value = format!("{LOCAL_WRITE}{}", self.written.fetch_add(1, Ordering::Relaxed));
        let batch =
            BatchBuilder::new(clock::wall()).push(Some(b"key"), Some(value.as_bytes())).finish();
        let offset = client.produce(TOPIC, batch).await.ok()?;
        Sight::WriteAfterPromotion.note();
        self.local_writes.lock().iter_mut().for_each(|all| all.push((offset, value.clone())));
        Some(())
    }

    pub fn check_changed_logs(&self) {
        for host in std::mem::take(&mut *self.changed.lock()) {
            check_log(host, &log_files::read(host, PARTITION), &self.source.state());
        }
        if let Some(last) = self.local_writes.lock().as_ref().and_then(|all| all.last()) {
            let holds_it = |host: &Host| {
                log_files::read(*host, PARTITION).iter().any(|it| it.values().contains(last))
            };
            assert!(
                self.cluster.hosts.iter().any(holds_it),
                "the acknowledged {last:?} is gone unasked"
            );
        }
    }

    /// A lag of zero says that the leader has every batch of the source, and no other.
    pub fn assert_is_copy(&self, leader: Host) {
        let (source, copy) = (self.source.state(), log_files::read(leader, PARTITION));
        // Without topic ids, a copy that holds no batch has no way to tell that its source is another.
        let from = if source.was_recreated { source.trimmed_to } else { source.start };
        let ids = |batches: &[StoredBatch]| {
            let is_lasting = |id: &BatchId| {
                id.next > from && (source.holds(*id) || !source.compacted.contains(id))
            };
            Vec::from_iter(batches.iter().map(|batch| batch.id).filter(is_lasting))
        };
        assert_eq!(
            ids(&copy),
            ids(&source.batches),
            "the lag is zero, but {leader}'s copy differs"
        );
    }
}

fn stored_state(bytes: &[u8]) -> Option<MirrorState> {
    let batch = log_files::sound_batches(&Bytes::copy_from_slice(bytes)).pop()?;
    let records = batch.batch().records(DECOMPRESSION_CEILING).ok()?;
    let mut value = Reader::new(records.iter().next()?.ok()?.value?, true);
    let (_version, stored): (i16, StoredState) = (value.get().ok()?, value.get().ok()?);
    Some(stored.state)
}

fn check_log(host: Host, log: &[StoredBatch], source: &Source) {
    for (place, batch) in log.iter().enumerate() {
        let (id, earlier) = (batch.id, &log[..place]);
        if source.history.contains_key(&id) {
            earlier.last().inspect(|last| check_joint(host, last.id, id, source));
        } else if batch.values().first().is_some_and(|(_, value)| value.starts_with(LOCAL_WRITE)) {
            check_was_promoted(host, earlier, id, source);
        } else {
            assert!(
                batch.batch().is_control(),
                "{host} has {id:?}, which the source never committed"
            );
        }
    }
}

/// A copied batch follows the one that it followed on the source, less what compaction took.
fn check_joint(host: Host, last: BatchId, copied: BatchId, source: &Source) {
    let mut before = source.history[&copied];
    while let Some(gone) = before.filter(|it| *it != last && source.compacted.contains(it)) {
        before = source.history[&gone];
    }
    // Once the source has deleted its side of the joint, the copy's lies before its start too.
    let fits = before.is_none_or(|before| before == last || before.next <= source.trimmed_to);
    assert!(fits, "{host} has {last:?} before {copied:?}, but the source had {before:?}");
}

/// A client's write comes only after a promotion, which ends the source's transactions and epochs.
fn check_was_promoted(host: Host, earlier: &[StoredBatch], write: BatchId, source: &Source) {
    let earlier = || earlier.iter().rev().filter(|batch| batch.id.next > source.trimmed_to);
    let is_open = earlier().find_map(opens_transaction) == Some(true);
    assert!(!is_open, "{host} took {write:?} without ending the source's transaction");
    // After a failback the source's history has this cluster's own writes and markers too.
    let is_own = |it: &StoredBatch| {
        it.values().first().is_none_or(|(_, value)| value.starts_with(LOCAL_WRITE))
    };
    let copied = earlier().find(|batch| !is_own(batch));
    let has_leapt = copied.is_none_or(|copied| write.epoch >= copied.id.epoch.after_stop());
    assert!(has_leapt, "{host} took {write:?} while it still knew the source's producers");
}
