//! Carrying the quorum's requests to the other voters.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::anyhow;
use ferry_client::{ClientConfig, Connection};
use ferry_env::Lifetime;
use ferry_raft::wire::{self, Identity, QuorumApi};
use ferry_raft::{Body, Input, Request, RequestClass, RequestId, Response, Timeouts};
use ferry_wire::NodeId;
use kafka_protocol::ResponseError;
use tokio::sync::{mpsc, watch};

use super::event::QuorumEvent;
use crate::config::{Address, ListenerKind, Security};

/// How many different errors of one outage are logged.
const MAX_CAUSES: usize = 8;

/// The quorum awaits one request for each voter and class, so a new one replaces any that waits.
type LatestRequest = Option<(RequestId, Request)>;

pub(super) struct VoterLinks(BTreeMap<(NodeId, RequestClass), watch::Sender<LatestRequest>>);

impl VoterLinks {
    pub fn start(
        me: &Arc<Identity>,
        timeouts: Timeouts,
        security: &Security,
        events: &mpsc::Sender<QuorumEvent>,
        lifetime: &Lifetime,
    ) -> anyhow::Result<Self> {
        let mut links = BTreeMap::new();
        for voter in me.voters.iter().filter(|voter| voter.id != me.id) {
            let address = Address::from(voter).to_string();
            let mut config = ClientConfig::new(&address)?;
            config.security = security.toward(ListenerKind::Controller)?;
            config.client_id = format!("raft-client-{}", me.id);
            config.connect_timeout = timeouts.request;
            config.request_timeout = timeouts.request + timeouts.fetch_wait();
            for class in [RequestClass::Election, RequestClass::Fetch] {
                let (sender, requests) = watch::channel(None);
                let (me, address, config) = (me.clone(), address.clone(), config.clone());
                let link = VoterLink { me, to: voter.id, address, config, connection: None };
                lifetime.spawn(link.run(requests, events.clone()));
                links.insert((voter.id, class), sender);
            }
        }
        Ok(Self(links))
    }

    pub fn send(&self, to: NodeId, id: RequestId, request: Request) {
        if let Some(link) = self.0.get(&(to, request.class())) {
            link.send_replace(Some((id, request)));
        }
    }
}

struct VoterLink {
    me: Arc<Identity>,
    to: NodeId,
    address: String,
    config: ClientConfig,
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
            let Some((id, request)) = requests.borrow_and_update().clone() else { continue };
            let response = self.exchange(request).await;
            match response.as_ref().err().map(ToString::to_string) {
                None => causes_told.clear(),
                Some(cause) if causes_told.len() < MAX_CAUSES && !causes_told.contains(&cause) => {
                    tracing::warn!("cannot talk to controller {}: {cause}", self.to);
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
        let (me, to) = (self.me.clone(), self.to);
        match request {
            Request::Vote(vote) => self.call(wire::vote_request(vote, to, &me)).await,
            Request::BeginEpoch { epoch, .. } => {
                self.call(wire::begin_epoch_request(epoch, to, &me)).await
            }
            Request::EndEpoch { epoch, successors, .. } => {
                self.call(wire::end_epoch_request(epoch, &successors, &me)).await
            }
            Request::Fetch(fetch) => self.call(wire::fetch_request(fetch, &me)).await,
            Request::FetchSnapshot(fetch) => {
                self.call(wire::fetch_snapshot_request(fetch, &me)).await
            }
        }
    }

    async fn call<A: QuorumApi>(&mut self, request: A) -> anyhow::Result<Response> {
        let connection = match self.connection.take().filter(|open| !open.is_closed()) {
            Some(open) => open,
            None => Connection::connect(&self.address, &self.config).await?,
        };
        let response = self.connection.insert(connection).send(&request).await?;
        let response = A::read_response(response).and_then(|response| match response.body {
            Body::Refused(error @ ResponseError::InconsistentVoterSet) => Err(error),
            _ => Ok(response),
        });
        response.map_err(|error| {
            let cause = match error {
                ResponseError::InconsistentClusterId => {
                    format!("is not of cluster {}; correct cluster.id or", self.me.cluster_id)
                }
                ResponseError::ClusterAuthorizationFailed => {
                    "denies this node's principal; add it to super.users on every node in".into()
                }
                ResponseError::InvalidVoterKey => "has another node.id; correct".into(),
                ResponseError::InconsistentVoterSet => {
                    "knows other voters; give every node the same".into()
                }
                other => format!("answered {other}; check"),
            };
            anyhow!("{} {cause} controller.quorum.voters", self.address)
        })
    }
}
