//! The admin calls for ACLs, SCRAM users and client quotas.

mod acls;
mod quotas;
mod sasl;
mod users;

pub(super) use quotas::quota_result;
pub(super) use users::users_of;
