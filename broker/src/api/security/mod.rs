//! The admin calls for ACLs, SCRAM users, delegation tokens and client quotas.

mod acls;
mod delegation_tokens;
mod quotas;
mod sasl;
mod users;
