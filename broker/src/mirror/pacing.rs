//! What holds a copy back: memory, the operator's throttle, and this cluster's followers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ferry_metadata::ClusterImage;
use ferry_metadata::config::Layers;
use ferry_mirror::Allowance;
use ferry_wire::{NodeId, Offset, TopicPartition};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};

use super::tenure::Tenure;
use crate::node::Node;
use crate::replication::lists_replica;

/// How far a copy may run ahead of its followers, give or take as much again.
const MAX_LEAD_BYTES: usize = 8 << 20;
/// Bounds the memory of a broker's audits.
const AUDITS_AT_ONCE: usize = 4;

/// Shared by all fetchers of a broker.
pub(super) struct Limits {
    /// What they may have asked for and not yet written. A reply exceeds its share only by a first
    /// batch that is larger than the whole request.
    memory: Arc<Semaphore>,
    memory_bytes: i32,
    allowance: Mutex<Allowance>,
    audits: Semaphore,
}

impl Limits {
    pub fn new(settings: &Layers<'_>) -> Self {
        let memory_bytes: i32 = settings.get("mirror.fetch.memory.bytes");
        let memory = Arc::new(Semaphore::new(memory_bytes as usize));
        Self {
            memory,
            memory_bytes,
            allowance: Mutex::default(),
            audits: Semaphore::new(AUDITS_AT_ONCE),
        }
    }

    pub async fn turn_to_audit(&self) -> SemaphorePermit<'_> {
        self.audits.acquire().await.expect("the turns are never closed")
    }

    /// Room for a reply of up to `bytes`, or of as many as there can be.
    pub async fn reserve(&self, bytes: i32) -> OwnedSemaphorePermit {
        let room = self.memory.clone().acquire_many_owned(bytes.min(self.memory_bytes) as u32);
        room.await.expect("the budget is never closed")
    }

    pub fn try_reserve(&self, bytes: i32) -> Option<OwnedSemaphorePermit> {
        self.memory.clone().try_acquire_many_owned(bytes.min(self.memory_bytes) as u32).ok()
    }

    pub fn spend(&self, bytes: usize) {
        self.allowance.lock().spend(bytes);
    }

    pub fn deposit(&self, bytes: usize) -> Deposit<'_> {
        self.spend(bytes);
        Deposit { limits: self, bytes }
    }
}

/// Bytes that count against the throttle until a fetch ends, however it ends.
pub(super) struct Deposit<'a> {
    limits: &'a Limits,
    bytes: usize,
}

impl Drop for Deposit<'_> {
    fn drop(&mut self) {
        self.limits.allowance.lock().refund(self.bytes);
    }
}

/// The throttle as it stands for one request.
pub(super) struct Throttle {
    image: Arc<ClusterImage>,
    broker: NodeId,
    /// Until the partitions that it applies to may be fetched again.
    pub delay: Duration,
    /// What to ask for at once, so that the rate is even.
    pub portion: i32,
}

impl Throttle {
    /// For one of a source broker's `fetchers`. `None` while there is no limit.
    pub fn read(node: &Node, fetchers: i32) -> Option<Self> {
        let image = node.metadata.image();
        let rate: u64 = node.settings(&image).get("mirror.replication.throttled.rate");
        (rate < i64::MAX.unsigned_abs()).then(|| Self {
            delay: node.mirrors().limits.allowance.lock().delay(rate, Instant::now()),
            portion: (i32::try_from(rate / 2).unwrap_or(i32::MAX) / fetchers).max(1),
            broker: node.id(),
            image,
        })
    }

    /// Equal parts of a request, or the partition that gets the remainder would always be the same.
    pub fn portion_of_one(&self) -> i32 {
        (self.portion / 4).max(1)
    }

    pub fn applies_to(&self, name: &TopicPartition) -> bool {
        let topic = self.image.topic(&name.topic);
        let listed = topic.and_then(|it| it.configs.get("mirror.replication.throttled.replicas"));
        listed.is_none_or(|listed| lists_replica(listed, name, self.broker))
    }
}

/// Keeps a copy from outrunning its followers, which would drop them from the ISR.
#[derive(Default)]
pub(super) struct Lead {
    mark: Offset,
    bytes_past_mark: usize,
}

impl Lead {
    pub fn add(&mut self, bytes: usize) {
        self.bytes_past_mark += bytes;
    }

    pub fn is_too_long(&mut self, tenure: &Tenure) -> bool {
        if self.bytes_past_mark <= MAX_LEAD_BYTES {
            return false;
        }
        let offsets = tenure.reader().offsets();
        // With too few replicas nothing commits, and the records are still safer here than nowhere.
        if offsets.high_watermark < self.mark && tenure.partition.check_enough_replicas().is_ok() {
            return true;
        }
        *self = Self { mark: offsets.end, bytes_past_mark: 0 };
        false
    }
}
