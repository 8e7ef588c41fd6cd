//! Reads a copy that may have missed a tombstone, and its source, side by side. The copy goes on
//! meanwhile. The judging is [`Audit`]'s.

mod keys;
mod reader;

use std::sync::Arc;

use ferry_wire::Offset;

use self::keys::Audit;
use self::reader::{AuditReader, AuditedLog};
use super::append::PartitionCopy;
use crate::protocol::failure::Halt;
use crate::source::SourceCluster;

/// Returns when the doubt has ended, or the copy is closed.
pub(crate) async fn run(source: Arc<SourceCluster>, copy: Arc<PartitionCopy>) {
    let auditor = Auditor { source: &source, copy: &copy };
    tokio::select! {
        outcome = auditor.settle() => outcome.unwrap_or_else(|halt| copy.halt(halt)),
        () = copy.closed() => {}
    }
}

struct Auditor<'a> {
    source: &'a SourceCluster,
    copy: &'a Arc<PartitionCopy>,
}

impl Auditor<'_> {
    async fn settle(&self) -> Result<(), Halt> {
        let mut found_before = None;
        loop {
            self.copy.has_reached(Offset(0)).await;
            let _turn = self.source.limits.turn_to_audit().await;
            self.copy.begin_audit();
            match self.first_stale().await? {
                None if self.copy.end_audit() => return Ok(()),
                // Both logs are being cleaned while they are read, so a finding must come twice.
                Some(offset) if found_before == Some(offset) => return Err(Halt::StaleKey(offset)),
                found => found_before = found,
            }
        }
    }

    async fn first_stale(&self) -> Result<Option<Offset>, Halt> {
        let mut audit = Audit::default();
        loop {
            self.pass(&mut audit).await?;
            if !audit.end_pass() {
                break;
            }
        }
        match audit.first_stale() {
            None => self.missed_marker().await,
            stale => Ok(stale),
        }
    }

    async fn pass(&self, audit: &mut Audit) -> Result<(), Halt> {
        let offsets = self.copy.committed().await;
        let range = offsets.start..offsets.last_stable;
        let mut ours = AuditReader::new(self, AuditedLog::Committed, range.clone());
        let mut theirs = AuditReader::new(self, AuditedLog::SourceCommitted, range.clone());
        loop {
            let heads = [ours.peek().await?, theirs.peek().await?];
            let Some(offset) = heads.into_iter().flatten().min() else { break };
            let pair = (ours.take_at(offset), theirs.take_at(offset));
            if offset >= ours.log_start.max(theirs.log_start) {
                audit.compare(pair.0, pair.1)?;
            }
        }
        // The source may have dropped a record for one that was not copied yet.
        self.copy.has_reached(theirs.log_end).await;
        let end = self.copy.committed().await.last_stable;
        let mut later = AuditReader::new(self, AuditedLog::Committed, range.end..end);
        while let Some(offset) = later.peek().await? {
            later.take_at(offset).into_iter().for_each(|entry| audit.supersede(entry));
        }
        Ok(())
    }

    /// A transaction's marker expires like a tombstone. The source compacts nothing of a
    /// transaction that is open, so one that is open here and compacted there has lost its marker.
    async fn missed_marker(&self) -> Result<Option<Offset>, Halt> {
        let offsets = self.copy.committed().await;
        let open = offsets.last_stable..offsets.high_watermark;
        let Some(first) = AuditReader::new(self, AuditedLog::All, open).peek().await? else {
            return Ok(None);
        };
        let mut theirs = AuditReader::new(self, AuditedLog::Source, first..first + 1);
        if theirs.peek().await?.is_some() || theirs.log_start > first {
            return Ok(None);
        }
        self.copy.has_reached(theirs.log_end).await;
        Ok((self.copy.committed().await.last_stable == offsets.last_stable).then_some(first))
    }
}
