//! Reads the metadata log of a node that may be running. It takes no lock and writes nothing.

use std::path::Path;
use std::{fs, io};

use anyhow::ensure;
use ferry_metadata::ClusterImage;
use ferry_raft::{ElectionState, VoterSet, snapshot};
use ferry_wire::Offset;
use ferry_wire::batch::batches;

use super::log::{QUORUM_STATE, voters_in_snapshot};
use super::replay::replay;

/// A running node may replace a snapshot and its segments while they are read.
const ATTEMPTS: usize = 3;

pub(crate) struct StoredQuorum {
    pub image: ClusterImage,
    /// The voters that the log names. There are none in a static quorum.
    pub voters: VoterSet,
    pub election: Option<ElectionState>,
}

/// All that the log holds, committed or not, up to a batch that is still being written. It blocks
/// the thread.
pub(crate) fn read_beside(dir: &Path) -> anyhow::Result<StoredQuorum> {
    let mut image = read_image(dir);
    for _ in 1..ATTEMPTS {
        image = image.or_else(|_| read_image(dir));
    }
    let election = match fs::read(dir.join(QUORUM_STATE)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        json => Some(ElectionState::from_json(&json?)?),
    };
    let (image, voters) = image?;
    Ok(StoredQuorum { image, voters, election })
}

fn read_image(dir: &Path) -> anyhow::Result<(ClusterImage, VoterSet)> {
    let names =
        fs::read_dir(dir)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.sort();
    let mut image = ClusterImage::default();
    let id =
        names.iter().filter_map(|name| snapshot::parse_file_name(name)).max().unwrap_or_default();
    let (mut voters, mut next) = (voters_in_snapshot(dir, id)?, id.offset);
    if next > Offset(0) {
        let file = fs::read(dir.join(snapshot::file_name(id)))?;
        for batch in snapshot::decode(&file)? {
            replay(&batch, &mut image, |_| {})?;
        }
        image.skip_to(next);
    }
    for name in names.iter().filter(|name| name.ends_with(".log")) {
        let bytes = fs::read(dir.join(name))?;
        let sound = batches(&bytes).map_while(|it| it.ok().filter(|it| it.verify_crc().is_ok()));
        for batch in sound {
            if batch.next_offset() <= next {
                continue;
            }
            ensure!(batch.base_offset() == next, "offset {next} is missing");
            replay(&batch, &mut image, |_| {})?;
            voters.note(&batch)?;
            next = batch.next_offset();
            image.skip_to(next);
        }
    }
    Ok((image, voters.at(next).cloned().unwrap_or_default()))
}
