//! Fetches the batches that a replica has lost from whoever still has them.

use std::fs;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::bail;
use ferry_env::blocking;
use ferry_log::LogError;
use ferry_wire::{ApiError, Offset};
use kafka_protocol::ResponseError;

use super::Repairer;
use super::donors::Donor;
use crate::partition::Partition;

/// An operator creates this file in the leader's folder of the partition to give its holes up.
const ACCEPT_LOSS: &str = "accept-loss";
/// This file does the same, though aborted records may then be read as committed.
const ACCEPT_ANY_LOSS: &str = "accept-loss-of-transactions";

/// Returns whether anything was filled, and an error if there are holes and no donor for any.
pub(crate) async fn fill_holes(
    repairer: &Repairer,
    partition: &Arc<Partition>,
) -> anyhow::Result<bool> {
    let (image, name) = (repairer.replicas.metadata.image(), partition.name());
    let Some((topic, state)) = image.topic(&name.topic).zip(image.partition(name)) else {
        return Ok(false);
    };
    let mut replicas = Vec::from_iter(
        state.replicas.iter().copied().filter(|id| *id != repairer.replicas.identity.id),
    );
    replicas.sort_by_key(|id| *id != state.leader);
    let leads = state.leader == repairer.replicas.identity.id;
    let source = (leads && topic.is_mirrored(name.partition)).then_some(Donor::Source);
    let donors = Vec::from_iter(replicas.into_iter().map(Donor::Replica).chain(source));

    let (holes, mut refusals) = (partition.reader().holes(), Vec::new());
    for hole in &holes {
        for donor in &donors {
            match fill(repairer, partition, hole, *donor).await {
                Ok(true) => {
                    tracing::info!(partition = %name, ?donor, "fetched lost records from offset {}", hole.start);
                    return Ok(true);
                }
                Ok(false) => return Ok(false),
                Err(error) => refusals.push(error),
            }
        }
    }
    if holes.is_empty() {
        return Ok(false);
    }
    // Those that have answered lack the records too.
    let lacks = |error: &ApiError| {
        matches!(error.kind, ResponseError::CorruptMessage | ResponseError::OffsetOutOfRange)
    };
    partition.set_beyond_repair(leads && refusals.iter().all(lacks));
    let ranges = holes.iter().map(|hole| format!("{} to {}", hole.start, hole.end + -1));
    let ranges = Vec::from_iter(ranges).join(", ");
    if !leads {
        bail!("it lacks the offsets {ranges}, and no other replica has given them yet");
    }
    let dir = repairer.replicas.log_dirs[partition.folder()].folder.path.join(name.to_string());
    let (owner, folder) = (partition.clone(), dir.clone());
    match blocking(move || give_up_if_asked(&owner, &folder)).await? {
        Consent::Given => {
            tracing::warn!(partition = %name, "the records at the offsets {ranges} are given up");
            Ok(true)
        }
        Consent::None => bail!(
            "no sound copy of the offsets {ranges} is in reach, so reads of them fail. Start the other \
             replicas, restore the segment from a backup, or give the records up with: touch {}",
            dir.join(ACCEPT_LOSS).display()
        ),
        Consent::NotEnough(end) => bail!(
            "the offsets {ranges} cannot just be given up: they may hold the end of a transaction, whose \
             records could then be read as committed although they were aborted. Delete all before offset \
             {end} with kafka-delete-records, or accept that with: touch {}",
            dir.join(ACCEPT_ANY_LOSS).display()
        ),
    }
}

enum Consent {
    None,
    /// A transaction is open at the hole that ends here.
    NotEnough(Offset),
    Given,
}

/// Gives the holes up if the operator's file asks for that. It blocks the thread.
fn give_up_if_asked(partition: &Partition, dir: &Path) -> Result<Consent, LogError> {
    let files = [ACCEPT_LOSS, ACCEPT_ANY_LOSS].map(|name| dir.join(name));
    let [accepts, accepts_any] = files.each_ref().map(|file| file.exists());
    if !accepts && !accepts_any {
        return Ok(Consent::None);
    }
    partition.with_log(|log| {
        if !accepts_any && let Some(hole) = log.hole_in_a_transaction()? {
            return Ok(Consent::NotEnough(hole.end));
        }
        withdraw_consent(dir);
        log.accept_loss().map(|()| Consent::Given)
    })
}

/// Removes the operator's file, since a file that stayed would give up the next hole too. It blocks
/// the thread.
pub(crate) fn withdraw_consent(dir: &Path) {
    [ACCEPT_LOSS, ACCEPT_ANY_LOSS].iter().for_each(|name| _ = fs::remove_file(dir.join(name)));
}

/// Returns false if the log has changed meanwhile.
async fn fill(
    repairer: &Repairer,
    partition: &Arc<Partition>,
    hole: &Range<Offset>,
    donor: Donor,
) -> Result<bool, ApiError> {
    let mut wide = false;
    loop {
        let (owner, hole) = (partition.clone(), hole.clone());
        let planned = blocking(move || owner.with_log(|log| log.plan_patch(&hole, wide)));
        let Some(mut patch) = planned.await? else { return Ok(false) };
        let mut obstacle = None;
        while !patch.wanted().is_empty() && !patch.is_too_narrow() && obstacle.is_none() {
            let wanted = patch.wanted();
            let read = donor.read(repairer, partition, wanted.start, wanted.end).await;
            let add = move || {
                let added = read.and_then(|(bytes, known_to)| Ok(patch.add(&bytes, known_to)?));
                (patch, added.err())
            };
            (patch, obstacle) = blocking(add).await;
            if patch.wanted() == wanted {
                obstacle.get_or_insert(ApiError::new(
                    ResponseError::OffsetOutOfRange,
                    "It has no more.",
                ));
            }
        }
        wide = patch.is_too_narrow();
        let (replicas, owner) = (repairer.replicas.clone(), partition.clone());
        let install = move || {
            let _running = replicas.maintaining.read();
            let is_useful = patch.finish()?;
            is_useful.then(|| owner.with_log(|log| log.install_patch(&mut patch))).transpose()
        };
        match (blocking(install).await?, obstacle) {
            (Some(installed), _) => return Ok(installed),
            (None, Some(obstacle)) => return Err(obstacle),
            (None, None) if wide => {}
            (None, None) => return Ok(false),
        }
    }
}
