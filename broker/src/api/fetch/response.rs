//! Writes a Fetch response around its record data, which `kafka-protocol` would have to copy.

use bytes::Bytes;
use ferry_wire::fields::Writer;
use ferry_wire::mirror::GAP_END_TAG;
use ferry_wire::synchronous::SYNC_TERM_TAG;
use ferry_wire::{NodeId, Offset, WireError};

use super::read::FetchedPartition;
use super::session::TopicKey;
use crate::request::{Outgoing, Part};

const FIRST_FLEXIBLE: i16 = 12;

#[derive(Default)]
pub(super) struct Response {
    pub throttle_time_ms: i32,
    pub error_code: i16,
    pub session_id: i32,
    pub partitions: Vec<(TopicKey, i32, FetchedPartition)>,
}

impl Response {
    pub fn encode(self, version: i16, correlation_id: i32) -> Result<Outgoing, WireError> {
        // The first part becomes the length, once that is known.
        let mut parts = vec![Part::Bytes(Bytes::new())];
        let mut out = Writer::new(version >= FIRST_FLEXIBLE);
        out.put(&correlation_id).no_tags().put(&self.throttle_time_ms);
        if version >= 7 {
            out.put(&self.error_code).put(&self.session_id);
        }
        let runs: Vec<_> = self
            .partitions
            .chunk_by(|a, b| a.0 == b.0)
            .map(|run| (run[0].0.clone(), run.len()))
            .collect();
        let mut partitions = self.partitions.into_iter();
        out.length(Some(runs.len()));
        for (topic, count) in runs {
            match &topic {
                TopicKey::Name(name) => out.string(name),
                TopicKey::Id(id) => out.put(id),
            };
            out.length(Some(count));
            for (_, index, found) in partitions.by_ref().take(count) {
                write_partition(&mut out, &mut parts, version, index, found);
            }
            out.no_tags();
        }
        parts.push(Part::Bytes(out.no_tags().take()));

        let length = i32::try_from(parts.iter().map(Part::len).sum::<usize>())
            .map_err(|_| WireError::Unencodable("a fetch response is over 2 GiB".into()))?;
        parts[0] = Part::Bytes(out.put(&length).take());
        // The length and what follows it go in one write, and so in one packet.
        if let [Part::Bytes(length), Part::Bytes(head), ..] = &mut parts[..]
            && head.len() < 1 << 16
        {
            *head = [std::mem::take(length), head.clone()].concat().into();
        }
        Ok(parts.into())
    }
}

fn write_partition(
    out: &mut Writer,
    parts: &mut Vec<Part>,
    version: i16,
    index: i32,
    found: FetchedPartition,
) {
    let [high_watermark, last_stable, start] = found.offsets.map_or([Offset::NONE; 3], |offsets| {
        [offsets.high_watermark, offsets.last_stable, offsets.start]
    });
    out.put(&index)
        .put(&found.error.map_or(0, |error| error.code()))
        .put(&high_watermark)
        .put(&last_stable);
    if version >= 5 {
        out.put(&start);
    }
    match &found.aborted {
        None => out.length(None),
        Some(aborted) => out.array(aborted, |out, one| {
            out.put(&one.producer_id).put(&one.first_offset).no_tags();
        }),
    };
    if version >= 11 {
        out.put(&found.read_replica.unwrap_or(NodeId::NONE));
    }
    out.length(Some(found.size()));
    for part in found.records {
        match part {
            Part::Bytes(bytes) => drop(out.raw(&bytes)),
            file => parts.extend([Part::Bytes(out.take()), file]),
        }
    }
    let diverging = found
        .diverging
        .map(|end| Writer::new(true).put(&end.epoch).put(&end.end_offset).no_tags().take());
    let gap_end = found.gap_end.map(|end| Writer::new(true).put(&end).take());
    let sync_term = found.sync_term.map(|term| Writer::new(true).put(&term).take());
    out.tags(&[(0, diverging), (GAP_END_TAG, gap_end), (SYNC_TERM_TAG, sync_term)]);
}
