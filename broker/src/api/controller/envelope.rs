//! Brokers pass the requests that change metadata on to the active controller, in an Envelope.

use std::net::IpAddr;

use bytes::Bytes;
use ferry_cluster::not_controller;
use ferry_wire::fields::{Reader, Writer};
use ferry_wire::frame::{RequestPrefix, decode_response, encode_request};
use ferry_wire::{ApiError, WireError};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{EnvelopeRequest, EnvelopeResponse};
use kafka_protocol::protocol::Request;

use crate::api::{Context, Handler, invalid, plain_answer, table};
use crate::request::Peer;

/// Kafka's `DefaultPrincipalData`.
fn write_principal(peer: &Peer) -> Bytes {
    let ((kind, name), version, by_token) =
        (peer.principal.split_once(':').unwrap_or_default(), 0i16, peer.is_by_token);
    Writer::new(true).put(&version).string(kind).string(name).put(&by_token).no_tags().take()
}

/// Also returns whether it has logged in with a delegation token.
fn read_principal(bytes: &[u8]) -> Result<(String, bool), WireError> {
    let mut input = Reader::new(bytes, true);
    let (_version, kind, name): (i16, String, String) = (input.get()?, input.get()?, input.get()?);
    Ok((format!("{kind}:{name}"), input.get()?))
}

/// Wraps a client's request, with who sent it.
pub(crate) fn envelope(peer: &Peer, frame: Bytes) -> EnvelopeRequest {
    let host = match peer.address {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    };
    EnvelopeRequest::default()
        .with_request_data(frame)
        .with_request_principal(Some(write_principal(peer)))
        .with_client_host_address(host.into())
}

impl Context {
    /// Passes a request on in the client's name. Returns `None` if this node has to answer by
    /// itself: because it is the active controller, or because none could be reached.
    pub(in crate::api) async fn forward<R: Request>(&self, request: &R) -> Option<R::Response> {
        let frame = encode_request(request, self.version, self.correlation_id, &self.client_id);
        let envelope = envelope(&self.peer, frame.ok()?.slice(size_of::<i32>()..));
        let response = self.services.controller_channel.forward(&envelope, |it| it.error_code);
        let response = decode_response::<R>(response.await?.response_data?, self.version);
        Some(response.ok()?.1)
    }
}

impl Handler for EnvelopeRequest {
    async fn handle(self, context: &Context) -> EnvelopeResponse {
        match open(context, self).await {
            Ok(response) => EnvelopeResponse::default().with_response_data(Some(response)),
            Err(error) => EnvelopeResponse::default().with_error_code(error.code()),
        }
    }
}

async fn open(context: &Context, envelope: EnvelopeRequest) -> Result<Bytes, ApiError> {
    if !context.services.quorum.leader().borrow().active {
        return Err(not_controller());
    }
    let host = &envelope.client_host_address[..];
    let address = <[u8; 4]>::try_from(host)
        .map(IpAddr::from)
        .or(<[u8; 16]>::try_from(host).map(IpAddr::from));
    let (principal, is_by_token) = read_principal(&envelope.request_principal.unwrap_or_default())
        .map_err(|error| {
            ApiError::new(ResponseError::PrincipalDeserializationFailure, error.to_string())
        })?;
    let peer = Peer {
        principal: principal.into(),
        is_by_token,
        is_this_node: false,
        address: address.map_err(|error| invalid(error.to_string()))?,
        ..context.peer.clone()
    };
    let prefix =
        RequestPrefix::peek(&envelope.request_data).map_err(|error| invalid(error.to_string()))?;
    let api =
        table::forwarded(prefix.api_key).ok_or_else(|| invalid("That API is not forwarded."))?;
    if !api.versions.contains(&prefix.version) {
        return Err(ApiError::new(
            ResponseError::UnsupportedVersion,
            "That version is not served.",
        ));
    }
    let reply =
        (api.run)(context.services.clone(), peer, prefix.version, envelope.request_data).await;
    plain_answer(reply)
}
