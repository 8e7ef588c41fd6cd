//! Metadata and DescribeTopicPartitions: where each partition lives.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use ferry_metadata::config::keys;
use ferry_metadata::names::{check_topic_name, is_internal};
use ferry_metadata::records::Partition;
use ferry_metadata::{ClusterImage, Topic};
use ferry_mirror::forwarding::TopicChange;
use ferry_wire::security::Operation;
use ferry_wire::{ApiError, NodeId, TopicId, text, topic_name};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_topic_partitions_response::{
    Cursor, DescribeTopicPartitionsResponsePartition, DescribeTopicPartitionsResponseTopic,
};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{
    BrokerId, DescribeTopicPartitionsRequest, DescribeTopicPartitionsResponse, MetadataRequest,
    MetadataResponse,
};

use super::access::On;
use super::{Context, Handler};

pub(super) fn broker_ids(ids: &[NodeId]) -> Vec<BrokerId> {
    ids.iter().map(|id| BrokerId(id.0)).collect()
}

fn offline(image: &ClusterImage, partition: &Partition) -> Vec<BrokerId> {
    let is_down = |id: &&NodeId| {
        image.broker(**id).is_none_or(|broker| broker.fenced) || !partition.is_online(**id)
    };
    partition.replicas.iter().filter(is_down).map(|id| BrokerId(id.0)).collect()
}

fn leader_error(partition: &Partition) -> i16 {
    partition.leader.known().map_or(ResponseError::LeaderNotAvailable.code(), |_| 0)
}

fn missing_topic_error(name: &str) -> ResponseError {
    check_topic_name(name)
        .map_or_else(|error| error.kind, |()| ResponseError::UnknownTopicOrPartition)
}

impl Handler for MetadataRequest {
    async fn handle(self, context: &Context) -> MetadataResponse {
        let services = &context.services;
        // Version 0 has no null, and asks for every topic by naming none.
        let mut wanted = self.topics.filter(|topics| context.version > 0 || !topics.is_empty());
        let mut not_created = BTreeMap::new();
        if let Some(wanted) = &mut wanted {
            let mut seen = HashSet::new();
            wanted.retain(|topic| seen.insert((topic.topic_id, topic.name.clone())));
            if self.allow_auto_topic_creation
                && services.settings.get(keys::AUTO_CREATE_TOPICS_ENABLE)
            {
                let by_name = wanted.iter().filter(|topic| topic.topic_id.is_nil());
                let names: Vec<_> =
                    by_name.filter_map(|topic| Some(topic.name.as_ref()?.as_str())).collect();
                not_created = create_missing(context, names).await;
            }
        }

        let image = services.metadata.image();
        let mut topics: Vec<_> = match wanted {
            None => (image.topics())
                .filter(|topic| context.allows(Operation::Describe, On::Topic(&topic.name)))
                .map(|topic| describe(&image, topic))
                .collect(),
            Some(wanted) => wanted
                .into_iter()
                .map(|wanted| look_up(context, &image, wanted, &not_created))
                .collect(),
        };
        for topic in &mut topics {
            let is_denied = topic.error_code == ResponseError::TopicAuthorizationFailed.code();
            if let Some(name) = topic.name.as_ref().filter(|name| !is_denied && !name.is_empty()) {
                topic.topic_authorized_operations = context
                    .operations_if(self.include_topic_authorized_operations, On::Topic(name));
            }
        }
        let brokers = image.live_brokers().filter_map(|broker| {
            let endpoint = broker.endpoint(&context.peer.listener)?;
            let described = MetadataResponseBroker::default()
                .with_node_id(broker.id.0.into())
                .with_host(text(&endpoint.host))
                .with_port(endpoint.port.into())
                .with_rack(broker.rack.as_ref().map(text));
            Some(described)
        });
        let operations =
            context.operations_if(self.include_cluster_authorized_operations, On::Cluster);
        MetadataResponse::default()
            .with_brokers(brokers.collect())
            .with_cluster_id(Some(text(services.cluster_id())))
            .with_controller_id(services.id().0.into())
            .with_topics(topics)
            .with_cluster_authorized_operations(operations)
    }
}

/// Returns why each topic that was refused is still missing.
async fn create_missing(context: &Context, mut names: Vec<&str>) -> BTreeMap<String, ApiError> {
    let (image, mut refusals) = (context.services.metadata.image(), BTreeMap::new());
    names.retain(|name| {
        image.topic(name).is_none() && context.allows(Operation::Describe, On::Topic(name))
    });
    names.retain(|name| {
        let denial = context.check_topic_creation(name).err();
        denial.map(|denial| refusals.insert(name.to_string(), denial)).is_none()
    });
    if image.forwarding_mirror().is_some() && !names.is_empty() {
        let changes =
            Vec::from_iter(names.iter().map(|name| TopicChange::Mention(name.to_string())));
        let outcomes = context.forwarder().change_topics(context.moved_client(), &changes, false);
        // Whatever the source has made of a topic, the client finds out by asking again.
        let mut outcomes = outcomes.await.into_iter();
        names.retain(|name| is_internal(name) | outcomes.next().flatten().is_none());
    }
    refusals.extend(context.services.broker.auto_topics.create_missing_topics(&names).await);
    refusals
}

fn look_up(
    context: &Context,
    image: &ClusterImage,
    wanted: MetadataRequestTopic,
    not_created: &BTreeMap<String, ApiError>,
) -> MetadataResponseTopic {
    let missing =
        |error: ResponseError| MetadataResponseTopic::default().with_error_code(error.code());
    let check = |name: &str| {
        context.check(Operation::Describe, On::Topic(name)).map_err(|error| error.kind)
    };
    match (TopicId(wanted.topic_id).known(), wanted.name) {
        (None, Some(name)) => match (check(&name), image.topic(&name)) {
            (Err(denial), _) => missing(denial).with_name(Some(name)),
            (Ok(()), Some(topic)) => describe(image, topic),
            (Ok(()), None) => {
                let error = not_created
                    .get(name.as_str())
                    .map_or_else(|| missing_topic_error(&name), |error| error.kind);
                missing(error).with_is_internal(is_internal(&name)).with_name(Some(name))
            }
        },
        // Versions 10 and 11 have the field for an id, but no way to answer for an unknown one.
        _ if context.version < 12 => missing(ResponseError::InvalidRequest),
        _ => (image.topic_by_id(TopicId(wanted.topic_id)).ok_or(ResponseError::UnknownTopicId))
            .and_then(|topic| check(&topic.name).map(|()| describe(image, topic)))
            .unwrap_or_else(|error| missing(error).with_name(None).with_topic_id(wanted.topic_id)),
    }
}

fn describe(image: &ClusterImage, topic: &Topic) -> MetadataResponseTopic {
    let partitions = topic.partitions.iter().map(|partition| {
        MetadataResponsePartition::default()
            .with_error_code(leader_error(partition))
            .with_partition_index(partition.index)
            .with_leader_id(partition.leader.0.into())
            .with_leader_epoch(partition.leader_epoch.0)
            .with_replica_nodes(broker_ids(&partition.replicas))
            .with_isr_nodes(broker_ids(&partition.isr))
            .with_offline_replicas(offline(image, partition))
    });
    MetadataResponseTopic::default()
        .with_name(Some(topic_name(&topic.name)))
        .with_topic_id(topic.id.0)
        .with_is_internal(is_internal(&topic.name))
        .with_partitions(partitions.collect())
}

impl Handler for DescribeTopicPartitionsRequest {
    async fn handle(self, context: &Context) -> DescribeTopicPartitionsResponse {
        let image = context.services.metadata.image();
        let names: BTreeSet<&str> = if self.topics.is_empty() {
            image
                .topics()
                .map(|topic| &*topic.name)
                .filter(|name| context.allows(Operation::Describe, On::Topic(name)))
                .collect()
        } else {
            self.topics.iter().map(|topic| topic.name.as_str()).collect()
        };
        let (first_name, first_index) = (self.cursor.as_ref())
            .map_or(("", 0), |cursor| (cursor.topic_name.as_str(), cursor.partition_index));
        let cursor_is_sound = first_index >= 0
            && (self.cursor.is_none() || self.topics.is_empty() || names.contains(first_name));
        let failed = |name, error: ResponseError| {
            DescribeTopicPartitionsResponseTopic::default()
                .with_name(Some(topic_name(name)))
                .with_error_code(error.code())
        };
        let mut response = DescribeTopicPartitionsResponse::default();
        if !cursor_is_sound {
            let names = self.topics.iter().map(|topic| topic.name.as_str());
            return response.with_topics(
                names.map(|name| failed(name, ResponseError::InvalidRequest)).collect(),
            );
        }

        let limit = context.services.settings.get(keys::MAX_REQUEST_PARTITION_SIZE_LIMIT);
        let mut room = self.response_partition_limit.clamp(1, limit) as usize;
        for name in names.range(first_name..).copied() {
            if let Err(denial) = context.check(Operation::Describe, On::Topic(name)) {
                response.topics.push(failed(name, denial.kind));
                continue;
            }
            let operations = context.operations_if(true, On::Topic(name));
            let Some(topic) = image.topic(name) else {
                let missing = failed(name, missing_topic_error(name));
                response.topics.push(missing.with_topic_authorized_operations(operations));
                continue;
            };
            let start = if name == first_name { first_index as usize } else { 0 };
            let rest = topic.partitions.get(start..).unwrap_or_default();
            let (page, later) = rest.split_at(rest.len().min(room));
            if room > 0 {
                response.topics.push(
                    describe_page(&image, topic, page).with_topic_authorized_operations(operations),
                );
            }
            if let Some(next) = later.first() {
                let cursor = Cursor::default().with_topic_name(topic_name(name));
                return response.with_next_cursor(Some(cursor.with_partition_index(next.index)));
            }
            room -= page.len();
        }
        response
    }
}

fn describe_page(
    image: &ClusterImage,
    topic: &Topic,
    page: &[Partition],
) -> DescribeTopicPartitionsResponseTopic {
    let partitions = page.iter().map(|partition| {
        DescribeTopicPartitionsResponsePartition::default()
            .with_partition_index(partition.index)
            .with_leader_id(partition.leader.0.into())
            .with_leader_epoch(partition.leader_epoch.0)
            .with_replica_nodes(broker_ids(&partition.replicas))
            .with_isr_nodes(broker_ids(&partition.isr))
            .with_offline_replicas(offline(image, partition))
            .with_eligible_leader_replicas(Some(broker_ids(&partition.eligible)))
            .with_last_known_elr(Some(broker_ids(&partition.last_known_eligible)))
    });
    DescribeTopicPartitionsResponseTopic::default()
        .with_name(Some(topic_name(&topic.name)))
        .with_topic_id(topic.id.0)
        .with_is_internal(is_internal(&topic.name))
        .with_partitions(partitions.collect())
}
