//! A session with ZooKeeper, which is used only to read.

use std::fmt::Display;
use std::io;
use std::time::Duration;

use ferry_security::explain_tls_failure;
use tokio::net::TcpStream;
use tokio::time::timeout;
use zookeeper_client::{Client, Error, SaslOptions};

use super::tunnel::Tunnel;
use crate::failure::{Failure, Result};
use crate::playbook::{DigestLogin, ZooKeeperEndpoint, in_zookeeper_terms};

const TIMEOUT: Duration = Duration::from_secs(10);
const CHECK_THE_ADDRESS: &str = "Check `source.zookeeper`. A secure client port needs \
                                 zookeeper.ssl.client.enable=true in `source.zookeeper_config`.";
const CHECK_THE_LOGIN: &str = "Check the username and the password in zookeeper.sasl.jaas.config.";

pub struct Session {
    client: Client,
    server: String,
    chroot: String,
}

impl Session {
    /// Takes the first server that accepts a session, or fails as the last one did.
    pub async fn open(endpoint: &ZooKeeperEndpoint) -> Result<Self> {
        let mut failure = Failure::unfinished("ZooKeeper has no address");
        for server in &endpoint.servers {
            let connected = timeout(TIMEOUT, connect(endpoint, server)).await;
            match connected.unwrap_or_else(|_| Err(cannot_read(server, "it does not answer"))) {
                Ok(client) => {
                    return Ok(Self {
                        client,
                        server: server.clone(),
                        chroot: endpoint.chroot.clone(),
                    });
                }
                Err(refusal) => failure = refusal,
            }
        }
        Err(failure)
    }

    /// It is empty if there is no such node.
    pub async fn data(&self, path: &str) -> Result<Vec<u8>> {
        let path = format!("{}{path}", self.chroot);
        self.answer(&path, async { Ok(self.client.get_data(&path).await?.0) }).await
    }

    /// It is empty if there is no such node.
    pub async fn children(&self, path: &str) -> Result<Vec<String>> {
        let path = format!("{}{path}", self.chroot);
        self.answer(&path, self.client.list_children(&path)).await
    }

    async fn answer<T: Default>(
        &self,
        path: &str,
        call: impl Future<Output = std::result::Result<T, Error>>,
    ) -> Result<T> {
        match timeout(TIMEOUT, call).await.unwrap_or(Err(Error::Timeout)) {
            Ok(answer) => Ok(answer),
            Err(Error::NoNode) => Ok(T::default()),
            Err(Error::NoAuth | Error::AuthFailed) => Err(Failure::found(format!("ZooKeeper does not let this client read {path}"))
                .remedy("Give `source.zookeeper_config` the login or the key store that the brokers use there.")),
            Err(error @ Error::BadArguments(_)) => Err(cannot_read(&self.server, format!("{path}: {error}"))),
            Err(error) => Err(cannot_read(&self.server, error).passing(true)),
        }
    }
}

async fn connect(endpoint: &ZooKeeperEndpoint, server: &str) -> Result<Client> {
    // The client would say only that it has no host left, so this gives the reason.
    let socket = TcpStream::connect(server).await.map_err(|error| cannot_read(server, error))?;
    socket.set_nodelay(true).map_err(|error| cannot_read(server, error))?;
    let mut connector = Client::connector().with_session_timeout(3 * TIMEOUT).with_fail_eagerly();
    if let Some(DigestLogin { username, password }) = endpoint.login.clone() {
        connector = connector.with_sasl(SaslOptions::digest_md5(username, password));
    }
    let tunnel = match &endpoint.tls {
        Some(tls) => {
            let host = server.rsplit_once(':').map_or(server, |it| it.0.trim_matches(['[', ']']));
            let stream = tls.connect(host, socket).await;
            Tunnel::to(stream.map_err(|error| tls_failure(server, &error))?).await
        }
        None if endpoint.login.is_some() => Tunnel::to(socket).await,
        None => {
            drop(socket);
            let connected = connector.connect(server).await;
            return connected.map_err(|error| refused(endpoint, server, &error));
        }
    };
    let tunnel = tunnel.map_err(|error| cannot_read(server, error))?;
    match connector.connect(&tunnel.address.to_string()).await {
        Ok(client) => Ok(client),
        Err(error) => Err(match tunnel.failure().await {
            // With TLS 1.3, a server refuses a client's certificate only after the handshake.
            Some(cause) if explain_tls_failure(&cause).is_some() => tls_failure(server, &cause),
            Some(cause) => cannot_read(server, cause),
            None => refused(endpoint, server, &error),
        }),
    }
}

fn refused(endpoint: &ZooKeeperEndpoint, server: &str, error: &Error) -> Failure {
    let failure = match error {
        Error::NoHosts => cannot_read(server, "it does not accept a session"),
        _ => cannot_read(server, error),
    };
    // ZooKeeper answers a wrong login by closing the connection, with no reason.
    match endpoint.login {
        Some(_) if endpoint.tls.is_some() => failure.remedy(CHECK_THE_LOGIN),
        Some(_) => failure.remedy(format!("{CHECK_THE_LOGIN} {CHECK_THE_ADDRESS}")),
        None => failure,
    }
}

fn tls_failure(server: &str, error: &io::Error) -> Failure {
    let cause =
        explain_tls_failure(error).map_or_else(|| error.to_string(), |it| in_zookeeper_terms(&it));
    cannot_read(server, cause).remedy(
        "Check that `source.zookeeper` has the secure client port, and the stores in `source.zookeeper_config`.",
    )
}

fn cannot_read(server: &str, cause: impl Display) -> Failure {
    Failure::unfinished(format!("cannot read ZooKeeper at {server}: {cause}"))
        .remedy(CHECK_THE_ADDRESS)
}
