//! One of the two clusters, and the questions that `migrate` puts to either.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use ferry_client::{
    BrokerMetadata, ClientError, Cluster, CommittedOffset, ConfigResource, ConfigSource, Configs,
    GroupDescription, Metadata, OffsetSpec,
};
use ferry_wire::security::{Acl, AclFilter};
use ferry_wire::{NodeId, TopicPartition};
use futures::future::try_join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::DescribeLogDirsRequest;

use crate::clients::describe;
use crate::failure::{Failure, Finding, Result};
use crate::journal::{Bounds, ByPartition, History, Overrides, Position, Positions};
use crate::lease;
use crate::playbook::{Filter, Playbook, Side};
use crate::report::words::some_of;

const SLOW_CALL_TIMEOUT: Duration = Duration::from_secs(60);

type Answer<T> = std::result::Result<T, ClientError>;

/// Partition counts, by topic.
pub type Topics = BTreeMap<String, usize>;

pub fn partitions_of(topics: &Topics) -> impl Iterator<Item = TopicPartition> {
    topics.iter().flat_map(|(topic, count)| {
        (0..).take(*count).map(|partition| TopicPartition::new(topic.as_str(), partition))
    })
}

pub fn value<'a>(configs: &'a Configs, key: &str) -> Option<&'a str> {
    configs.get(key)?.value.as_deref()
}

/// What is set on a topic itself.
pub fn overrides(configs: &Configs) -> Overrides {
    let own = configs.iter().filter(|(_, entry)| entry.source == ConfigSource::Topic);
    own.filter_map(|(key, entry)| Some((key.clone(), entry.value.clone()?))).collect()
}

#[derive(Clone)]
pub struct Site {
    pub side: Side,
    pub cluster: Cluster,
    /// The playbook's topics. No other topic's trouble may hold a migration up.
    selection: Arc<Filter>,
}

impl Site {
    pub fn new(side: Side, playbook: &Playbook) -> Self {
        let endpoint = match side {
            Side::Source => &playbook.source,
            Side::Destination => &playbook.destination,
        };
        let selection = Arc::new(playbook.topics.clone());
        Self { side, cluster: Cluster::new(endpoint.client.clone()), selection }
    }

    /// The same cluster, given at most `limit` for each call.
    pub fn impatient(&self, limit: Duration) -> Self {
        let limit = limit.min(self.cluster.config().api_timeout);
        Self { cluster: self.cluster.with_timeout(limit), ..self.clone() }
    }

    /// The same cluster, with the next call going to this broker.
    pub fn through(&self, address: &str) -> Self {
        let mut config = self.cluster.config().clone();
        config.bootstrap_servers = vec![address.to_owned()];
        Self { cluster: Cluster::new(config), ..self.clone() }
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

    /// The cluster's id, unless the journal knows this side by another.
    pub async fn pinned_id(&self, history: &History) -> Result<String> {
        let (side, id) = (self.side, self.cluster_id().await?);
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
                Err(Failure { is_stranger: true, ..failure })
            }
        }
    }

    pub async fn metadata(&self) -> Result<Metadata> {
        let whole = async || {
            let (metadata, errors) = self.cluster.survey(None).await?;
            let matters = |(topic, error): &(String, ClientError)| {
                self.selection.matches(topic)
                    && error.kind() != Some(ResponseError::UnknownTopicOrPartition)
            };
            errors.into_iter().find(matters).map_or(Ok(metadata), |(_, error)| Err(error))
        };
        self.cluster.retrying(whole).await.map_err(|error| self.failure(error))
    }

    /// The metadata, and the error of each topic that is missing from it.
    pub async fn survey(&self) -> Result<(Metadata, BTreeMap<String, ClientError>)> {
        let surveyed = self.cluster.retrying(|| self.cluster.survey(None)).await;
        surveyed.map_err(|error| self.failure(error))
    }

    async fn brokers(&self) -> Result<Vec<(NodeId, BrokerMetadata)>> {
        let metadata = self.cluster.metadata_for(&[]).await.map_err(|error| self.failure(error))?;
        Ok(metadata.brokers.into_iter().collect())
    }

    /// False for Apache Kafka.
    pub async fn can_mirror(&self) -> Result<bool> {
        match self.cluster.list_mirrors().await {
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
        let found = self.cluster.describe_configs(&resources).await.all();
        Ok(names
            .into_iter()
            .zip(found.map_err(|error| self.failure(error))?.into_values())
            .collect())
    }

    /// Each broker's. It is empty if this client may not see them.
    pub async fn all_broker_configs(&self) -> Result<Vec<Configs>> {
        let brokers = self.brokers().await?.into_iter();
        let all: Vec<_> = brokers.map(|(id, _)| ConfigResource::Broker(id)).collect();
        match self.cluster.describe_configs(&all).await.all() {
            Err(error) if is_denied(&error) => Ok(Vec::new()),
            found => Ok(found.map_err(|error| self.failure(error))?.into_values().collect()),
        }
    }

    /// Those of one broker, which stands for all. Empty if this client may not see them.
    pub async fn broker_configs(&self) -> Result<Configs> {
        Ok(self.all_broker_configs().await?.into_iter().next().unwrap_or_default())
    }

    /// `None` if the cluster has no authorizer.
    pub async fn acls(&self) -> Result<Option<BTreeSet<Acl>>> {
        self.acls_if_any().await.map_err(|error| self.failure(error))
    }

    pub async fn acls_if_any(&self) -> Answer<Option<BTreeSet<Acl>>> {
        match self.cluster.describe_acls(&AclFilter::ALL).await {
            Ok(acls) => Ok(Some(acls)),
            Err(ClientError::Unsupported { .. }) => Ok(None),
            Err(error) if error.kind() == Some(ResponseError::SecurityDisabled) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// `None` if this client may not see them.
    pub async fn disks(&self) -> Result<Option<Disks>> {
        let request = &DescribeLogDirsRequest::default().with_topics(None);
        let asked = self.brokers().await?.into_iter().map(async |(_, broker)| {
            let ask =
                || async { self.cluster.connection(&broker.address).await?.send(request).await };
            self.cluster.retrying(ask).await.map_err(|error| self.failure(error))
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
                        let place =
                            TopicPartition::new(topic.name.as_str(), partition.partition_index);
                        let size = disks.sizes.entry(place).or_default();
                        *size = partition.partition_size.max(0).unsigned_abs().max(*size);
                    }
                }
            }
        }
        Ok(Some(disks))
    }

    pub async fn bounds(&self, partitions: &[TopicPartition]) -> Result<ByPartition<Bounds>> {
        let each = self.bounds_of_each(partitions).await.into_iter();
        each.map(|(place, it)| Ok((place, it.map_err(|error| self.failure(error))?))).collect()
    }

    pub async fn bounds_of_each(
        &self,
        partitions: &[TopicPartition],
    ) -> BTreeMap<TopicPartition, Answer<Bounds>> {
        let list =
            async |places, spec| BTreeMap::from_iter(self.cluster.list_offsets(places, spec).await);
        // In this order, a write between the calls cannot look like an open transaction.
        let ends = list(partitions, OffsetSpec::Latest).await;
        let led: Vec<_> = ends.iter().filter(|it| it.1.is_ok()).map(|it| it.0.clone()).collect();
        let (stables, starts, written) = tokio::join!(
            list(&led, OffsetSpec::LastStable),
            list(&led, OffsetSpec::Earliest),
            list(&led, OffsetSpec::LogEnd)
        );
        let bounds = |place: &TopicPartition, end| {
            Ok(Bounds {
                start: starts[place].clone()?.min(end),
                stable: stables[place].clone()?.min(end),
                end,
                written: written[place].clone()?.max(end),
            })
        };
        ends.into_iter()
            .map(|(place, end)| (place.clone(), end.and_then(|it| bounds(&place, it))))
            .collect()
    }

    /// What the chosen groups have committed on the chosen topics.
    pub async fn positions(&self, groups: &Filter, topics: &Filter) -> Result<Positions> {
        let mut names = self.group_names().await?;
        names.retain(|name| groups.matches(name));
        self.positions_of(&names, topics).await
    }

    /// What any group has committed on the chosen topics.
    pub async fn commit(&self, positions: &Positions) -> Result<()> {
        for (group, positions) in positions {
            let offsets = positions.iter().map(|(place, Position(offset))| {
                let metadata = String::new();
                (place.clone(), CommittedOffset { offset: *offset, leader_epoch: None, metadata })
            });
            let committed = self.cluster.commit_offsets(group, &offsets.collect()).await;
            committed.map_err(|error| self.failure(error))?;
        }
        Ok(())
    }

    pub async fn all_positions(&self, topics: &Filter) -> Result<Positions> {
        self.positions_of(&self.group_names().await?, topics).await
    }

    pub async fn positions_of(&self, groups: &[String], topics: &Filter) -> Result<Positions> {
        let committed = self.cluster.committed_offsets(groups).await.all();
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
        self.cluster.describe_groups(&names).await.all().map_err(|error| self.failure(error))
    }

    /// Each group with members that may be reading one of `topics`, and one such topic.
    pub async fn readers_of(&self, topics: &BTreeSet<&str>) -> Result<Vec<Readers>> {
        let readers = self.groups().await?.into_iter().filter_map(|(group, description)| {
            if description.protocol_type == lease::PROTOCOL_TYPE {
                return None;
            }
            let topic = topics.iter().find(|topic| description.may_consume(topic))?;
            let hosts = description.members.iter().map(|member| {
                format!(
                    "{} at {}",
                    describe::name(&member.client_id),
                    member.client_host.trim_start_matches('/')
                )
            });
            Some(Readers { group, topic: (*topic).to_owned(), members: hosts.collect() })
        });
        Ok(readers.collect())
    }

    pub async fn group_names(&self) -> Result<Vec<String>> {
        let groups = self.cluster.list_groups().await.map_err(|error| self.failure(error))?;
        Ok(groups.into_iter().collect())
    }
}

pub struct Readers {
    pub group: String,
    pub topic: String,
    pub members: Vec<String>,
}

impl Readers {
    pub fn finding(&self, site: &Site) -> Finding {
        let what = format!("still consumed on the {}, by {}", site.side, some_of(&self.members));
        Finding::of_topic(&self.topic, what).in_group(&self.group)
    }
}

pub struct Disks {
    /// Of each partition's largest replica, in bytes.
    pub sizes: BTreeMap<TopicPartition, u64>,
    /// Over all brokers. Kafka tells it from 3.3 on.
    pub free: Option<u64>,
}

impl Disks {
    pub fn size_of(&self, is_wanted: impl Fn(&str) -> bool) -> u64 {
        let wanted = self.sizes.iter().filter(|(place, _)| is_wanted(&place.topic));
        wanted.map(|(_, size)| *size).fold(0, u64::saturating_add)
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
