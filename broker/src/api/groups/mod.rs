//! The group coordinator's APIs.

mod admin;
mod membership;
mod offset_fetch;
mod offsets;

use ferry_coordinator::Decision;
use ferry_coordinator::group::{Client, GroupShard};
use ferry_mirror::forwarding::{GroupCall, GroupRelay};
use ferry_wire::{ApiError, Now, TopicPartition};
use futures::StreamExt;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::GroupId;

use super::Context;

impl Context {
    fn client(&self) -> Client {
        let host = format!("/{}", self.peer.address.to_canonical());
        Client { id: self.client_id.clone(), host, version: self.version }
    }

    /// Returns the way to the group, if it lives on a mirror's source.
    async fn relay(
        &self,
        group_id: &str,
        call: GroupCall<'_>,
    ) -> Result<Option<GroupRelay<'_>>, ResponseError> {
        self.forwarder().route_group(self.moved_client(), group_id, call).await
    }

    /// Runs a decision that may refuse, in an API whose errors carry no message.
    async fn decide<T: Send + 'static>(
        &self,
        group_id: GroupId,
        decide: impl FnOnce(
            &mut GroupShard,
            &str,
            Now,
        ) -> Result<Decision<GroupShard, T>, ResponseError>
        + Send
        + 'static,
    ) -> Result<T, ResponseError> {
        let id = group_id.clone();
        let answer = self
            .services
            .broker
            .groups
            .decide(&id, move |shard, now| decide(shard, &group_id, now).into());
        answer.await.map_err(|error: ApiError| error.kind)?
    }
}

fn code<T>(result: &Result<T, ResponseError>) -> i16 {
    result.as_ref().err().map_or(0, ResponseError::code)
}

/// Answers for each of a request's groups, in order.
async fn each_group<G, F: Future>(groups: Vec<G>, answer: impl FnMut(G) -> F) -> Vec<F::Output> {
    const AT_ONCE: usize = 1024;
    futures::stream::iter(groups).map(answer).buffered(AT_ONCE).collect().await
}

fn topics_of<'a>(partitions: impl Iterator<Item = &'a TopicPartition>) -> Vec<String> {
    let mut topics = Vec::from_iter(partitions.map(|partition| &*partition.topic));
    topics.dedup();
    topics.into_iter().map(String::from).collect()
}
