//! Whether a copy is known to be of the log that the source has now.
//!
//! Configs and group offsets are matched by a topic's name. Those of a topic that was re-created
//! must not reach our copy of the old one: a short retention would destroy it.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use ferry_metadata::Topic;
use ferry_wire::TopicPartition;
use futures::future::join_all;
use tokio::time::{Instant, sleep};

use crate::channel::{MirrorChannel, RETRY_PAUSE};
use crate::protocol::calls::{DescribeMirrorLogsRequest, MirrorLogStatus, PartitionName};

/// A leader that died is replaced within its session's time-out.
const ELECTION_TIME: Duration = Duration::from_secs(12);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Patience {
    None,
    /// Waits for each partition to have a leader that answers.
    ForLeaders,
    /// Also waits for each partition to hear from the source, or to fail to.
    ForSource,
}

pub(crate) type LogStatuses = HashMap<TopicPartition, MirrorLogStatus>;

/// Asks the partitions' leaders. A partition whose leader does not answer is left out.
pub(crate) async fn gather(
    channel: &MirrorChannel,
    mut names: Vec<TopicPartition>,
    patience: Patience,
) -> LogStatuses {
    let (mut found, deadline) = (LogStatuses::new(), Instant::now() + ELECTION_TIME);
    loop {
        let image = channel.metadata.image();
        let mut by_leader = BTreeMap::<_, Vec<_>>::new();
        for name in &names {
            if let Some(leader) = image.partition(name).and_then(|it| it.leader.known()) {
                let name =
                    PartitionName { topic: name.topic.to_string(), partition: name.partition };
                by_leader.entry(leader).or_default().push(name);
            }
        }
        let (metadata_end, settle) = (image.end_offset(), patience == Patience::ForSource);
        let asked = by_leader.into_iter().map(|(leader, partitions)| {
            channel.ask(leader, DescribeMirrorLogsRequest { metadata_end, partitions, settle })
        });
        for log in join_all(asked).await.into_iter().flatten().flat_map(|reply| reply.logs) {
            found.insert(TopicPartition::new(log.name.topic.as_str(), log.name.partition), log);
        }
        names.retain(|name| !found.contains_key(name));
        if names.is_empty() || patience == Patience::None || Instant::now() > deadline {
            return found;
        }
        sleep(RETRY_PAUSE).await;
    }
}

/// Returns whether some partition of the topic matches the source, and all have told that they may.
pub(crate) fn is_same_topic(topic: &Topic, statuses: &LogStatuses) -> bool {
    let logs = || topic.partitions.iter().map(|each| statuses.get(&topic.name_of(each)));
    logs().flatten().any(|log| log.confirmed) && logs().all(|log| log.is_some_and(|it| !it.refuted))
}
