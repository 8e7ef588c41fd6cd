//! What holds a copy back: memory, and the operator's throttle.

use std::sync::Arc;
use std::time::Duration;

use ferry_cluster::Settings;
use ferry_env::clock;
use ferry_metadata::ClusterImage;
use ferry_metadata::config::{keys, topic_keys};
use ferry_replica::{RateLimiter, lists_replica};
use ferry_wire::{NodeId, TopicPartition};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};

use crate::channel::MirrorChannel;

/// This bounds the memory of a broker's audits.
const AUDITS_AT_ONCE: usize = 4;

/// The limits that all fetchers of a broker share.
pub(crate) struct FetchLimits {
    /// What the fetchers may have asked for and not yet written. A reply exceeds its share only by
    /// a first batch that is larger than the whole request.
    memory: Arc<Semaphore>,
    memory_bytes: i32,
    rate_limiter: Mutex<RateLimiter>,
    audits: Semaphore,
    /// The connections that fetch further ranges of a partition.
    pub range_connections: Arc<Semaphore>,
    pub max_range_connections: usize,
    /// Each fetcher that wants such connections holds a clone.
    pub range_sharers: Arc<()>,
}

impl FetchLimits {
    pub fn new(settings: &Settings) -> Self {
        let memory_bytes: i32 = settings.get(keys::MIRROR_FETCH_MEMORY_BYTES);
        let memory = Arc::new(Semaphore::new(memory_bytes as usize));
        let max_range_connections = settings.get(keys::MIRROR_RANGE_CONNECTIONS_MAX) as usize;
        Self {
            range_connections: Arc::new(Semaphore::new(max_range_connections)),
            max_range_connections,
            range_sharers: Arc::default(),
            memory,
            memory_bytes,
            rate_limiter: Mutex::default(),
            audits: Semaphore::new(AUDITS_AT_ONCE),
        }
    }

    pub async fn turn_to_audit(&self) -> SemaphorePermit<'_> {
        self.audits.acquire().await.expect("the turns are never closed")
    }

    /// Waits for room for a reply of up to `bytes`, or of as many as there can be.
    pub async fn reserve(&self, bytes: i32) -> OwnedSemaphorePermit {
        let room = self.memory.clone().acquire_many_owned(bytes.min(self.memory_bytes) as u32);
        room.await.expect("the budget is never closed")
    }

    pub fn try_reserve(&self, bytes: i32) -> Option<OwnedSemaphorePermit> {
        self.memory.clone().try_acquire_many_owned(bytes.min(self.memory_bytes) as u32).ok()
    }

    pub fn spend(&self, bytes: usize) {
        self.rate_limiter.lock().spend(bytes);
    }

    pub fn deposit(&self, bytes: usize) -> Deposit<'_> {
        self.spend(bytes);
        Deposit { limits: self, bytes }
    }
}

/// Bytes that count against the throttle until a fetch ends, however it ends.
pub(crate) struct Deposit<'a> {
    limits: &'a FetchLimits,
    bytes: usize,
}

impl Drop for Deposit<'_> {
    fn drop(&mut self) {
        self.limits.rate_limiter.lock().refund(self.bytes);
    }
}

/// The throttle as it stands for one request.
pub(crate) struct MirrorThrottle {
    image: Arc<ClusterImage>,
    broker: NodeId,
    /// How long until the partitions that it applies to may be fetched again.
    pub delay: Duration,
    /// What to ask for at once, so that the rate is even.
    pub portion: i32,
}

impl MirrorThrottle {
    pub(super) fn read(
        channel: &MirrorChannel,
        limits: &FetchLimits,
        fetchers: i32,
    ) -> Option<Self> {
        let image = channel.metadata.image();
        let rate: u64 =
            channel.settings.layers(&image).get(keys::MIRROR_REPLICATION_THROTTLED_RATE);
        (rate < i64::MAX.unsigned_abs()).then(|| Self {
            delay: limits.rate_limiter.lock().delay(rate, clock::instant()),
            portion: (i32::try_from(rate / 2).unwrap_or(i32::MAX) / fetchers).max(1),
            broker: channel.identity.id,
            image,
        })
    }

    /// Returns an equal part of a request. Otherwise the partition that gets the remainder would
    /// always be the same.
    pub fn portion_of_one(&self) -> i32 {
        (self.portion / 4).max(1)
    }

    pub fn applies_to(&self, name: &TopicPartition) -> bool {
        let topic = self.image.topic(&name.topic);
        let listed = topic.and_then(|it| {
            it.configs.get(topic_keys::MIRROR_REPLICATION_THROTTLED_REPLICAS.name())
        });
        // A forwarded write waits for its copy.
        !self.image.is_forwarded(&name.topic)
            && listed.is_none_or(|listed| lists_replica(listed, name, self.broker))
    }
}
