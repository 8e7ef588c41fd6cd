//! Chooses the stretches that librdkafka reads as a second witness.

use twox_hash::XxHash3_64;

use super::task::Task;

/// The pause has a sample too, so a short one must be over in moments.
const LEAST_STRETCHES: usize = 4;
const OFFSETS_PER_FURTHER_STRETCH: i64 = 2_000_000;
const STRETCH_OFFSETS: i64 = 500;

/// Gives some tasks a stretch of the offsets that no earlier sample was drawn from. The same
/// `seed` and the same offsets give the same sample.
pub fn choose(tasks: &mut [Task], seed: &str) {
    let mut candidates = Vec::new();
    let mut total = 0_i64;
    for task in tasks {
        let from = task.common_start().max(task.progress.sampled_next);
        let offsets = task.end() - from;
        if offsets > 0 {
            let lot = format!("{seed} {} {from} {offsets}", task.partition);
            total = total.saturating_add(offsets);
            candidates.push((XxHash3_64::oneshot(lot.as_bytes()), from, offsets, task));
        }
    }
    candidates.sort_by_key(|(lot, ..)| *lot);
    let stretches = LEAST_STRETCHES + (total / OFFSETS_PER_FURTHER_STRETCH) as usize;
    for (rank, (lot, from, offsets, task)) in candidates.into_iter().enumerate() {
        if rank >= stretches {
            task.progress.sampled_next = task.end();
            continue;
        }
        let length = offsets.min(STRETCH_OFFSETS);
        let start = from + (lot % (offsets - length + 1).unsigned_abs()) as i64;
        task.sample = Some(start..start + length);
    }
}
