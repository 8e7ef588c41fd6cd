//! A connection's SASL login, and its renewals (KIP-368). Until one is complete, only ApiVersions
//! gets past here.

use bytes::Bytes;
use ferry_metadata::config::keys;
use ferry_security::{Identity, LoginError, Mechanism, ScramName, ServerLogin};
use ferry_wire::fields::Writer;
use ferry_wire::frame::{self, RequestPrefix};
use ferry_wire::text;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    ApiVersionsRequest, SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest,
    SaslHandshakeResponse,
};
use kafka_protocol::protocol::Request;
use tokio::time::Instant;

use super::SocketServer;
use super::closed::Closed;
use crate::config::{Gate, Offer};
use crate::request::Peer;

pub(super) struct Login<'a> {
    gate: &'a Gate,
    pub peer: Peer,
    state: LoginState<'a>,
    /// The mechanism of the first login. A renewal must keep it, and the principal.
    mechanism: Option<Mechanism>,
}

/// A login goes from `Expected` by way of `Proving` to `Complete`. A renewal goes to `Proving`
/// again.
enum LoginState<'a> {
    Expected {
        deadline: Instant,
    },
    /// After version 0 of the handshake, tokens come `bare`, in frames without a header.
    Proving {
        deadline: Instant,
        offer: &'a Offer,
        login: Box<ServerLogin>,
        bare: bool,
    },
    Complete {
        until: Option<Instant>,
    },
}

pub(super) enum LoginStep {
    /// The frame is a request for the handlers.
    Request(Bytes),
    Answer(Bytes),
    /// The last frame of the connection, and the cause for the log.
    Refusal(Bytes, String),
}

impl<'a> Login<'a> {
    pub fn new(gate: &'a Gate, peer: Peer, deadline: Instant) -> Self {
        let state = if gate.mechanisms.is_empty() {
            LoginState::Complete { until: None }
        } else {
            LoginState::Expected { deadline }
        };
        Self { gate, peer, state, mechanism: None }
    }

    /// Returns `None` while it is logged in.
    pub fn deadline(&self) -> Option<Instant> {
        match self.state {
            LoginState::Expected { deadline } | LoginState::Proving { deadline, .. } => {
                Some(deadline)
            }
            LoginState::Complete { .. } => None,
        }
    }

    pub async fn take(&mut self, server: &SocketServer, frame: Bytes) -> Result<LoginStep, Closed> {
        if let LoginState::Proving { bare: true, .. } = self.state {
            let (token, _) = Box::pin(self.prove(server, &frame))
                .await
                .map_err(|error| self.failure(&error))
                .map_err(Closed::Login)?;
            return Ok(LoginStep::Answer(Writer::new(false).put(&token).take()));
        }
        let prefix = RequestPrefix::peek(&frame)?;
        let closed = |cause: &str| Err(Closed::Login(cause.into()));
        match (&self.state, prefix.api_key) {
            _ if self.gate.mechanisms.is_empty() => Ok(LoginStep::Request(frame)),
            (LoginState::Proving { .. }, SaslAuthenticateRequest::KEY) => {
                Box::pin(self.authenticate(server, prefix, frame)).await
            }
            (LoginState::Proving { .. }, _) => {
                closed("it sent another request in the middle of its login")
            }
            (_, SaslHandshakeRequest::KEY) => self.handshake(server, prefix, frame),
            (LoginState::Expected { .. }, ApiVersionsRequest::KEY) => Ok(LoginStep::Request(frame)),
            (LoginState::Expected { .. }, _) => closed(
                "it sent a request without logging in; set its security.protocol to this listener's",
            ),
            (LoginState::Complete { until: Some(until) }, _) if *until < Instant::now() => {
                closed("its session ended, and it did not log in again")
            }
            (LoginState::Complete { .. }, _) => Ok(LoginStep::Request(frame)),
        }
    }

    fn handshake(
        &mut self,
        server: &SocketServer,
        prefix: RequestPrefix,
        frame: Bytes,
    ) -> Result<LoginStep, Closed> {
        let (_, request) = frame::decode_request::<SaslHandshakeRequest>(frame, prefix.version)?;
        let offers = self.gate.mechanisms.iter();
        let offers = offers.filter(|offer| self.mechanism.is_none_or(|it| it == offer.mechanism));
        let names = offers.clone().map(|offer| text(offer.mechanism.name()));
        let response = SaslHandshakeResponse::default().with_mechanisms(names.collect());
        let encode =
            |response| frame::encode_response(&response, prefix.version, prefix.correlation_id);
        let Some(offer) =
            offers.into_iter().find(|offer| request.mechanism == *offer.mechanism.name())
        else {
            let refusal =
                encode(response.with_error_code(ResponseError::UnsupportedSaslMechanism.code()))?;
            return Ok(LoginStep::Refusal(
                refusal,
                "its mechanism is not in sasl.enabled.mechanisms".into(),
            ));
        };
        let deadline =
            self.deadline().unwrap_or_else(|| Instant::now() + server.limits.login_timeout);
        let login = Box::new(offer.verifier.begin());
        self.state = LoginState::Proving { deadline, offer, login, bare: prefix.version == 0 };
        Ok(LoginStep::Answer(encode(response)?))
    }

    async fn authenticate(
        &mut self,
        server: &SocketServer,
        prefix: RequestPrefix,
        frame: Bytes,
    ) -> Result<LoginStep, Closed> {
        let (_, request) = frame::decode_request::<SaslAuthenticateRequest>(frame, prefix.version)?;
        let encode =
            |response| frame::encode_response(&response, prefix.version, prefix.correlation_id);
        let response = SaslAuthenticateResponse::default().with_error_message(None);
        Ok(match self.prove(server, &request.auth_bytes).await {
            Ok((token, lifetime_ms)) => LoginStep::Answer(encode(
                response.with_auth_bytes(token).with_session_lifetime_ms(lifetime_ms),
            )?),
            Err(error) => {
                let response = response
                    .with_error_code(ResponseError::SaslAuthenticationFailed.code())
                    .with_error_message(Some(text(format!("Authentication failed: {error}"))));
                LoginStep::Refusal(encode(response)?, self.failure(&error))
            }
        })
    }

    /// The user's name is left out, as people do type their password there.
    fn failure(&self, error: &LoginError) -> String {
        format!("its login on {} failed: {error}", self.peer.listener)
    }

    /// Returns the server's token, and the session's lifetime in milliseconds or 0.
    async fn prove(
        &mut self,
        server: &SocketServer,
        token: &[u8],
    ) -> Result<(Bytes, i64), LoginError> {
        let proved = self.step(server, token).await;
        if proved.is_err() {
            tokio::time::sleep(
                server.settings.get(keys::CONNECTION_FAILED_AUTHENTICATION_DELAY_MS),
            )
            .await;
        }
        proved
    }

    async fn step(
        &mut self,
        server: &SocketServer,
        token: &[u8],
    ) -> Result<(Bytes, i64), LoginError> {
        let LoginState::Proving { offer, login, .. } = &mut self.state else {
            return Err(LoginError::Refused("no login has begun; send SaslHandshake first".into()));
        };

        let find = |asked: ScramName<'_>| server.router.scram_account(&self.peer, asked);
        let (token, identity) = login.step(token, find).await?;
        let Some(Identity { user, lifetime, is_by_token }) = identity else {
            return Ok((token.into(), 0));
        };
        let principal = format!("User:{user}");
        if self.mechanism.replace(offer.mechanism).is_some() && *self.peer.principal != principal {
            return Err(LoginError::Refused(
                "a connection cannot change its user; open another".into(),
            ));
        }
        self.peer.principal = principal.into();
        self.peer.is_by_token = is_by_token;
        let lifetime = lifetime.into_iter().chain(offer.max_session).min();
        self.state = LoginState::Complete {
            until: lifetime.and_then(|lifetime| Instant::now().checked_add(lifetime)),
        };
        Ok((token.into(), lifetime.map_or(0, |lifetime| lifetime.as_millis() as i64)))
    }
}
