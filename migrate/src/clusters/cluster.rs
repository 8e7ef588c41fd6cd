//! One of the two clusters, and the calls that `migrate` makes of either.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use ferry_client::{
    BrokerMetadata, ClientError, Cluster as ClusterClient, CommittedOffset, ConfigResource,
    Configs, GroupDescription, Metadata, OffsetSpec,
};
use ferry_wire::security::Acl;
use ferry_wire::{NodeId, TopicPartition};
use futures::future::try_join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::DescribeLogDirsRequest;

use crate::failure::{Failure, Result};
use crate::finding::Finding;
use crate::journal::{Bounds, ByPartition, History, Position, Positions};
use crate::judge::clients::describe::member_at_host;
use crate::judge::{self, Disks, Topics, Unseen};
use crate::playbook::{Filter, Playbook, Side};
use crate::words::some_of;

const SLOW_CALL_TIMEOUT: Duration = Duration::from_secs(60);

type Answer<T> = std::result::Result<T, ClientError>;

#[derive(Clone)]
pub struct Cluster {
    pub side: Side,
    /// The connections to its brokers. `Cluster` adds the side to their errors, and the calls that
    /// `migrate` makes of either side.
    pub client: ClusterClient,
    /// The playbook's topics. No other topic's trouble may hold a migration up.
    selection: Arc<Filter>,
}

impl Cluster {
    pub fn new(side: Side, playbook: &Playbook) -> Self {
        let endpoint = match side {
            Side::Source => &playbook.source,
            Side::Destination => &playbook.destination,
        };
        let selection = Arc::new(playbook.topics.clone());
        Self { side, client: ClusterClient::new(endpoint.client.clone()), selection }
    }

    /// Returns the same cluster, given at most `limit` for each call.
    pub fn impatient(&self, limit: Duration) -> Self {
        let limit = limit.min(self.client.config().api_timeout);
        Self { client: self.client.with_timeout(limit), ..self.clone() }
    }

    /// Returns a client for calls that have the destination wait on the source, or that change
    /// every partition.
    pub fn patient(&self) -> ClusterClient {
        self.client.with_timeout(SLOW_CALL_TIMEOUT.max(self.client.config().api_timeout))
    }

    pub fn failure(&self, error: ClientError) -> Failure {
        // A broker that has just started may not know every topic yet, but the client waits for
        // that.
        let is_missing = error.kind() == Some(ResponseError::UnknownTopicOrPartition);
        Failure::unfinished(format!("{}: {error}", self.side))
            .passing(error.is_retriable() && !is_missing)
    }

    pub async fn cluster_id(&self) -> Result<String> {
        Ok(self.client.metadata_for(&[]).await.map_err(|error| self.failure(error))?.cluster_id)
    }

    /// The cluster's id, unless the journal knows this side by another.
    pub async fn pinned_id(&self, history: &History) -> Result<String> {
        let side = self.side;
        let id = self.cluster_id().await?;
        match history.cluster_ids.get(&side).filter(|pinned| **pinned != id) {
            None => Ok(id),
            Some(pinned) => {
                let message = format!(
                    "the {side} is now cluster {id}, but this migration began with {pinned}"
                );
                let failure = Failure::found(message).remedy(format!(
                    "Point `{side}` at that cluster again. To migrate between other clusters, give \
                     the playbook another `name`, or give a new --state-dir."
                ));
                Err(Failure { is_other_cluster: true, ..failure })
            }
        }
    }

    pub async fn metadata(&self) -> Result<Metadata> {
        let whole = async || {
            let (metadata, errors) = self.client.survey(None).await?;
            let matters = |(topic, error): &(String, ClientError)| {
                self.selection.matches(topic)
                    && error.kind() != Some(ResponseError::UnknownTopicOrPartition)
            };
            errors.into_iter().find(matters).map_or(Ok(metadata), |(_, error)| Err(error))
        };
        self.client.retrying(whole).await.map_err(|error| self.failure(error))
    }

    /// The metadata, and the error of each topic that is missing from it.
    pub async fn metadata_with_errors(&self) -> Result<(Metadata, BTreeMap<String, ClientError>)> {
        let surveyed = self.client.retrying(|| self.client.survey(None)).await;
        surveyed.map_err(|error| self.failure(error))
    }

    async fn brokers(&self) -> Result<Vec<(NodeId, BrokerMetadata)>> {
        let metadata = self.client.metadata_for(&[]).await.map_err(|error| self.failure(error))?;
        Ok(metadata.brokers.into_iter().collect())
    }

    /// Whether the cluster has the mirror calls. Apache Kafka does not.
    pub async fn can_mirror(&self) -> Result<bool> {
        match self.client.list_mirrors().await {
            Ok(_) => Ok(true),
            Err(ClientError::Unsupported { .. }) => Ok(false),
            Err(error) => Err(self.failure(error)),
        }
    }

    /// Every topic that exists now.
    pub async fn topics(&self) -> Result<Topics> {
        let topics = self.metadata().await?.topics;
        Ok(topics.into_iter().map(|(name, topic)| (name, topic.partitions.len())).collect())
    }

    pub async fn topic_configs(
        &self,
        topics: impl IntoIterator<Item: Into<String>>,
    ) -> Result<BTreeMap<String, Configs>> {
        let names: BTreeSet<String> = topics.into_iter().map(Into::into).collect();
        let resources: Vec<_> = names.iter().cloned().map(ConfigResource::Topic).collect();
        let found = self.client.describe_configs(&resources).await.all();
        Ok(names
            .into_iter()
            .zip(found.map_err(|error| self.failure(error))?.into_values())
            .collect())
    }

    /// Returns each broker's configs. It is empty if this client may not see them.
    pub async fn all_broker_configs(&self) -> Result<Vec<Configs>> {
        let brokers = self.brokers().await?.into_iter();
        let all: Vec<_> = brokers.map(|(id, _)| ConfigResource::Broker(id)).collect();
        match self.client.describe_configs(&all).await.all() {
            Err(error) if is_denied(&error) => Ok(Vec::new()),
            found => Ok(found.map_err(|error| self.failure(error))?.into_values().collect()),
        }
    }

    /// Returns the configs of one broker, which stands for all. It is empty if this client may not
    /// see them.
    pub async fn broker_configs(&self) -> Result<Configs> {
        Ok(self.all_broker_configs().await?.into_iter().next().unwrap_or_default())
    }

    /// Returns `None` if the cluster has no authorizer.
    pub async fn acls(&self) -> Result<Option<BTreeSet<Acl>>> {
        self.client.acls_if_any().await.map_err(|error| self.failure(error))
    }

    /// Returns `None` if this client may not see them.
    pub async fn disks(&self) -> Result<Option<Disks>> {
        let request = &DescribeLogDirsRequest::default().with_topics(None);
        let asked = self.brokers().await?.into_iter().map(async |(_, broker)| {
            let ask =
                || async { self.client.connection(&broker.address).await?.send(request).await };
            self.client.retrying(ask).await.map_err(|error| self.failure(error))
        });
        let mut disks = Disks { sizes: BTreeMap::new(), free: Some(0) };
        for folders in try_join_all(asked).await?.into_iter().map(|reply| reply.results) {
            // That is how a broker refuses.
            if folders.is_empty() {
                return Ok(None);
            }
            for folder in folders.iter().filter(|folder| folder.error_code == 0) {
                let free = u64::try_from(folder.usable_bytes).ok();
                disks.free = disks.free.zip(free).map(|(sum, free)| sum.saturating_add(free));
                for topic in &folder.topics {
                    for partition in &topic.partitions {
                        let topic_partition =
                            TopicPartition::new(topic.name.as_str(), partition.partition_index);
                        let size = disks.sizes.entry(topic_partition).or_default();
                        *size = partition.partition_size.max(0).unsigned_abs().max(*size);
                    }
                }
            }
        }
        Ok(Some(disks))
    }

    pub async fn bounds(&self, partitions: &[TopicPartition]) -> Result<ByPartition<Bounds>> {
        let each = self.bounds_of_each(partitions).await.into_iter();
        each.map(|(partition, it)| Ok((partition, it.map_err(|error| self.failure(error))?)))
            .collect()
    }

    pub async fn bounds_of_each(
        &self,
        partitions: &[TopicPartition],
    ) -> BTreeMap<TopicPartition, Answer<Bounds>> {
        let list = async |topic_partitions, spec| {
            BTreeMap::from_iter(self.client.list_offsets(topic_partitions, spec).await)
        };
        // In this order, a write between the calls cannot look like an open transaction.
        let ends = list(partitions, OffsetSpec::Latest).await;
        let led: Vec<_> = ends.iter().filter(|it| it.1.is_ok()).map(|it| it.0.clone()).collect();
        let (stables, starts, written) = tokio::join!(
            list(&led, OffsetSpec::LastStable),
            list(&led, OffsetSpec::Earliest),
            list(&led, OffsetSpec::LogEnd)
        );
        let bounds = |partition: &TopicPartition, end| {
            Ok(Bounds {
                start: starts[partition].clone()?.min(end),
                stable: stables[partition].clone()?.min(end),
                end,
                written: written[partition].clone()?.max(end),
            })
        };
        ends.into_iter()
            .map(|(partition, end)| (partition.clone(), end.and_then(|it| bounds(&partition, it))))
            .collect()
    }

    /// What the chosen groups have committed on the chosen topics.
    pub async fn positions(&self, groups: &Filter, topics: &Filter) -> Result<Positions> {
        let mut names = self.group_names().await?;
        names.retain(|name| groups.matches(name));
        self.positions_of(&names, topics).await
    }

    /// Commits these positions for their groups.
    pub async fn commit(&self, positions: &Positions) -> Result<()> {
        for (group, positions) in positions {
            let offsets = positions.iter().map(|(partition, Position(offset))| {
                let metadata = String::new();
                (
                    partition.clone(),
                    CommittedOffset { offset: *offset, leader_epoch: None, metadata },
                )
            });
            let committed = self.client.commit_offsets(group, &offsets.collect()).await;
            committed.map_err(|error| self.failure(error))?;
        }
        Ok(())
    }

    /// What any group has committed on the chosen topics.
    pub async fn all_positions(&self, topics: &Filter) -> Result<Positions> {
        self.positions_of(&self.group_names().await?, topics).await
    }

    pub async fn positions_of(&self, groups: &[String], topics: &Filter) -> Result<Positions> {
        let committed = self.client.committed_offsets(groups).await.all();
        let mut positions = Positions::new();
        for (group, offsets) in committed.map_err(|error| self.failure(error))? {
            let chosen = offsets.into_iter().filter(|(at, _)| topics.matches(&at.topic));
            let chosen: ByPartition<_> = chosen.map(|(at, it)| (at, Position(it.offset))).collect();
            if !chosen.is_empty() {
                positions.insert(group, chosen);
            }
        }
        Ok(positions)
    }

    pub async fn groups(&self) -> Result<BTreeMap<String, GroupDescription>> {
        let names = self.group_names().await?;
        self.client.describe_groups(&names).await.all().map_err(|error| self.failure(error))
    }

    /// Returns each group with members that may be reading one of `topics`, and one such topic.
    pub async fn readers_of(&self, topics: &BTreeSet<&str>) -> Result<Vec<Readers>> {
        let readers = self.groups().await?.into_iter().filter_map(|(group, description)| {
            if judge::is_own_group(&group, &description) {
                return None;
            }
            let topic = topics.iter().find(|topic| description.may_consume(topic))?;
            let hosts = description.members.iter().map(member_at_host);
            Some(Readers { group, topic: (*topic).to_owned(), members: hosts.collect() })
        });
        Ok(readers.collect())
    }

    pub async fn group_names(&self) -> Result<Vec<String>> {
        let groups = self.client.list_groups().await.map_err(|error| self.failure(error))?;
        Ok(groups.into_iter().collect())
    }

    /// A broker checks the right before it looks for the topic, so this works for any name.
    pub async fn denied_topics(&self, names: Vec<String>) -> Result<BTreeSet<String>> {
        if names.is_empty() {
            return Ok(BTreeSet::new());
        }
        let surveyed = self.client.retrying(|| self.client.survey(Some(&names))).await;
        let errors = surveyed.map_err(|error| self.failure(error))?.1;
        Ok(errors.into_iter().filter(|(_, error)| is_denied(error)).map(|(name, _)| name).collect())
    }

    pub async fn is_denied_topic(&self, name: &str) -> Result<bool> {
        Ok(!self.denied_topics(vec![name.to_owned()]).await?.is_empty())
    }

    /// The error as a fact for the account.
    pub fn unseen(&self, error: ClientError) -> Unseen {
        Unseen { is_denied: is_denied(&error), ..self.failure(error).into() }
    }
}

pub struct Readers {
    pub group: String,
    pub topic: String,
    pub members: Vec<String>,
}

impl Readers {
    pub fn finding(&self, cluster: &Cluster) -> Finding {
        let what = format!("still consumed on the {}, by {}", cluster.side, some_of(&self.members));
        Finding::of_topic(&self.topic, what).in_group(&self.group)
    }
}

pub fn is_denied(error: &ClientError) -> bool {
    use ResponseError::{
        ClusterAuthorizationFailed, GroupAuthorizationFailed, TopicAuthorizationFailed,
    };
    matches!(
        error.kind(),
        Some(ClusterAuthorizationFailed | GroupAuthorizationFailed | TopicAuthorizationFailed)
    )
}
