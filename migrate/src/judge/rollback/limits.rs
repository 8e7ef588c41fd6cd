//! What a topic of the source takes from a producer, and batches that keep to it.

use std::time::SystemTime;

use ferry_client::Configs;
use ferry_mirror::behaviour;
use ferry_wire::batch::{BatchBuilder, BatchHeader, Compression, Headers, Record};
use ferry_wire::{Offset, Timestamp};

use crate::code::Code;
use crate::judge::facts::effective;
use crate::judge::fence::LIMIT_CONFIG;
use crate::words::{self, number};

/// Larger batches are no faster, and take more memory.
const MAX_BATCH_BYTES: usize = 1 << 20;
const SEGMENT_SIZE: &str = "segment.bytes";

/// The strictest of what the topic's leaders say.
#[derive(Debug, Clone)]
pub struct TopicLimits {
    limit: usize,
    /// The config that sets it.
    limit_key: &'static str,
    /// The first is the usual one. The others are tried for a record that does not fit.
    codecs: Vec<Compression>,
    /// From before Kafka 0.11, so without headers and idempotence.
    pub old_format: Option<String>,
    pub keeps_times: bool,
    pub is_compacted: bool,
    /// How far a record's time may lie before and after the broker's, in milliseconds.
    before: i64,
    after: i64,
    pub min_in_sync: usize,
}

impl TopicLimits {
    pub fn of<'a>(leaders: impl Iterator<Item = &'a Configs>) -> Self {
        let leaders = leaders.map(|configs| {
            let mut all = effective(configs);
            // An old broker applies a smaller segment size than Kafka 4 knows.
            all.extend(behaviour(&all).into_iter().filter(|(key, _)| key != SEGMENT_SIZE));
            all
        });
        let leaders: Vec<_> = leaders.collect();
        let all = |key: &'static str| leaders.iter().filter_map(move |it| it.get(key));
        let numbers = |key| all(key).filter_map(|it| it.parse::<i64>().ok());
        let least = |key| numbers(key).min().unwrap_or(i64::MAX);
        let is_older = |than: &[&str], version: &str| than.iter().any(|it| version.starts_with(it));
        let old_format =
            all("message.format.version").find(|it| is_older(&["0.8", "0.9", "0.10"], it));
        let codecs = match all("compression.type").map(String::as_str).find(|it| *it != "producer")
        {
            // The broker measures a batch again after it has put it into the topic's codec.
            Some(name) => {
                vec![
                    Compression::ALL
                        .into_iter()
                        .find(|it| it.name() == name)
                        .unwrap_or(Compression::None),
                ]
            }
            None if old_format.is_some() => vec![Compression::None, Compression::Gzip],
            None => vec![Compression::Lz4, Compression::None, Compression::Gzip, Compression::Zstd],
        };
        let limit_key = std::cmp::min_by_key(LIMIT_CONFIG, SEGMENT_SIZE, |key| least(key));
        Self {
            limit: usize::try_from(least(limit_key)).unwrap_or(0),
            limit_key,
            codecs,
            keeps_times: all("message.timestamp.type").all(|it| it == "CreateTime")
                && !old_format.is_some_and(|it| is_older(&["0.8", "0.9"], it)),
            old_format: old_format.cloned(),
            is_compacted: all("cleanup.policy").any(|it| it.contains("compact")),
            before: least("message.timestamp.before.max.ms"),
            after: least("message.timestamp.after.max.ms"),
            min_in_sync: numbers("min.insync.replicas").max().unwrap_or(1).max(1) as usize,
        }
    }

    /// Why no replay can write to a partition of the topic that has this many replicas.
    pub fn against_replay(&self, replicas: usize) -> Option<String> {
        if let Some(format) = &self.old_format {
            return Some(format!("the source's topic has the message format {format}"));
        }
        // Old brokers refuse `acks=all` for ever then, and markers need it.
        (replicas < self.min_in_sync)
            .then(|| "the source's topic has fewer replicas than its min.insync.replicas".into())
    }

    /// It is false if the header alone shows that no record of the batch meets an objection.
    pub fn may_object(&self, batch: &BatchHeader<'_>, now: SystemTime) -> bool {
        let lead = batch.max_timestamp().since(now.into()).as_millis();
        let is_packed_anew = self.codecs.len() == 1 && self.codecs[0] != batch.compression();
        self.is_compacted
            || self.old_format.is_some()
            || self.before != i64::MAX
            || lead > self.after.unsigned_abs().into()
            || batch.size() > self.limit
            || is_packed_anew
    }

    /// The record as the topic can hold it.
    pub fn adapt<'a>(&self, record: Record<'a>) -> Record<'a> {
        let headers = if self.old_format.is_some() { Headers::default() } else { record.headers };
        Record { headers, ..record }
    }

    /// Why the record cannot go back as it is, if it is sent between now and `by`.
    pub fn objection(
        &self,
        record: &Record<'_>,
        now: SystemTime,
        by: SystemTime,
    ) -> Option<(Code, String)> {
        if self.is_compacted && record.key.is_none() {
            let what = "has no key, and the source's topic is compacted";
            return Some((Code::KeyMissing, what.to_owned()));
        }
        if self.keeps_times && record.timestamp != Timestamp::NONE {
            let age = Timestamp::from(by).since(record.timestamp);
            let lead = record.timestamp.since(now.into());
            for (span, limit, how) in [(age, self.before, "old"), (lead, self.after, "ahead")] {
                if span.as_millis() > limit.unsigned_abs().into() {
                    let span = words::duration(span);
                    let limit = number(limit);
                    let what = format!("is {span} {how}, and the source's limit is {limit} ms");
                    return Some((Code::TimestampRefused, what));
                }
            }
        }
        let adapted = self.adapt(*record);
        let bytes = |part: Option<&[u8]>| part.map_or(0, <[u8]>::len) + 10;
        let headers = adapted.headers.map(|(name, value)| bytes(Some(name)) + bytes(value));
        let rough = bytes(record.key) + bytes(record.value) + headers.sum::<usize>();
        // No codec doubles a size, so most records need no trial.
        if 2 * rough + 200 > self.limit
            && self.pack(&[adapted], BatchBuilder::new(Timestamp::NONE)).is_none()
        {
            let size = BatchBuilder::new(Timestamp::NONE)
                .push_record(&Record { offset: Offset(0), ..adapted })
                .size();
            let size = number(size);
            let limit = number(self.limit);
            let what =
                format!("takes {size} bytes, and the source's {} is {limit}", self.limit_key);
            return Some((Code::RecordTooLarge, what));
        }
        let format = self.old_format.as_ref().filter(|_| adapted != *record)?;
        Some((Code::HeadersLost, format!("has headers, which the source's format {format} lacks")))
    }

    /// A batch of as many of the first records as fit, and their count.
    pub fn pack(&self, records: &[Record<'_>], empty: BatchBuilder) -> Option<(Vec<u8>, usize)> {
        let mut room = self.limit.min(MAX_BATCH_BYTES);
        loop {
            let fill = |count: usize| {
                let mut batch = empty.clone();
                let mut fitting = 0;
                for (offset, record) in (0..).map(Offset).zip(&records[..count]) {
                    batch.push_record(&Record { offset, ..*record });
                    if batch.size() > room && fitting > 0 {
                        break;
                    }
                    fitting += 1;
                }
                (batch, fitting)
            };
            let count = fill(records.len()).1;
            let batch = fill(count).0;
            let codecs = if count == 1 { &self.codecs[..] } else { &self.codecs[..1] };
            let mut packed = codecs.iter().map(|codec| batch.clone().compression(*codec).finish());
            match packed.find(|bytes| bytes.len() <= self.limit) {
                Some(bytes) => return Some((bytes, count)),
                None if count <= 1 => return None,
                None => room = batch.size() / 2,
            }
        }
    }
}
