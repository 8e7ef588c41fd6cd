//! The quorum's driver: `__cluster_metadata` on disk, and the election that lets this node write it.

use std::collections::HashSet;
use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use ferry_log::{FileCache, Isolation, Log, LogConfig, LogError, Origin, Recovery};
use ferry_metadata::names::METADATA_TOPIC;
use ferry_metadata::{ClusterImage, Record};
use ferry_raft::{ElectionState, Quorum};
use ferry_wire::batch::{Batch, BatchBuilder, DECOMPRESSION_CEILING, batches};
use ferry_wire::{ApiError, NodeId, Now, Offset, TopicId};
use uuid::Uuid;

use crate::BrokerConfig;

const METADATA_TOPIC_ID: TopicId = TopicId(Uuid::from_u128(1));
const QUORUM_STATE: &str = "quorum-state";
const SEGMENT_BYTES: u64 = 128 << 20;
const READ_BYTES: usize = 1 << 20;

pub(crate) struct MetadataLog {
    id: NodeId,
    log: Log,
    quorum: Quorum,
}

/// What the log held when it was opened.
#[derive(Default)]
pub(crate) struct Loaded {
    pub image: ClusterImage,
    /// A folder of one of these is a deletion that a crash interrupted.
    pub deleted_topics: HashSet<TopicId>,
}

pub(crate) enum CommitError {
    /// The log is as it was, as after a write to a full disk.
    NotWritten(ApiError),
    /// The records may or may not be there after a restart.
    Fatal(anyhow::Error),
}

impl MetadataLog {
    /// Replays the log, and only then, once all of it is understood, becomes its leader.
    pub fn open(config: &BrokerConfig) -> anyhow::Result<(Self, Loaded)> {
        let dir = config.metadata_dir.join(format!("{METADATA_TOPIC}-0"));
        Self::open_in(&dir, config.node_id)
            .with_context(|| format!("cannot open {}", dir.display()))
    }

    fn open_in(dir: &Path, id: NodeId) -> anyhow::Result<(Self, Loaded)> {
        refuse_inner_damage(dir)?;
        let config = LogConfig {
            segment_bytes: SEGMENT_BYTES,
            segment_time: Duration::MAX,
            delete: false,
            ..LogConfig::default()
        };
        let log = Log::open(
            dir,
            METADATA_TOPIC_ID,
            config,
            &FileCache::new(8),
            Recovery::default(),
            Now::read().wall,
        )?;
        let mut loaded = load(&log)?;

        let stored = match fs::read(dir.join(QUORUM_STATE)) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => ElectionState::default(),
            json => ElectionState::from_json(&json?)
                .context("move quorum-state away; the log has what it needs")?,
        };
        ensure!(
            stored.voters.iter().all(|voter| *voter == id),
            "it belongs to a quorum with other voters, which Ferry cannot join yet"
        );
        let mut quorum = Quorum::new(id, vec![id], stored, log.latest_epoch().unwrap_or_default());
        let ready = quorum.campaign(log.offsets().end);
        ferry_log::write_atomically(&dir.join(QUORUM_STATE), &ready.persist.to_json())?;
        let leader_change = ready.append.context("this node did not win the election")?;
        let mut this = Self { id, log, quorum };
        this.append(&leader_change.to_batch(Now::read().wall))?;
        loaded.image.skip_to(this.sync()?);
        Ok((this, loaded))
    }

    /// Commits the records as one batch, and replays that batch into `image`.
    pub fn commit(
        &mut self,
        records: &[Record],
        image: &mut ClusterImage,
    ) -> Result<(), CommitError> {
        let mut batch = BatchBuilder::new(Now::read().wall).base_offset(self.log.offsets().end);
        for record in records {
            batch.push(None, Some(&record.encode()));
        }
        let batch = batch.finish();
        self.append(&batch).map_err(|error| CommitError::NotWritten(error.into()))?;
        let committed = self.sync().and_then(|_| replay(&Batch::parse(&batch)?, image, |_| {}));
        committed.context("the metadata log failed").map_err(CommitError::Fatal)
    }

    pub fn close(mut self) -> anyhow::Result<()> {
        self.log.close().context("cannot close the metadata log")
    }

    fn append(&mut self, batch: &[u8]) -> Result<(), LogError> {
        let epoch = self.quorum.leader_epoch().ok_or(LogError::Closed)?;
        self.log.append_as_leader(batch, epoch, Origin::Coordinator, Now::read().wall).map(drop)
    }

    /// Returns the end of what is committed.
    fn sync(&mut self) -> anyhow::Result<Offset> {
        self.log.sync()?;
        self.quorum.synced(self.id, self.log.offsets().end);
        let committed = self.quorum.high_watermark().context("the quorum committed nothing")?;
        self.log.set_high_watermark(committed);
        Ok(committed)
    }
}

/// A sole voter's whole log commits as soon as it leads again.
fn load(log: &Log) -> anyhow::Result<Loaded> {
    ensure!(
        log.offsets().start == Offset(0),
        "it starts at a snapshot, which Ferry cannot read yet"
    );
    let Loaded { mut image, mut deleted_topics } = Loaded::default();
    while let Some(slice) =
        log.reader().read(image.end_offset(), READ_BYTES, Isolation::LogEnd, true)?.slice
    {
        for batch in batches(&slice.read()?) {
            replay(&batch?, &mut image, |record| {
                if let Record::RemoveTopic(removal) = record {
                    deleted_topics.insert(removal.id);
                }
            })?;
        }
    }
    Ok(Loaded { image, deleted_topics })
}

fn replay(
    batch: &Batch<'_>,
    image: &mut ClusterImage,
    mut seen: impl FnMut(&Record),
) -> anyhow::Result<()> {
    let expected = image.end_offset();
    ensure!(
        batch.base_offset() == expected,
        "offset {expected} is missing; restore the folder from a backup"
    );
    if !batch.is_control() {
        for entry in &batch.records(DECOMPRESSION_CEILING)? {
            let entry = entry?;
            let place = || format!("at offset {}", entry.offset);
            let record = Record::decode(entry.value.unwrap_or_default()).with_context(place)?;
            image.replay(&record).with_context(place)?;
            seen(&record);
        }
    }
    image.skip_to(batch.next_offset());
    Ok(())
}

/// Each batch is synced before the next is written, so a crash tears only the last. Recovery would
/// cut the log at any other damage too, and the topics created after it would be forgotten.
fn refuse_inner_damage(dir: &Path) -> anyhow::Result<()> {
    fn sound(bytes: &[u8]) -> Option<Batch<'_>> {
        Batch::parse(bytes).ok().filter(|batch| batch.verify_crc().is_ok())
    }
    if !dir.try_exists()? {
        return Ok(());
    }
    let mut segments =
        fs::read_dir(dir)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    segments.retain(|path| path.extension().is_some_and(|extension| extension == "log"));
    segments.sort();
    for path in &segments {
        let bytes = fs::read(path)?;
        let mut rest = &bytes[..];
        while let Some(batch) = sound(rest) {
            rest = &rest[batch.size()..];
        }
        let goes_on = Some(path) != segments.last()
            || (1..rest.len()).any(|skip| sound(&rest[skip..]).is_some());
        if !rest.is_empty() && goes_on {
            bail!(
                "{} is damaged at byte {}; restore it from a backup",
                path.display(),
                bytes.len() - rest.len()
            );
        }
    }
    Ok(())
}
