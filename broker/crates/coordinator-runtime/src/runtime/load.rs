//! Replaying a partition into a new shard.

use anyhow::{Context, ensure};
use bytes::Bytes;
use ferry_coordinator::{Record, Shard};
use ferry_env::clock;
use ferry_log::Isolation;
use ferry_wire::Offset;
use ferry_wire::batch::{Batch, Control, DECOMPRESSION_CEILING, batches};

use super::backlog::{Backlog, ShardChange};
use super::driver::{ShardDriver, ShardLeadership};

const READ_BYTES: usize = 1 << 20;

/// Reads to the log's end, not just its high watermark: all that a leader has will commit. It
/// blocks the thread.
pub(super) fn load<S: Shard>(
    leadership: ShardLeadership,
    mut shard: S,
    committed: S,
) -> anyhow::Result<ShardDriver<S>> {
    let reader = leadership.partition.reader();
    let offsets = reader.offsets();
    let mut backlog = Backlog::new(committed);
    let mut inherited_end = Offset::NONE;
    let mut next = offsets.start;
    while next < offsets.end {
        leadership.check()?;
        let read = reader.read(next, READ_BYTES, Isolation::LogEnd, true)?;
        // Without a slice, compaction has left nothing from here on.
        let Some(slice) = read.slice else { break };
        for batch in batches(&slice.read()?) {
            let batch = batch?;
            let place = || format!("bad batch at offset {}", batch.base_offset());
            let Some(change) = change_in(&batch).with_context(place)? else { continue };
            change.replay_into(&mut shard).with_context(place)?;
            backlog.push(change, batch.next_offset());
            backlog.commit(offsets.high_watermark, &shard).with_context(place)?;
            if batch.next_offset() > offsets.high_watermark
                && !leadership
                    .partition
                    .with_followers(|it, _| it.has_led_since(batch.leader_epoch()))?
            {
                inherited_end = batch.next_offset();
            }
        }
        ensure!(read.next_offset > next, "the log does not go on after offset {next}");
        next = read.next_offset;
    }
    let decision = shard.loaded(clock::now());
    let mut driver = ShardDriver::new(leadership, shard, backlog, offsets.end, inherited_end);
    driver.carry_out(decision)??;
    Ok(driver)
}

/// Returns `None` for a control batch that ends no transaction.
pub fn change_in(batch: &Batch<'_>) -> anyhow::Result<Option<ShardChange>> {
    batch.verify_crc()?;
    let producer = batch.producer_id();
    if batch.is_control() {
        let marker = batch.control().filter(|it| matches!(it, Control::Commit | Control::Abort));
        return Ok(marker.map(|it| ShardChange::Marker { producer, commit: it == Control::Commit }));
    }
    let mut records = Vec::new();
    for record in &batch.records(DECOMPRESSION_CEILING)? {
        let record = record?;
        // The bytes are copied, so that what the shard keeps does not pin the whole read.
        let key = Bytes::copy_from_slice(record.key.context("a record has no key")?);
        records.push(Record { key, value: record.value.map(Bytes::copy_from_slice) });
    }
    Ok(Some(ShardChange::Records(records, batch.is_transactional().then_some(producer))))
}
