//! What a log does about records that it has lost, short of getting them back.

use std::io::ErrorKind;
use std::ops::Range;
use std::path::Path;

use ferry_wire::Offset;

use super::{Health, Log};
use crate::error::{LogError, Result};
use crate::producers::Producers;
use crate::scanner::LONG_READS;
use crate::{disk, segment};

impl Log {
    /// Notes that this replica may once have reached further, and at least to `known_end`. Until it
    /// has been compared with the others, it must not lead.
    pub fn doubt_end(&mut self, known_end: Offset) -> Result<()> {
        self.is_end_in_doubt = true;
        let added = self.holes.add(self.end()..known_end);
        self.publish();
        Ok(added?)
    }

    /// Ends the doubt, since what is missing will come from a leader or a mirror's source.
    pub fn trust_end(&mut self) -> Result<()> {
        if self.is_end_in_doubt {
            self.holes.remove(self.end()..Offset(i64::MAX))?;
            self.is_end_in_doubt = false;
            self.publish();
        }
        Ok(())
    }

    /// Ends the doubt, since no other replica has more. The offsets that are known to be lost
    /// become a hole, so that they are neither skipped in silence nor given to other records.
    pub fn close_off_end(&mut self) -> Result<()> {
        if let Some(lost) = self.holes.ranges().last().cloned().filter(|it| it.end > self.end()) {
            self.skip_to(lost.end)?;
            self.replayed_over.get_or_insert(lost.start);
            let first_open = self.producers.iter().filter_map(|it| it.transaction_start);
            self.uncertain_from = first_open.chain(self.uncertain_from).min();
            // Readers must come to the hole, and not take its start for the log's end.
            if self.high_watermark >= lost.start {
                self.high_watermark = lost.end;
            }
        }
        self.is_end_in_doubt = false;
        self.publish();
        Ok(())
    }

    /// The first hole at which a transaction is open. Its marker may be among what is lost, and then
    /// readers would give it the outcome of its producer's next transaction.
    pub fn hole_in_a_transaction(&self) -> Result<Option<Range<Offset>>> {
        for hole in self.reader().holes() {
            let snapshot = self.snapshots.load(hole.start)?;
            let (from, mut producers) =
                snapshot.unwrap_or((self.segments[0].base, Producers::default()));
            for segment in
                segment::from_offset(&self.segments, from).iter().filter(|it| it.base < hole.start)
            {
                let mut scanner = segment.scan_from(from, LONG_READS)?;
                while let Some(batch) = scanner.next_batch()? {
                    producers.apply(&batch);
                }
            }
            if hole.start > self.start && producers.iter().any(|it| it.transaction_start.is_some())
            {
                return Ok(Some(hole));
            }
        }
        Ok(None)
    }

    /// Gives up the records in the holes. Readers pass over them from now on.
    pub fn accept_loss(&mut self) -> Result<()> {
        self.check_writable()?;
        self.holes.remove(Offset(0)..self.end())?;
        self.replayed_over = None;
        self.uncertain_from = None;
        self.publish();
        Ok(())
    }

    /// Drops the snapshots and claims that rest on the batches from `offset` on. A crash before
    /// [`derive_again_from`](Self::derive_again_from) has ended leaves that work to recovery.
    pub(super) fn forget_derived_after(&mut self, offset: Offset) -> Result<()> {
        self.snapshots.retain(|at, _| at <= offset)?;
        self.inventory.withdraw(|_, end| end > offset)?;
        Ok(disk::sync_dir(&self.dir)?)
    }

    /// Works out the producers, epochs and aborted transactions afresh.
    pub(super) fn derive_again_from(&mut self, offset: Offset) -> Result<()> {
        let later = segment::from_offset(&self.segments, offset).to_vec();
        for segment in &later {
            segment.aborts.keep_while(|aborted| aborted.last_offset < offset)?;
        }
        self.replayed_over = None;
        self.uncertain_from = None;
        let (max_id, epochs) = (self.producers.max_id, self.epochs.clone());
        self.replay(offset)?;
        self.producers.max_id = self.producers.max_id.max(max_id);
        // A leader's epoch may have no batch yet.
        epochs.latest().into_iter().for_each(|epoch| self.note_epoch(epoch, self.end()));
        for segment in &later {
            segment.seal()?;
            segment.sync()?;
        }
        self.come_to_rest()
    }

    /// Has the next start check a segment in full. Returns false if it would do so already.
    pub(super) fn check_at_next_start(&mut self, path: &Path) -> Result<bool> {
        let Some(segment) = self.segments.iter().find(|it| *it.data.path() == *path) else {
            return Ok(false);
        };
        let offsets = segment.base..segment.extent().end;
        let is_news = !offsets.is_empty() && !self.holes.overlaps(&offsets);
        self.holes.add(offsets)?;
        Ok(is_news)
    }

    /// Tells the other logs on the disk. If it is this log's files that are wrong, they must not
    /// take the whole disk out of service again and again.
    pub(super) fn note_failed_write(&mut self, error: &LogError) {
        let LogError::Io(cause) = error else { return };
        self.disk.iter().for_each(|disk| disk.fail(cause));
        if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) {
            self.fail(error);
        } else if disk::is_damage(cause) {
            self.active().data.suspect();
        }
    }

    pub(super) fn fail(&mut self, error: &LogError) {
        tracing::error!("the log in {} has failed: {error}", self.dir.display());
        self.health = Health::Failed;
        self.shared.has_failed.store(true, std::sync::atomic::Ordering::Relaxed);
        if let Some(Err(error)) = self.disk.as_ref().map(|disk| disk.remove_mark()) {
            tracing::error!("{error}");
        }
        match error {
            LogError::Io(cause) => self.disk.iter().for_each(|disk| disk.fail(cause)),
            LogError::Damaged { path, .. } => drop(self.check_at_next_start(path)),
            _ => {}
        }
    }
}
