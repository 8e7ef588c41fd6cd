//! Who a peer is and what it may do: TLS material, SASL, ACL matching, quotas and config providers.

mod authorizer;
mod quota;
mod scram;

pub use authorizer::{ANONYMOUS, Authorizer, Requester};
pub use quota::QuotaLedger;
pub use scram::SaltedPassword;
