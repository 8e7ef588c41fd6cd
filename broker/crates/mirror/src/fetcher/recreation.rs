//! Tells a re-created topic from the one that was copied, when the source has no topic ids and no
//! longer has the copy's last batch to show.

use std::sync::Arc;

use ferry_client::{ConfigResource, Isolation};
use ferry_env::blocking;
use ferry_metadata::config::topic_keys;
use ferry_wire::Offset;
use ferry_wire::batch::batches;
use ferry_wire::mirror::FailureKind;

use super::append::PartitionCopy;
use super::validation::mark::{BatchMark, recreated};
use crate::protocol::failure::{Halt, cannot_follow, corrupt, failed_here};
use crate::source::{SourceCluster, unavailable};

/// The source's oldest batches are enough: a topic that is another one differs from its start.
const READ_BYTES: i32 = 256 << 10;

/// Fails if the source's log, which starts at `source_start`, cannot be the one that was copied.
/// `was_missing` says that the source has just denied having the topic.
pub(crate) async fn check(
    source: &SourceCluster,
    copy: &Arc<PartitionCopy>,
    source_start: Offset,
    was_missing: bool,
) -> Result<(), Halt> {
    let (reader, ours) = (copy.leader.reader().clone(), copy.leader.reader().offsets());
    let held_end = blocking(move || reader.end_of_batches_before(ours.end)).await;
    let held_end = held_end.map_err(|error| failed_here(&error.into()))?;
    if held_end <= ours.start {
        // A log's start only rises, and the copy's has followed the source's.
        if (Offset(0)..ours.start).contains(&source_start) {
            let found = format!(
                "The source starts at offset {source_start}, but the empty copy at {}: the topic \
                 was re-created, or those records were deleted here",
                ours.start
            );
            return Err(cannot_follow(FailureKind::SourceTopicRecreated, found));
        }
        return Ok(());
    }
    let from = ours.start.max(source_start);
    if from >= held_end {
        // The copy is about to drop all that it holds, so nothing of two topics could mix.
        if was_missing {
            return Err(recreated("The source lost the topic, and has none of the copy's records"));
        }
        return Ok(());
    }
    // If the source's start has just moved on, the next attempt knows.
    let theirs = source.read(&copy.name, from, READ_BYTES, Isolation::ReadUncommitted).await?;
    let theirs = theirs.ok_or_else(|| corrupt(from, "it refuses its log start"))?;
    let leader = copy.leader.clone();
    let has_common_batch = blocking(move || {
        for batch in batches(&theirs.records).map_while(Result::ok) {
            let theirs = BatchMark::from(&*batch);
            let ours = leader.batch_before(batch.next_offset(), |it| BatchMark::from(&*it));
            match ours.map_err(|error| failed_here(&error))? {
                Some(ours) if ours == theirs => return Ok(true),
                Some(ours) => ours.compare(&theirs)?,
                None => {}
            }
        }
        Ok::<_, Halt>(false)
    });
    if has_common_batch.await? {
        return Ok(());
    }
    if !is_compacted(source, copy).await? {
        let found = format!("The source lacks the copy's records from offset {from} on");
        return Err(recreated(&found));
    }
    // Compaction could explain it. An audit tells whether it does, key by key.
    copy.doubt_keys()
}

async fn is_compacted(source: &SourceCluster, copy: &PartitionCopy) -> Result<bool, Halt> {
    let topic = ConfigResource::Topic(copy.name.topic.to_string());
    let configs = source.cluster.describe_configs(std::slice::from_ref(&topic)).await.all();
    let configs = configs.map_err(|error| Halt::Failed(unavailable(&error)))?;
    let policy = configs[&topic]
        .get(topic_keys::CLEANUP_POLICY.name())
        .and_then(|entry| entry.value.as_deref());
    Ok(policy.is_some_and(|policy| policy.contains("compact")))
}
