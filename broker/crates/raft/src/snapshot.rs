//! Kafka's `.checkpoint` files: record batches between a header and a footer.

use ferry_wire::batch::{Batch, BatchBuilder, BatchError, Control, batches};
use ferry_wire::fields::Writer;
use ferry_wire::{LeaderEpoch, Offset, Timestamp};

use crate::{Position, QuorumId, VoterSet};

const HEADER: Control = Control::Other(3);
const FOOTER: Control = Control::Other(4);
const SUFFIX: &str = ".checkpoint";
/// This is well below the 8 MiB that Kafka reads at a time.
const BATCH_BYTES: usize = 1 << 20;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum SnapshotError {
    #[error(transparent)]
    Batch(#[from] BatchError),
    #[error("it lacks its header or its footer")]
    Incomplete,
}

pub fn file_name(id: Position) -> String {
    format!("{:020}-{:010}{SUFFIX}", id.offset.0, id.epoch.0)
}

pub fn parse_file_name(name: &str) -> Option<Position> {
    let (offset, epoch) = name.strip_suffix(SUFFIX)?.split_once('-')?;
    let (offset, epoch) = (Offset(offset.parse().ok()?), LeaderEpoch(epoch.parse().ok()?));
    Some(Position { epoch, offset }).filter(|id| file_name(*id) == name)
}

/// `last_append` is the time of the last record that the snapshot stands for. `voters` are those
/// that the log has named by then.
pub fn encode(
    id: Position,
    last_append: Timestamp,
    voters: Option<&VoterSet>,
    quorum_id: Option<QuorumId>,
    values: impl IntoIterator<Item = impl AsRef<[u8]>>,
) -> Vec<u8> {
    let batch_at =
        |offset| BatchBuilder::new(last_append).base_offset(offset).leader_epoch(id.epoch);
    let (mut header, mut next) = (batch_at(Offset(0)).control(), Offset(1));
    let value = Writer::new(true).put(&0i16).put(&last_append.0).no_tags().take();
    header.push(Some(&HEADER.key()), Some(&value));
    if let Some(voters) = voters {
        voters.push_to(&mut header, quorum_id);
        next = next + 2;
    }
    let mut file = header.finish();
    let mut values = values.into_iter().peekable();
    while values.peek().is_some() {
        let mut batch = batch_at(next);
        while let Some(value) = values.next_if(|_| batch.size() < BATCH_BYTES) {
            batch.push(None, Some(value.as_ref()));
            next = next + 1;
        }
        file.extend(batch.finish());
    }
    let value = Writer::new(true).put(&0i16).no_tags().take();
    file.extend(batch_at(next).control().push(Some(&FOOTER.key()), Some(&value)).finish());
    file
}

/// The batches of data, once the whole file is known to be sound.
pub fn decode(file: &[u8]) -> Result<Vec<Batch<'_>>, SnapshotError> {
    let mut all = batches(file).collect::<Result<Vec<_>, _>>()?;
    all.iter().try_for_each(Batch::verify_crc)?;
    let ends = [all.first(), all.last()].map(|batch| batch.and_then(Batch::control));
    if ends != [Some(HEADER), Some(FOOTER)] {
        return Err(SnapshotError::Incomplete);
    }
    all.retain(|batch| !batch.is_control());
    Ok(all)
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: Position = Position { epoch: LeaderEpoch(3), offset: Offset(120) };

    #[test]
    fn names_are_kafkas() {
        let name = "00000000000000000120-0000000003.checkpoint";
        assert_eq!((file_name(ID).as_str(), parse_file_name(name)), (name, Some(ID)));
        assert_eq!(parse_file_name(&format!("{name}.part")), None);
        assert_eq!(parse_file_name("120-3.checkpoint"), None);
    }

    #[test]
    fn a_large_snapshot_has_several_batches() {
        let file = encode(ID, Timestamp(1), None, None, vec![vec![7; BATCH_BYTES / 2]; 5]);
        let counts: Vec<_> = decode(&file).unwrap().iter().map(|b| b.record_count()).collect();
        assert_eq!(counts, [2, 2, 1]);
    }

    #[test]
    fn a_snapshot_cut_anywhere_is_refused() {
        let file = encode(ID, Timestamp(1), None, None, [b"one", b"two"]);
        assert!((0..file.len()).all(|length| decode(&file[..length]).is_err()));
    }
}
