//! FindCoordinator.

use ferry_coordinator::partition_for;
use ferry_metadata::Topic;
use ferry_metadata::names::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use ferry_wire::security::Operation;
use ferry_wire::{ApiError, text};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{FindCoordinatorRequest, FindCoordinatorResponse};
use kafka_protocol::protocol::StrBytes;

use super::access::On;
use super::{Context, Handler, invalid, outcome};

const GROUP: i8 = 0;
const TRANSACTION: i8 = 1;
const FIRST_BATCHED_VERSION: i16 = 4;

impl Handler for FindCoordinatorRequest {
    async fn handle(self, context: &Context) -> FindCoordinatorResponse {
        let on =
            |key| if self.key_type == GROUP { On::Group(key) } else { On::TransactionalId(key) };
        let keys = if context.version >= FIRST_BATCHED_VERSION {
            &self.coordinator_keys[..]
        } else {
            std::slice::from_ref(&self.key)
        };
        let allowed: Vec<_> =
            keys.iter().map(|key| context.check(Operation::Describe, on(key.as_str()))).collect();
        let topic = match self.key_type {
            // One who may ask nothing does not get to create a topic.
            GROUP | TRANSACTION if allowed.iter().all(Result::is_err) => {
                Err(invalid("No key was allowed."))
            }
            GROUP => context.services.broker.auto_topics.ensure_internal_topic(OFFSETS_TOPIC).await,
            TRANSACTION => {
                context.services.broker.auto_topics.ensure_internal_topic(TRANSACTIONS_TOPIC).await
            }
            _ => Err(invalid("Ferry coordinates groups and transactions only.")),
        };
        let mut allowed = allowed.into_iter();
        let mut find = |key: StrBytes| {
            let found = allowed
                .next()
                .unwrap_or(Ok(()))
                .and(topic.clone())
                .and_then(|topic| locate(context, &topic, &key));
            let (code, message) = outcome(&found);
            let nobody = || Coordinator::default().with_node_id((-1).into()).with_port(-1);
            let coordinator = found.unwrap_or_else(|_| nobody());
            coordinator.with_key(key).with_error_code(code).with_error_message(message)
        };
        let response = FindCoordinatorResponse::default();
        if context.version >= FIRST_BATCHED_VERSION {
            return response
                .with_coordinators(self.coordinator_keys.into_iter().map(find).collect());
        }
        let found = find(self.key);
        response
            .with_error_code(found.error_code)
            .with_error_message(found.error_message)
            .with_node_id(found.node_id)
            .with_host(found.host)
            .with_port(found.port)
    }
}

fn locate(context: &Context, topic: &Topic, key: &str) -> Result<Coordinator, ApiError> {
    let index = partition_for(key, i32::try_from(topic.partitions.len()).unwrap_or(i32::MAX));
    let image = context.services.metadata.image();
    let leader = topic.partition(index).and_then(|partition| image.broker(partition.leader));
    let found = leader.filter(|broker| !broker.fenced).and_then(|broker| {
        let endpoint = broker.endpoint(&context.peer.listener)?;
        let coordinator = Coordinator::default().with_node_id(broker.id.0.into());
        Some(coordinator.with_host(text(&endpoint.host)).with_port(endpoint.port.into()))
    });
    found.ok_or_else(|| {
        let message = format!("{}-{index} has no leader on this listener.", topic.name);
        ApiError::new(ResponseError::CoordinatorNotAvailable, message)
    })
}
