//! CreateDelegationToken, RenewDelegationToken, ExpireDelegationToken and DescribeDelegationToken.

use bytes::Bytes;
use ferry_env::clock;
use ferry_metadata::config::keys;
use ferry_metadata::records::DelegationToken;
use ferry_security::{ANONYMOUS, TokenSecret};
use ferry_wire::security::Operation::{CreateTokens, Describe, DescribeTokens};
use ferry_wire::{Timestamp, format_uuid, random_uuid, text};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_delegation_token_response::{
    DescribedDelegationToken, DescribedDelegationTokenRenewer,
};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;

use crate::api::access::On;
use crate::api::{Context, Handler};

const FIRST_WITH_REQUESTER: i16 = 3;

/// A token must not lead to further tokens, or it would never end.
fn secret(context: &Context) -> Result<TokenSecret, ResponseError> {
    if context.peer.is_by_token || *context.peer.principal == *ANONYMOUS {
        return Err(ResponseError::DelegationTokenRequestNotAllowed);
    }
    context
        .services
        .config
        .security
        .token_secret
        .clone()
        .ok_or(ResponseError::DelegationTokenAuthDisabled)
}

/// Returns its type and its name.
fn split(principal: &str) -> (StrBytes, StrBytes) {
    let (kind, name) = principal.split_once(':').unwrap_or_default();
    (text(kind), text(name))
}

fn after(time: Timestamp, millis: i64) -> Timestamp {
    Timestamp(time.0.saturating_add(millis))
}

/// A request gives a period of zero or less to get the longest.
fn at_most(longest: i64, asked: i64) -> i64 {
    if asked > 0 { asked.min(longest) } else { longest }
}

impl Handler for CreateDelegationTokenRequest {
    async fn handle(self, context: &Context) -> CreateDelegationTokenResponse {
        let (settings, requester, issued) =
            (&context.services.settings, context.peer.principal.to_string(), clock::wall());
        let owner = match self.owner_principal_name.filter(|name| !name.is_empty()) {
            Some(name) => format!("{}:{name}", self.owner_principal_type.unwrap_or_default()),
            None => requester.clone(),
        };
        let max_expiry = after(
            issued,
            at_most(settings.get(keys::DELEGATION_TOKEN_MAX_LIFETIME_MS), self.max_lifetime_ms),
        );
        let token = DelegationToken {
            renewers: self
                .renewers
                .iter()
                .map(|it| format!("{}:{}", it.principal_type, it.principal_name))
                .collect(),
            expiry: after(issued, settings.get(keys::DELEGATION_TOKEN_EXPIRY_TIME_MS))
                .min(max_expiry),
            id: format_uuid(random_uuid()),
            owner,
            requester,
            issued,
            max_expiry,
        };
        let created = async {
            let hmac = secret(context)?.hmac(&token.id);
            if token.owner != token.requester {
                context.check(CreateTokens, On::User(&token.owner)).map_err(|it| it.kind)?;
            }
            let stored = token.clone();
            let decided =
                context.services.controller.decide(move |it| it.create_delegation_token(stored));
            decided.await.map(|()| hmac).map_err(|it| it.kind)
        };
        let mut response = CreateDelegationTokenResponse::default();
        (response.principal_type, response.principal_name) = split(&token.owner);
        if context.version >= FIRST_WITH_REQUESTER {
            (response.token_requester_principal_type, response.token_requester_principal_name) =
                split(&token.requester);
        }
        match created.await {
            Err(error) => response.with_error_code(error.code()),
            Ok(hmac) => response
                .with_issue_timestamp_ms(token.issued.0)
                .with_expiry_timestamp_ms(token.expiry.0)
                .with_max_timestamp_ms(token.max_expiry.0)
                .with_token_id(text(&token.id))
                .with_hmac(hmac.into()),
        }
    }
}

/// Returns the error's code and the new expiry. A negative period ends the token.
async fn set_expiry(context: &Context, hmac: Bytes, period: i64) -> (i16, i64) {
    let changed = async {
        let (secret, principal, now) =
            (secret(context)?, context.peer.principal.clone(), clock::wall());
        let decided = context.services.controller.decide(move |controller| {
            let wanted = (period >= 0).then(|| after(now, period));
            controller.set_token_expiry(|id| secret.is_hmac_of(id, &hmac), &principal, wanted, now)
        });
        decided.await.map_err(|it| it.kind)
    };
    changed.await.map_or_else(|error| (error.code(), Timestamp::NONE.0), |expiry| (0, expiry.0))
}

impl Handler for RenewDelegationTokenRequest {
    async fn handle(self, context: &Context) -> RenewDelegationTokenResponse {
        let longest = context.services.settings.get(keys::DELEGATION_TOKEN_EXPIRY_TIME_MS);
        let (code, expiry) =
            set_expiry(context, self.hmac, at_most(longest, self.renew_period_ms)).await;
        RenewDelegationTokenResponse::default()
            .with_error_code(code)
            .with_expiry_timestamp_ms(expiry)
    }
}

impl Handler for ExpireDelegationTokenRequest {
    async fn handle(self, context: &Context) -> ExpireDelegationTokenResponse {
        let (code, expiry) = set_expiry(context, self.hmac, self.expiry_time_period_ms).await;
        ExpireDelegationTokenResponse::default()
            .with_error_code(code)
            .with_expiry_timestamp_ms(expiry)
    }
}

impl Handler for DescribeDelegationTokenRequest {
    async fn handle(self, context: &Context) -> DescribeDelegationTokenResponse {
        let secret = match secret(context) {
            Ok(secret) => secret,
            Err(error) => {
                return DescribeDelegationTokenResponse::default().with_error_code(error.code());
            }
        };
        let asked = self.owners.map(|owners| {
            std::collections::BTreeSet::from_iter(
                owners.iter().map(|it| format!("{}:{}", it.principal_type, it.principal_name)),
            )
        });
        let (image, now) = (context.peer.image(&context.services), clock::wall());
        let is_shown = |token: &&DelegationToken| {
            let holders = || [&token.owner, &token.requester].into_iter().chain(&token.renewers);
            let may_see = || {
                holders().any(|it| **it == *context.peer.principal)
                    || context.allows(Describe, On::DelegationToken(&token.id))
                    || context.allows(DescribeTokens, On::User(&token.owner))
            };
            token.expiry >= now
                && asked.as_ref().is_none_or(|asked| holders().any(|it| asked.contains(it)))
                && may_see()
        };
        let tokens = image.delegation_tokens().filter(is_shown);
        let tokens = tokens.map(|token| describe(token, &secret, context.version));
        DescribeDelegationTokenResponse::default().with_tokens(tokens.collect())
    }
}

fn describe(
    token: &DelegationToken,
    secret: &TokenSecret,
    version: i16,
) -> DescribedDelegationToken {
    let renewers = token.renewers.iter().map(|it| split(it)).map(|(kind, name)| {
        DescribedDelegationTokenRenewer::default()
            .with_principal_type(kind)
            .with_principal_name(name)
    });
    let mut described = DescribedDelegationToken::default()
        .with_issue_timestamp(token.issued.0)
        .with_expiry_timestamp(token.expiry.0)
        .with_max_timestamp(token.max_expiry.0)
        .with_token_id(text(&token.id))
        .with_hmac(secret.hmac(&token.id).into())
        .with_renewers(renewers.collect());
    (described.principal_type, described.principal_name) = split(&token.owner);
    if version >= FIRST_WITH_REQUESTER {
        (described.token_requester_principal_type, described.token_requester_principal_name) =
            split(&token.requester);
    }
    described
}
