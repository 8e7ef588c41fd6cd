//! Getting tickets from a realm's KDCs, over TCP.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::cipher::{Key, Usage};
use super::messages::{self, Principal, Ticket};
use crate::LoginError;
use crate::sasl::refused;

/// For each KDC. A login has ten seconds by default.
const PATIENCE: Duration = Duration::from_secs(3);
const MAX_REPLY_BYTES: u32 = 1 << 18;

pub(super) struct Realm {
    pub addresses: Vec<String>,
    pub client: Principal,
    pub keys: Vec<Key>,
}

impl Realm {
    pub async fn ticket_for(&self, service: &str, host: &str) -> Result<Ticket, LoginError> {
        let (client, nonce) = (&self.client, rand::random::<u32>() >> 1);
        let service =
            Principal { parts: vec![service.into(), host.into()], realm: client.realm.clone() };
        let mut granting = Err(refused("the keytab has no key"));
        for key in &self.keys {
            let reply = self.ask(&messages::first_request(client, key, nonce)).await?;
            granting = self.read(&reply, &self.keys, Usage::AsReply, nonce, &service);
            if granting.is_ok() {
                break;
            }
        }
        let granting = granting?;
        let reply =
            self.ask(&messages::service_request(client, &granting, &service, nonce)).await?;
        self.read(&reply, &[granting.key], Usage::TgsReply, nonce, &service)
    }

    fn read(
        &self,
        reply: &[u8],
        keys: &[Key],
        usage: Usage,
        nonce: u32,
        service: &Principal,
    ) -> Result<Ticket, LoginError> {
        let client = &self.client;
        let stale =
            || format!("the keytab's key of {client} is not the KDC's; export a new keytab");
        let Some(code) = messages::error_code(reply) else {
            return messages::read_reply(reply, keys, usage, nonce).ok_or_else(|| refused(stale()));
        };
        Err(refused(match code {
            6 => format!("the KDC does not know {client}; check the principal in sasl.jaas.config"),
            7 => format!(
                "the KDC does not know {service}; check sasl.kerberos.service.name, and connect by \
                 the host name in the broker's principal"
            ),
            14 => format!(
                "the KDC has no AES key for {client} or {service}; give both aes256-cts-hmac-sha1-96"
            ),
            18 | 23 => format!("{client} is locked or has expired; renew it on the KDC"),
            24 | 25 | 31 => stale(),
            37 => "the KDC's clock is too far from ours; set both right".into(),
            _ => format!("the KDC refused {client} with error {code}; its log may say why"),
        }))
    }

    async fn ask(&self, request: &[u8]) -> Result<Vec<u8>, LoginError> {
        let mut failure = String::new();
        for address in &self.addresses {
            match tokio::time::timeout(PATIENCE, exchange(address, request))
                .await
                .map_err(io::Error::from)
                .flatten()
            {
                Ok(reply) => return Ok(reply),
                Err(error) => failure = format!("cannot reach the KDC at {address}: {error}"),
            }
        }
        Err(LoginError::Unavailable(format!(
            "{failure}; check krb5.conf, and that the KDC takes TCP"
        )))
    }
}

async fn exchange(address: &str, request: &[u8]) -> io::Result<Vec<u8>> {
    let mut socket = TcpStream::connect(address).await?;
    socket.write_all(&[&(request.len() as u32).to_be_bytes(), request].concat()).await?;
    let length = socket.read_u32().await?;
    if length > MAX_REPLY_BYTES {
        return Err(io::Error::other("its answer is not a KDC's"));
    }
    let mut reply = vec![0; length as usize];
    socket.read_exact(&mut reply).await.map(|_| reply)
}
