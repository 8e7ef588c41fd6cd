//! The secret from which the passwords of delegation tokens follow (KIP-48).

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use ring::hmac;

use crate::settings::get;
use crate::{Identity, SaltedPassword, ScramAccount, ScramName, Settings};

/// A token's password is its HMAC, so the metadata log holds nothing to log in with.
#[derive(Clone)]
pub struct TokenSecret(hmac::Key);

impl TokenSecret {
    pub const KEY: &str = "delegation.token.secret.key";

    /// Returns `None` if tokens are turned off.
    pub fn of(settings: &Settings) -> Option<Self> {
        get(settings, Self::KEY)
            .map(|secret| Self(hmac::Key::new(hmac::HMAC_SHA512, secret.as_bytes())))
    }

    pub fn hmac(&self, token_id: &str) -> Vec<u8> {
        hmac::sign(&self.0, token_id.as_bytes()).as_ref().into()
    }

    pub fn is_hmac_of(&self, token_id: &str, given: &[u8]) -> bool {
        hmac::verify(&self.0, token_id.as_bytes(), given).is_ok()
    }

    pub fn account(&self, token: ScramName<'_>, owner: &str, lifetime: Duration) -> ScramAccount {
        let password = BASE64_STANDARD.encode(self.hmac(token.name));
        ScramAccount {
            credential: SaltedPassword::new(token.mechanism, &password).credential(token.name),
            identity: Identity { user: owner.into(), lifetime: Some(lifetime), is_by_token: true },
        }
    }
}
