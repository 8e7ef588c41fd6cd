//! One of the two clusters, and the questions that `migrate` puts to either.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ferry_client::{ClientError, Cluster, GroupDescription, OffsetSpec};
use ferry_wire::{Offset, TopicPartition};
use kafka_protocol::ResponseError;

use crate::failure::{Failure, Result};
use crate::journal::{Bounds, ByPartition, Position, Positions};
use crate::playbook::{Endpoint, Filter, Side};

const SLOW_CALL_TIMEOUT: Duration = Duration::from_secs(60);

/// Partition counts, by topic.
pub type Topics = BTreeMap<String, usize>;

pub fn partitions_of(topics: &Topics) -> impl Iterator<Item = TopicPartition> {
    topics.iter().flat_map(|(topic, count)| {
        (0..).take(*count).map(|partition| TopicPartition::new(topic.as_str(), partition))
    })
}

#[derive(Clone)]
pub struct Site {
    pub side: Side,
    pub cluster: Cluster,
}

impl Site {
    pub fn new(side: Side, endpoint: &Endpoint) -> Self {
        Self { side, cluster: Cluster::new(endpoint.client.clone()) }
    }

    /// The same cluster, given at most `limit` for each call.
    pub fn impatient(&self, limit: Duration) -> Self {
        let limit = limit.min(self.cluster.config().api_timeout);
        Self { side: self.side, cluster: self.cluster.with_timeout(limit) }
    }

    /// For calls that have the destination wait on the source, or change every partition.
    pub fn patient(&self) -> Cluster {
        self.cluster.with_timeout(SLOW_CALL_TIMEOUT.max(self.cluster.config().api_timeout))
    }

    pub fn failure(&self, error: ClientError) -> Failure {
        // A broker that has just started may not know every topic yet, but the client waits for that.
        let is_missing = error.kind() == Some(ResponseError::UnknownTopicOrPartition);
        Failure::unfinished(format!("{}: {error}", self.side))
            .passing(error.is_retriable() && !is_missing)
    }

    pub async fn cluster_id(&self) -> Result<String> {
        Ok(self.cluster.metadata_for(&[]).await.map_err(|error| self.failure(error))?.cluster_id)
    }

    /// Every topic that exists now.
    pub async fn topics(&self) -> Result<Topics> {
        let metadata = self.cluster.metadata().await.map_err(|error| self.failure(error))?;
        Ok(metadata.topics.into_iter().map(|(name, t)| (name, t.partitions.len())).collect())
    }

    pub async fn bounds(&self, partitions: &[TopicPartition]) -> Result<ByPartition<Bounds>> {
        let list = async |spec| {
            let answers = self.cluster.list_offsets(partitions, spec).await;
            answers.all().map_err(|error| self.failure(error))
        };
        // In this order, a write between the calls cannot look like an open transaction.
        let ends = list(OffsetSpec::Latest).await?;
        let (stables, starts, written) = tokio::try_join!(
            list(OffsetSpec::LastStable),
            list(OffsetSpec::Earliest),
            list(OffsetSpec::LogEnd)
        )?;
        let bounds = |(place, end): (TopicPartition, Offset)| {
            let (start, stable) = (starts[&place].min(end), stables[&place].min(end));
            let written = written[&place].max(end);
            (place, Bounds { start, stable, end, written })
        };
        Ok(ends.into_iter().map(bounds).collect())
    }

    /// What the chosen groups have committed on the chosen topics.
    pub async fn positions(&self, groups: &Filter, topics: &Filter) -> Result<Positions> {
        let mut names = self.group_names().await?;
        names.retain(|name| groups.names.matches(name));
        let committed = self.cluster.committed_offsets(&names).await.all();
        let mut positions = Positions::new();
        for (group, offsets) in committed.map_err(|error| self.failure(error))? {
            let chosen = offsets.into_iter().filter(|(at, _)| topics.names.matches(&at.topic));
            let chosen: ByPartition<_> = chosen.map(|(at, it)| (at, Position(it.offset))).collect();
            if !chosen.is_empty() {
                positions.insert(group, chosen);
            }
        }
        Ok(positions)
    }

    pub async fn groups(&self) -> Result<BTreeMap<String, GroupDescription>> {
        let names = self.group_names().await?;
        self.cluster.describe_groups(&names).await.all().map_err(|error| self.failure(error))
    }

    /// Each group with members that may be reading one of `topics`, and one such topic.
    pub async fn readers_of(&self, topics: &BTreeSet<&str>) -> Result<Vec<Readers>> {
        let readers = self.groups().await?.into_iter().filter_map(|(group, description)| {
            let topic = topics.iter().find(|topic| description.may_consume(topic))?;
            let hosts = description.members.iter().map(|member| {
                format!("{} at {}", member.client_id, member.client_host.trim_start_matches('/'))
            });
            Some(Readers { group, topic: (*topic).to_owned(), members: hosts.collect() })
        });
        Ok(readers.collect())
    }

    async fn group_names(&self) -> Result<Vec<String>> {
        let groups = self.cluster.list_groups().await.map_err(|error| self.failure(error))?;
        Ok(groups.into_keys().collect())
    }
}

pub struct Readers {
    pub group: String,
    pub topic: String,
    pub members: Vec<String>,
}
