//! Frames: a four-byte length, a header and one message.

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::messages::{RequestHeader, ResponseHeader};
use kafka_protocol::protocol::{Encodable, HeaderVersion, Request};

use crate::fields::Reader;
use crate::{WireError, decode, text};

/// The fields that open every request, whatever its header version.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RequestPrefix {
    pub api_key: i16,
    pub version: i16,
    pub correlation_id: i32,
}

impl RequestPrefix {
    /// `frame` is what follows the length.
    pub fn peek(frame: &[u8]) -> Result<Self, WireError> {
        let mut input = Reader::new(frame, false);
        Ok(Self { api_key: input.get()?, version: input.get()?, correlation_id: input.get()? })
    }
}

/// A whole request frame, with its length.
pub fn encode_request<R: Request>(
    request: &R,
    version: i16,
    correlation_id: i32,
    client_id: &str,
) -> Result<Bytes, WireError> {
    let header = RequestHeader::default()
        .with_request_api_key(R::KEY)
        .with_request_api_version(version)
        .with_correlation_id(correlation_id)
        .with_client_id(Some(text(client_id)));
    encode_frame(&header, request, version)
}

/// A whole response frame, with its length.
pub fn encode_response<M: Encodable + HeaderVersion>(
    response: &M,
    version: i16,
    correlation_id: i32,
) -> Result<Bytes, WireError> {
    encode_frame(&ResponseHeader::default().with_correlation_id(correlation_id), response, version)
}

fn encode_frame<M: Encodable + HeaderVersion>(
    header: &impl Encodable,
    message: &M,
    version: i16,
) -> Result<Bytes, WireError> {
    let encode = || {
        let header_version = M::header_version(version);
        let size = header.compute_size(header_version)? + message.compute_size(version)?;
        let mut frame = BytesMut::with_capacity(4 + size);
        frame.put_i32(i32::try_from(size)?);
        header.encode(&mut frame, header_version)?;
        message.encode(&mut frame, version)?;
        anyhow::Ok(frame.freeze())
    };
    encode().map_err(|error| WireError::Unencodable(error.to_string()))
}

/// `frame` is what follows the length. Strings in the result keep the whole frame alive.
pub fn decode_request<R: Request>(
    mut frame: Bytes,
    version: i16,
) -> Result<(RequestHeader, R), WireError> {
    let header = decode(&mut frame, R::header_version(version))?;
    Ok((header, decode(&mut frame, version)?))
}

/// `frame` is what follows the length. Returns the correlation id and the response.
pub fn decode_response<R: Request>(
    mut frame: Bytes,
    version: i16,
) -> Result<(i32, R::Response), WireError> {
    let header: ResponseHeader = decode(&mut frame, R::Response::header_version(version))?;
    Ok((header.correlation_id, decode(&mut frame, version)?))
}
