//! What the quorum's nodes ask of each other, and DescribeQuorum.

use std::sync::Arc;

use bytes::Bytes;
use ferry_raft::wire::{self, QuorumApi};
use ferry_raft::{QuorumId, VoterChange};
use ferry_wire::security::Operation;
use kafka_protocol::messages::*;

use super::access::On;
use super::{Context, Handler, Peer, Reply, Running, Services, run_with};

async fn answer<A: QuorumApi>(mut request: A, context: &Context) -> A::Response {
    let quorum = &context.services.quorum;
    let response = match request.read(&quorum.identity) {
        Ok(read) => quorum.answer(read, QuorumId::named_in(request.tagged_fields())).await,
        Err(error) => Err(error),
    };
    A::write_response(response, &context.peer.listener)
}

macro_rules! answered_by_the_quorum {
    ($($request:ident),*) => {$(
        impl Handler for $request {
            async fn handle(self, context: &Context) -> Self::Response {
                answer(self, context).await
            }
        }
    )*};
}

answered_by_the_quorum!(
    VoteRequest,
    BeginQuorumEpochRequest,
    EndQuorumEpochRequest,
    FetchSnapshotRequest
);

impl Handler for UpdateRaftVoterRequest {
    async fn handle(self, context: &Context) -> UpdateRaftVoterResponse {
        let response = answer(self, context).await;
        if response.error_code == 0 && context.services.quorum.voters().is_dynamic() {
            // Apache Kafka does not fetch while it waits for this answer, so the commit could need it.
            drop(context.services.controller.change_voters(VoterChange::Refresh));
        }
        response
    }
}

/// On a controller's listener, a Fetch is for the metadata log.
pub(super) fn fetch(services: Arc<Services>, peer: Peer, version: i16, frame: Bytes) -> Running {
    run_with(services, peer, version, frame, |request: FetchRequest, context| async move {
        let response = match context.check(Operation::ClusterAction, On::Cluster) {
            Ok(()) => answer(request, &context).await,
            Err(error) => FetchResponse::default().with_error_code(error.code()),
        };
        context.encode(&response).map(Reply::Now)
    })
}

impl Handler for DescribeQuorumRequest {
    async fn handle(self, context: &Context) -> DescribeQuorumResponse {
        let quorum = &context.services.quorum;
        wire::describe_quorum(&self, context.version, quorum.describe().await, &quorum.voters())
    }
}
