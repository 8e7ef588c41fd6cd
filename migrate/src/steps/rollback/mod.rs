//! The work of a rollback: it swaps the fences, and brings records, positions and configs back.

mod carry;
mod copy_back;
mod deleted_keys;
mod look;
mod obstacles;
mod offset_map;
mod promoted;
mod records;
mod replay;
mod survey;

pub use look::{Look, Rollback};
