//! Connecting and listening.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket, TcpStream, lookup_host};
use tokio::sync::mpsc;
use tokio::time::timeout;

pub use crate::simulation::ByteStream;
use crate::simulation::installed;

const BACKLOG: u32 = 1024;

/// `sendfile` and TLS need a real socket, so its users can tell which kind they have.
pub enum Socket {
    Tcp(TcpStream),
    Simulated(ByteStream),
}

impl From<Socket> for ByteStream {
    fn from(socket: Socket) -> Self {
        match socket {
            Socket::Simulated(stream) => stream,
            Socket::Tcp(socket) => {
                let (input, output) = socket.into_split();
                Self { input: Box::new(input), output: Box::new(output) }
            }
        }
    }
}

pub fn host_and_port(host: &str, port: impl std::fmt::Display) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

/// Tries each address of `host:port`, and shares `patience` so that a silent one cannot use it all.
pub async fn connect(
    address: &str,
    patience: Duration,
    receive_buffer_bytes: Option<u32>,
) -> io::Result<Socket> {
    if let Some(simulation) = installed() {
        return timeout(patience, simulation.connect(address)).await?.map(Socket::Simulated);
    }
    let targets: Vec<_> = lookup_host(address).await?.collect();
    let share = patience / targets.len().clamp(1, 4) as u32;
    let mut failure = io::Error::other("the name has no address");
    for target in targets {
        match timeout(share, connect_to(target, receive_buffer_bytes)).await {
            Ok(Ok(socket)) => return Ok(Socket::Tcp(socket)),
            Ok(Err(error)) => failure = error,
            Err(_) => failure = io::ErrorKind::TimedOut.into(),
        }
    }
    Err(failure)
}

fn socket_for(address: SocketAddr) -> io::Result<TcpSocket> {
    if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }
}

async fn connect_to(
    target: SocketAddr,
    receive_buffer_bytes: Option<u32>,
) -> io::Result<TcpStream> {
    let socket = socket_for(target)?;
    socket.set_nodelay(true)?;
    socket.set_keepalive(true)?;
    if let Some(bytes) = receive_buffer_bytes {
        socket.set_recv_buffer_size(bytes)?;
    }
    socket.connect(target).await
}

pub enum Listener {
    Tcp(TcpListener),
    Simulated(u16, mpsc::UnboundedReceiver<(ByteStream, SocketAddr)>),
}

impl Listener {
    /// An empty host stands for every interface, and port 0 for any free one.
    pub async fn bind(host: &str, port: u16) -> io::Result<Self> {
        if let Some(simulation) = installed() {
            return Ok(Self::Simulated(port, simulation.listen(port)));
        }
        if host.is_empty() {
            let both_families = Self::bind_to((Ipv6Addr::UNSPECIFIED, port).into());
            return both_families.or_else(|_| Self::bind_to((Ipv4Addr::UNSPECIFIED, port).into()));
        }
        // Java prefers IPv4 where a name has both.
        let resolved = lookup_host((host, port)).await?.min_by_key(SocketAddr::is_ipv6);
        Self::bind_to(resolved.ok_or(io::ErrorKind::AddrNotAvailable)?)
    }

    fn bind_to(address: SocketAddr) -> io::Result<Self> {
        let socket = socket_for(address)?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG).map(Self::Tcp)
    }

    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        match self {
            Self::Tcp(listener) => listener.local_addr(),
            Self::Simulated(port, _) => Ok((Ipv4Addr::UNSPECIFIED, *port).into()),
        }
    }

    pub async fn accept(&mut self) -> io::Result<(Socket, SocketAddr)> {
        match self {
            Self::Tcp(listener) => {
                let (socket, peer) = listener.accept().await?;
                // Failing to set it costs only latency.
                let _ = socket.set_nodelay(true);
                Ok((Socket::Tcp(socket), peer))
            }
            Self::Simulated(_, incoming) => {
                let (stream, peer) = incoming.recv().await.ok_or(io::ErrorKind::NotConnected)?;
                Ok((Socket::Simulated(stream), peer))
            }
        }
    }
}
