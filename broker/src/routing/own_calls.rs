//! Answers what this node asks of itself, by the same handlers but with no socket.

use std::net::Ipv4Addr;
use std::sync::Arc;

use bytes::Bytes;
use ferry_cluster::LocalApis;
use ferry_wire::ApiError;
use ferry_wire::frame::RequestPrefix;
use futures::future::BoxFuture;

use super::Router;
use crate::api::{Api, invalid, plain_answer, table};
use crate::config::ListenerKind;
use crate::request::Peer;

fn find(api_key: i16) -> Option<&'static Api> {
    table::find(api_key, ListenerKind::Controller)
        .or_else(|| table::find(api_key, ListenerKind::Broker))
}

impl LocalApis for Router {
    fn newest_version(&self, api_key: i16) -> Option<i16> {
        find(api_key).map(|api| *api.versions.end())
    }

    fn answer(self: Arc<Self>, frame: Bytes) -> BoxFuture<'static, Result<Bytes, ApiError>> {
        Box::pin(async move {
            let prefix = RequestPrefix::peek(&frame).map_err(|error| invalid(error.to_string()))?;
            let api = find(prefix.api_key).ok_or_else(|| invalid("That API is not served."))?;
            let peer =
                Peer::anonymous(Ipv4Addr::LOCALHOST.into(), "".into(), ListenerKind::Controller);
            let peer = Peer { is_this_node: true, ..peer };
            plain_answer((api.run)(self.services.clone(), peer, prefix.version, frame).await)
        })
    }
}
