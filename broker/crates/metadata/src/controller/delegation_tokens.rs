//! Creating, renewing and expiring delegation tokens (KIP-48).

use ferry_wire::{ApiError, Timestamp};
use kafka_protocol::ResponseError::*;

use super::Controller;
use crate::Record;
use crate::records::{DelegationToken, TokenRemoval};

/// Any user may create tokens, and every node holds them all.
const MAX_TOKENS_OF_A_REQUESTER: usize = 10_000;
const MAX_RENEWERS: usize = 100;
const MAX_PRINCIPAL_BYTES: usize = 1024;

impl Controller {
    /// It also clears away the tokens that had expired when this one was issued.
    pub fn create_delegation_token(&mut self, token: DelegationToken) -> Result<(), ApiError> {
        let principals = || [&token.owner].into_iter().chain(&token.renewers);
        if !principals().all(|it| it.starts_with("User:")) {
            return Err(ApiError::new(
                InvalidPrincipalType,
                "Only users can own and renew tokens.",
            ));
        }
        let (expired, live): (Vec<_>, Vec<_>) =
            self.image.delegation_tokens().partition(|it| it.expiry < token.issued);
        if token.renewers.len() > MAX_RENEWERS
            || principals().any(|it| it.len() > MAX_PRINCIPAL_BYTES)
            || live.iter().filter(|it| it.requester == token.requester).count()
                >= MAX_TOKENS_OF_A_REQUESTER
        {
            let message = format!(
                "A user may ask for {MAX_TOKENS_OF_A_REQUESTER} tokens, each with {MAX_RENEWERS} renewers of {MAX_PRINCIPAL_BYTES} bytes."
            );
            return Err(ApiError::new(PolicyViolation, message));
        }
        for id in Vec::from_iter(expired.iter().map(|it| it.id.clone())) {
            self.emit(Record::RemoveDelegationToken(TokenRemoval { id }));
        }
        self.emit(Record::DelegationToken(token));
        Ok(())
    }

    /// Lets the token expire at `wanted`, or at its limit, and returns that time. With `None` it ends now.
    pub fn set_token_expiry(
        &mut self,
        is_meant: impl Fn(&str) -> bool,
        principal: &str,
        wanted: Option<Timestamp>,
        now: Timestamp,
    ) -> Result<Timestamp, ApiError> {
        let token = self.image.delegation_tokens().find(|it| is_meant(&it.id)).cloned();
        let token = token
            .ok_or_else(|| ApiError::new(DelegationTokenNotFound, "No token has this HMAC."))?;
        if token.owner != principal && !token.renewers.iter().any(|it| it == principal) {
            return Err(ApiError::new(
                DelegationTokenOwnerMismatch,
                "Only its owner and its renewers may do that.",
            ));
        }
        let Some(wanted) = wanted else {
            self.emit(Record::RemoveDelegationToken(TokenRemoval { id: token.id }));
            return Ok(now);
        };
        if token.expiry < now {
            return Err(ApiError::new(DelegationTokenExpired, "The token has expired."));
        }
        let expiry = wanted.min(token.max_expiry);
        self.emit(Record::DelegationToken(DelegationToken { expiry, ..token }));
        Ok(expiry)
    }
}
