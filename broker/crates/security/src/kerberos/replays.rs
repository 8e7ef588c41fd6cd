//! The authenticators that a node has seen. A login has no challenge, so without these a recorded one
//! could be played again.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use ring::digest::{SHA256, digest};

/// This is the default of both MIT's Kerberos and Java's.
pub(super) const MAX_CLOCK_SKEW: Duration = Duration::from_secs(300);
/// An authenticator is valid for the allowed skew on either side of its time.
const REMEMBERED_FOR: Duration = MAX_CLOCK_SKEW.saturating_mul(2);
/// This allows 3,000 logins a second. Only holders of a valid ticket add to it.
const MAX_REMEMBERED: usize = 1_800_000;

/// Two generations, of which the older is dropped whole.
#[derive(Default)]
pub(super) struct ReplayCache {
    recent: HashSet<[u8; 16]>,
    older: HashSet<[u8; 16]>,
    recent_since: Option<Instant>,
}

impl ReplayCache {
    /// Returns the cause if the authenticator must be refused.
    pub fn admit(&mut self, authenticator: &[u8], now: Instant) -> Result<(), &'static str> {
        if self.recent_since.is_none_or(|since| now >= since + REMEMBERED_FOR) {
            self.older = std::mem::take(&mut self.recent);
            self.recent_since = Some(now);
        }
        if self.recent.len() >= MAX_REMEMBERED {
            return Err("there are too many Kerberos logins; keep connections open for longer");
        }
        let hash =
            digest(&SHA256, authenticator).as_ref().first_chunk().copied().unwrap_or_default();
        if self.older.contains(&hash) || !self.recent.insert(hash) {
            return Err("this login was used before; make a new one");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_authenticator_is_remembered_for_as_long_as_it_is_valid() {
        let (mut cache, start) = (ReplayCache::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        assert!(cache.admit(b"a", at(0)).is_ok() && cache.admit(b"b", at(599)).is_ok());
        assert!(cache.admit(b"a", at(599)).is_err() && cache.admit(b"b", at(1198)).is_err());
        assert!(cache.admit(b"b", at(1800)).is_ok());
    }
}
