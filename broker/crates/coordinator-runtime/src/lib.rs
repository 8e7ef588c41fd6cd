//! The drivers of the state that lives in internal topics. The decisions are in `ferry-coordinator`.
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod group;
mod runtime;
mod transaction;

pub use group::GroupCoordinator;
pub use runtime::{CoordinatorRuntime, ShardChange, ShardHooks, change_in};
pub use transaction::{
    Marker, ProducerIdAllocator, SupportedOperation, TransactionCoordinator, VerificationGuard,
    opens_transaction,
};
