//! Who a peer is and what it may do: TLS, SASL, ACL matching and quotas.
//!
//! Everything is set up from a Java client's or broker's keys. No error holds a secret.

mod authorizer;
mod client;
mod delegation_token;
mod jaas;
mod java_regex;
mod kerberos;
mod keys;
mod login;
mod mechanism;
mod msk_iam;
mod oauth;
mod quota;
mod sasl;
mod scram;
mod settings;
mod tls;

pub use authorizer::{ANONYMOUS, Authorizer, Requester};
pub use client::{ClientSecurity, embed_files, outside_resources};
pub use delegation_token::TokenSecret;
pub use jaas::{Jaas, JaasFile};
pub use java_regex::is_java_pattern;
pub use keys::{IDLE_KEYS, OBEYED_KEYS, check_client_keys, misspelling_of, shown_key};
pub use login::{Identity, LoginError};
pub use mechanism::Mechanism;
pub use msk_iam::AWS_CREDENTIALS;
pub use quota::QuotaLedger;
pub use sasl::{ClientLogin, Credentials, ServerLogin, Verifier};
pub use scram::{SaltedPassword, ScramAccount, ScramName};
pub use settings::{SecurityProtocol, SettingError, Settings};
pub use tls::{ClientTls, PrincipalRules, ServerTls, StoreForm, explain_tls_failure};

/// Gives `bytes` to every parser of this crate, for fuzzing.
#[doc(hidden)]
pub fn parse_as_everything(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    drop(jaas::Jaas::parse(&text));
    drop(JaasFile::parse(&text));
    drop(SaltedPassword::parse_argument(&text));
    tls::parse_as_everything(bytes);
    scram::parse_as_everything(bytes);
    kerberos::parse_as_everything(bytes);
    drop(oauth::bearer_token(bytes));
}
