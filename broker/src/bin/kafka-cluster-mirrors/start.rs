//! `--start`: starts topics, and says what that cut from the logs that were here before.

use std::time::Duration;

use anyhow::{Result, bail};
use ferry_client::Cluster;
use ferry_wire::mirror::{MirrorState, MirroredPartition, StartMirrorRequest};
use tokio::time::{Instant, sleep};

use crate::describe::{notes, partitions};
use crate::{POLL_INTERVAL, summary, warn};

const ALIGNMENT_TIMEOUT: Duration = Duration::from_secs(60);
const SAVED: &str = "each partition's leader has saved those records in TOPIC-PARTITION/truncated, \
                     under its log.dirs";

pub(crate) async fn start(cluster: &Cluster, request: &StartMirrorRequest) -> Result<String> {
    let reply = cluster.start_mirror_with(request).await?;
    warn(&reply.warnings);
    let deadline = Instant::now() + ALIGNMENT_TIMEOUT;
    while !reply.reused.is_empty() {
        let now = cluster.describe_mirrors(Some(&request.mirror)).await?;
        let reused =
            || partitions(&now).filter(|(_, topic, _)| reply.reused.iter().any(|it| it == topic));
        let stuck = reused().find(|(_, _, each)| each.needs_operator);
        match stuck.or_else(|| reused().find(|(_, _, each)| !is_aligned(each))) {
            None => {
                warn(&reused().flat_map(|(_, topic, each)| notes(topic, each)).collect::<Vec<_>>());
                if !request.force && reused().any(|(_, _, each)| !each.truncated_ranges.is_empty())
                {
                    warn(&[SAVED.into()]);
                }
                break;
            }
            Some((_, topic, each)) if each.needs_operator || Instant::now() > deadline => bail!(
                "the topics are read-only now, but {topic}-{} is not being copied: it is {}. {}",
                each.partition,
                each.state,
                each.error_message.as_deref().unwrap_or("The start goes on; see --describe.")
            ),
            Some(_) => sleep(POLL_INTERVAL).await,
        }
    }
    Ok(summary(&reply.topics, "Started", "Already started"))
}

/// A broker whose metadata trails still shows the last run, as stopped.
fn is_aligned(partition: &MirroredPartition) -> bool {
    use MirrorState::{EpochFencing, Mirroring, Paused, Pausing};
    matches!(partition.state, EpochFencing | Mirroring | Pausing | Paused)
}
