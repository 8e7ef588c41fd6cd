//! Opens the byte stream under a connection.

use std::io;
use std::net::SocketAddr;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpSocket, TcpStream, lookup_host};
use tokio::time::timeout;

use crate::{ClientConfig, ClientError};

pub(super) struct Stream {
    pub input: Box<dyn AsyncRead + Send + Unpin>,
    pub output: Box<dyn AsyncWrite + Send + Unpin>,
}

pub(super) async fn open(address: &str, config: &ClientConfig) -> Result<Stream, ClientError> {
    let unreachable = |error: io::Error| ClientError::Unreachable {
        address: address.into(),
        cause: error.to_string(),
    };
    let socket = connect_to_any(address, config).await.map_err(unreachable)?;
    let Some(tls) = &config.security.tls else {
        let (input, output) = socket.into_split();
        return Ok(Stream { input: Box::new(input), output: Box::new(output) });
    };
    let stream = Box::pin(tls.connect(host_of(address), socket)).await.map_err(|error| {
        broken(address, &error)
            .hinting("check that this listener speaks TLS, or change security.protocol")
    })?;
    let (input, output) = tokio::io::split(Box::new(stream));
    Ok(Stream { input: Box::new(input), output: Box::new(output) })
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

/// Tries each of a name's addresses, sharing the time so that a silent one cannot use it all.
async fn connect_to_any(address: &str, config: &ClientConfig) -> io::Result<TcpStream> {
    let targets: Vec<_> = lookup_host(address).await?.collect();
    let share = config.connect_timeout / targets.len().clamp(1, 4) as u32;
    let mut failure = io::Error::other("the name has no address");
    for target in targets {
        match timeout(share, connect(target, config)).await {
            Ok(Ok(socket)) => return Ok(socket),
            Ok(Err(error)) => failure = error,
            Err(_) => failure = io::ErrorKind::TimedOut.into(),
        }
    }
    Err(failure)
}

async fn connect(target: SocketAddr, config: &ClientConfig) -> io::Result<TcpStream> {
    let socket = if target.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_nodelay(true)?;
    socket.set_keepalive(true)?;
    if let Some(bytes) = config.receive_buffer_bytes {
        socket.set_recv_buffer_size(bytes)?;
    }
    socket.connect(target).await
}
