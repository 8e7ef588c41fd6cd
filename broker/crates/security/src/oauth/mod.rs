//! OAUTHBEARER (RFC 7628) with signed tokens.

mod endpoint;
mod source;
mod validator;

pub(crate) use source::{TOKEN_URL, TokenSource};
pub(crate) use validator::{Validator, bearer_token};

/// RFC 7628's `kvsep` stands between the fields of the client's message.
const SEPARATOR: char = '\u{1}';
