//! Which of a source topic's configs the destination takes over.

use std::collections::{BTreeMap, BTreeSet};

use ferry_metadata::config::{Layers, MIN_INSYNC_REPLICAS, Overrides, topic_definition};
use ferry_wire::NodeId;

use super::behaviour::{
    TIMESTAMP_DIFFERENCE, TIMESTAMP_LIMITS, UNLIMITED, at_least_minimum, behaviour, canonical,
    most_lenient,
};
use super::config::EXCLUDED_TOPIC_CONFIGS;
use super::filter::Patterns;

/// A topic's configs, as one broker of the source describes them.
#[derive(Debug, Clone, Default)]
pub(crate) struct SourceConfigs {
    pub effective: Overrides,
    /// The configs that are set on the topic itself, not inherited from the broker.
    pub overrides: Overrides,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct CopiedConfigs {
    pub overrides: Overrides,
    /// The source's `min.insync.replicas`. It would hold up the copy, so only the stop applies it.
    /// It is `None` if the destination says the same already.
    pub min_insync_replicas: Option<i32>,
    /// A sentence for each override that the destination cannot take as it is.
    pub warnings: Vec<String>,
    /// A sentence, if the source's leaders treat the topic differently.
    pub disagreement: Option<String>,
}

/// A source topic's overrides as the destination shows them after the stop, under the default
/// `topic.properties.exclude`. The stop caps `min.insync.replicas` at the number of replicas.
///
/// Compare a key of [`behaviour`] there, not here: a default of the source's broker can outrank an
/// override, as `log.message.timestamp.after.max.ms` does `message.timestamp.difference.max.ms`.
pub fn carried_overrides(overrides: &Overrides) -> Overrides {
    let is_excluded = |key: &str| {
        key != MIN_INSYNC_REPLICAS && EXCLUDED_TOPIC_CONFIGS.split(',').any(|it| it == key)
    };
    translate(overrides, is_excluded).0
}

/// The overrides that Kafka 4 takes, and a sentence for each that lost some of its meaning.
fn translate(
    overrides: &Overrides,
    is_excluded: impl Fn(&str) -> bool,
) -> (Overrides, Vec<String>) {
    let mut renamed = overrides.clone();
    if let Some(difference) = renamed.remove(TIMESTAMP_DIFFERENCE)
        && !is_excluded(TIMESTAMP_DIFFERENCE)
    {
        for key in TIMESTAMP_LIMITS {
            if renamed.get(key).is_none_or(|own| own.trim() == UNLIMITED) {
                renamed.insert(key.into(), difference.clone());
            }
        }
    }
    // A source that is itself a mirror has these for its own copy.
    renamed.retain(|key, _| !key.starts_with("mirror.") && !is_excluded(key));
    let (mut taken, mut warnings) = (Overrides::new(), Vec::new());
    for (key, theirs) in renamed {
        let ours = at_least_minimum(&key, &theirs);
        match topic_definition(&key).map(|definition| definition.check(&ours)) {
            Some(Ok(())) => {
                if ours != theirs.trim() {
                    warnings.push(format!("{key}={theirs} becomes {ours}, Kafka 4's minimum."));
                }
                taken.insert(key, ours);
            }
            Some(Err(reason)) => warnings.push(format!("{key} is not copied. {reason}")),
            None => warnings.push(format!("{key} is not copied: Kafka 4 has no such config.")),
        }
    }
    (taken, warnings)
}

/// The overrides that make a topic here behave as on the source's `leaders`. `local` is what would
/// be in force here without them.
pub(crate) fn copy_configs(
    leaders: &BTreeMap<NodeId, SourceConfigs>,
    excluded: &Patterns,
    local: Layers<'_>,
) -> CopiedConfigs {
    let Some(first) = leaders.values().next() else { return CopiedConfigs::default() };
    let is_excluded = |key: &str| excluded.find(key).is_some();
    let (overrides, warnings) = translate(&first.overrides, is_excluded);
    let disagreement = disagreement(leaders, is_excluded);
    let mut copied = CopiedConfigs { overrides, warnings, disagreement, ..Default::default() };
    for (key, wanted) in most_lenient(leaders.values().map(|leader| &leader.effective)) {
        let is_wanted = |value: &str| canonical(&key, value) == wanted;
        let is_local = topic_definition(&key)
            .and_then(|it| local.text_of(it))
            .is_some_and(|ours| is_wanted(&ours));
        if key == MIN_INSYNC_REPLICAS {
            if first.overrides.contains_key(&key) || !is_local {
                copied.min_insync_replicas = wanted.parse().ok();
            }
            continue;
        }
        // An override keeps the source's spelling, unless something outranks it there.
        let is_met = match copied.overrides.get(&key) {
            Some(value) => is_wanted(value) || is_in_force(&key, value, leaders),
            None => is_local,
        };
        if is_met || is_excluded(&key) {
            continue;
        }
        match topic_definition(&key).map(|definition| definition.check(&wanted)) {
            Some(Err(reason)) => copied.warnings.push(format!("{key} is not copied. {reason}")),
            _ => drop(copied.overrides.insert(key, wanted)),
        }
    }
    copied
}

/// Returns whether an override alone leads to what every leader does, as one past a cap does.
fn is_in_force(key: &str, value: &str, leaders: &BTreeMap<NodeId, SourceConfigs>) -> bool {
    let alone = behaviour(&[(key.into(), value.into())].into());
    leaders.values().all(|leader| behaviour(&leader.effective).get(key) == alone.get(key))
}

fn disagreement(
    leaders: &BTreeMap<NodeId, SourceConfigs>,
    is_excluded: impl Fn(&str) -> bool,
) -> Option<String> {
    let mut values = BTreeMap::<String, BTreeMap<String, NodeId>>::new();
    for (broker, configs) in leaders {
        for (key, value) in behaviour(&configs.effective) {
            values.entry(key).or_default().entry(value).or_insert(*broker);
        }
    }
    values.retain(|key, values| values.len() > 1 && !is_excluded(key));
    let mut told = Vec::new();
    for (key, values) in values {
        let each: BTreeSet<_> =
            values.iter().map(|(value, broker)| format!("{value} on broker {broker}")).collect();
        told.push(format!("{key} is {}", Vec::from_iter(each).join(" and ")));
    }
    (!told.is_empty()).then(|| {
        format!(
            "the source's leaders disagree: {}. The copy takes what keeps and accepts most; set \
             it on the source's topic to choose.",
            told.join("; ")
        )
    })
}

#[cfg(test)]
mod tests {
    use ferry_metadata::config::TOPIC_CONFIGS;

    use super::*;
    use crate::protocol::behaviour::tests::configs;

    const KAFKA_4: &str = "message.timestamp.after.max.ms=3600000";

    fn described(defaults: &str, overrides: &str) -> SourceConfigs {
        let overrides = configs(overrides);
        let effective = configs(defaults).into_iter().chain(overrides.clone()).collect();
        SourceConfigs { effective, overrides }
    }

    fn copy(leaders: &[SourceConfigs], excluded: &str, local: &str) -> CopiedConfigs {
        let leaders = (1..).map(NodeId).zip(leaders.iter().cloned()).collect();
        let (file, local) = (Overrides::new(), configs(local));
        let excluded = Patterns::parse(excluded).unwrap();
        copy_configs(&leaders, &excluded, Layers::of_file(&file).for_topic(&local))
    }

    #[test]
    fn a_default_is_copied_only_where_it_matters_and_differs() {
        let defaults = "retention.ms=-1;cleanup.policy=delete;index.interval.bytes=1;\
                        message.format.version=2.1-IV2;segment.ms=5";
        let copied = copy(&[described(defaults, "retention.bytes=-1")], "", "");
        let expected = format!(
            "retention.ms=-1;retention.bytes=-1;message.timestamp.after.max.ms={UNLIMITED}"
        );
        assert_eq!(copied, CopiedConfigs { overrides: configs(&expected), ..Default::default() });
    }

    #[test]
    fn overrides_are_translated_and_keep_their_spelling() {
        let source = configs(
            "message.format.version=2.0;message.timestamp.difference.max.ms=5;segment.bytes=1024;\
             retention.ms=-2;flush.messages=0;cleanup.policy=delete,compact;min.insync.replicas=2;\
             unclean.leader.election.enable=true;leader.replication.throttled.replicas=*;\
             remote.storage.enable=true;mirror.unclean.leader.election.enable=true",
        );
        let expected = configs(
            "message.timestamp.after.max.ms=5;message.timestamp.before.max.ms=5;\
             segment.bytes=1048576;retention.ms=-1;flush.messages=1;cleanup.policy=delete,compact;\
             min.insync.replicas=2",
        );
        assert_eq!(carried_overrides(&source), expected);
        let source = SourceConfigs { effective: source.clone(), overrides: source };
        let mut copied = copy(&[source], EXCLUDED_TOPIC_CONFIGS, "");
        assert_eq!((copied.warnings.len(), copied.min_insync_replicas), (5, Some(2)));
        copied.overrides.insert(MIN_INSYNC_REPLICAS.into(), "2".into());
        assert_eq!(copied.overrides, expected);
    }

    #[test]
    fn the_copy_behaves_as_the_source_whatever_is_set_where() {
        let choices = [
            "",
            KAFKA_4,
            "retention.ms=-2",
            "retention.bytes=-9;segment.bytes=14",
            "cleanup.policy=compact;min.cleanable.dirty.ratio=0.01",
            "cleanup.policy=",
            "message.timestamp.difference.max.ms=7",
            "message.timestamp.before.max.ms=9223372036854775807",
            "message.timestamp.before.max.ms=3",
            "min.compaction.lag.ms=9",
            "max.compaction.lag.ms=2",
            "max.decompressed.message.bytes=2000000000",
        ];
        let locals = ["", "retention.ms=1;cleanup.policy=compact;segment.ms=1"];
        for defaults in choices {
            for (overrides, local) in choices.into_iter().flat_map(|it| locals.map(|l| (it, l))) {
                let source = described(defaults, overrides);
                let copied = copy(std::slice::from_ref(&source), "", local).overrides;
                let built_in =
                    TOPIC_CONFIGS.iter().map(|it| (it.name.into(), it.default.unwrap().into()));
                let here = built_in.chain(configs(local)).chain(copied).collect();
                let case = format!("{defaults} / {overrides} / {local}");
                assert_eq!(behaviour(&here), behaviour(&source.effective), "{case}");
            }
        }
        let raised = "max.decompressed.message.bytes=2000000000";
        assert_eq!(copy(&[described(KAFKA_4, raised)], "", "").overrides, configs(raised));
    }

    #[test]
    fn leaders_that_disagree_are_named_and_the_longer_retention_is_taken() {
        let leaders = ["retention.ms=5", "retention.ms=70"]
            .map(|it| described(&format!("{KAFKA_4};{it}"), ""));
        let copied = copy(&leaders, "", "");
        assert_eq!(copied.overrides, configs("retention.ms=70"));
        let told = copied.disagreement.unwrap();
        assert!(told.contains("retention.ms is 5 on broker 1 and 70 on broker 2"), "{told}");
        assert_eq!(copy(&leaders, "retention.ms", ""), CopiedConfigs::default());
    }

    #[test]
    fn min_insync_replicas_is_kept_for_the_stop() {
        let source = described(&format!("{KAFKA_4};min.insync.replicas=2"), "retention.ms=1");
        let copied = copy(&[source], "min.insync.replicas,retention.*", "");
        assert_eq!((copied.overrides.len(), copied.min_insync_replicas), (0, Some(2)));
        let source = [described("min.insync.replicas=1", "")];
        assert_eq!(copy(&source, "", "").min_insync_replicas, None);
        assert_eq!(copy(&source, "", "min.insync.replicas=2").min_insync_replicas, Some(1));
    }
}
