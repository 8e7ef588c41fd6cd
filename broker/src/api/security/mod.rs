//! The admin calls for ACLs, SCRAM users, delegation tokens and client quotas.

mod acls;
mod delegation_tokens;
mod quotas;
mod sasl;
mod users;

pub(super) use quotas::quota_result;
pub(super) use users::users_of;
