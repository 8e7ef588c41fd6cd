//! Stands between `zookeeper-client` and a connection that Ferry has made, for two reasons.
//!
//! That crate opens its own sockets, and its own TLS would build aws-lc beside ring. It also sends
//! its login before the session is confirmed. ZooKeeper's Netty server may then answer the login
//! first, which the crate cannot read.
//!
//! So it connects to a loopback port, from which its bytes are passed on. The connection may carry
//! a certificate that is allowed to write to ZooKeeper, so the port serves only one socket, and only
//! one of this user.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::time::Duration;

use rustix::process::geteuid;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, copy, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::timeout;

/// The client connects at once, or it has failed.
const ACCEPT_TIMEOUT: Duration = Duration::from_secs(10);
const SOCKETS: &str = "/proc/net/tcp";

pub struct Tunnel {
    pub address: SocketAddr,
    /// It ends when either side closes its connection.
    task: JoinHandle<io::Result<()>>,
}

impl Tunnel {
    pub async fn to(
        mut server: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let address = listener.local_addr()?;
        let task = tokio::spawn(async move {
            let mut client = timeout(ACCEPT_TIMEOUT, accept_own(listener)).await??;
            // The connect request gets its answer before anything else is sent.
            pass_message(&mut client, &mut server).await?;
            pass_message(&mut server, &mut client).await?;
            copy_bidirectional(&mut client, &mut server).await.map(drop)
        });
        Ok(Self { address, task })
    }

    /// Waits until the tunnel has closed, and says why unless one side simply hung up.
    pub async fn failure(self) -> Option<io::Error> {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, NotConnected, UnexpectedEof};
        let error = self.task.await.ok()?.err()?;
        (!matches!(error.kind(), BrokenPipe | ConnectionReset | NotConnected | UnexpectedEof))
            .then_some(error)
    }
}

/// Each of ZooKeeper's messages starts with its length.
async fn pass_message(
    from: &mut (impl AsyncRead + Unpin),
    to: &mut (impl AsyncWrite + Unpin),
) -> io::Result<()> {
    let length = from.read_u32().await?;
    to.write_u32(length).await?;
    copy(&mut from.take(length.into()), to).await?;
    to.flush().await
}

async fn accept_own(listener: TcpListener) -> io::Result<TcpStream> {
    let port = listener.local_addr()?.port();
    loop {
        let (socket, peer) = listener.accept().await?;
        let SocketAddr::V4(peer) = peer else { continue };
        let table = tokio::fs::read_to_string(SOCKETS).await;
        let table = table.map_err(|error| io::Error::other(format!("{SOCKETS}: {error}")))?;
        if owner(&table, peer, SocketAddrV4::new(Ipv4Addr::LOCALHOST, port))
            == Some(geteuid().as_raw())
        {
            socket.set_nodelay(true)?;
            return Ok(socket);
        }
    }
}

/// The user id of the established socket from `from` to `to`, in the text of `/proc/net/tcp`.
fn owner(table: &str, from: SocketAddrV4, to: SocketAddrV4) -> Option<u32> {
    const ESTABLISHED: &str = "01";
    let [from, to] = [from, to]
        .map(|it| format!("{:08X}:{:04X}", u32::from_ne_bytes(it.ip().octets()), it.port()));
    table.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, local, remote, ESTABLISHED, _, _, _, user, ..] if local == from && remote == to => {
            user.parse().ok()
        }
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    #[cfg(target_endian = "little")]
    fn a_socket_belongs_to_the_user_at_its_own_end() {
        let table = "\
            0: 0100007F:1000 0100007F:2000 01 00000000:00000000 00:00000000 00000000 1000 0 7\n\
            1: 0100007F:2000 0100007F:1000 01 00000000:00000000 00:00000000 00000000 1001 0 8\n\
            2: 0100007F:3000 0100007F:1000 05 00000000:00000000 00:00000000 00000000 0 0 0\n";
        let at = |port| SocketAddrV4::new(Ipv4Addr::LOCALHOST, port);
        assert_eq!(owner(table, at(0x2000), at(0x1000)), Some(1001));
        // The kernel gives a closed socket to root.
        assert_eq!(owner(table, at(0x3000), at(0x1000)), None);
    }

    #[tokio::test]
    async fn it_serves_one_connection_and_holds_the_login_until_the_session_is_confirmed() {
        let (near, mut server) = tokio::io::duplex(64);
        let tunnel = Tunnel::to(near).await.unwrap();
        let mut client = TcpStream::connect(tunnel.address).await.unwrap();
        client.write_all(&[0, 0, 0, 1, 7, 8]).await.unwrap();
        let mut message = [0; 5];
        server.read_exact(&mut message).await.unwrap();
        assert_eq!(message, [0, 0, 0, 1, 7]);
        assert!(server.read_u8().now_or_never().is_none());

        server.write_all(&[0, 0, 0, 1, 9]).await.unwrap();
        client.read_exact(&mut message).await.unwrap();
        assert_eq!(message, [0, 0, 0, 1, 9]);
        assert_eq!(server.read_u8().await.unwrap(), 8);
        assert!(TcpStream::connect(tunnel.address).await.is_err());
    }
}
