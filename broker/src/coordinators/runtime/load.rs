//! Replaying a partition into a new shard.

use anyhow::{Context, ensure};
use bytes::Bytes;
use ferry_coordinator::{Record, Shard};
use ferry_log::Isolation;
use ferry_wire::Now;
use ferry_wire::batch::{Batch, Control, DECOMPRESSION_CEILING, batches};

use super::driver::{Driver, Seat};

const READ_BYTES: usize = 1 << 20;

/// Reads to the log's end, not just its high watermark: all that a leader has will commit. Blocks.
pub(super) fn load<S: Shard>(seat: Seat, mut shard: S) -> anyhow::Result<Driver<S>> {
    let reader = seat.partition.reader();
    let offsets = reader.offsets();
    let mut next = offsets.start;
    while next < offsets.end {
        seat.check()?;
        let read = reader.read(next, READ_BYTES, Isolation::LogEnd, true)?;
        // Without a slice, compaction has left nothing from here on.
        let Some(slice) = read.slice else { break };
        for batch in batches(&slice.read()?) {
            let batch = batch?;
            replay(&mut shard, &batch)
                .with_context(|| format!("bad batch at offset {}", batch.base_offset()))?;
        }
        ensure!(read.next_offset > next, "the log does not go on after offset {next}");
        next = read.next_offset;
    }
    let decision = shard.loaded(Now::read());
    let mut driver = Driver::new(seat, shard, offsets.end);
    driver.carry_out(decision)??;
    Ok(driver)
}

fn replay(shard: &mut impl Shard, batch: &Batch<'_>) -> anyhow::Result<()> {
    batch.verify_crc()?;
    if batch.is_control() {
        if let Some(control @ (Control::Commit | Control::Abort)) = batch.control() {
            shard.replay_marker(batch.producer_id(), control == Control::Commit);
        }
        return Ok(());
    }
    let transaction = batch.is_transactional().then(|| batch.producer_id());
    for record in &batch.records(DECOMPRESSION_CEILING)? {
        let record = record?;
        // Copies, so that what the shard keeps does not pin the whole read.
        let key = Bytes::copy_from_slice(record.key.context("a record has no key")?);
        shard.replay(
            &Record { key, value: record.value.map(Bytes::copy_from_slice) },
            transaction,
        )?;
    }
    Ok(())
}
