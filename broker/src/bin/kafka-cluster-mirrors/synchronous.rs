//! What the tool says of `mode=sync`: on the source, and after a stop.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use ferry_client::Cluster;
use ferry_wire::Timestamp;
use ferry_wire::mirror::{DesiredState, MirrorDescription, MirroredTopic};
use ferry_wire::synchronous::{Attachment, Withdrawal};

/// The last second of the year 9999, after which no time can be printed.
const LAST_SECOND: u64 = 253_402_300_799;

fn time(at: Timestamp) -> String {
    let seconds = at.since(Timestamp(0)).as_secs().min(LAST_SECOND);
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(seconds)).to_string()
}

pub(crate) async fn detach(cluster: &Cluster, mirror: &str) -> Result<String> {
    let count = cluster.detach_mirror(mirror).await?;
    Ok(format!(
        "Detached mirror {mirror}: {count} partition(s) go on without it, and a failover to it may \
         now lose records.\nOnce it has caught up, this cluster waits for it again. To prevent \
         that, set its mode=async.\n"
    ))
}

/// A paragraph on the mirror that this cluster is the source of, if it has one with `mode=sync`.
pub(crate) async fn awaited_mirror(cluster: &Cluster) -> Result<String> {
    let Some(awaited) = cluster.awaited_mirror().await? else { return Ok(String::new()) };
    let mut text = format!(
        "\n{} partition(s) here wait for the synchronous mirror {} of cluster {}.",
        awaited.partition_count, awaited.mirror, awaited.cluster_id
    );
    if let Some(at) = awaited.detached_at.if_set() {
        text += &format!(" It was detached at {}.", time(at));
    }
    Ok(text + "\n")
}

/// A stopped topic only remembers what it was.
pub(crate) fn is_in_sync_mode(topic: &MirroredTopic) -> bool {
    topic.sync.is_on && topic.desired_state != DesiredState::Stopped
}

/// A line for each mirror that has `mode=sync`, on what its partitions' rows cannot show.
pub(crate) fn commits(mirrors: &[MirrorDescription]) -> String {
    let line = |mirror: &MirrorDescription| {
        let since =
            mirror.topics.iter().find(|topic| is_in_sync_mode(topic))?.sync.commits_since.if_set();
        let state =
            since.map_or("not synchronous".into(), |it| format!("synchronous since {}", time(it)));
        Some(format!("\nTransactions and group commits of {}: {state}\n", mirror.name))
    };
    mirrors.iter().filter_map(line).collect()
}

/// What a stop of synchronous topics may have lost.
pub(crate) struct Verdict {
    pub warnings: Vec<String>,
    /// It is empty if anything is known to be in doubt.
    pub assurance: String,
    pub has_commits: bool,
    pub has_records: bool,
}

impl Verdict {
    /// Returns `None` unless the topics had `mode=sync`.
    pub fn of(mirror: &str, topics: &[&MirroredTopic], withdrawal: &Withdrawal) -> Option<Self> {
        let last = topics.iter().filter(|topic| topic.sync.is_on).max_by_key(|topic| topic.run)?;
        let topics = || topics.iter();
        let partitions =
            || topics().flat_map(|topic| topic.partitions.iter().map(move |it| (topic, it)));
        let mut warnings = Vec::new();
        let is_detached = withdrawal.attachment == Attachment::Detached;
        if is_detached {
            let text = "the failover may have lost records: the source was detached, by --detach \
                        or by a failback that has begun since";
            warnings.push(text.into());
        }
        let mut lagging = partitions().filter(|(_, it)| it.synchronous_since.if_set().is_none());
        if let Some((topic, first)) = lagging.next() {
            warnings.push(format!(
                "the failover may have lost records: {} partition(s) were not synchronous, such as \
                 {}-{}",
                lagging.count() + 1,
                topic.name,
                first.partition
            ));
        }
        let has_records = warnings.is_empty();
        let has_commits =
            !is_detached && topics().all(|it| it.sync.commits_since.if_set().is_some());
        if !has_commits {
            let text = "the failover may have lost transactions and group commits, which were not \
                        synchronous";
            warnings.push(text.into());
        }
        for topic in topics().filter(|topic| !topic.sync.skipped_groups.is_empty()) {
            let (name, groups) = (&topic.name, topic.sync.skipped_groups.join(", "));
            let groups = groups.escape_debug();
            warnings
                .push(format!("some groups lack the source's offsets on {name}, such as {groups}"));
        }
        let times = partitions().map(|(_, it)| it.synchronous_since);
        let since = times.fold(last.sync.commits_since, Timestamp::min);
        let mut assurance = String::new();
        if warnings.is_empty() {
            assurance = assure(partitions().count(), since, withdrawal);
        }
        if !withdrawal.is_done {
            warnings.push(format!(
                "the source could not be told of the stop. If it still waits for the mirror, it \
                 acknowledges no write until you fail back, or run kafka-cluster-mirrors --detach \
                 --mirror {mirror} there"
            ));
        }
        Some(Self { warnings, assurance, has_commits, has_records })
    }
}

fn assure(count: usize, since: Timestamp, withdrawal: &Withdrawal) -> String {
    let claim = format!(
        "All {count} partition(s) were synchronous. No write with acks=all, transaction or group \
         commit that the source acknowledged for them before the stop was left behind"
    );
    let scope = "Topics and partitions that the mirror had not found yet are not here, and neither \
                 are the groups that it is set to leave out.";
    if withdrawal.attachment == Attachment::Attached {
        return format!("{claim}. The source waits for this mirror no more.\n{scope}\n");
    }
    format!(
        "{claim}, unless --detach was run on the source after {}. The source could not confirm \
         that it was not.\n{scope}\n",
        time(since)
    )
}
