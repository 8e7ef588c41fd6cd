//! The records' way from the source's socket to the log. KIP-1279 calls this MirrorFetcherThread.
//!
//! | Part | Job |
//! |---|---|
//! | [`manager`], [`leaders`] | Find each partition's leader on the source, and notice a new one |
//! | [`thread`], [`state`] | Fetch from one such leader, in a loop |
//! | [`messages`], [`session`], [`request_size`] | Make the requests, and take the replies apart |
//! | [`ranges`] | Fetches several ranges of one partition at once, over a long link |
//! | [`reply`], [`validation`], [`recreation`] | Check that each fetched batch continues the copy |
//! | [`append`] | Writes what has passed |
//! | [`gaps`], [`audit`] | Notice that a compacted copy may have missed a tombstone, and compare its keys |
//! | [`confirmer`], [`synchrony`] | With `mode=sync`, tell the source what the ISR has, and learn whether it waits |

pub(crate) mod append;
pub(crate) mod audit;
mod confirmer;
mod gaps;
mod leaders;
pub(crate) mod manager;
mod messages;
mod ranges;
mod read_replica;
mod recreation;
mod reply;
mod request_size;
mod session;
pub(crate) mod state;
pub(crate) mod synchrony;
mod thread;
pub(crate) mod validation;
