//! What a topic's settings allow either side to have deleted by itself.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use ferry_client::Configs;
use ferry_wire::Timestamp;

use crate::failure::Result;
use crate::migration::Migration;
use crate::site;

#[derive(Debug, Clone, Copy)]
pub struct Cleanup {
    /// On either side.
    pub is_compacted: bool,
    /// The destination may have moved its log start past records of any age.
    pub may_drop_anything: bool,
    /// The destination's `retention.ms`, if it applies.
    max_age: Option<Duration>,
    /// The source's `delete.retention.ms`.
    tombstone_life: Duration,
}

impl Cleanup {
    pub async fn of<'a>(
        migration: &Migration<'_>,
        topics: impl IntoIterator<Item = &'a str>,
    ) -> Result<BTreeMap<&'a str, Self>> {
        let topics: Vec<_> = topics.into_iter().collect();
        let (source, destination) = tokio::try_join!(
            migration.source.topic_configs(topics.clone()),
            migration.destination.topic_configs(topics.clone())
        )?;
        let of = |name: &'a str| (name, Self::new(name, &source[name], &destination[name]));
        Ok(topics.into_iter().map(of).collect())
    }

    pub fn new(topic: &str, source: &Configs, destination: &Configs) -> Self {
        let has_policy = |configs, policy| value(configs, "cleanup.policy").contains(policy);
        let deletes = has_policy(destination, "delete");
        let limit = |name| value(destination, name).parse::<u64>().ok().filter(|_| deletes);
        Self {
            is_compacted: has_policy(source, "compact") || has_policy(destination, "compact"),
            // Kafka Streams deletes from its repartition topics whatever it has consumed.
            may_drop_anything: limit("retention.bytes").is_some()
                || topic.ends_with("-repartition"),
            max_age: limit("retention.ms").map(Duration::from_millis),
            tombstone_life: Duration::from_millis(
                value(source, "delete.retention.ms").parse().unwrap_or(0),
            ),
        }
    }

    /// Whether a tombstone may have come and gone on the source, unseen by the mirror.
    pub fn may_have_lost_tombstones(&self, since: Option<i64>) -> bool {
        let now = Timestamp::from(SystemTime::now());
        since.is_none_or(|since| now.since(Timestamp(since)) >= self.tombstone_life / 2)
    }

    /// A record with no timestamp ages with its file, which cannot be seen from here.
    pub fn has_expired(&self, written: Option<Timestamp>) -> bool {
        self.has_expired_by(Timestamp::from(SystemTime::now()), written)
    }

    pub fn has_expired_by(&self, now: Timestamp, written: Option<Timestamp>) -> bool {
        self.max_age.is_some_and(|limit| written.is_none_or(|written| now.since(written) >= limit))
    }
}

fn value<'a>(configs: &'a Configs, name: &str) -> &'a str {
    site::value(configs, name).unwrap_or_default()
}
