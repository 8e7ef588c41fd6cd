//! Getting tickets from a realm's KDCs, over TCP.

use std::io;
use std::time::Duration;

use picky_krb::constants::error_codes::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::key::EncryptionKey;
use super::messages::{self, IssuedTicket, NoTicket, Principal};
use crate::login::{LoginError, refused};

/// Each KDC gets this long, so that a login can try three within its usual ten seconds.
const TIMEOUT: Duration = Duration::from_secs(3);
const MAX_REPLY_BYTES: u32 = 1 << 18;

pub(super) struct KdcClient {
    pub addresses: Vec<String>,
    pub client: Principal,
    /// The client's long-term keys, from its keytab. There is at least one.
    pub keys: Vec<EncryptionKey>,
}

impl KdcClient {
    pub async fn ticket_for(&self, service: &str, host: &str) -> Result<IssuedTicket, LoginError> {
        let realm = self.client.realm.clone();
        let service = Principal { components: vec![service.into(), host.into()], realm };
        let nonce = rand::random::<u32>() >> 1;
        let explain = |failure| self.explain(failure, &service);
        // The KDC may lack one of the keytab's encryption types, so each key is tried.
        let mut tgt = Err(NoTicket::WrongKey);
        for key in &self.keys {
            let reply = self.ask(&messages::as_req(&self.client, key, nonce)?).await?;
            tgt = messages::read_as_rep(&reply, &self.keys, nonce);
            if tgt.is_ok() {
                break;
            }
        }
        let tgt = tgt.map_err(explain)?;
        let reply = self.ask(&messages::tgs_req(&self.client, &tgt, &service, nonce)?).await?;
        messages::read_tgs_rep(&reply, &tgt, nonce).map_err(explain)
    }

    fn explain(&self, failure: NoTicket, service: &Principal) -> LoginError {
        use NoTicket::{Malformed, Refused, WrongKey};
        let client = &self.client;
        refused(match failure {
            WrongKey
            | Refused(
                KDC_ERR_PREAUTH_FAILED | KDC_ERR_PREAUTH_REQUIRED | KRB_AP_ERR_BAD_INTEGRITY,
            ) => format!("the keytab's key of {client} is not the KDC's; export a new keytab"),
            Refused(KDC_ERR_C_PRINCIPAL_UNKNOWN) => {
                format!("the KDC does not know {client}; check the principal in sasl.jaas.config")
            }
            Refused(KDC_ERR_S_PRINCIPAL_UNKNOWN) => format!(
                "the KDC does not know {service}; check sasl.kerberos.service.name, and connect by \
                 the host name in the broker's principal"
            ),
            Refused(KDC_ERR_ETYPE_NOSUPP) => format!(
                "the KDC has no AES key for {client} or {service}; give both aes256-cts-hmac-sha1-96"
            ),
            Refused(KDC_ERR_CLIENT_REVOKED | KDC_ERR_KEY_EXPIRED) => {
                format!("{client} is locked or has expired; renew it on the KDC")
            }
            Refused(KRB_AP_ERR_SKEW) => {
                "the KDC's clock is too far from ours; set both right".into()
            }
            Refused(code) => {
                format!("the KDC refused {client} with error {code}; its log may say why")
            }
            Malformed => {
                format!("the KDC's answer has no ticket for {client}; its log may say why")
            }
        })
    }

    async fn ask(&self, request: &[u8]) -> Result<Vec<u8>, LoginError> {
        let mut failure = String::new();
        for address in &self.addresses {
            match tokio::time::timeout(TIMEOUT, exchange(address, request))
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
