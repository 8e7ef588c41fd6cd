//! What every SASL mechanism has in common: how a login ends.

use std::time::Duration;

/// Who has logged in.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Identity {
    pub user: String,
    /// How long the credential stays valid. `None` means that it does not expire.
    pub lifetime: Option<Duration>,
    /// The user has shown a delegation token, and so may not get further ones.
    pub is_by_token: bool,
}

impl Identity {
    pub(crate) fn lasting(user: String) -> Self {
        Self { user, lifetime: None, is_by_token: false }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum LoginError {
    /// Another try would fail too. The text is worded as "cause; remedy".
    #[error("{0}")]
    Refused(String),
    /// A token endpoint or a KDC did not answer. Another try may succeed.
    #[error("{0}")]
    Unavailable(String),
}

pub(crate) fn refused(problem: impl Into<String>) -> LoginError {
    LoginError::Refused(problem.into())
}

/// An unknown user gets the same error, so that names cannot be probed.
pub(crate) fn wrong_password() -> LoginError {
    refused("the user name or the password is wrong")
}

/// As in Kafka, RFC 4422's authorization identity must be absent or the user's own.
pub(crate) fn check_authzid(authzid: &str, user: &str) -> Result<(), LoginError> {
    if authzid.is_empty() || authzid == user {
        return Ok(());
    }
    Err(refused("a user cannot act as another; leave the authorization id out"))
}
