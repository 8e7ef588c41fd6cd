//! Opens the byte stream under a connection. Encryption belongs here.

use std::io;
use std::net::SocketAddr;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpSocket, TcpStream, lookup_host};
use tokio::time::timeout;

use crate::{ClientConfig, SecurityProtocol};

pub(super) struct Stream {
    pub input: Box<dyn AsyncRead + Send + Unpin>,
    pub output: Box<dyn AsyncWrite + Send + Unpin>,
}

pub(super) async fn open(address: &str, config: &ClientConfig) -> io::Result<Stream> {
    let socket = connect_to_any(address, config).await?;
    match config.security {
        SecurityProtocol::Plaintext => {
            let (input, output) = socket.into_split();
            Ok(Stream { input: Box::new(input), output: Box::new(output) })
        }
    }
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
