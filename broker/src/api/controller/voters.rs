//! What an operator asks of the controller to change the quorum's voters (KIP-853).

use std::time::Duration;

use ferry_client::{ClientConfig, Connection};
use ferry_cluster::not_controller;
use ferry_raft::wire::added_voter;
use ferry_raft::{Endpoint, KRAFT_VERSION, ReplicaKey, Voter, VoterChange};
use ferry_wire::{ApiError, NodeId};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;
use tokio::time::{Instant, sleep};

use crate::api::{Context, Handler, Services, invalid, millis, outcome};
use crate::config::{Address, ListenerKind};

/// A controller is often added a moment after its start. This stays below the time for which a
/// broker waits for a request that it has passed on.
const MAX_PATIENCE: Duration = Duration::from_secs(8);
const RETRY_PAUSE: Duration = Duration::from_millis(100);

impl Handler for AddRaftVoterRequest {
    async fn handle(self, context: &Context) -> AddRaftVoterResponse {
        let services = &context.services;
        let added = async {
            check_addressee(services, self.cluster_id.as_ref())?;
            let identity = &services.quorum.identity;
            let voter = added_voter(&self, identity).ok_or_else(|| {
                invalid(format!(
                    "A voter needs an id, a directory id and an address for the listener {}.",
                    identity.listener
                ))
            })?;
            let add = || async {
                if services.quorum.voters().is_dynamic() {
                    check_listens(services, &voter).await?;
                }
                services.controller.change_voters(VoterChange::Add(voter.clone())).await
            };
            patiently(millis(self.timeout_ms).min(MAX_PATIENCE), add).await
        };
        let (code, message) = outcome(&added.await);
        AddRaftVoterResponse::default().with_error_code(code).with_error_message(message)
    }
}

impl Handler for RemoveRaftVoterRequest {
    async fn handle(self, context: &Context) -> RemoveRaftVoterResponse {
        let services = &context.services;
        let key = ReplicaKey { id: NodeId(self.voter_id), directory: self.voter_directory_id };
        let removed = async {
            check_addressee(services, self.cluster_id.as_ref())?;
            let remove = || services.controller.change_voters(VoterChange::Remove(key));
            patiently(services.config.quorum.timeouts.fetch.min(MAX_PATIENCE), remove).await
        };
        let (code, message) = outcome(&removed.await);
        RemoveRaftVoterResponse::default().with_error_code(code).with_error_message(message)
    }
}

/// Answers UpdateFeatures for `kraft.version`, whose level is in the quorum's own records.
pub(super) async fn set_kraft_version(
    services: &Services,
    level: i16,
    validate_only: bool,
) -> Result<(), ApiError> {
    check_addressee(services, None)?;
    let (image, current) =
        (services.quorum.committed(), i16::from(services.quorum.voters().is_dynamic()));
    let fault = match image.brokers().find(|broker| !broker.supports(KRAFT_VERSION, level)) {
        _ if level == current => return Ok(()),
        _ if level < current => format!("it is at level {current}, and cannot be downgraded"),
        _ if level > ferry_raft::KRAFT_VERSIONS.1 => "this controller lacks that level".into(),
        Some(broker) => format!("broker {} lacks that level", broker.id),
        None => {
            return services.controller.change_voters(VoterChange::Upgrade { validate_only }).await;
        }
    };
    let message = format!("Cannot set {KRAFT_VERSION} to {level}: {fault}.");
    Err(ApiError::new(ResponseError::InvalidUpdateVersion, message))
}

fn check_addressee(services: &Services, cluster_id: Option<&StrBytes>) -> Result<(), ApiError> {
    let checked = services.quorum.identity.check_cluster(cluster_id);
    checked.map_err(|kind| {
        ApiError::new(kind, format!("This is cluster {}.", services.cluster_id()))
    })?;
    if services.quorum.leader().borrow().active { Ok(()) } else { Err(not_controller()) }
}

/// A voter that fetches may still be out of reach, and could then never be asked for its vote.
async fn check_listens(services: &Services, voter: &Voter) -> Result<(), ApiError> {
    let listener = &services.quorum.identity.listener;
    let address =
        Endpoint::find(&voter.endpoints, listener).map(|it| Address::from(it).to_string());
    let address = address.unwrap_or_default();
    let connect = async {
        let mut config = ClientConfig::new(&address)?;
        config.security = services.config.security.toward(ListenerKind::Controller)?;
        config.connect_timeout = services.config.quorum.timeouts.request;
        config.request_timeout = config.connect_timeout;
        anyhow::Ok(Connection::connect(&address, &config).await?)
    };
    let connection = connect.await.map_err(|error| {
        ApiError::new(
            ResponseError::RequestTimedOut,
            format!("The leader cannot reach the new voter: {error}"),
        )
    })?;
    let supports = connection.version_of::<UpdateRaftVoterRequest>().map(drop);
    supports.map_err(|_| {
        invalid(format!("{address} is not a controller that supports {KRAFT_VERSION} 1."))
    })
}

async fn patiently<F: Future<Output = Result<(), ApiError>>>(
    patience: Duration,
    attempt: impl Fn() -> F,
) -> Result<(), ApiError> {
    let deadline = Instant::now() + patience;
    loop {
        match attempt().await {
            Err(error)
                if error.kind == ResponseError::RequestTimedOut && Instant::now() < deadline =>
            {
                sleep(RETRY_PAUSE).await;
            }
            outcome => return outcome,
        }
    }
}
