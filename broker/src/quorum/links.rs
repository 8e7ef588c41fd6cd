//! Carrying the quorum's requests to the other voters, and to bootstrap servers.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::anyhow;
use ferry_client::{ClientConfig, Connection};
use ferry_env::Lifetime;
use ferry_raft::wire::{self, Identity, QuorumApi};
use ferry_raft::{
    Body, Endpoint, Input, Quorum, QuorumConfig, QuorumId, Request, RequestClass, RequestId,
    Response,
};
use ferry_wire::NodeId;
use kafka_protocol::ResponseError;
use tokio::sync::{mpsc, watch};

use super::event::QuorumEvent;
use crate::config::{Address, ListenerKind, QuorumSettings, Security};

/// It follows the name of the other node. Neither can tell which quorum is the one that counts.
pub(super) const SECOND_QUORUM: &str = "has this cluster's id, but is of another quorum. Stop the \
    node that was last formatted with --standalone, empty its metadata folder, and format it with \
    --no-initial-controllers";

/// How many different errors of one outage are logged.
const MAX_CAUSES: usize = 8;

/// The quorum awaits one request for each voter and class, so a new one replaces any that waits.
type LatestRequest = Option<(RequestId, Request, Option<QuorumId>)>;

pub(super) struct VoterLinks {
    pub me: Arc<Identity>,
    pub settings: QuorumSettings,
    pub security: Security,
    pub events: mpsc::Sender<QuorumEvent>,
    pub lifetime: Arc<Lifetime>,
    /// Each with its address. A link ends when it is dropped from here.
    pub open: BTreeMap<(NodeId, RequestClass), (Address, watch::Sender<LatestRequest>)>,
}

impl VoterLinks {
    pub fn address(&self, quorum: &Quorum, of: NodeId) -> Option<Address> {
        let mut servers = self.settings.bootstrap_servers.iter().enumerate();
        let server = servers.find(|(place, _)| QuorumConfig::bootstrap_id(*place) == of);
        let voter = || Endpoint::find(quorum.endpoints(of), &self.me.listener).map(Address::from);
        server.map(|(_, address)| address.clone()).or_else(voter)
    }

    /// A request that cannot be sent runs into the quorum's time-out.
    pub fn send(
        &mut self,
        quorum: &Quorum,
        quorum_id: Option<QuorumId>,
        to: NodeId,
        id: RequestId,
        request: Request,
    ) {
        let (Some(address), key) = (self.address(quorum, to), (to, request.class())) else {
            return;
        };
        if self.open.get(&key).is_none_or(|(before, _)| *before != address) {
            let (sender, requests) = watch::channel(None);
            match self.client_config(&address) {
                Ok(config) => {
                    let (me, address) = (self.me.clone(), address.to_string());
                    let security = self.security.clone();
                    let link = VoterLink {
                        me,
                        to,
                        address,
                        config,
                        security,
                        quorum_id: None,
                        connection: None,
                    };
                    self.lifetime.spawn(link.run(requests, self.events.clone()));
                }
                Err(error) => {
                    tracing::error!("cannot talk to the controller at {address}: {error}")
                }
            }
            self.open.insert(key, (address, sender));
        }
        self.open[&key].1.send_replace(Some((id, request, quorum_id)));
    }

    fn client_config(&self, address: &Address) -> anyhow::Result<ClientConfig> {
        let (mut config, timeouts) =
            (ClientConfig::new(&address.to_string())?, self.settings.timeouts);
        config.client_id = format!("raft-client-{}", self.me.id);
        config.connect_timeout = timeouts.request;
        config.request_timeout = timeouts.request + timeouts.fetch_wait();
        Ok(config)
    }
}

struct VoterLink {
    me: Arc<Identity>,
    to: NodeId,
    address: String,
    config: ClientConfig,
    security: Security,
    /// That of this node's log, when the request in hand was made.
    quorum_id: Option<QuorumId>,
    connection: Option<Connection>,
}

impl VoterLink {
    async fn run(
        mut self,
        mut requests: watch::Receiver<LatestRequest>,
        events: mpsc::Sender<QuorumEvent>,
    ) {
        // One outage can show as several errors in turn, many times a second.
        let mut causes_told = Vec::new();
        while requests.changed().await.is_ok() {
            let Some((id, request, quorum_id)) = requests.borrow_and_update().clone() else {
                continue;
            };
            // An older leader does not know this request, and needs none.
            let is_optional = matches!(request, Request::UpdateVoter { .. });
            self.quorum_id = quorum_id;
            let response = self.exchange(request).await;
            match response.as_ref().err().map(ToString::to_string) {
                None => causes_told.clear(),
                Some(_) if is_optional => {}
                Some(cause) if causes_told.len() < MAX_CAUSES && !causes_told.contains(&cause) => {
                    match self.to.known() {
                        Some(id) => tracing::warn!("cannot talk to controller {id}: {cause}"),
                        None => tracing::warn!(
                            "cannot talk to a bootstrap server of the quorum: {cause}"
                        ),
                    }
                    causes_told.push(cause);
                }
                Some(_) => {}
            }
            if events.send(QuorumEvent::Input(Input::Response(id, response.ok()))).await.is_err() {
                return;
            }
        }
    }

    async fn exchange(&mut self, request: Request) -> anyhow::Result<Response> {
        let me = self.me.clone();
        match request {
            Request::Vote(vote) => self.call(wire::vote_request(vote, &me)).await,
            Request::BeginEpoch { epoch, endpoints, voter, .. } => {
                self.call(wire::begin_epoch_request(epoch, &endpoints, voter, &me)).await
            }
            Request::EndEpoch { epoch, endpoints, successors, .. } => {
                self.call(wire::end_epoch_request(epoch, &endpoints, &successors, &me)).await
            }
            Request::UpdateVoter { epoch, voter } => {
                self.call(wire::update_voter_request(epoch, &voter, &me)).await
            }
            Request::Fetch(fetch) => self.call(wire::fetch_request(fetch, &me)).await,
            Request::FetchSnapshot(fetch) => {
                self.call(wire::fetch_snapshot_request(fetch, &me)).await
            }
        }
    }

    async fn call<A: QuorumApi>(&mut self, mut request: A) -> anyhow::Result<Response> {
        if let Some(id) = self.quorum_id {
            id.put_in(request.tagged_fields());
        }
        let connection = match self.connection.take().filter(|open| !open.is_closed()) {
            Some(open) => open,
            None => {
                self.config.security = self.security.toward(ListenerKind::Controller)?;
                Connection::connect(&self.address, &self.config).await?
            }
        };
        let response = self.connection.insert(connection).send(&request).await?;
        let response = A::read_response(response, &self.me.listener).and_then(|response| {
            match response.body {
                Body::Refused(
                    error @ (ResponseError::InconsistentVoterSet | ResponseError::InvalidVoterKey),
                ) => Err(error),
                _ => Ok(response),
            }
        });
        response.map_err(|error| {
            let cause = match error {
                ResponseError::InconsistentClusterId => {
                    format!("is not of cluster {}; correct cluster.id, or that address", self.me.cluster_id)
                }
                ResponseError::InconsistentTopicId => SECOND_QUORUM.into(),
                ResponseError::ClusterAuthorizationFailed => {
                    "denies this node's principal; add it to super.users on every controller".into()
                }
                ResponseError::InvalidVoterKey => {
                    "has another node.id or a new disk; correct that address, or format that disk with --no-initial-controllers, and remove that voter and add it again".into()
                }
                ResponseError::InconsistentVoterSet => {
                    "knows other voters; give every node the same controller.quorum.voters".into()
                }
                other => format!("answered {other}; check that it is a controller"),
            };
            anyhow!("{} {cause}", self.address)
        })
    }
}
