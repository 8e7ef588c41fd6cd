//! What a leader checks and changes in a client's batch before it reaches the log.

use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::ResponseError;

use super::header::set_max_timestamp;
use super::{
    Batch, BatchBuilder, BatchError, Compression, DECOMPRESSION_CEILING, Record, Records,
    TimestampType,
};
use crate::{ApiError, Offset, Timestamp};

/// Bounds the reply to a batch of millions of bad records.
const MAX_RECORD_ERRORS: usize = 1000;

/// A topic's demands on what clients write. The default has Kafka's default values.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ProduceRules {
    /// `max.message.bytes`
    pub max_batch_bytes: usize,
    /// Whether `cleanup.policy` includes `compact`.
    pub compacted: bool,
    /// `compression.type`; `None` keeps the producer's codec.
    pub compression: Option<Compression>,
    /// `compression.gzip.level` or `compression.zstd.level`, whichever applies.
    pub compression_level: Option<i32>,
    /// `message.timestamp.type`
    pub timestamp_type: TimestampType,
    /// `message.timestamp.before.max.ms`
    pub timestamp_before_max: Duration,
    /// `message.timestamp.after.max.ms`
    pub timestamp_after_max: Duration,
    /// It is false for Produce requests older than version 7.
    pub zstd_allowed: bool,
    pub decompression_ceiling: usize,
}

impl Default for ProduceRules {
    fn default() -> Self {
        Self {
            max_batch_bytes: 1_048_588,
            compacted: false,
            compression: None,
            compression_level: None,
            timestamp_type: TimestampType::CreateTime,
            timestamp_before_max: Duration::MAX,
            timestamp_after_max: Duration::from_secs(3600),
            zstd_allowed: true,
            decompression_ceiling: DECOMPRESSION_CEILING,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Validated {
    /// One batch, ready for the log. It is the client's own buffer unless it had to change.
    pub bytes: Bytes,
    pub log_append_time: Option<Timestamp>,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{error}")]
pub struct Rejected {
    pub error: ApiError,
    /// The records at fault, if the batch itself is sound.
    pub records: Vec<RecordError>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RecordError {
    /// The record's place in its batch, from 0.
    pub index: i32,
    pub message: String,
}

impl From<ApiError> for Rejected {
    fn from(error: ApiError) -> Self {
        Self { error, records: Vec::new() }
    }
}

/// Checks one partition's part of a Produce request, and applies the topic's codec and clock.
pub fn validate_produced(
    bytes: Bytes,
    rules: &ProduceRules,
    now: Timestamp,
) -> Result<Validated, Rejected> {
    let batch = check_batch(&bytes, rules)?;
    let records = batch.records(rules.decompression_ceiling).map_err(unreadable)?;
    let survey = check_records(&batch, &records, rules, now)?;

    let log_append_time = (rules.timestamp_type == TimestampType::LogAppendTime).then_some(now);
    let max_timestamp = log_append_time.unwrap_or(survey.max_timestamp);
    let compression = rules.compression.unwrap_or(batch.compression());
    let rebuild = compression != batch.compression()
        || !survey.offsets_in_order
        || batch.delete_horizon().is_some()
        // Only the batch's time was checked, and clearing the flag would expose the records' own.
        || batch.timestamp_type() == TimestampType::LogAppendTime;
    let mut changed = if rebuild {
        let mut builder = BatchBuilder::replacing(&batch)
            .compression(compression)
            .compression_level(rules.compression_level);
        for (offset, record) in (0..).map(Offset).zip(records.iter().flatten()) {
            builder.push_record(&Record { offset, ..record });
        }
        builder.finish()
    } else if (batch.timestamp_type(), batch.max_timestamp())
        == (rules.timestamp_type, max_timestamp)
    {
        return Ok(Validated { bytes: bytes.clone(), log_append_time });
    } else {
        bytes.to_vec()
    };
    check_size(changed.len(), rules)?;
    set_max_timestamp(&mut changed, rules.timestamp_type, max_timestamp);
    Ok(Validated { bytes: changed.into(), log_append_time })
}

fn check_batch<'a>(bytes: &'a [u8], rules: &ProduceRules) -> Result<Batch<'a>, ApiError> {
    let corrupt =
        |error: BatchError| ApiError::new(ResponseError::CorruptMessage, error.to_string());
    let batch = Batch::parse(bytes).map_err(|error| match error {
        BatchError::Truncated => invalid("the request holds no whole record batch"),
        BatchError::OldFormat { magic, .. } => {
            invalid(format!("message format {magic} is not accepted; upgrade the producer"))
        }
        other => corrupt(other),
    })?;
    if batch.compression() == Compression::Zstd && !rules.zstd_allowed {
        let message = "zstd needs Produce version 7 or later; upgrade the producer";
        return Err(ApiError::new(ResponseError::UnsupportedCompressionType, message));
    }
    if batch.size() != bytes.len() {
        return Err(invalid("a request holds exactly one record batch for each partition"));
    }
    if batch.base_offset() != Offset(0) {
        return Err(invalid(format!("the batch's base offset is {}, not 0", batch.base_offset())));
    }
    check_size(batch.size(), rules)?;
    batch.verify_crc().map_err(corrupt)?;

    let (count, last_delta) = (batch.record_count(), batch.last_offset_delta());
    let has_producer = batch.producer_id().known().is_some();
    let problem = if count <= 0 || count - 1 != last_delta {
        format!("the batch declares {count} records, but offsets 0 to {last_delta}")
    } else if batch.is_control() {
        "clients may not write control records".to_owned()
    } else if has_producer && (batch.base_sequence() < 0 || batch.producer_epoch().0 < 0) {
        format!("producer {} sent a negative sequence number or epoch", batch.producer_id())
    } else if batch.is_transactional() && !has_producer {
        "a transactional batch needs a producer id".to_owned()
    } else {
        return Ok(batch);
    };
    Err(invalid(problem))
}

fn check_size(size: usize, rules: &ProduceRules) -> Result<(), ApiError> {
    let limit = rules.max_batch_bytes;
    if size <= limit {
        return Ok(());
    }
    let message = format!(
        "the batch takes {size} bytes and the topic allows {limit}; \
         send smaller batches or raise max.message.bytes"
    );
    Err(ApiError::new(ResponseError::MessageTooLarge, message))
}

struct Survey {
    max_timestamp: Timestamp,
    /// Some clients number their records wrongly. Kafka renumbers them instead of refusing.
    offsets_in_order: bool,
}

fn check_records(
    batch: &Batch<'_>,
    records: &Records<'_>,
    rules: &ProduceRules,
    now: Timestamp,
) -> Result<Survey, Rejected> {
    let mut survey = Survey { max_timestamp: Timestamp::NONE, offsets_in_order: true };
    let (mut kind, mut errors) = (ResponseError::InvalidRecord, Vec::new());
    for (index, record) in (0..=i32::MAX).zip(records) {
        let record = record.map_err(unreadable)?;
        survey.max_timestamp = survey.max_timestamp.max(record.timestamp);
        survey.offsets_in_order &= record.offset.0 == i64::from(index);
        if let Err(error) = check_record(batch, &record, rules, now) {
            if error.kind == ResponseError::InvalidTimestamp {
                kind = error.kind;
            }
            errors.push(RecordError { index, message: error.message });
            if errors.len() == MAX_RECORD_ERRORS {
                break;
            }
        }
    }
    let Some(first) = errors.first() else { return Ok(survey) };
    let message =
        format!("the batch was refused because of record {}: {}", first.index, first.message);
    Err(Rejected { error: ApiError::new(kind, message), records: errors })
}

fn check_record(
    batch: &Batch<'_>,
    record: &Record<'_>,
    rules: &ProduceRules,
    now: Timestamp,
) -> Result<(), ApiError> {
    if rules.compacted && record.key.is_none() {
        return Err(invalid("a compacted topic takes only records that have a key"));
    }
    let timestamp = record.timestamp;
    let limited = rules.timestamp_type == TimestampType::CreateTime && timestamp != Timestamp::NONE;
    let too_far = |side: &str| {
        format!(
            "timestamp {} is further {side} the broker's time, {}, \
             than message.timestamp.{side}.max.ms allows",
            timestamp.0, now.0
        )
    };
    let message = if limited && now.since(timestamp) > rules.timestamp_before_max {
        too_far("before")
    } else if limited && timestamp.since(now) > rules.timestamp_after_max {
        too_far("after")
    } else if !limited && batch.timestamp_type() == TimestampType::LogAppendTime {
        "only the broker may set the timestamp type to LogAppendTime".to_owned()
    } else {
        return Ok(());
    };
    Err(ApiError::new(ResponseError::InvalidTimestamp, message))
}

fn invalid(message: impl Into<String>) -> ApiError {
    ApiError::new(ResponseError::InvalidRecord, message)
}

/// The checksum was right, so the client built the batch this way and a retry would not help.
fn unreadable(error: BatchError) -> ApiError {
    match error {
        BatchError::TooLarge { .. } => {
            ApiError::new(ResponseError::MessageTooLarge, format!("{error}; send smaller batches"))
        }
        _ => invalid(error.to_string()),
    }
}
