//! Takes from a request that changes topics those that live on a mirror's source, and has them
//! changed there. The rest of the request goes to this cluster's controller as usual.

use std::sync::Arc;

use bytes::Bytes;
use ferry_metadata::ClusterImage;
use ferry_metadata::config::Resource;
use ferry_mirror::forwarding::TopicChange;
use ferry_wire::frame::{RequestPrefix, decode_request, decode_response, encode_request};
use ferry_wire::security::Operation;
use ferry_wire::{TopicId, topic_name};
use futures::future::BoxFuture;
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Request, StrBytes};

use super::access::On;
use super::{Context, Peer, Reply, RequestError, Services, outcome, plain_answer};

const LENGTH_PREFIX: usize = 4;
const SET: i8 = 0;
const DELETE: i8 = 1;

/// Answers a frame as if nothing were forwarded.
type Usual<'a, 'b> = &'a (dyn Fn(Bytes) -> BoxFuture<'b, Result<Reply, RequestError>> + Sync);

/// A request that has one item for each topic.
trait TopicRequest: Request + Send + Sync {
    /// Says of each item, in order, what it changes, if that can be a topic on the source.
    fn changes(&self, image: &ClusterImage) -> Vec<Option<TopicChange>>;
    fn is_trial(&self) -> bool;
    /// Removes the item at `place`, and adds this outcome of it to the response.
    fn settle(&mut self, place: usize, outcome: (i16, Option<StrBytes>), to: &mut Self::Response);
    fn is_empty(&self) -> bool;
    fn join(into: &mut Self::Response, other: Self::Response);
}

/// `$answer` makes a result, less its error, from an item.
macro_rules! topic_request {
    ($request:ty: $items:ident => $results:ident, |$item:ident| $change:expr, $answer:expr) => {
        impl TopicRequest for $request {
            fn changes(&self, _: &ClusterImage) -> Vec<Option<TopicChange>> {
                self.$items.iter().map(|$item| $change).collect()
            }

            fn is_trial(&self) -> bool {
                self.validate_only
            }

            fn settle(
                &mut self,
                place: usize,
                it: (i16, Option<StrBytes>),
                to: &mut Self::Response,
            ) {
                let $item = self.$items.remove(place);
                to.$results.push($answer.with_error_code(it.0).with_error_message(it.1));
            }

            fn is_empty(&self) -> bool {
                self.$items.is_empty()
            }

            fn join(into: &mut Self::Response, other: Self::Response) {
                into.$results.extend(other.$results);
            }
        }
    };
}

topic_request!(CreateTopicsRequest: topics => topics,
    |it| Some(TopicChange::Create(it.clone())),
    create_topics_response::CreatableTopicResult::default().with_name(it.name)
);

topic_request!(CreatePartitionsRequest: topics => results,
    |it| Some(TopicChange::Grow(it.clone())),
    create_partitions_response::CreatePartitionsTopicResult::default().with_name(it.name)
);

topic_request!(AlterConfigsRequest: resources => responses,
    |it| is_topic(it.resource_type, &it.resource_name).then(|| TopicChange::ReplaceConfigs(it.clone())),
    alter_configs_response::AlterConfigsResourceResponse::default()
        .with_resource_type(it.resource_type)
        .with_resource_name(it.resource_name)
);

topic_request!(IncrementalAlterConfigsRequest: resources => responses,
    |it| incremental_change(it),
    incremental_alter_configs_response::AlterConfigsResourceResponse::default()
        .with_resource_type(it.resource_type)
        .with_resource_name(it.resource_name)
);

impl TopicRequest for DeleteTopicsRequest {
    fn changes(&self, image: &ClusterImage) -> Vec<Option<TopicChange>> {
        let name = |asked: &DeleteTopicState| match &asked.name {
            Some(name) => Some(name.to_string()),
            None => Some(image.topic_by_id(TopicId(asked.topic_id))?.name.to_string()),
        };
        // A version has only one of the two lists.
        let names = self.topic_names.iter().map(|name| Some(name.to_string()));
        names.chain(self.topics.iter().map(name)).map(|it| it.map(TopicChange::Delete)).collect()
    }

    fn is_trial(&self) -> bool {
        false
    }

    fn settle(&mut self, place: usize, it: (i16, Option<StrBytes>), to: &mut Self::Response) {
        let answer = delete_topics_response::DeletableTopicResult::default();
        let answer = if self.topics.is_empty() {
            answer.with_name(Some(self.topic_names.remove(place)))
        } else {
            let asked = self.topics.remove(place);
            answer.with_name(asked.name.map(|it| topic_name(&it))).with_topic_id(asked.topic_id)
        };
        to.responses.push(answer.with_error_code(it.0).with_error_message(it.1));
    }

    fn is_empty(&self) -> bool {
        self.topics.is_empty() && self.topic_names.is_empty()
    }

    fn join(into: &mut Self::Response, other: Self::Response) {
        into.responses.extend(other.responses);
    }
}

fn is_topic(kind: i8, name: &str) -> bool {
    matches!(Resource::from_wire(kind, name), Ok(Resource::Topic(_)))
}

fn incremental_change(
    resource: &incremental_alter_configs_request::AlterConfigsResource,
) -> Option<TopicChange> {
    // These steer the copy and its replicas, and mean nothing to the source.
    let is_own = |key: &str| key.starts_with("mirror.") || key.ends_with(".throttled.replicas");
    let is_for_source = is_topic(resource.resource_type, &resource.resource_name)
        && !resource.configs.iter().all(|config| is_own(&config.name));
    let changes = resource.configs.iter().map(|config| {
        let value = config.value.as_deref().map(String::from);
        let change = match config.config_operation {
            SET => Some(value?),
            DELETE => None,
            _ => return None,
        };
        Some((config.name.to_string(), change))
    });
    let name = resource.resource_name.to_string();
    is_for_source.then(|| TopicChange::AlterConfigs(name, changes.collect()))
}

/// Returns `None` for a request of any other kind.
pub(crate) fn answer<'a, 'b: 'a>(
    services: &Arc<Services>,
    peer: &Peer,
    frame: &Bytes,
    usual: Usual<'a, 'b>,
) -> Option<BoxFuture<'a, Result<Reply, RequestError>>> {
    let prefix = RequestPrefix::peek(frame).ok()?;
    let split = match ApiKey::try_from(prefix.api_key).ok()? {
        ApiKey::CreateTopics => split::<CreateTopicsRequest>,
        ApiKey::CreatePartitions => split::<CreatePartitionsRequest>,
        ApiKey::DeleteTopics => split::<DeleteTopicsRequest>,
        ApiKey::AlterConfigs => split::<AlterConfigsRequest>,
        ApiKey::IncrementalAlterConfigs => split::<IncrementalAlterConfigsRequest>,
        _ => return None,
    };
    Some(split(services.clone(), peer.clone(), prefix, frame.clone(), usual))
}

fn split<'a, 'b: 'a, R: TopicRequest<Response: Send + Default> + 'static>(
    services: Arc<Services>,
    peer: Peer,
    RequestPrefix { version, correlation_id, .. }: RequestPrefix,
    frame: Bytes,
    usual: Usual<'a, 'b>,
) -> BoxFuture<'a, Result<Reply, RequestError>> {
    Box::pin(async move {
        let (header, mut request) = decode_request::<R>(frame.clone(), version)?;
        let client_id = header.client_id.as_deref().unwrap_or_default().to_owned();
        let context = Context { services, peer, version, client_id, correlation_id };
        // What the caller may not do here is left to the usual handler, which refuses it.
        let is_allowed = |change: &TopicChange| {
            let operation = change.operation();
            context.allows(operation, On::Topic(change.topic()))
                || operation == Operation::Create && context.allows(operation, On::Cluster)
        };
        let changes = request.changes(&context.services.metadata.image()).into_iter().enumerate();
        let changes = changes.filter_map(|(place, it)| Some((place, it.filter(is_allowed)?)));
        let (places, changes): (Vec<_>, Vec<_>) = changes.unzip();
        let client = context.moved_client();
        let outcomes =
            context.forwarder().change_topics(client, &changes, request.is_trial()).await;
        if outcomes.iter().all(Option::is_none) {
            return usual(frame).await;
        }
        let mut response = R::Response::default();
        for (place, result) in places.into_iter().zip(outcomes).rev() {
            if let Some(result) = result {
                request.settle(place, outcome(&result), &mut response);
            }
        }
        if !request.is_empty() {
            let rest = encode_request(&request, version, correlation_id, &context.client_id)?;
            let reply = plain_answer(Ok(usual(rest.slice(LENGTH_PREFIX..)).await?));
            let reply = reply.map_err(|error| ferry_wire::WireError::malformed(error.message))?;
            R::join(&mut response, decode_response::<R>(reply, version)?.1);
        }
        context.encode(&response).map(Reply::Now)
    })
}
