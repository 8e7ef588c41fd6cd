//! Readies a node's folders before its first start.

use std::fs;
use std::path::Path;

use anyhow::{Context, ensure};
use ferry_env::clock;
use ferry_raft::{Position, Voter, VoterHistory, VoterSet, snapshot};
use ferry_wire::security::ScramCredential;
use ferry_wire::{Offset, format_uuid, random_uuid};

use crate::claim::{check_owner, claim_all, format_empty};
use crate::{META_FILE, StorageConfig, bootstrap, make_folder_private, metadata_log};

pub struct Formatting<'a> {
    pub cluster_id: &'a str,
    pub users: Vec<ScramCredential>,
    pub voters: Option<FirstVoters>,
    pub joining: Joining,
    /// Users and voters that come too late are then no error, so a script can format before each start.
    pub ignore_formatted: bool,
}

/// Whether the node is to join a dynamic quorum that exists.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Joining {
    Asked,
    /// It is a controller that could do nothing else, and nobody has said so.
    Unclear,
    NotAsked,
}

/// The voters that a new dynamic quorum begins with.
pub enum FirstVoters {
    /// It takes the directory id that the metadata folder gets.
    Standalone(Voter),
    Listed(VoterSet),
}

/// Returns how many folders were not formatted before.
pub fn format(config: &StorageConfig, formatting: Formatting<'_>) -> anyhow::Result<usize> {
    let Formatting { cluster_id, mut users, mut voters, joining, ignore_formatted } = formatting;
    let mut folders = claim_all(config, |_| true)?;
    check_owner(&folders, config, cluster_id)?;
    let (log_dir, metadata_dir) = (config.metadata_log_dir(), config.metadata_dir.canonicalize()?);
    let first_snapshot = snapshot::file_name(Position::default());
    metadata_log::check_place(config, folders.iter().map(|folder| &*folder.path))?;
    let is_new = folders.iter().any(|folder| folder.path == metadata_dir && folder.meta.is_none());
    ensure!(
        !(is_new && joining == Joining::Unclear),
        "say how this controller gets its quorum, with --standalone, --initial-controllers or --no-initial-controllers"
    );
    ensure!(
        joining != Joining::Asked || ignore_formatted || !log_dir.join(&first_snapshot).exists(),
        "this node was formatted with first voters; to have it join instead, remove {} and the {META_FILE} beside it",
        log_dir.display()
    );
    // Nodes that log in to each other as such users have no quorum until they exist.
    if metadata_log::holds_records(&log_dir) {
        ensure!(
            ignore_formatted || users.is_empty(),
            "this node has run already, so --add-scram would do nothing; add users with kafka-configs.sh"
        );
        users.clear();
    }
    if metadata_log::written_files(&log_dir).next().is_some() {
        ensure!(
            ignore_formatted || voters.is_none(),
            "this node has run already, so it keeps its voters; change them with kafka-metadata-quorum.sh, \
             or add --ignore-formatted"
        );
        voters = None;
    }
    let listed_id = match &voters {
        Some(FirstVoters::Listed(voters)) => {
            voters.with_id(config.node_id).map(|it| it.key.directory)
        }
        _ => None,
    };
    let id_of =
        |path: &Path| listed_id.filter(|_| path == metadata_dir).unwrap_or_else(random_uuid);
    let formatted = format_empty(&mut folders, config, cluster_id, id_of)?;
    let meta = folders.iter().find(|it| it.path == metadata_dir).and_then(|it| it.meta.as_ref());
    let directory = meta.context("metadata.log.dir has moved meanwhile")?.directory_id;
    ensure!(
        listed_id.is_none_or(|listed| listed == directory),
        "{} has the directory id {} already; give this node that one in --initial-controllers",
        metadata_dir.display(),
        format_uuid(directory)
    );
    if !users.is_empty() {
        bootstrap::write_first_users(&config.metadata_dir, users)?;
    }
    let voters = match voters {
        None => return Ok(formatted),
        Some(FirstVoters::Listed(voters)) => voters,
        Some(FirstVoters::Standalone(mut voter)) => {
            voter.key.directory = directory;
            VoterSet::from_iter([voter])
        }
    };
    let path = log_dir.join(first_snapshot);
    write_first_voters(&path, &voters)
        .with_context(|| format!("cannot write {}", path.display()))?;
    Ok(formatted)
}

fn write_first_voters(path: &Path, voters: &VoterSet) -> anyhow::Result<()> {
    let before = VoterHistory::of_snapshot(Offset(0), &fs::read(path).unwrap_or_default())?;
    ensure!(
        before.at(Offset(0)).is_none_or(|before| before.ids() == voters.ids()),
        "it names other first voters; remove the node's folders to format it anew"
    );
    let file =
        snapshot::encode(Position::default(), clock::wall(), Some(voters), None, [[0; 0]; 0]);
    let mut folders = path.ancestors().skip(1);
    folders.next().map(make_folder_private).transpose()?;
    ferry_log::write_atomically(path, &file)?;
    Ok(folders.next().map_or(Ok(()), ferry_log::sync_dir)?)
}
