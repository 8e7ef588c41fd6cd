//! What a log's folder must hold, so that a segment that vanishes or shrinks is missed.
//!
//! Each segment has an empty file, `.ferry_segment.BASE.END.CHECKSUM`. It says that the segment
//! reaches at least `END`, and gives a checksum of its aborted transactions up to there. A claim
//! is made after the fact and withdrawn before a change, so a crash never leaves a false one.
//!
//! `.ferry_epochs.CHECKSUM` does the like for `leader-epoch-checkpoint`. A crash may leave it outdated,
//! which only has the epochs read from the batches again.

use std::collections::BTreeMap;
use std::io;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ferry_wire::Offset;

use crate::epochs::Epochs;
use crate::index::IndexEntry;
use crate::segment::Segment;
use crate::{disk, layout};

const PREFIX: &str = ".ferry_segment.";
const EPOCHS_PREFIX: &str = ".ferry_epochs.";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Claim {
    pub end: Offset,
    aborts_checksum: u32,
}

impl Claim {
    fn up_to(end: Offset, segment: &Segment) -> io::Result<Self> {
        let (mut aborts_checksum, mut bytes) = (0, Vec::new());
        let _whole = segment.aborts.visit_after(
            |_| false,
            |aborted| {
                if aborted.last_offset < end {
                    bytes.clear();
                    aborted.write(segment.base, &mut bytes);
                    aborts_checksum = crc32c::crc32c_append(aborts_checksum, &bytes);
                }
                ControlFlow::Continue(())
            },
        )?;
        Ok(Self { end, aborts_checksum })
    }

    pub fn fits_aborts_of(&self, segment: &Segment) -> io::Result<bool> {
        Ok(Self::up_to(self.end, segment)? == *self)
    }
}

#[derive(Debug)]
pub(crate) struct Inventory {
    pub dir: Arc<Path>,
    /// The claims, by the segment's base offset.
    claims: BTreeMap<Offset, Claim>,
    /// The name of the file that claims the epochs.
    epochs: Option<String>,
}

impl Inventory {
    pub fn among(dir: Arc<Path>, names: &[String]) -> io::Result<Self> {
        let epochs = names.iter().find(|name| name.starts_with(EPOCHS_PREFIX)).cloned();
        let mut inventory = Self { dir, claims: BTreeMap::new(), epochs };
        let parse = |name: &String| {
            let [base, end, checksum] = layout::numbers_in(name.strip_prefix(PREFIX)?)?;
            let claim = Claim { end: Offset(end), aborts_checksum: checksum.try_into().ok()? };
            (base <= end).then_some((Offset(base), claim))
        };
        for (base, claim) in names.iter().filter_map(parse) {
            if let Some(other) = inventory.claims.insert(base, claim) {
                disk::remove(&inventory.path(base, other))?;
            }
        }
        Ok(inventory)
    }

    pub fn get(&self, base: Offset) -> Option<Claim> {
        self.claims.get(&base).copied()
    }

    pub fn admits(&self, epochs: &Epochs) -> bool {
        self.epochs.as_ref().is_none_or(|name| *name == name_for(epochs))
    }

    pub fn claim_epochs(&mut self, epochs: &Epochs) -> io::Result<()> {
        let name = name_for(epochs);
        self.put(self.epochs.as_ref().map(|old| self.dir.join(old)), &self.dir.join(&name))?;
        self.epochs = Some(name);
        Ok(())
    }

    fn put(&self, old: Option<PathBuf>, new: &Path) -> io::Result<()> {
        let renamed = old.map(|old| disk::if_present(disk::rename(&old, new))).transpose()?;
        renamed.flatten().map_or_else(|| disk::create(new).map(drop), Ok)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Offset, Claim)> {
        self.claims.iter().map(|(base, claim)| (*base, *claim))
    }

    /// Claims what the segments hold now. It syncs nothing, and what it cannot claim is only left
    /// unguarded until the next call.
    pub fn update(&mut self, segments: &[Arc<Segment>]) {
        if let Err(error) = segments.iter().try_for_each(|segment| self.claim(segment)) {
            tracing::debug!("{error}");
        }
    }

    fn claim(&mut self, segment: &Segment) -> io::Result<()> {
        let (base, end) = (segment.base, segment.extent().end);
        let old = self.get(base);
        if end == Offset(0) || old.is_some_and(|old| old.end == end) {
            return Ok(());
        }
        if segment.aborts.count() > 0 {
            segment.aborts.write()?;
        }
        let new = Claim::up_to(end, segment)?;
        self.put(old.map(|old| self.path(base, old)), &self.path(base, new))?;
        self.claims.insert(base, new);
        Ok(())
    }

    /// Durably withdraws the claims that `chosen` picks by their base offset and their end.
    pub fn withdraw(&mut self, chosen: impl Fn(Offset, Offset) -> bool) -> io::Result<()> {
        let doomed = Vec::from_iter(self.iter().filter(|(base, claim)| chosen(*base, claim.end)));
        for (base, claim) in &doomed {
            disk::remove(&self.path(*base, *claim))?;
            self.claims.remove(base);
        }
        if doomed.is_empty() { Ok(()) } else { disk::sync_dir(&self.dir) }
    }

    pub fn withdraw_unless_it_fits(&mut self, segment: &Segment) -> io::Result<()> {
        let fits = self.get(segment.base).map_or(Ok(true), |it| it.fits_aborts_of(segment))?;
        if fits { Ok(()) } else { self.withdraw(|base, _| base == segment.base) }
    }

    fn path(&self, base: Offset, claim: Claim) -> PathBuf {
        self.dir.join(format!("{PREFIX}{base}.{}.{}", claim.end, claim.aborts_checksum))
    }
}

fn name_for(epochs: &Epochs) -> String {
    format!("{EPOCHS_PREFIX}{}", epochs.checksum())
}

/// Removes a closed log's claims, before a program that would not keep them true takes it over.
pub fn remove_inventory(dir: &Path) -> io::Result<()> {
    let mut inventory = Inventory::among(dir.into(), &layout::names(dir)?)?;
    inventory.epochs.iter().try_for_each(|name| disk::remove(&dir.join(name)))?;
    inventory.withdraw(|_, _| true)
}
