//! Opens the byte stream under a connection.

use std::io;

use ferry_env::net::{self, ByteStream, Socket};

use crate::{ClientConfig, ClientError};

pub(super) async fn open(address: &str, config: &ClientConfig) -> Result<ByteStream, ClientError> {
    let connecting = net::connect(address, config.connect_timeout, config.receive_buffer_bytes);
    let socket = connecting.await.map_err(|error| ClientError::Unreachable {
        address: address.into(),
        cause: error.to_string(),
    })?;
    let (tls, socket) = match (&config.security.tls, socket) {
        (Some(tls), Socket::Tcp(socket)) => (tls, socket),
        (_, socket) => return Ok(socket.into()),
    };
    let stream = Box::pin(tls.connect(host_of(address), socket)).await.map_err(|error| {
        broken(address, &error)
            .hinting("check that this listener speaks TLS, or change security.protocol")
    })?;
    Ok(ByteStream::split(stream))
}

pub(super) fn host_of(address: &str) -> &str {
    address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']'])
}

/// With TLS 1.3, a refusal of our certificate shows only at the first read.
pub(super) fn broken(address: &str, error: &io::Error) -> ClientError {
    let cause = match (ferry_security::explain_tls_failure(error), error.kind()) {
        (Some(cause), _) => return ClientError::rejected(address, cause),
        (None, io::ErrorKind::UnexpectedEof) => "the broker closed it".to_owned(),
        (None, _) => error.to_string(),
    };
    ClientError::Disconnected { address: address.into(), cause }
}
