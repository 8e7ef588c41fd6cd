//! What a topic's settings allow either side to have deleted by itself.

use std::time::Duration;

use ferry_client::Configs;
use ferry_wire::Timestamp;

use super::facts;

#[derive(Debug, Clone, Copy)]
pub struct Cleanup {
    /// The topic is compacted on either side.
    pub is_compacted: bool,
    /// The destination may have moved its log start past records of any age.
    pub may_drop_anything: bool,
    /// The destination's `retention.ms`, if it applies.
    max_age: Option<Duration>,
    /// The source's `delete.retention.ms`.
    tombstone_life: Duration,
}

impl Cleanup {
    pub fn new(topic: &str, source: &Configs, destination: &Configs) -> Self {
        let has_policy = |configs, policy| setting(configs, "cleanup.policy").contains(policy);
        let deletes = has_policy(destination, "delete");
        let limit = |name| setting(destination, name).parse::<u64>().ok().filter(|_| deletes);
        Self {
            is_compacted: has_policy(source, "compact") || has_policy(destination, "compact"),
            // Kafka Streams deletes from its repartition topics whatever it has consumed.
            may_drop_anything: limit("retention.bytes").is_some()
                || topic.ends_with("-repartition"),
            max_age: limit("retention.ms").map(Duration::from_millis),
            tombstone_life: Duration::from_millis(
                setting(source, "delete.retention.ms").parse().unwrap_or(0),
            ),
        }
    }

    /// Whether a tombstone may have come and gone on the source, unseen by the mirror.
    pub fn may_have_lost_tombstones(&self, now: Timestamp, since: Option<i64>) -> bool {
        since.is_none_or(|since| now.since(Timestamp(since)) >= self.tombstone_life / 2)
    }

    /// A record with no timestamp ages with its file, which cannot be seen from here.
    pub fn has_expired_by(&self, now: Timestamp, written: Option<Timestamp>) -> bool {
        self.max_age.is_some_and(|limit| written.is_none_or(|written| now.since(written) >= limit))
    }
}

fn setting<'a>(configs: &'a Configs, name: &str) -> &'a str {
    facts::value(configs, name).unwrap_or_default()
}
