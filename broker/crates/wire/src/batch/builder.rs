//! Writing batches.

use bytes::BufMut;

use super::header::{self, CONTROL, DELETE_HORIZON, LOG_APPEND_TIME, TRANSACTIONAL};
use super::{BatchHeader, Compression, HEADER_SIZE, Headers, Record, TimestampType};
use crate::{LeaderEpoch, Offset, ProducerEpoch, ProducerId, Timestamp};

/// Builds one batch. Choose its options first, then add its records.
#[derive(Debug, Clone)]
pub struct BatchBuilder {
    base_offset: Offset,
    last_offset: Option<Offset>,
    leader_epoch: LeaderEpoch,
    flags: u16,
    compression: Compression,
    compression_level: Option<i32>,
    /// This is the time of the records that bring none, and of the whole batch under
    /// `LogAppendTime`.
    timestamp: Timestamp,
    base_timestamp: Option<Timestamp>,
    max_timestamp: Option<Timestamp>,
    producer: (ProducerId, ProducerEpoch, i32),
    count: i32,
    records: Vec<u8>,
}

impl BatchBuilder {
    /// An uncompressed batch at offset 0, with no producer and no leader epoch.
    pub fn new(timestamp: Timestamp) -> Self {
        Self {
            base_offset: Offset(0),
            last_offset: None,
            leader_epoch: LeaderEpoch::NONE,
            flags: 0,
            compression: Compression::None,
            compression_level: None,
            timestamp,
            base_timestamp: None,
            max_timestamp: None,
            producer: (ProducerId::NONE, ProducerEpoch::NONE, -1),
            count: 0,
            records: Vec::new(),
        }
    }

    /// A batch to stand in for `original` with fewer records: same offsets, producer and codec.
    pub fn replacing(original: &BatchHeader<'_>) -> Self {
        Self {
            base_offset: original.base_offset(),
            last_offset: Some(original.last_offset()),
            leader_epoch: original.leader_epoch(),
            flags: original.flags() & (LOG_APPEND_TIME | TRANSACTIONAL | CONTROL),
            compression: original.compression(),
            producer: (original.producer_id(), original.producer_epoch(), original.base_sequence()),
            ..Self::new(original.max_timestamp())
        }
    }

    pub fn base_offset(self, base_offset: Offset) -> Self {
        Self { base_offset, ..self }
    }

    pub fn leader_epoch(self, leader_epoch: LeaderEpoch) -> Self {
        Self { leader_epoch, ..self }
    }

    pub fn producer(self, id: ProducerId, epoch: ProducerEpoch, base_sequence: i32) -> Self {
        Self { producer: (id, epoch, base_sequence), ..self }
    }

    pub fn transactional(self) -> Self {
        Self { flags: self.flags | TRANSACTIONAL, ..self }
    }

    pub fn control(self) -> Self {
        Self { flags: self.flags | CONTROL, ..self }
    }

    pub fn compression(self, compression: Compression) -> Self {
        Self { compression, ..self }
    }

    pub(super) fn compression_level(self, compression_level: Option<i32>) -> Self {
        Self { compression_level, ..self }
    }

    pub fn timestamp_type(self, kind: TimestampType) -> Self {
        let flag = if kind == TimestampType::LogAppendTime { LOG_APPEND_TIME } else { 0 };
        Self { flags: self.flags & !LOG_APPEND_TIME | flag, ..self }
    }

    /// See [`BatchHeader::delete_horizon`].
    pub fn delete_horizon(self, horizon: Timestamp) -> Self {
        Self { flags: self.flags | DELETE_HORIZON, base_timestamp: Some(horizon), ..self }
    }

    /// Adds a record at the next offset.
    pub fn push(&mut self, key: Option<&[u8]>, value: Option<&[u8]>) -> &mut Self {
        let offset = self.last_offset.map_or(self.base_offset, |last| last + 1);
        let (timestamp, headers) = (self.timestamp, Headers::default());
        self.push_record(&Record { offset, timestamp, key, value, headers })
    }

    /// Offsets must rise, and lie within 2³¹ of the base offset.
    pub fn push_record(&mut self, record: &Record<'_>) -> &mut Self {
        let base_timestamp = *self.base_timestamp.get_or_insert(record.timestamp);
        record.write(self.base_offset, base_timestamp, &mut self.records);
        self.last_offset = self.last_offset.max(Some(record.offset));
        self.max_timestamp = self.max_timestamp.max(Some(record.timestamp));
        self.count += 1;
        self
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// The batch's size so far, before compression.
    pub fn size(&self) -> usize {
        HEADER_SIZE + self.records.len()
    }

    pub fn finish(&self) -> Vec<u8> {
        let compression = if self.is_empty() { Compression::None } else { self.compression };
        let max_timestamp = self.max_timestamp.filter(|_| self.flags & LOG_APPEND_TIME == 0);
        let (producer, producer_epoch, base_sequence) = self.producer;
        let mut out = Vec::with_capacity(self.size());
        out.put_i64(self.base_offset.0);
        out.put_i32(0); // The length, once known.
        out.put_i32(self.leader_epoch.0);
        out.put_i8(2);
        out.put_u32(0); // The checksum, likewise.
        out.put_u16(self.flags | compression as u16);
        out.put_i32(self.last_offset.map_or(0, |last| (last - self.base_offset) as i32));
        out.put_i64(self.base_timestamp.unwrap_or(Timestamp::NONE).0);
        out.put_i64(max_timestamp.unwrap_or(self.timestamp).0);
        out.put_i64(producer.0);
        out.put_i16(producer_epoch.0);
        out.put_i32(base_sequence);
        out.put_i32(self.count);
        compression.compress(&self.records, self.compression_level, &mut out);
        header::seal(&mut out);
        out
    }
}
