//! One partition on this broker: the single owner of its log, and those who wait on it.

use std::cmp::Ordering;
use std::sync::Arc;

use ferry_log::{EpochEnd, Log, LogConfig, LogError, LogReader};
use ferry_metadata::Topic;
use ferry_wire::batch::ProduceRules;
use ferry_wire::{ApiError, LeaderEpoch, Offset, TopicId, TopicPartition};
use kafka_protocol::ResponseError;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

/// What the metadata says of a partition that this broker leads.
#[derive(Debug)]
pub(crate) struct Leadership {
    pub epoch: LeaderEpoch,
    pub topic: Arc<Topic>,
    pub rules: Arc<ProduceRules>,
}

impl Leadership {
    /// Refuses a request that was meant for another epoch. `None` is for any.
    pub fn check_epoch(&self, expected: Option<LeaderEpoch>) -> Result<(), ApiError> {
        let kind = match expected.map_or(Ordering::Equal, |expected| expected.cmp(&self.epoch)) {
            Ordering::Equal => return Ok(()),
            Ordering::Less => ResponseError::FencedLeaderEpoch,
            Ordering::Greater => ResponseError::UnknownLeaderEpoch,
        };
        Err(ApiError::new(kind, format!("The partition's leader epoch is {}.", self.epoch)))
    }

    /// Refuses a client's write to a partition that a mirror holds.
    pub fn check_writable(&self, partition: i32) -> Result<(), ApiError> {
        self.topic
            .mirror
            .as_ref()
            .map_or(Ok(()), |mirror| mirror.check_writable(&self.topic.name, partition))
    }
}

#[derive(Debug)]
pub(crate) struct Partition {
    name: TopicPartition,
    topic_id: TopicId,
    /// Its place among `log.dirs`.
    folder: usize,
    /// Held across disk writes.
    log: Mutex<Log>,
    /// Changes only while `log` is held, so that fencing cannot race a write.
    leadership: Mutex<Option<Arc<Leadership>>>,
    reader: LogReader,
    changed: Notify,
}

impl Partition {
    pub(super) fn new(name: TopicPartition, topic_id: TopicId, folder: usize, log: Log) -> Self {
        let reader = log.reader();
        Self {
            name,
            topic_id,
            folder,
            log: Mutex::new(log),
            leadership: Mutex::new(None),
            reader,
            changed: Notify::new(),
        }
    }

    pub fn name(&self) -> &TopicPartition {
        &self.name
    }

    pub fn topic_id(&self) -> TopicId {
        self.topic_id
    }

    pub fn folder(&self) -> usize {
        self.folder
    }

    pub fn reader(&self) -> &LogReader {
        &self.reader
    }

    pub fn leadership(&self) -> Result<Arc<Leadership>, ApiError> {
        self.leadership.lock().clone().ok_or_else(|| not_leader(&self.name))
    }

    /// Runs a leader's work on the log. Blocks. The leadership cannot change meanwhile.
    pub fn lead<T>(
        &self,
        work: impl FnOnce(&mut Log, &Leadership) -> Result<T, ApiError>,
    ) -> Result<T, ApiError> {
        self.with_log(|log| work(log, &*self.leadership()?))
    }

    /// Runs work that any replica does, as the log's owner. Blocks. Wakes readers afterwards.
    pub fn with_log<T>(&self, work: impl FnOnce(&mut Log) -> T) -> T {
        let mut log = self.log.lock();
        let before = log.offsets();
        let result = work(&mut log);
        // The leader is the whole ISR, so what it has written is committed.
        let offsets = log.offsets();
        if offsets.high_watermark != offsets.end && self.leadership.lock().is_some() {
            log.set_high_watermark(offsets.end);
        }
        if log.offsets() != before {
            self.changed.notify_waiters();
        }
        result
    }

    /// Completes when the offsets or the leadership change. It counts from its creation, so make it
    /// before testing the condition.
    pub fn changed(&self) -> Notified<'_> {
        self.changed.notified()
    }

    /// Returns once all before `end` is committed. Fails if this broker stops leading first.
    pub async fn wait_for_high_watermark(&self, end: Offset) -> Result<(), ApiError> {
        loop {
            let changed = self.changed();
            self.leadership()?;
            if self.reader.offsets().high_watermark >= end {
                return Ok(());
            }
            changed.await;
        }
    }

    /// A mirrored partition's epoch runs ahead of its batches'. Asking about one in between must not
    /// give "unknown", which would reset a migrated consumer.
    pub fn end_of_epoch(&self, asked: LeaderEpoch, leadership: &Leadership) -> Option<EpochEnd> {
        asked.known().filter(|asked| *asked <= leadership.epoch)?;
        self.reader.end_of_epoch(asked).or_else(|| {
            let epoch = self.reader.latest_epoch().map_or(asked, |latest| latest.min(asked));
            Some(EpochEnd { epoch, end_offset: self.reader.offsets().end })
        })
    }

    pub(super) fn update(&self, leadership: Option<Leadership>, config: &LogConfig) {
        self.with_log(|log| {
            log.set_config(config.clone());
            // On a mirrored partition only the source's batches add epochs.
            if let Some(new) =
                leadership.as_ref().filter(|new| !new.topic.is_mirrored(self.name.partition))
            {
                log.begin_epoch(new.epoch);
            }
            *self.leadership.lock() = leadership.map(Arc::new);
        });
        self.changed.notify_waiters();
    }

    /// Stops leading, and closes or deletes the log.
    pub(super) fn retire(&self, end: fn(&mut Log) -> Result<(), LogError>) -> Result<(), LogError> {
        let mut log = self.log.lock();
        *self.leadership.lock() = None;
        self.changed.notify_waiters();
        end(&mut log)
    }
}

pub(super) fn not_leader(name: &TopicPartition) -> ApiError {
    ApiError::new(ResponseError::NotLeaderOrFollower, format!("This broker does not lead {name}."))
}
