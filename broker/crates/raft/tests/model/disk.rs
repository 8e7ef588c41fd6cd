//! The quorum's disk in memory, whose power can fail between any two operations.

use std::collections::BTreeMap;

use bytes::Bytes;
use ferry_raft::{ElectionState, LogView, Position, Storage, VoterHistory};
use ferry_wire::batch::batches;
use ferry_wire::{LeaderEpoch, Offset};
use rand::Rng;

#[derive(Debug)]
pub struct PowerCut;

#[derive(Default)]
pub struct Disk {
    pub election: Option<ElectionState>,
    /// The power fails after this many more changes.
    pub fuse: Option<u32>,
    pub counts: Counts,
    pub voters: VoterHistory,
    start: Position,
    /// Each with its end.
    batches: Vec<(Position, Bytes)>,
    synced: Offset,
    snapshots: BTreeMap<Position, Bytes>,
}

#[derive(Default, Clone, Copy)]
pub struct Counts {
    pub truncations: usize,
    pub installed_snapshots: usize,
    pub lost_batches: usize,
    pub wipes: usize,
}

impl Disk {
    /// Keeps any prefix of what was not synced.
    pub fn crash(&mut self, random: &mut impl Rng) {
        let kept = random.random_range(self.index_after(self.synced)..=self.batches.len());
        self.counts.lost_batches += self.batches.drain(kept..).count();
        self.synced = self.end().offset;
        self.voters.truncate(self.synced);
        self.fuse = None;
    }

    pub fn wipe(&mut self) {
        *self = Self {
            counts: Counts { wipes: self.counts.wipes + 1, ..self.counts },
            ..Self::default()
        };
    }

    /// Whether a crash would leave the log that ends at `end`.
    pub fn holds(&self, end: Position) -> bool {
        let ours = self.end_of_epoch(end.epoch);
        end.offset <= self.start.offset
            || (end.offset <= self.synced.min(ours.offset) && ours.epoch == end.epoch)
    }

    pub fn may_vote(&self) -> bool {
        self.election.as_ref().is_some_and(|stored| !stored.catching_up)
    }

    pub fn snapshot(&self, id: Position) -> &Bytes {
        &self.snapshots[&id]
    }

    /// Also trims the log, to this snapshot or to the one before it.
    pub fn add_snapshot(&mut self, id: Position, file: Vec<u8>, keep_previous: bool) {
        self.start = if keep_previous { self.latest_snapshot().unwrap_or_default() } else { id };
        self.snapshots.insert(id, file.into());
        self.snapshots = self.snapshots.split_off(&self.start);
        self.batches.drain(..self.index_after(self.start.offset));
    }

    fn index_after(&self, offset: Offset) -> usize {
        self.batches.partition_point(|(end, _)| end.offset <= offset)
    }

    fn draw_power(&mut self) -> Result<(), PowerCut> {
        self.fuse = self.fuse.map(|left| left.checked_sub(1).ok_or(PowerCut)).transpose()?;
        Ok(())
    }
}

impl LogView for Disk {
    fn start(&self) -> Position {
        self.start
    }

    fn end(&self) -> Position {
        self.batches.last().map_or(self.start, |(end, _)| *end)
    }

    fn end_of_epoch(&self, epoch: LeaderEpoch) -> Position {
        let count = self.batches.partition_point(|(end, _)| end.epoch <= epoch);
        self.batches[..count].last().map_or(self.start, |(end, _)| *end)
    }

    fn latest_snapshot(&self) -> Option<Position> {
        self.snapshots.keys().next_back().copied()
    }

    fn snapshot_size(&self, id: Position) -> Option<u64> {
        self.snapshots.get(&id).map(|file| file.len() as u64)
    }

    fn voters(&self) -> &VoterHistory {
        &self.voters
    }
}

impl Storage for Disk {
    type Error = PowerCut;

    fn store_election(&mut self, state: &ElectionState) -> Result<(), PowerCut> {
        self.draw_power()?;
        self.election = Some(state.clone());
        Ok(())
    }

    fn append(&mut self, bytes: &[u8]) -> Result<(), PowerCut> {
        self.draw_power()?;
        for batch in batches(bytes).map(Result::unwrap) {
            assert_eq!(batch.base_offset(), self.end().offset);
            let end = Position { epoch: batch.leader_epoch(), offset: batch.next_offset() };
            self.voters.note(&batch).unwrap();
            self.batches.push((end, Bytes::copy_from_slice(batch.bytes())));
        }
        Ok(())
    }

    fn sync(&mut self) -> Result<(), PowerCut> {
        self.draw_power()?;
        self.synced = self.end().offset;
        Ok(())
    }

    fn truncate(&mut self, end: Offset) -> Result<(), PowerCut> {
        self.draw_power()?;
        assert!(end >= self.start.offset);
        self.batches.truncate(self.index_after(end));
        self.synced = self.synced.min(self.end().offset);
        self.voters.truncate(self.end().offset);
        self.counts.truncations += 1;
        Ok(())
    }

    fn install_snapshot(&mut self, id: Position, bytes: &[u8]) -> Result<(), PowerCut> {
        self.draw_power()?;
        self.batches.clear();
        self.voters = VoterHistory::of_snapshot(id.offset, bytes).unwrap();
        self.add_snapshot(id, bytes.to_vec(), false);
        self.synced = id.offset;
        self.counts.installed_snapshots += 1;
        Ok(())
    }

    fn read(&self, from: Offset, max_bytes: usize) -> Result<Bytes, PowerCut> {
        assert!((self.start.offset..=self.end().offset).contains(&from));
        let mut bytes = Vec::new();
        for (_, batch) in &self.batches[self.index_after(from)..] {
            if !bytes.is_empty() && bytes.len() + batch.len() > max_bytes {
                break;
            }
            bytes.extend_from_slice(batch);
        }
        Ok(bytes.into())
    }

    fn read_snapshot(&self, id: Position, from: u64, length: usize) -> Result<Bytes, PowerCut> {
        Ok(self.snapshot(id).slice(from as usize..from as usize + length))
    }
}
