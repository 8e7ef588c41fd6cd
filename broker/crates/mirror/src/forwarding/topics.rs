//! Passes changes of topics on to the source, and has the copy follow at once.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferry_client::{ClientError, ConfigChanges, ConfigResource, Connection};
use ferry_wire::security::{Operation, ResourceType};
use ferry_wire::{ApiError, Offset, TopicPartition, topic_name};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_configs_request::AlterConfigsResource;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{
    AlterConfigsRequest, CreatePartitionsRequest, CreateTopicsRequest, MetadataRequest,
};
use tokio::time::Instant;

use super::session::MovedClient;
use super::{Forwarder, MAX_HOLD};
use crate::protocol::calls::{MirrorChange, RefreshMirrorRequest};
use crate::protocol::choice::invalid;
use crate::source::SourceCluster;

/// The source's controller may take this long over one change.
const CHANGE_TIMEOUT_MS: i32 = 15_000;

/// A change of one topic.
pub enum TopicChange {
    Create(CreatableTopic),
    /// A client has asked about it, and the source's settings say whether that creates it.
    Mention(String),
    Grow(CreatePartitionsTopic),
    Delete(String),
    ReplaceConfigs(AlterConfigsResource),
    /// It has no changes if one of them appends to a list, or subtracts from one.
    AlterConfigs(String, Option<ConfigChanges>),
}

impl TopicChange {
    pub fn topic(&self) -> &str {
        match self {
            Self::Create(topic) => &topic.name,
            Self::Grow(topic) => &topic.name,
            Self::ReplaceConfigs(resource) => &resource.resource_name,
            Self::Mention(name) | Self::Delete(name) | Self::AlterConfigs(name, _) => name,
        }
    }

    pub fn operation(&self) -> Operation {
        match self {
            Self::Create(_) | Self::Mention(_) => Operation::Create,
            Self::Grow(_) => Operation::Alter,
            Self::Delete(_) => Operation::Delete,
            Self::ReplaceConfigs(_) | Self::AlterConfigs(..) => Operation::AlterConfigs,
        }
    }
}

/// An outcome for each change that is not left to this cluster's controller.
type Outcomes = Vec<Option<Result<(), ApiError>>>;

impl Forwarder {
    /// Answers for each change in turn. It waits for any switch to end first.
    pub async fn change_topics(
        &self,
        client: MovedClient<'_>,
        changes: &[TopicChange],
        validate_only: bool,
    ) -> Outcomes {
        let deadline = Instant::now() + MAX_HOLD;
        let (image, _calls) = loop {
            let calls = changes.iter().map(|it| self.topic_calls.enter(it.topic().into()));
            let (calls, image) = (Vec::from_iter(calls), self.image());
            let mirror = image.forwarding_mirror();
            if !mirror.is_some_and(|mirror| mirror.forwarding.switch.is_under_way()) {
                break (image, calls);
            }
            drop(calls);
            if !self.hold(&image, deadline).await {
                let late = ApiError::new(ResponseError::RequestTimedOut, "A switch is under way.");
                return vec![Some(Err(late)); changes.len()];
            }
        };
        let (Some(mirror), Ok(Some(source))) = (image.forwarding_mirror(), self.source_in(&image))
        else {
            return vec![None; changes.len()];
        };
        let (mut outcomes, mut is_outdated) = (Outcomes::new(), false);
        for change in changes {
            let (name, config) = (change.topic(), &source.config);
            let is_new = change.operation() == Operation::Create && image.topic(name).is_none();
            let is_mirrored = is_new && config.selects(&mirror.selections, name);
            let is_forwarded = match change {
                TopicChange::Create(_) | TopicChange::Mention(_) => {
                    is_mirrored && config.selects(&mirror.forwarding.selections, name)
                }
                _ => image.is_forwarded(name),
            };
            outcomes.push(if is_forwarded {
                let outcome = self.change_topic(&source, client, change, validate_only).await;
                let kind = outcome.as_ref().err().map(|error| error.kind);
                is_outdated |= matches!(kind, None | Some(ResponseError::TopicAlreadyExists));
                Some(outcome)
            } else if is_new {
                refuse_namesake(&source, name, is_mirrored).await.map(Err)
            } else {
                None
            });
        }
        if is_outdated && !validate_only {
            // The change is made. If this fails, the next refresh brings it here.
            _ = self.channel.sync_now(RefreshMirrorRequest::of_topics(&source.mirror)).await;
            self.channel.controller.catch_up().await;
        }
        outcomes
    }

    async fn change_topic(
        &self,
        source: &SourceCluster,
        client: MovedClient<'_>,
        change: &TopicChange,
        validate_only: bool,
    ) -> Result<(), ApiError> {
        let right = (change.operation(), ResourceType::Topic, change.topic());
        self.rights.check(source, client, right).await?;
        let names_brokers = match change {
            TopicChange::Create(topic) => !topic.assignments.is_empty(),
            TopicChange::Grow(topic) => topic.assignments.as_ref().is_some_and(|it| !it.is_empty()),
            _ => false,
        };
        if matches!(change, TopicChange::AlterConfigs(_, None)) {
            return Err(invalid("The topic lives on a mirror's source, so set whole values."));
        }
        if names_brokers {
            return Err(invalid("The topic lives on a mirror's source, so leave out the brokers."));
        }
        source.survey(Some(&[])).await.map_err(crate::source::refusal)?;
        change_on_source(source, change, validate_only).await.map_err(as_answer)?;
        if let TopicChange::Delete(name) = change {
            let deletion = MirrorChange::DeleteForwardedTopic(name.clone());
            self.channel.change(&source.mirror, deletion).await?;
        }
        Ok(())
    }

    /// Deletes the records before each offset on the source, and answers with its new log starts.
    /// The copy follows with its next fetch.
    pub async fn delete_records(
        &self,
        client: MovedClient<'_>,
        mut before: BTreeMap<TopicPartition, Offset>,
    ) -> BTreeMap<TopicPartition, Result<Offset, ApiError>> {
        let mut answers = BTreeMap::new();
        let source: Option<Arc<SourceCluster>> = self.source_in(&self.image()).ok().flatten();
        let Some(source) = source else { return answers };
        for (name, offset) in before.clone() {
            let right = (Operation::Delete, ResourceType::Topic, &*name.topic);
            let mut allowed = self.rights.check(&source, client, right).await;
            // The mirror fails if the source drops what it has not copied.
            match self.replicas.leader(&name).map(|it| it.reader().offsets().high_watermark) {
                Ok(copied) if offset.0 == -1 => _ = before.insert(name.clone(), copied),
                Ok(copied) if offset > copied => {
                    let message = "The offset is past the end of the copy.";
                    allowed = Err(ApiError::new(ResponseError::OffsetOutOfRange, message));
                }
                Ok(_) => {}
                Err(error) => allowed = Err(error),
            }
            if let Err(error) = allowed {
                before.remove(&name);
                answers.insert(name, Err(error));
            }
        }
        // Afterwards nothing would tell the markers among these records from direct writes.
        let trimmed = Vec::from_iter(before.keys().filter_map(|it| self.replicas.leader(it).ok()));
        self.examine_writes(trimmed).await;
        let deleted = source.cluster.delete_records(&before).await.into_iter();
        answers.extend(deleted.map(|(name, start)| (name, start.map_err(as_answer))));
        answers
    }
}

/// A topic that is made here while the source has one of that name would split the data.
async fn refuse_namesake(
    source: &SourceCluster,
    name: &str,
    is_mirrored: bool,
) -> Option<ApiError> {
    let exists = match source.survey(Some(&[name.to_owned()])).await {
        Ok((metadata, _)) => metadata.topics.contains_key(name),
        // This cluster's own applications must not depend on the source.
        Err(failure) => return is_mirrored.then(|| crate::source::refusal(failure)),
    };
    let message = format!(
        "Topic '{name}' exists on the source of mirror '{}'. Start and forward it, or take \
         another name.",
        source.mirror
    );
    exists.then(|| ApiError::new(ResponseError::TopicAlreadyExists, message))
}

async fn change_on_source(
    source: &SourceCluster,
    change: &TopicChange,
    validate_only: bool,
) -> Result<(), ClientError> {
    let cluster = &source.cluster;
    // A change holds its connection up, so the mirror's own calls must not share it.
    let controller = || async {
        Connection::connect(&cluster.controller_address().await?, cluster.config()).await
    };
    let name = change.topic();
    let answer = match change {
        TopicChange::Create(topic) => {
            let request = CreateTopicsRequest::default().with_topics(vec![topic.clone()]);
            let request = request.with_validate_only(validate_only);
            let request = request.with_timeout_ms(CHANGE_TIMEOUT_MS);
            let answer = controller().await?.send(&request).await?.topics.pop();
            answer.map(|it| (it.error_code, it.error_message))
        }
        TopicChange::Mention(_) => {
            let topic = MetadataRequestTopic::default().with_name(Some(topic_name(name)));
            let request = MetadataRequest::default().with_topics(Some(vec![topic]));
            let answer = cluster.send(&request.with_allow_auto_topic_creation(true)).await?;
            answer.topics.first().map(|it| (it.error_code, None))
        }
        TopicChange::Grow(topic) => {
            let request = CreatePartitionsRequest::default()
                .with_topics(vec![topic.clone().with_assignments(None)])
                .with_validate_only(validate_only)
                .with_timeout_ms(CHANGE_TIMEOUT_MS);
            let answer = controller().await?.send(&request).await?.results.pop();
            answer.map(|it| (it.error_code, it.error_message))
        }
        TopicChange::Delete(name) => {
            return cluster.delete_topics(std::slice::from_ref(name)).await;
        }
        TopicChange::ReplaceConfigs(resource) => {
            let request = AlterConfigsRequest::default().with_resources(vec![resource.clone()]);
            let mut answer = cluster.send(&request.with_validate_only(validate_only)).await?;
            answer.responses.pop().map(|it| (it.error_code, it.error_message))
        }
        TopicChange::AlterConfigs(..) if validate_only => return Ok(()),
        TopicChange::AlterConfigs(name, changes) => {
            let changes =
                [(ConfigResource::Topic(name.clone()), changes.clone().unwrap_or_default())].into();
            return cluster.alter_configs(&changes).await.all().map(drop);
        }
    };
    let (code, message) = answer.unwrap_or((ResponseError::UnknownServerError.code(), None));
    ClientError::check(format_args!("topic {name}"), code, message.as_ref())
}

fn as_answer(error: ClientError) -> ApiError {
    let kind = error.kind().unwrap_or(ResponseError::RequestTimedOut);
    ApiError::new(kind, format!("The mirror's source answered: {error}."))
}
