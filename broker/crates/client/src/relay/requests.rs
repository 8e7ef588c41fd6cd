//! What the relay does with each request, before and after its client has given the password.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::{Buf, Bytes};
use ferry_env::net::host_and_port;
use ferry_security::Verifier;
use ferry_wire::frame::{RequestPrefix, decode_request, decode_response, encode_response};
use ferry_wire::text;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::{
    ApiVersionsRequest, ApiVersionsResponse, FetchRequest, FindCoordinatorRequest,
    HeartbeatRequest, JoinGroupRequest, LeaveGroupRequest, ListOffsetsRequest, MetadataRequest,
    OffsetFetchRequest, OffsetForLeaderEpochRequest, SaslAuthenticateRequest,
    SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse, SyncGroupRequest,
};
use kafka_protocol::protocol::{Message, Request, StrBytes, VersionRange};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::Failure;
use super::portion::Portion;
use crate::{ClientError, Connection};

const MAX_LOGIN_BYTES: u32 = 4096;
const MAX_REQUEST_BYTES: u32 = 16 << 20;

/// The requests that the relay answers itself, each with its newest version.
const ANSWERED: [(i16, i16); 3] = [
    (ApiVersionsRequest::KEY, 3),
    (SaslHandshakeRequest::KEY, 1),
    (SaslAuthenticateRequest::KEY, 1),
];

/// The requests that a consumer needs. Later versions name brokers in more places than
/// [`forward`] rewrites.
const FORWARDED: [(i16, i16); 10] = [
    (FetchRequest::KEY, 12),
    (FindCoordinatorRequest::KEY, 2),
    (ListOffsetsRequest::KEY, ListOffsetsRequest::VERSIONS.max),
    (MetadataRequest::KEY, 12),
    (JoinGroupRequest::KEY, JoinGroupRequest::VERSIONS.max),
    (SyncGroupRequest::KEY, SyncGroupRequest::VERSIONS.max),
    (HeartbeatRequest::KEY, HeartbeatRequest::VERSIONS.max),
    (LeaveGroupRequest::KEY, LeaveGroupRequest::VERSIONS.max),
    (OffsetFetchRequest::KEY, OffsetFetchRequest::VERSIONS.max),
    (OffsetForLeaderEpochRequest::KEY, OffsetForLeaderEpochRequest::VERSIONS.max),
];

/// Returns once the client has given the password. It sends nothing to the broker.
///
/// If the broker cannot be reached, the client learns why as the cause of a failed login. That is
/// the one place where librdkafka reports a server's words.
pub(super) async fn authenticate(
    socket: &mut TcpStream,
    verifier: &Verifier,
    upstream: Result<Connection, ClientError>,
) -> Result<(), Failure> {
    loop {
        let frame = read_frame(socket, MAX_LOGIN_BYTES).await?;
        let RequestPrefix { api_key, version, correlation_id } = RequestPrefix::peek(&frame)?;
        let reply = match api_key {
            ApiVersionsRequest::KEY => {
                encode_response(&api_versions(upstream.as_ref().ok()), version, correlation_id)?
            }
            SaslHandshakeRequest::KEY => {
                encode_response(&SaslHandshakeResponse::default(), version, correlation_id)?
            }
            SaslAuthenticateRequest::KEY => {
                let (_, request) = decode_request::<SaslAuthenticateRequest>(frame, version)?;
                verifier.begin().step(&request.auth_bytes, |_| None).await?;
                let mut response = SaslAuthenticateResponse::default();
                if let Err(error) = &upstream {
                    response.error_code = ResponseError::SaslAuthenticationFailed.code();
                    response.error_message = Some(text(error.to_string()));
                }
                socket.write_all(&encode_response(&response, version, correlation_id)?).await?;
                return Ok(upstream.map(drop)?);
            }
            _ => return Err("a request came before the login".into()),
        };
        socket.write_all(&reply).await?;
    }
}

/// librdkafka infers a broker's features, such as zstd, from requests that a consumer never sends.
/// So all of the broker's requests are listed, whether they are forwarded or not.
fn api_versions(upstream: Option<&Connection>) -> ApiVersionsResponse {
    let mut versions = upstream.map(|broker| broker.api_versions().clone()).unwrap_or_default();
    for (key, newest) in FORWARDED {
        versions.entry(key).and_modify(|range| range.max = range.max.min(newest));
    }
    versions.extend(ANSWERED.map(|(key, max)| (key, VersionRange { min: 0, max })));
    let entry = |(key, VersionRange { min, max })| {
        ApiVersion::default().with_api_key(key).with_min_version(min).with_max_version(max)
    };
    ApiVersionsResponse::default().with_api_keys(versions.into_iter().map(entry).collect())
}

/// Carries one request to the broker, and its reply back.
pub(super) async fn forward(
    socket: &mut TcpStream,
    upstream: &Connection,
    portion: &mut Portion,
    address_for: impl Fn(&str) -> Result<SocketAddr, Failure>,
) -> Result<(), Failure> {
    let frame = read_frame(socket, MAX_REQUEST_BYTES).await?;
    let RequestPrefix { api_key, version, correlation_id } = RequestPrefix::peek(&frame)?;
    let redirect = |host: &mut StrBytes, port: &mut i32| -> Result<(), Failure> {
        let address = address_for(&host_and_port(host, *port))?;
        *host = text(address.ip().to_string());
        *port = address.port().into();
        Ok(())
    };
    let reply = match api_key {
        FetchRequest::KEY => {
            let (_, mut request) = decode_request::<FetchRequest>(frame, version)?;
            portion.limit(&mut request);
            let wait = Duration::from_millis(request.max_wait_ms.try_into().unwrap_or(0));
            let reply = upstream.send_undecoded(&request, version, wait).await?;
            let (_, mut response) = decode_response::<FetchRequest>(reply.clone(), version)?;
            if !portion.cut(&mut response) {
                return write_undecoded(socket, reply, correlation_id).await;
            }
            encode_response(&response, version, correlation_id)?
        }
        JoinGroupRequest::KEY => {
            let (_, request) = decode_request::<JoinGroupRequest>(frame, version)?;
            let wait = Duration::from_millis(request.rebalance_timeout_ms.try_into().unwrap_or(0));
            let reply = upstream.send_undecoded(&request, version, wait).await?;
            return write_undecoded(socket, reply, correlation_id).await;
        }
        ListOffsetsRequest::KEY => pass_on::<ListOffsetsRequest>(upstream, frame).await?,
        OffsetForLeaderEpochRequest::KEY => {
            pass_on::<OffsetForLeaderEpochRequest>(upstream, frame).await?
        }
        SyncGroupRequest::KEY => pass_on::<SyncGroupRequest>(upstream, frame).await?,
        HeartbeatRequest::KEY => pass_on::<HeartbeatRequest>(upstream, frame).await?,
        LeaveGroupRequest::KEY => pass_on::<LeaveGroupRequest>(upstream, frame).await?,
        OffsetFetchRequest::KEY => pass_on::<OffsetFetchRequest>(upstream, frame).await?,
        MetadataRequest::KEY => {
            let mut response = send::<MetadataRequest>(upstream, frame, version).await?;
            for broker in &mut response.brokers {
                redirect(&mut broker.host, &mut broker.port)?;
            }
            encode_response(&response, version, correlation_id)?
        }
        FindCoordinatorRequest::KEY => {
            let mut response = send::<FindCoordinatorRequest>(upstream, frame, version).await?;
            if response.error_code == 0 {
                redirect(&mut response.host, &mut response.port)?;
            }
            encode_response(&response, version, correlation_id)?
        }
        _ => return Err(format!("API key {api_key} is not relayed").into()),
    };
    Ok(socket.write_all(&reply).await?)
}

/// Returns the frame of a reply that names no broker.
async fn pass_on<R: Request>(upstream: &Connection, frame: Bytes) -> Result<Bytes, Failure> {
    let RequestPrefix { version, correlation_id, .. } = RequestPrefix::peek(&frame)?;
    Ok(encode_response(&send::<R>(upstream, frame, version).await?, version, correlation_id)?)
}

async fn send<R: Request>(
    upstream: &Connection,
    frame: Bytes,
    version: i16,
) -> Result<R::Response, Failure> {
    let (_, request) = decode_request::<R>(frame, version)?;
    Ok(upstream.send_at(&request, version).await?)
}

async fn read_frame(socket: &mut TcpStream, max_bytes: u32) -> Result<Bytes, Failure> {
    let length = socket.read_u32().await?;
    if length > max_bytes {
        return Err("a request is too large".into());
    }
    let mut frame = vec![0; length as usize];
    socket.read_exact(&mut frame).await?;
    Ok(frame.into())
}

/// Writes the broker's frame under the client's correlation id, without copying it.
async fn write_undecoded(
    socket: &mut TcpStream,
    frame: Bytes,
    correlation_id: i32,
) -> Result<(), Failure> {
    let prefix = [i32::try_from(frame.len())?, correlation_id].map(i32::to_be_bytes);
    let mut reply = Buf::chain(prefix.as_flattened(), &frame[size_of::<i32>()..]);
    Ok(socket.write_all_buf(&mut reply).await?)
}
