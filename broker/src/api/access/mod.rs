//! What a request's principal may do, and how much. [`rules`] has each API's part.

mod quotas;
mod rules;

use std::sync::Arc;

use ferry_metadata::{ClusterImage, features};
use ferry_mirror::forwarding::MovedClient;
use ferry_security::{Authorizer, Requester};
use ferry_wire::ApiError;
use ferry_wire::security::Operation::{self, *};
use ferry_wire::security::{CLUSTER_NAME, ResourceType};
use kafka_protocol::ResponseError;

pub(crate) use quotas::Quotas;
pub(super) use quotas::{quota_result, timed};
pub(super) use rules::Guarded;

use super::{Context, Peer, Services};
use crate::config::ListenerKind;

/// The log's target for denials, so that they can be filtered like Kafka's.
const DENIALS: &str = "ferry_broker::authorizer";
const NOT_ASKED_FOR: i32 = i32::MIN;

#[derive(Debug, Clone, Copy)]
pub(super) enum On<'a> {
    Cluster,
    Topic(&'a str),
    Group(&'a str),
    TransactionalId(&'a str),
    DelegationToken(&'a str),
    /// A principal, as the owner of delegation tokens.
    User(&'a str),
}

impl<'a> On<'a> {
    fn resource(self) -> (ResourceType, &'a str) {
        match self {
            Self::Cluster => (ResourceType::Cluster, CLUSTER_NAME),
            Self::Topic(name) => (ResourceType::Topic, name),
            Self::Group(name) => (ResourceType::Group, name),
            Self::TransactionalId(name) => (ResourceType::TransactionalId, name),
            Self::DelegationToken(id) => (ResourceType::DelegationToken, id),
            Self::User(principal) => (ResourceType::User, principal),
        }
    }

    fn denial(self) -> ResponseError {
        match self {
            Self::Cluster => ResponseError::ClusterAuthorizationFailed,
            Self::Topic(_) => ResponseError::TopicAuthorizationFailed,
            Self::Group(_) => ResponseError::GroupAuthorizationFailed,
            Self::TransactionalId(_) => ResponseError::TransactionalIdAuthorizationFailed,
            Self::DelegationToken(_) | Self::User(_) => {
                ResponseError::DelegationTokenAuthorizationFailed
            }
        }
    }

    fn operations(self) -> &'static [Operation] {
        match self {
            Self::Cluster => &[
                Create,
                Alter,
                Describe,
                ClusterAction,
                DescribeConfigs,
                AlterConfigs,
                IdempotentWrite,
            ],
            Self::Topic(_) => {
                &[Read, Write, Create, Delete, Alter, Describe, DescribeConfigs, AlterConfigs]
            }
            Self::Group(_) => &[Read, Delete, Describe, DescribeConfigs, AlterConfigs],
            Self::TransactionalId(_) => &[Write, Describe],
            Self::DelegationToken(_) => &[Describe],
            Self::User(_) => &[CreateTokens, DescribeTokens],
        }
    }
}

impl Peer {
    /// Returns whether it has the right that brokers and controllers need.
    pub fn may_act_as_node(&self, services: &Arc<Services>) -> bool {
        let (services, peer, client_id) = (services.clone(), self.clone(), String::new());
        Context { services, peer, version: 0, client_id, correlation_id: 0 }
            .allows(ClusterAction, On::Cluster)
    }

    /// The metadata that its listener goes by. A controller serves before its broker has any.
    pub fn image(&self, services: &Services) -> Arc<ClusterImage> {
        match self.kind {
            ListenerKind::Broker => services.metadata.image(),
            ListenerKind::Controller => services.quorum.committed(),
        }
    }
}

impl Context {
    /// Returns `None` if everything is allowed.
    fn authorizer(&self) -> Option<&Authorizer> {
        let authorizer = self.services.config.authorizer.as_ref();
        authorizer.filter(|it| !self.peer.is_this_node && !it.is_super_user(&self.peer.principal))
    }

    /// The caller, as a call that is passed on to a mirror's source knows it.
    pub(super) fn moved_client(&self) -> MovedClient<'_> {
        MovedClient {
            session: &self.peer.session,
            client_id: &self.client_id,
            principal: &self.peer.principal,
            address: self.peer.address,
            is_super_user: self.authorizer().is_none(),
        }
    }

    fn requester(&self) -> Requester<'_> {
        Requester { principal: &self.peer.principal, address: self.peer.address }
    }

    /// Returns whether the operation is allowed, and logs nothing. It serves to leave things out of
    /// a list, and for rights that others can replace.
    pub(super) fn allows(&self, operation: Operation, on: On<'_>) -> bool {
        let Some(authorizer) = self.authorizer() else { return true };
        let (image, (kind, name)) = (self.peer.image(&self.services), on.resource());
        // With no metadata yet, every resource would look as if it had no ACL.
        image.feature_level(features::METADATA_VERSION) > 0
            && authorizer.allows(self.requester(), operation, image.acls_on(kind, name))
    }

    pub(super) fn check(&self, operation: Operation, on: On<'_>) -> Result<(), ApiError> {
        if self.allows(operation, on) { Ok(()) } else { Err(self.deny(operation, on)) }
    }

    /// Logs a denial, and words it for the client.
    pub(super) fn deny(&self, operation: Operation, on: On<'_>) -> ApiError {
        let ((kind, name), Peer { principal, address, .. }) = (on.resource(), &self.peer);
        let name = &name[..name.floor_char_boundary(1024)];
        tracing::info!(target: DENIALS, ?principal, host = %address, "denied {operation} on {kind} {name:?}");
        let message = format!(
            "{principal} lacks {operation} on {kind} {name}. Grant it with kafka-acls.sh --add."
        );
        ApiError::new(on.denial(), message)
    }

    /// Checks a topic that a request names by its id. The answer must not give its name away.
    pub(super) fn check_unnamed(&self, operation: Operation, topic: &str) -> Result<(), ApiError> {
        self.check(operation, On::Topic(topic)).map_err(|error| {
            if self.allows(Describe, On::Topic(topic)) {
                return error;
            }
            let principal = &self.peer.principal;
            let message = format!(
                "{principal} lacks {operation} on this topic. Grant it with kafka-acls.sh --add."
            );
            ApiError::new(error.kind, message)
        })
    }

    pub(super) fn check_topic_creation(&self, name: &str) -> Result<(), ApiError> {
        if self.allows(Create, On::Cluster) { Ok(()) } else { self.check(Create, On::Topic(name)) }
    }

    fn may_write_some_topic(&self) -> bool {
        self.authorizer().is_none_or(|authorizer| {
            let image = self.peer.image(&self.services);
            authorizer.allows_on_any(
                self.requester(),
                Write,
                image.acls_of_type(ResourceType::Topic),
            )
        })
    }

    /// The allowed operations as a response carries them: a bit for each.
    pub(super) fn operations_if(&self, asked: bool, on: On<'_>) -> i32 {
        if !asked {
            return NOT_ASKED_FOR;
        }
        if matches!(on, On::Cluster) && !self.allows(Describe, on) {
            return 0;
        }
        let allowed = on.operations().iter().filter(|operation| self.allows(**operation, on));
        allowed.map(|operation| 1 << operation.code()).sum()
    }
}
