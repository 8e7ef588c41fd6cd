//! DescribeCluster.

use ferry_raft::Endpoint;
use ferry_wire::{ApiError, NodeId, text};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::{DescribeClusterRequest, DescribeClusterResponse};

use super::access::On;
use super::{Context, Handler, outcome};
use crate::config::ListenerKind;

const BROKER_ENDPOINT: i8 = 1;
const CONTROLLER_ENDPOINT: i8 = 2;

impl Handler for DescribeClusterRequest {
    async fn handle(self, context: &Context) -> DescribeClusterResponse {
        let (own_type, remedy) = match context.peer.kind {
            ListenerKind::Broker => {
                (BROKER_ENDPOINT, "This port is a broker's: use --bootstrap-server.")
            }
            ListenerKind::Controller => {
                (CONTROLLER_ENDPOINT, "This port is a controller's: use --bootstrap-controller.")
            }
        };
        if self.endpoint_type != own_type {
            let kind = match self.endpoint_type {
                BROKER_ENDPOINT | CONTROLLER_ENDPOINT => ResponseError::MismatchedEndpointType,
                _ => ResponseError::UnsupportedEndpointType,
            };
            let refusal = ApiError::new(kind, remedy);
            let (code, message) = outcome::<()>(&Err(refusal));
            return DescribeClusterResponse::default()
                .with_error_code(code)
                .with_error_message(message);
        }
        let operations =
            context.operations_if(self.include_cluster_authorized_operations, On::Cluster);
        let response = DescribeClusterResponse::default()
            .with_endpoint_type(own_type)
            .with_cluster_id(text(context.services.cluster_id()))
            .with_cluster_authorized_operations(operations);
        if context.peer.kind == ListenerKind::Controller {
            let quorum = &context.services.quorum;
            let voters = quorum.voters();
            let voters = voters.iter().filter_map(|voter| {
                let endpoint = Endpoint::find(&voter.endpoints, &context.peer.listener)
                    .or(voter.endpoints.first())?;
                let described = DescribeClusterBroker::default()
                    .with_broker_id(voter.key.id.0.into())
                    .with_host(text(&endpoint.host))
                    .with_port(endpoint.port.into());
                Some(described)
            });
            let leader = quorum.leader().borrow().id.unwrap_or(NodeId::NONE);
            return response.with_controller_id(leader.0.into()).with_brokers(voters.collect());
        }
        let image = context.services.metadata.image();
        let brokers =
            image.brokers().filter(|broker| self.include_fenced_brokers || !broker.fenced);
        let brokers = brokers.filter_map(|broker| {
            let endpoint = broker.endpoint(&context.peer.listener)?;
            let described = DescribeClusterBroker::default()
                .with_broker_id(broker.id.0.into())
                .with_host(text(&endpoint.host))
                .with_port(endpoint.port.into())
                .with_rack(broker.rack.as_ref().map(text))
                .with_is_fenced(broker.fenced);
            Some(described)
        });
        response.with_controller_id(context.services.id().0.into()).with_brokers(brokers.collect())
    }
}
