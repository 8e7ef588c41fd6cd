//! Which of a source topic's configs the destination takes over.

use ferry_metadata::config::{Layers, MIN_INSYNC_REPLICAS, Overrides, topic_definition};

use crate::Patterns;

/// These decide what a topic keeps and accepts, so they are copied even where they are only the
/// source broker's defaults.
const COPIED_DEFAULTS: [&str; 9] = [
    "cleanup.policy",
    "compression.type",
    "delete.retention.ms",
    "max.compaction.lag.ms",
    "max.message.bytes",
    "message.timestamp.type",
    "min.compaction.lag.ms",
    "retention.bytes",
    "retention.ms",
];

/// One config of a topic, as its source describes it.
#[derive(Debug, Clone, Copy)]
pub struct SourceConfig<'a> {
    pub name: &'a str,
    pub value: &'a str,
    /// Set on the topic itself, not inherited from the broker.
    pub is_override: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct CopiedConfigs {
    pub overrides: Overrides,
    /// It would hold up the copy, so only the stop applies it. `None` if the destination's default
    /// says the same.
    pub min_insync_replicas: Option<i32>,
    /// A sentence for each config that the destination cannot take.
    pub dropped: Vec<String>,
}

/// `broker` holds the destination's defaults.
pub fn copy_configs<'a>(
    source: impl IntoIterator<Item = SourceConfig<'a>>,
    excluded: &Patterns,
    broker: Layers<'_>,
) -> CopiedConfigs {
    let no_overrides = Overrides::new();
    let defaults = broker.for_topic(&no_overrides);
    let mut copied = CopiedConfigs::default();
    for SourceConfig { name, value, is_override } in source {
        let differs = || defaults.text(name).is_none_or(|ours| ours != value);
        if name == MIN_INSYNC_REPLICAS && (is_override || differs()) {
            copied.min_insync_replicas = value.parse().ok();
        }
        let wanted = is_override || (COPIED_DEFAULTS.contains(&name) && differs());
        // A source that is itself a mirror has these for its own copy.
        if !wanted || name.starts_with("mirror.") || excluded.find(name).is_some() {
            continue;
        }
        match topic_definition(name).map(|definition| definition.check(value)) {
            Some(Ok(())) => drop(copied.overrides.insert(name.into(), value.into())),
            Some(Err(reason)) => copied.dropped.push(format!("{name} is not copied. {reason}")),
            None => {
                copied.dropped.push(format!("{name} is not copied: Kafka 4 has no such config."))
            }
        }
    }
    copied
}

#[cfg(test)]
mod tests {
    use super::*;

    fn copy(source: &[(&str, &str, bool)], excluded: &str) -> CopiedConfigs {
        let source = source.iter().map(|&(name, value, is_override)| SourceConfig {
            name,
            value,
            is_override,
        });
        copy_configs(
            source,
            &Patterns::parse(excluded).unwrap(),
            Layers::of_file(&Overrides::new()),
        )
    }

    fn names(copied: &CopiedConfigs) -> Vec<&str> {
        copied.overrides.keys().map(String::as_str).collect()
    }

    #[test]
    fn a_default_is_copied_only_where_it_matters_and_differs() {
        let source = [
            ("retention.ms", "-1", false),
            ("cleanup.policy", "delete", false),
            ("index.interval.bytes", "1", false),
            ("message.format.version", "2.1-IV2", false),
            ("retention.bytes", "-1", true),
        ];
        let copied = copy(&source, "");
        assert_eq!(names(&copied), ["retention.bytes", "retention.ms"]);
        assert_eq!(copied.dropped, [""; 0]);
    }

    #[test]
    fn what_kafka_4_rejects_is_dropped_with_a_warning() {
        let source = [
            ("message.format.version", "2.0", true),
            ("message.timestamp.difference.max.ms", "5", true),
            ("segment.bytes", "1024", true),
            ("segment.ms", "100", true),
        ];
        let copied = copy(&source, "");
        assert_eq!((names(&copied), copied.dropped.len()), (vec!["segment.ms"], 3));
    }

    #[test]
    fn min_insync_replicas_is_kept_for_the_stop() {
        let source = [("min.insync.replicas", "2", false), ("retention.ms", "1", true)];
        let copied = copy(&source, "min.insync.replicas,retention.*");
        assert_eq!((names(&copied), copied.min_insync_replicas), (vec![], Some(2)));
        assert_eq!(copy(&[("min.insync.replicas", "1", false)], "").min_insync_replicas, None);
    }
}
