//! Logging in by SASL, and again before the broker ends the session (KIP-368).

use std::sync::Arc;
use std::time::Duration;

use ferry_security::{Credentials, LoginError};
use ferry_wire::text;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{SaslAuthenticateRequest, SaslHandshakeRequest};
use kafka_protocol::protocol::Request;
use tokio::sync::{RwLock, RwLockReadGuard};
use tokio::time::Instant;

use super::Connection;
use super::transport::host_of;
use crate::ClientError;

/// The rest is for a request that is sent just before, and waits its turn at the broker.
const USED_SHARE: f64 = 0.7;
/// No mechanism needs as many.
const MAX_ROUNDS: usize = 8;

pub(super) struct Session {
    credentials: Arc<Credentials>,
    /// The next login is due then. Requests share the lock, as a login needs the connection alone.
    due: RwLock<Option<Instant>>,
}

impl Session {
    pub fn new(credentials: Arc<Credentials>) -> Self {
        Self { credentials, due: RwLock::new(Some(Instant::now())) }
    }
}

/// A broker takes nothing else in the middle of a login, so one that fails or is given up ends the
/// connection.
struct UnfinishedLogin<'a>(&'a Connection);

impl Drop for UnfinishedLogin<'_> {
    fn drop(&mut self) {
        self.0.0.pipeline.close("a login was left unfinished");
    }
}

impl Connection {
    pub(super) async fn logged_in(
        &self,
    ) -> Result<Option<RwLockReadGuard<'_, Option<Instant>>>, ClientError> {
        let Some(session) = &self.0.session else { return Ok(None) };
        let is_due = |due: &Option<Instant>| due.is_some_and(|due| due <= Instant::now());
        if let Some(shared) = Some(session.due.read().await).filter(|due| !is_due(due)) {
            return Ok(Some(shared));
        }
        let mut due = session.due.write().await;
        if is_due(&due) {
            let unfinished = UnfinishedLogin(self);
            *due = Box::pin(self.log_in(&session.credentials)).await?;
            std::mem::forget(unfinished);
        }
        Ok(Some(due.downgrade()))
    }

    /// Returns when the next login is due.
    async fn log_in(&self, credentials: &Credentials) -> Result<Option<Instant>, ClientError> {
        let (address, mechanism) = (self.address(), credentials.mechanism.name());
        let failed = |error| match error {
            LoginError::Refused(cause) => ClientError::rejected(address, cause),
            LoginError::Unavailable(message) => {
                ClientError::refused_with(address, ResponseError::NetworkException, &message)
            }
        };
        let (mut login, mut token) = credentials.begin(host_of(address)).await.map_err(failed)?;
        self.choose(mechanism).await?;
        let began = Instant::now();
        for _ in 0..MAX_ROUNDS {
            let request = SaslAuthenticateRequest::default().with_auth_bytes(token.into());
            let reply = self.send_in_login(&request).await?;
            if reply.error_code != 0 {
                let words = reply.error_message.as_deref().unwrap_or("no reason given");
                let words = words.lines().next().unwrap_or_default().trim_end_matches('.');
                let remedy = match mechanism {
                    "AWS_MSK_IAM" => {
                        "check this machine's AWS identity and clock, and that its policy allows kafka-cluster:Connect"
                    }
                    _ => {
                        r"check the credentials in sasl.jaas.config, and in a properties file write what is not ASCII as \uXXXX"
                    }
                };
                let cause = format!("the {mechanism} login was refused ({words}); {remedy}");
                return Err(ClientError::rejected(address, cause));
            }
            match login.step(&reply.auth_bytes).await.map_err(failed)? {
                Some(next) => token = next,
                None => {
                    let millis = u32::try_from(reply.session_lifetime_ms).ok().filter(|it| *it > 0);
                    return Ok(millis
                        .map(|it| began + Duration::from_millis(it.into()).mul_f64(USED_SHARE)));
                }
            }
        }
        Err(ClientError::protocol(address, "its login does not end"))
    }

    async fn send_in_login<R: Request>(&self, request: &R) -> Result<R::Response, ClientError> {
        let version = self.version_of::<R>()?;
        let request = self.0.pipeline.encode(request, version)?;
        self.decode::<R>(self.exchange(request, Duration::ZERO).await?, version)
    }

    async fn choose(&self, mechanism: &str) -> Result<(), ClientError> {
        let request = SaslHandshakeRequest::default().with_mechanism(text(mechanism));
        let reply = self.send_in_login(&request).await?;
        let cause = match ResponseError::try_from_code(reply.error_code) {
            None => return Ok(()),
            Some(ResponseError::UnsupportedSaslMechanism) => {
                let offered =
                    Vec::from_iter(reply.mechanisms.iter().map(|it| it.as_str())).join(", ");
                format!("it does not take {mechanism}; set sasl.mechanism to one of: {offered}")
            }
            Some(_) => {
                "this listener takes no login; set security.protocol to PLAINTEXT or SSL".into()
            }
        };
        Err(ClientError::rejected(self.address(), cause))
    }
}
