//! Where to send a request, for a caller that has connections of its own. Each call makes one
//! attempt, and takes what is cached unless `fresh` is set.

use ferry_env::net::host_and_port;
use ferry_wire::{TopicPartition, text};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::FindCoordinatorRequest;

use super::Cluster;
use super::fan_out::{Routed, left_out};
use super::metadata::MAX_CACHED_ROUTES;
use crate::ClientError;

const TRANSACTION_KEY_TYPE: i8 = 1;
/// Later versions ask about many keys, in other fields.
const LAST_LOOKUP_OF_ONE: i16 = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CoordinatorKind {
    Group,
    Transaction,
}

impl Cluster {
    /// Answers for each partition, in their order.
    pub async fn leader_addresses(
        &self,
        partitions: &[TopicPartition],
        fresh: bool,
    ) -> Result<Vec<Result<String, ClientError>>, ClientError> {
        let found = TopicPartition::locate(self, partitions, fresh).await?;
        Ok(found.into_iter().map(|(_, address)| address).collect())
    }

    pub async fn coordinator_address(
        &self,
        kind: CoordinatorKind,
        key: &str,
        fresh: bool,
    ) -> Result<String, ClientError> {
        if kind == CoordinatorKind::Group {
            let found = String::locate(self, &[key.to_owned()], fresh).await?.pop();
            return found.ok_or_else(|| left_out("the cluster", key))?.1;
        }
        let cached = self.cache.lock().transaction_coordinators.get(key).cloned();
        if let Some(address) = cached.filter(|_| !fresh) {
            return Ok(address);
        }
        let connection = self.any_connection().await?;
        let request = FindCoordinatorRequest::default().with_key_type(TRANSACTION_KEY_TYPE);
        let version = connection.version_up_to::<FindCoordinatorRequest>(LAST_LOOKUP_OF_ONE)?;
        let found = connection.send_at(&request.with_key(text(key)), version).await?;
        ClientError::check(format_args!("transactional id {key}"), found.error_code, None)?;
        let address = host_and_port(&found.host, found.port);
        let coordinators = &mut self.cache.lock().transaction_coordinators;
        if coordinators.len() > MAX_CACHED_ROUTES {
            coordinators.clear();
        }
        coordinators.insert(key.to_owned(), address.clone());
        Ok(address)
    }

    /// The broker that takes changes of topics. It is never cached.
    pub async fn controller_address(&self) -> Result<String, ClientError> {
        let metadata = self.complete_metadata(Some(&[])).await?;
        let controller = metadata.controller.and_then(|id| metadata.brokers.get(&id));
        let none = || ClientError::refused("the controller", ResponseError::BrokerNotAvailable);
        Ok(controller.ok_or_else(none)?.address.clone())
    }
}
