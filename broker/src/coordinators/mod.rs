//! The drivers of the state that lives in internal topics.

pub(crate) mod groups;
pub(crate) mod runtime;
pub(crate) mod transactions;
