//! Compares each key's latest value on a compacted partition.
//!
//! Two logs that compact at their own pace hold different records, but a consumer that reads
//! either to its end must be left with the same table. Only keys with a record on one side alone
//! are remembered, and if even those are too many, the keys are taken a share at a time.

use std::collections::HashMap;

use ferry_wire::Offset;
use rdkafka::Message;
use twox_hash::XxHash3_128;

use super::reader::{Cursor, Halt, RecordReader, advance_past, open};
use super::task::{SIDES, Task};
use crate::playbook::Side;

/// They take about 25 MB for each decoder, at the worst.
const MAX_SUSPECTS: usize = 220_000;

/// A key's hash. The key itself may be large, or a secret.
type KeyHash = u128;

/// What one side holds of a key.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
struct Held {
    /// Its latest record within the compared range, and whether that has a value.
    latest: Option<(Offset, bool)>,
    /// It has a record past the range, for which compaction may have dropped the others.
    is_superseded: bool,
}

/// `readers` give committed records only, since compaction drops aborted ones.
pub fn compare(
    readers: &[RecordReader; 2],
    task: &Task,
    from: Offset,
    to: Offset,
) -> Result<(), Halt> {
    // Each is the keys whose hash leaves this remainder, for this divisor.
    let mut shares = vec![(0, 1)];
    while let Some((remainder, divisor)) = shares.pop() {
        let is_in_share = |key: KeyHash| key % divisor == remainder;
        match suspects(readers, task, from, to, is_in_share)? {
            Some(suspects) if suspects.is_empty() => {}
            Some(suspects) => examine(readers, task, from, to, suspects)?,
            None => shares.extend([(remainder, divisor * 2), (remainder + divisor, divisor * 2)]),
        }
    }
    Ok(())
}

/// The keys whose last record is on one side only. It is `None` if there are too many to keep.
fn suspects(
    readers: &[RecordReader; 2],
    task: &Task,
    from: Offset,
    to: Offset,
    is_in_share: impl Fn(KeyHash) -> bool,
) -> Result<Option<HashMap<KeyHash, [Held; 2]>>, Halt> {
    let mut suspects = HashMap::new();
    let mut cursors = open(readers, &task.partition, from, to)?;
    loop {
        let offset = cursors[0].offset().min(cursors[1].offset());
        let Some(first) = cursors.iter().find(|it| offset < to && it.offset() == offset) else {
            return Ok(Some(suspects));
        };
        match key_of(first).filter(|key| is_in_share(*key)) {
            Some(key) if cursors[0].offset() == cursors[1].offset() => _ = suspects.remove(&key),
            Some(key) => _ = suspects.insert(key, Default::default()),
            None => {}
        }
        if suspects.len() > MAX_SUSPECTS {
            return Ok(None);
        }
        advance_past(&mut cursors, offset)?;
    }
}

/// Reads each side again, and on to its own end, for what it holds of the suspects.
fn examine(
    readers: &[RecordReader; 2],
    task: &Task,
    from: Offset,
    to: Offset,
    mut suspects: HashMap<KeyHash, [Held; 2]>,
) -> Result<(), Halt> {
    for (side, reader) in readers.iter().enumerate() {
        let mut scan = |from, to, note: fn(&mut Held, &Cursor<'_>)| {
            let mut cursor = reader.read(&task.partition, from, to)?;
            while let Some(record) = cursor.current() {
                if let Some(held) =
                    record.key().and_then(|key| suspects.get_mut(&XxHash3_128::oneshot(key)))
                {
                    note(&mut held[side], &cursor);
                }
                cursor.advance()?;
            }
            cursor.log_end()
        };
        let end = scan(from, to, |held, cursor| {
            held.latest = cursor.current().map(|it| (cursor.offset(), it.payload().is_some()));
        })?;
        scan(to, end, |held, _| held.is_superseded = true)?;
    }
    let differences: Vec<_> = suspects.into_values().filter_map(judge).collect();
    let Some((offset, what)) = differences.iter().min() else { return Ok(()) };
    Err(match differences.len() - 1 {
        0 => task.differs(*offset, what),
        more => task.differs(*offset, format!("{what} (and {more} more keys differ)")),
    })
}

fn key_of(cursor: &Cursor<'_>) -> Option<KeyHash> {
    cursor.current()?.key().map(XxHash3_128::oneshot)
}

fn judge(held: [Held; 2]) -> Option<(Offset, &'static str)> {
    let behind = usize::from(held[1].latest < held[0].latest);
    let (newest, has_value) = held[1 - behind].latest?;
    if held[0].latest == held[1].latest || held[behind].is_superseded {
        return None;
    }
    let stale = held[behind].latest.filter(|(_, has_value)| *has_value).map(|(offset, _)| offset);
    match (SIDES[behind], has_value, stale) {
        // One side has dropped the tombstone already.
        (_, false, None) => None,
        (Side::Destination, true, _) => {
            Some((newest, "this is its key's latest value, and the destination lacks it"))
        }
        (Side::Destination, false, Some(stale)) => {
            Some((stale, "this key lives only on the destination: the source has deleted it"))
        }
        (Side::Source, true, None) => Some((newest, "this key lives only on the destination")),
        (Side::Source, _, Some(_)) => {
            Some((newest, "only the destination has this change to its key"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOTHING: Held = Held { latest: None, is_superseded: false };

    fn value(offset: i64) -> Held {
        Held { latest: Some((Offset(offset), true)), ..NOTHING }
    }

    fn tombstone(offset: i64) -> Held {
        Held { latest: Some((Offset(offset), false)), ..NOTHING }
    }

    #[test]
    fn only_what_compaction_can_explain_is_allowed() {
        let rewritten = Held { is_superseded: true, ..NOTHING };
        for (source, destination, expected) in [
            (value(9), value(9), None),
            (tombstone(9), NOTHING, None),
            (NOTHING, tombstone(9), None),
            (tombstone(9), tombstone(5), None),
            (value(9), rewritten, None),
            (rewritten, value(9), None),
            (value(9), NOTHING, Some(9)),
            (value(9), value(5), Some(9)),
            (value(9), tombstone(5), Some(9)),
            (tombstone(9), value(5), Some(5)),
            (NOTHING, value(5), Some(5)),
            (value(5), tombstone(9), Some(9)),
        ] {
            let found = judge([source, destination]).map(|(offset, _)| offset.0);
            assert_eq!(found, expected, "{source:?} against {destination:?}");
        }
    }
}
