//! Decides where each request is answered: here, on the active controller, or for some of its
//! topics on a mirror's source. Handlers decide that for writes, groups and transactions, once they
//! have checked the caller's rights.

mod own_calls;

use std::sync::Arc;
use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use ferry_env::clock;
use ferry_security::{ScramAccount, ScramName};
use ferry_wire::frame::RequestPrefix;
use futures::FutureExt;
use kafka_protocol::messages::{
    AlterConfigsRequest, ApiVersionsRequest, IncrementalAlterConfigsRequest, MetadataRequest,
};
use kafka_protocol::protocol::Request;

use crate::api::{self, Api, Services, source_topics, table};
use crate::config::ListenerKind;
use crate::lifecycle::BrokerLifecycleManager;
use crate::request::{Peer, Reply, RequestError};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Route {
    Local,
    /// The request changes metadata, so it goes to the active controller in an Envelope.
    Forward,
}

impl Route {
    fn of(api: &Api, peer: &Peer) -> Self {
        // The handlers of these pass on what is left once this broker has done its part.
        let is_shared =
            [AlterConfigsRequest::KEY, IncrementalAlterConfigsRequest::KEY].contains(&api.key);
        if peer.kind == ListenerKind::Broker && table::forwarded(api.key).is_some() && !is_shared {
            Self::Forward
        } else {
            Self::Local
        }
    }
}

pub(crate) struct Router {
    pub services: Arc<Services>,
    pub lifecycle: Arc<BrokerLifecycleManager>,
}

impl Router {
    pub async fn route(&self, peer: &Peer, frame: Bytes) -> Result<Reply, RequestError> {
        let RequestPrefix { api_key, version, correlation_id } = RequestPrefix::peek(&frame)?;
        let api = table::find(api_key, peer.kind).ok_or(RequestError::UnknownApi(api_key))?;
        if !api.versions.contains(&version) {
            return match api_key {
                ApiVersionsRequest::KEY => api::refuse_version(api, correlation_id),
                _ => Err(RequestError::UnsupportedVersion { api: api.name(), version }),
            };
        }
        if api_key == MetadataRequest::KEY && self.lifecycle.sends_client_elsewhere() {
            return Err(RequestError::CutOff);
        }
        let started = clock::instant();
        let usual = |frame| self.answer_in_cluster(api, peer, version, frame).boxed();
        let is_forwarding = peer.kind == ListenerKind::Broker
            && self.services.metadata.image().forwarding_mirror().is_some();
        let split =
            is_forwarding.then(|| source_topics::answer(&self.services, peer, &frame, &usual));
        let reply = match split.flatten() {
            Some(split) => split.await,
            None => self.answer_in_cluster(api, peer, version, frame).await,
        };
        self.services.metrics.observe_request(api.name(), clock::since(started));
        reply
    }

    async fn answer_in_cluster(
        &self,
        api: &Api,
        peer: &Peer,
        version: i16,
        frame: Bytes,
    ) -> Result<Reply, RequestError> {
        let forwarded = match Route::of(api, peer) {
            Route::Local => None,
            Route::Forward => self.forward(peer, frame.clone()).await,
        };
        match forwarded {
            Some(response) => Ok(Reply::Now(response.into())),
            None => (api.run)(self.services.clone(), peer.clone(), version, frame).await,
        }
    }

    /// Returns the whole response frame, or `None` if this node has to answer by itself: because it
    /// is the active controller, or because none could be reached and the client must hear so.
    async fn forward(&self, peer: &Peer, frame: Bytes) -> Option<Bytes> {
        let envelope = api::envelope(peer, frame);
        let response = self.services.controller_channel.forward(&envelope, |it| it.error_code);
        let response = response.await?.response_data?;
        let mut frame = BytesMut::with_capacity(4 + response.len());
        frame.put_u32(response.len() as u32);
        frame.put(response);
        Some(frame.freeze())
    }

    /// Returns whether the request may be run again with no harm.
    pub fn only_reads(&self, frame: &[u8], peer: &Peer) -> bool {
        let api = RequestPrefix::peek(frame).ok().and_then(|it| table::find(it.api_key, peer.kind));
        api.is_some_and(Api::only_reads)
    }

    /// Returns whether the peer has the right that brokers and controllers need.
    pub fn may_act_as_node(&self, peer: &Peer) -> bool {
        peer.may_act_as_node(&self.services)
    }

    pub fn scram_account(&self, peer: &Peer, asked: ScramName<'_>) -> Option<ScramAccount> {
        let image = peer.image(&self.services);
        if !asked.is_token {
            return Some(
                self.services
                    .controller
                    .scram_credential(&image, asked.name, asked.mechanism)?
                    .into(),
            );
        }
        let token = image.delegation_token(asked.name)?;
        let left = u64::try_from(token.expiry.0.saturating_sub(clock::wall().0))
            .ok()
            .filter(|it| *it > 0)?;
        let secret = self.services.config.security.token_secret.as_ref()?;
        Some(secret.account(asked, token.owner.strip_prefix("User:")?, Duration::from_millis(left)))
    }
}
