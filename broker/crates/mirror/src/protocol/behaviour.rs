//! What a topic keeps and accepts, in Kafka 4's terms, whichever version describes it.

use std::collections::BTreeSet;

use ferry_metadata::config::{Kind, Overrides, list_items, topic_definition, topic_keys};

const COMPRESSION_TYPE: &str = topic_keys::COMPRESSION_TYPE.name();
const SEGMENT_JITTER: &str = topic_keys::SEGMENT_JITTER_MS.name();
pub(crate) const SIZE_LIMIT: &str = topic_keys::MAX_MESSAGE_BYTES.name();
pub(crate) const TIMESTAMP_LIMITS: [&str; 2] = [
    topic_keys::MESSAGE_TIMESTAMP_AFTER_MAX_MS.name(),
    topic_keys::MESSAGE_TIMESTAMP_BEFORE_MAX_MS.name(),
];
/// This stands for both limits before Kafka 3.6, and until 4.0 for each that is unlimited.
pub(crate) const TIMESTAMP_DIFFERENCE: &str = "message.timestamp.difference.max.ms";
pub(crate) const UNLIMITED: &str = "9223372036854775807";

const CLEANUP_POLICY: &str = topic_keys::CLEANUP_POLICY.name();
const DECOMPRESSED_LIMIT: &str = topic_keys::MAX_DECOMPRESSED_MESSAGE_BYTES.name();
const DIRTY_RATIO: &str = topic_keys::MIN_CLEANABLE_DIRTY_RATIO.name();
const MAX_LAG: &str = topic_keys::MAX_COMPACTION_LAG_MS.name();
const MIN_LAG: &str = topic_keys::MIN_COMPACTION_LAG_MS.name();
const TIMESTAMP_TYPE: &str = topic_keys::MESSAGE_TIMESTAMP_TYPE.name();
/// A negative value means "for ever".
const RETENTION: [&str; 2] = [topic_keys::RETENTION_BYTES.name(), topic_keys::RETENTION_MS.name()];
/// Retention deletes whole segments, and compaction spares the active one.
const SEGMENTS: [&str; 4] = [
    topic_keys::SEGMENT_BYTES.name(),
    topic_keys::SEGMENT_INDEX_BYTES.name(),
    SEGMENT_JITTER,
    topic_keys::SEGMENT_MS.name(),
];
const OTHERS: [&str; 10] = [
    CLEANUP_POLICY,
    COMPRESSION_TYPE,
    topic_keys::DELETE_RETENTION_MS.name(),
    DECOMPRESSED_LIMIT,
    DIRTY_RATIO,
    MAX_LAG,
    MIN_LAG,
    topic_keys::MIN_INSYNC_REPLICAS.name(),
    SIZE_LIMIT,
    TIMESTAMP_TYPE,
];

/// The settings that decide what a topic keeps and accepts, with Kafka 4's keys and one spelling for
/// each meaning. `effective` is all that DescribeConfigs tells of it, on Kafka 2.1 or later.
///
/// `segment.*` is there only if the topic ever drops records, and `min.cleanable.dirty.ratio` only
/// if it is compacted. The other keys always are. The `local.retention.*` of tiered storage say
/// where records are kept, not whether. Flushing and unclean elections are each cluster's own policy.
pub fn behaviour(effective: &Overrides) -> Overrides {
    only_decisive(settings(effective))
}

/// The behaviour that keeps and accepts all that any of these descriptions of one topic does.
pub(crate) fn most_lenient<'a>(described: impl IntoIterator<Item = &'a Overrides>) -> Overrides {
    let merged = described.into_iter().map(settings).reduce(|mut ours, mut theirs| {
        if ours[TIMESTAMP_TYPE] != theirs[TIMESTAMP_TYPE] {
            // One of the two stamps records itself, and so takes any timestamp.
            theirs.extend(TIMESTAMP_LIMITS.map(|key| (key.into(), UNLIMITED.into())));
        }
        for (key, value) in &mut ours {
            if *value != theirs[key] {
                *value = more_lenient(key, value, &theirs[key]);
            }
        }
        ours
    });
    merged.map(only_decisive).unwrap_or_default()
}

fn more_lenient(key: &str, one: &str, other: &str) -> String {
    let number = |text: &&str| text.parse::<i64>().ok();
    let ratio = |text: &str| text.parse::<f64>().ok();
    match key {
        CLEANUP_POLICY => {
            let shared = list_items(one).filter(|item| list_items(other).any(|it| it == *item));
            shared.collect::<Vec<_>>().join(",")
        }
        COMPRESSION_TYPE => "producer".into(),
        TIMESTAMP_TYPE => "CreateTime".into(),
        DIRTY_RATIO if ratio(one) > ratio(other) => one.into(),
        DIRTY_RATIO => other.into(),
        SEGMENT_JITTER => std::cmp::min_by_key(one, other, number).into(),
        _ if RETENTION.contains(&key) && [one, other].contains(&"-1") => "-1".into(),
        _ => std::cmp::max_by_key(one, other, number).into(),
    }
}

/// Every key that [`behaviour`] may have.
fn settings(effective: &Overrides) -> Overrides {
    let described = |key: &str| effective.get(key).map(|value| canonical(key, value));
    let default = |key: &str| topic_definition(key).and_then(|it| it.default).unwrap_or_default();
    let mut settings = Overrides::new();
    for key in OTHERS.into_iter().chain(RETENTION).chain(SEGMENTS) {
        settings.insert(key.into(), described(key).unwrap_or_else(|| default(key).into()));
    }
    for key in TIMESTAMP_LIMITS {
        let own = described(key).filter(|limit| limit != UNLIMITED);
        let limit = own.or_else(|| Some(canonical(key, effective.get(TIMESTAMP_DIFFERENCE)?)));
        settings.insert(key.into(), limit.unwrap_or_else(|| UNLIMITED.into()));
    }
    let number = |text: &str| text.parse::<i64>().ok();
    // A broker's minimum can exceed a topic's maximum. The cleaner then obeys the minimum.
    if number(&settings[MIN_LAG]) > number(&settings[MAX_LAG]) {
        settings.insert(MAX_LAG.into(), settings[MIN_LAG].clone());
    }
    // Ferry's default guards the broker's memory, so only a topic's own override may raise it.
    if number(&settings[DECOMPRESSED_LIMIT]) > number(default(DECOMPRESSED_LIMIT)) {
        settings.insert(DECOMPRESSED_LIMIT.into(), default(DECOMPRESSED_LIMIT).into());
    }
    settings
}

fn only_decisive(mut settings: Overrides) -> Overrides {
    let has_policy = |policy| list_items(&settings[CLEANUP_POLICY]).any(|item| item == policy);
    let compacts = has_policy("compact");
    let expires = has_policy("delete") && RETENTION.iter().any(|key| settings[*key] != "-1");
    if !compacts {
        settings.remove(DIRTY_RATIO);
    }
    if !compacts && !expires {
        settings.retain(|key, _| !SEGMENTS.contains(&key.as_str()));
    }
    settings
}

/// Returns what `value` comes to in [`behaviour`], as far as no other setting has a say.
pub(crate) fn canonical(key: &str, value: &str) -> String {
    let value = at_least_minimum(key, value);
    let respelled = match topic_definition(key).map(|definition| definition.kind) {
        Some(Kind::ListOf(_)) => {
            Some(Vec::from_iter(BTreeSet::from_iter(list_items(&value))).join(","))
        }
        Some(Kind::Ratio) => value.parse::<f64>().ok().map(|ratio| ratio.to_string()),
        _ if RETENTION.contains(&key) => value.parse::<i64>().ok().map(|it| it.max(-1).to_string()),
        _ => value.parse::<i64>().ok().map(|number| number.to_string()),
    };
    respelled.unwrap_or(value)
}

/// Older versions take values that Kafka 4 refuses. Its minimum is the nearest to them in meaning.
pub(crate) fn at_least_minimum(key: &str, value: &str) -> String {
    let value = value.trim();
    let minimum = match topic_definition(key).map(|definition| definition.kind) {
        Some(Kind::Int(minimum, _)) => minimum.into(),
        Some(Kind::Long(minimum)) => minimum,
        _ => i64::MIN,
    };
    if value.parse::<i64>().is_ok_and(|number| number < minimum) {
        return minimum.to_string();
    }
    value.into()
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// Reads `key=value` pairs, separated by semicolons.
    pub(crate) fn configs(text: &str) -> Overrides {
        let pairs = text.split(';').filter_map(|pair| pair.split_once('='));
        pairs.map(|(key, value)| (key.trim().into(), value.into())).collect()
    }

    fn of(text: &str) -> Overrides {
        behaviour(&configs(text))
    }

    #[test]
    fn one_meaning_has_one_spelling() {
        let alike = [
            ("retention.ms=-2", "retention.ms=-1"),
            ("retention.bytes=-7", "retention.bytes=-1"),
            ("retention.ms= +05", "retention.ms=5"),
            ("cleanup.policy=delete, compact,delete", "cleanup.policy=compact,delete"),
            ("segment.bytes=1024", "segment.bytes=1048576"),
            ("segment.index.bytes=0", "segment.index.bytes=4"),
            ("retention.ms=-1;segment.ms=5", "retention.ms=-1;segment.ms=6"),
            ("min.cleanable.dirty.ratio=0.1", "min.cleanable.dirty.ratio=0.2"),
            (
                "cleanup.policy=compact;min.cleanable.dirty.ratio=1.0E-4",
                "cleanup.policy=compact;min.cleanable.dirty.ratio=0.0001",
            ),
            ("", "max.compaction.lag.ms=9223372036854775807"),
            ("", "remote.storage.enable=true;local.retention.ms=5;local.retention.bytes=5"),
            ("", "max.decompressed.message.bytes=2147483639"),
            (
                "min.compaction.lag.ms=9;max.compaction.lag.ms=1",
                "min.compaction.lag.ms=9;max.compaction.lag.ms=9",
            ),
        ];
        for (one, other) in alike {
            assert_eq!(of(one), of(other), "{one}");
        }
        let unlike = [
            ("retention.ms=-2", ""),
            ("retention.ms=0", "retention.ms=-1"),
            ("segment.ms=5", "segment.ms=6"),
            ("retention.ms=-1;retention.bytes=9;segment.ms=5", "retention.ms=-1;retention.bytes=9"),
            ("cleanup.policy=", "cleanup.policy=delete"),
            ("cleanup.policy=compact;min.cleanable.dirty.ratio=1", "cleanup.policy=compact"),
            ("", "max.decompressed.message.bytes=1000"),
        ];
        for (one, other) in unlike {
            assert_ne!(of(one), of(other), "{one}");
        }
    }

    #[test]
    fn timestamp_limits_are_read_as_each_version_applies_them() {
        let limits = |described: [Option<&str>; 3]| {
            let keys = TIMESTAMP_LIMITS.into_iter().chain([TIMESTAMP_DIFFERENCE]);
            let pairs = keys.zip(described).filter_map(|(key, it)| Some((key.into(), it?.into())));
            let found = behaviour(&pairs.collect());
            TIMESTAMP_LIMITS.map(|key| found[key].clone())
        };
        assert_eq!(limits([None, None, Some(UNLIMITED)]), [UNLIMITED; 2], "2.1");
        assert_eq!(limits([None, None, Some("5")]), ["5", "5"], "2.1");
        assert_eq!(limits([Some("9"), Some(UNLIMITED), Some("5")]), ["9", "5"], "3.9");
        assert_eq!(limits([Some("3600000"), Some(UNLIMITED), None]), ["3600000", UNLIMITED], "4");
    }

    #[test]
    fn of_two_brokers_the_one_that_keeps_and_accepts_more_wins() {
        let cases = [
            ("retention.ms=90", "retention.ms=100", "retention.ms=100"),
            ("retention.ms=-1", "retention.ms=100", "retention.ms=-1"),
            ("cleanup.policy=compact", "cleanup.policy=compact,delete", "cleanup.policy=compact"),
            ("cleanup.policy=compact", "cleanup.policy=delete", "cleanup.policy="),
            (
                "max.message.bytes=9;segment.ms=2",
                "max.message.bytes=8;segment.ms=3",
                "max.message.bytes=9;segment.ms=3",
            ),
            ("compression.type=gzip", "compression.type=lz4", "compression.type=producer"),
            (
                "message.timestamp.type=LogAppendTime;message.timestamp.after.max.ms=1",
                "message.timestamp.after.max.ms=1",
                "message.timestamp.type=CreateTime",
            ),
        ];
        for (one, other, expected) in cases {
            let (one, other) = (configs(one), configs(other));
            assert_eq!(most_lenient([&one, &other]), of(expected));
            assert_eq!(most_lenient([&other, &one]), of(expected));
        }
    }
}
