//! CreateTopics, DeleteTopics and CreatePartitions.

use std::sync::Arc;

use ferry_cluster::MAX_NEW_PARTITIONS;
use ferry_metadata::config::{Layers, Overrides, TOPIC_CONFIGS, keys};
use ferry_metadata::names::is_internal;
use ferry_metadata::{Controller, NewTopic, Placement, ReplicaAssignment, Topic};
use ferry_wire::security::Operation;
use ferry_wire::{ApiError, NodeId, TopicId, random_uuid, text, topic_name};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::create_topics_response::{
    CreatableTopicConfigs, CreatableTopicResult,
};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{
    BrokerId, CreatePartitionsRequest, CreatePartitionsResponse, CreateTopicsRequest,
    CreateTopicsResponse, DeleteTopicsRequest, DeleteTopicsResponse,
};
use kafka_protocol::protocol::Request;

use super::access::On;
use super::{Context, Handler, duplicates, invalid, outcome};

/// The APIs that count against `controller_mutation_rate`.
pub(super) const MUTATIONS: [i16; 3] =
    [CreateTopicsRequest::KEY, DeleteTopicsRequest::KEY, CreatePartitionsRequest::KEY];

fn named_twice() -> ApiError {
    invalid("The request names this topic more than once.")
}

fn too_many_partitions() -> ApiError {
    let message =
        format!("One request may create at most {MAX_NEW_PARTITIONS} partitions: split it.");
    ApiError::new(ResponseError::PolicyViolation, message)
}

pub(super) fn replicas(brokers: &[BrokerId]) -> ReplicaAssignment {
    brokers.iter().map(|id| NodeId(id.0)).collect()
}

impl Handler for CreateTopicsRequest {
    async fn handle(self, context: &Context) -> CreateTopicsResponse {
        let services = &context.services;
        let repeated = duplicates(self.topics.iter().map(|topic| &topic.name));
        let mut wanted: Vec<_> = (self.topics.iter())
            .map(|topic| {
                if repeated.contains(&topic.name) {
                    Err(named_twice())
                } else {
                    context
                        .check_topic_creation(&topic.name)
                        .and_then(|()| new_topic(topic, &services.config.settings()))
                }
            })
            .collect();
        let partitions = wanted.iter().flatten().map(|topic| match &topic.placement {
            Placement::Spread { partitions, .. } => usize::try_from(*partitions).unwrap_or(0),
            Placement::Manual(assignments) => assignments.len(),
        });
        if partitions.sum::<usize>() > MAX_NEW_PARTITIONS {
            wanted.fill(Err(too_many_partitions()));
        }

        let (asker, is_trial) = (context.clone(), self.validate_only);
        let create = move |controller: &mut Controller, topic: Result<NewTopic, ApiError>| {
            let topic = topic?;
            asker.mutate(6, || {
                controller.create_topic(&topic)?;
                let created = controller.topic(&topic.name)?;
                let partitions = if is_trial { 0 } else { created.partitions.len() };
                Ok((created, partitions))
            })
        };
        let results = services.controller.decide_each(wanted, self.validate_only, create).await;
        let image = services.metadata.image();
        let topics = self.topics.into_iter().zip(results).map(|(asked, result)| {
            let (code, message) = outcome(&result);
            let answer = CreatableTopicResult::default()
                .with_name(asked.name)
                .with_error_code(code)
                .with_error_message(message);
            match result {
                Ok(topic) if context.allows(Operation::DescribeConfigs, On::Topic(&topic.name)) => {
                    describe_created(answer, &topic, services.settings.layers(&image))
                }
                Ok(topic) if context.version >= 5 => answer
                    .with_topic_id(topic.id.0)
                    .with_topic_config_error_code(ResponseError::TopicAuthorizationFailed.code()),
                _ => answer,
            }
        });
        CreateTopicsResponse::default().with_topics(topics.collect())
    }
}

fn new_topic(asked: &CreatableTopic, settings: &Layers<'_>) -> Result<NewTopic, ApiError> {
    let placement = if asked.assignments.is_empty() {
        Placement::Spread {
            partitions: match asked.num_partitions {
                -1 => settings.get(keys::NUM_PARTITIONS),
                given => given,
            },
            replication_factor: match asked.replication_factor {
                -1 => settings.get(keys::DEFAULT_REPLICATION_FACTOR),
                given => given,
            },
        }
    } else if (asked.num_partitions, asked.replication_factor) != (-1, -1) {
        return Err(invalid(
            "Give either an assignment, or a partition count and a replication factor.",
        ));
    } else {
        let mut assignments: Vec<_> = asked.assignments.iter().collect();
        assignments.sort_by_key(|assignment| assignment.partition_index);
        if !(0..).zip(&assignments).all(|(index, assignment)| assignment.partition_index == index) {
            let message = "An assignment must number its partitions from 0, with none left out.";
            return Err(ApiError::new(ResponseError::InvalidReplicaAssignment, message));
        }
        Placement::Manual(
            assignments.iter().map(|assignment| replicas(&assignment.broker_ids)).collect(),
        )
    };
    let configs = asked.configs.iter().map(|config| match &config.value {
        Some(value) => Ok((config.name.to_string(), value.to_string())),
        None => Err(ApiError::new(
            ResponseError::InvalidConfig,
            format!("{} needs a value.", config.name),
        )),
    });
    let configs = configs.collect::<Result<Overrides, _>>()?;
    Ok(NewTopic { name: asked.name.to_string(), id: TopicId(random_uuid()), placement, configs })
}

fn describe_created(
    answer: CreatableTopicResult,
    topic: &Topic,
    broker: Layers<'_>,
) -> CreatableTopicResult {
    let layers = broker.for_topic(&topic.configs);
    let configs = TOPIC_CONFIGS.iter().filter_map(|definition| {
        let setting = *layers.settings(definition).first()?;
        let config = CreatableTopicConfigs::default()
            .with_name(text(definition.name))
            .with_value(Some(text(setting.value())))
            .with_config_source(setting.source as i8);
        Some(config)
    });
    answer
        .with_topic_id(topic.id.0)
        .with_num_partitions(topic.partitions.len() as i32)
        .with_replication_factor(
            topic.partitions.first().map_or(0, |first| first.replicas.len() as i16),
        )
        .with_configs(Some(configs.collect()))
}

impl Handler for DeleteTopicsRequest {
    async fn handle(self, context: &Context) -> DeleteTopicsResponse {
        let by_name = self
            .topic_names
            .into_iter()
            .map(|name| DeleteTopicState::default().with_name(Some(name)));
        let asked: Vec<_> = self.topics.into_iter().chain(by_name).collect();
        let repeated = duplicates(asked.iter().map(|topic| (topic.name.clone(), topic.topic_id)));
        let disabled = (!context.services.settings.get(keys::DELETE_TOPIC_ENABLE)).then(|| {
            let kind = match context.version {
                ..3 => ResponseError::InvalidRequest,
                _ => ResponseError::TopicDeletionDisabled,
            };
            ApiError::new(kind, "This cluster has delete.topic.enable=false.")
        });
        let asker = context.clone();
        let delete = move |controller: &mut Controller, topic: DeleteTopicState| match &disabled {
            Some(refusal) => Err(refusal.clone()),
            None if repeated.contains(&(topic.name.clone(), topic.topic_id)) => Err(named_twice()),
            None => delete_topic(&asker, controller, &topic),
        };
        let results = context.services.controller.decide_each(asked.clone(), false, delete).await;
        let responses = asked.into_iter().zip(results).map(|(asked, result)| {
            let (code, message) = outcome(&result);
            let answer =
                DeletableTopicResult::default().with_error_code(code).with_error_message(message);
            match result {
                Ok(topic) => {
                    answer.with_name(Some(topic_name(&topic.name))).with_topic_id(topic.id.0)
                }
                Err(_) => answer.with_name(asked.name).with_topic_id(asked.topic_id),
            }
        });
        DeleteTopicsResponse::default().with_responses(responses.collect())
    }
}

fn delete_topic(
    context: &Context,
    controller: &mut Controller,
    asked: &DeleteTopicState,
) -> Result<Arc<Topic>, ApiError> {
    let id = match (&asked.name, TopicId(asked.topic_id).known()) {
        (Some(name), None) => {
            if context.allows(Operation::Describe, On::Topic(name)) {
                controller.topic(name)?;
            }
            context.check(Operation::Delete, On::Topic(name))?;
            controller.topic(name)?.id
        }
        (None, Some(id)) => {
            let topic = controller.image().topic_by_id(id);
            topic.map_or(Ok(()), |topic| context.check_unnamed(Operation::Delete, &topic.name))?;
            id
        }
        _ => return Err(invalid("Give a topic's name or its id, and not both.")),
    };
    context.mutate(5, || {
        let topic = controller.delete_topic(id)?;
        let partitions = topic.partitions.len();
        Ok((topic, partitions))
    })
}

impl Handler for CreatePartitionsRequest {
    async fn handle(self, context: &Context) -> CreatePartitionsResponse {
        let repeated = duplicates(self.topics.iter().map(|topic| topic.name.clone()));
        let names: Vec<_> = self.topics.iter().map(|topic| topic.name.clone()).collect();
        let (mut room, asker, is_trial) = (MAX_NEW_PARTITIONS, context.clone(), self.validate_only);
        let results = context.services.controller.decide_each(self.topics, self.validate_only, move |controller, asked| {
            if repeated.contains(&asked.name) {
                return Err(named_twice());
            }
            asker.check(Operation::Alter, On::Topic(&asked.name))?;
            let topic = controller.topic(&asked.name)?;
            if is_internal(&topic.name) {
                return Err(invalid("An internal topic cannot grow: its keys are placed by the partition count."));
            }
            let added = usize::try_from(asked.count).unwrap_or(0).saturating_sub(topic.partitions.len());
            room = room.checked_sub(added).ok_or_else(too_many_partitions)?;
            let assignments =
                asked.assignments.map(|all| all.iter().map(|one| replicas(&one.broker_ids)).collect());
            asker.mutate(3, || {
                controller.create_partitions(topic.id, asked.count, assignments)?;
                Ok(((), if is_trial { 0 } else { added }))
            })
        });
        let results = names.into_iter().zip(results.await).map(|(name, result)| {
            let (code, message) = outcome(&result);
            CreatePartitionsTopicResult::default()
                .with_name(name)
                .with_error_code(code)
                .with_error_message(message)
        });
        CreatePartitionsResponse::default().with_results(results.collect())
    }
}
