//! Configs: the source has each value that was changed on the destination.

use std::collections::BTreeSet;

use ferry_client::Configs;
use ferry_wire::TopicPartition;

use super::{BothClusters, RollbackDraft};
use crate::code::Code;
use crate::finding::Finding;
use crate::journal::Origin;
use crate::judge::Kind;
use crate::judge::configs::{MIN_INSYNC_REPLICAS, in_effect, is_about_the_topic, is_same};
use crate::judge::facts::overrides;

pub(super) fn judge(draft: &mut RollbackDraft<'_>, sides: BothClusters<'_>) {
    let topics: Vec<_> = draft.work.topics.values().flat_map(|it| it.keys().cloned()).collect();
    for topic in &topics {
        match (sides.source.configs.get(topic), sides.destination.configs.get(topic)) {
            (Some(Ok(originals)), Some(Ok(copies))) => {
                if let Some((original, copy)) =
                    originals.values().next().zip(copies.values().next())
                {
                    compare(draft, sides, topic, original, copy);
                }
            }
            (Some(Err(unseen)), _) | (_, Some(Err(unseen))) => {
                let finding = |why| Finding::of_topic(topic, format!("its configs {why}"));
                draft.unseen(Kind::Config, unseen, finding);
            }
            // That the source lacks the topic is a finding already.
            _ => {}
        }
    }
}

fn compare(
    draft: &mut RollbackDraft<'_>,
    sides: BothClusters<'_>,
    topic: &str,
    original: &Configs,
    copy: &Configs,
) {
    let query = draft.query;
    let origin = draft.work.partitions.get(&TopicPartition::new(topic, 0)).map(|it| it.origin);
    let agreed = query.cutover_of(topic).and_then(|it| it.agreed.configs.get(topic));
    let returned = query.history.returned.configs.get(topic);
    let before = query.baseline_of(topic).and_then(|it| it.configs.get(topic));
    let before = before.or(query.history.configs.get(topic));
    let own = overrides(copy);
    let old = in_effect(original);
    let new = in_effect(copy);
    let replicas = [sides.source, sides.destination]
        .map(|side| side.topics.get(topic).and_then(|it| Some(it.as_ref().ok()?.replicas)));

    let all = [agreed, returned, before, Some(&own)].into_iter().flatten();
    let keys: BTreeSet<_> = all.flat_map(|it| it.keys()).collect();
    for key in keys.into_iter().filter(|key| is_about_the_topic(key)) {
        let Some(value) = new.get(key) else { continue };
        let finding = |what| Finding::of_topic(topic, what).about(format!("{key} of {topic}"));
        let on_source = old.get(key);
        let is_equal = on_source.is_some_and(|it| is_same(it, value));
        let was_returned = returned.and_then(|it| it.get(key));
        let shared = was_returned.or(agreed.and_then(|it| it.get(key)));
        let then = shared.or(before.and_then(|it| it.get(key)));
        let is_returned = was_returned.is_some_and(|it| is_same(it, value));
        // The stop applies the source's minimum, as far as the destination has replicas for it.
        let number = |text: Option<&String>| text.and_then(|it| it.parse::<usize>().ok());
        let is_from_stop = key == MIN_INSYNC_REPLICAS
            && shared.is_none()
            && number(Some(value)) == number(on_source).min(replicas[1]);
        if !is_returned && (then.is_some_and(|it| is_same(it, value)) || is_from_stop) {
            continue;
        }
        if is_equal || is_returned {
            if !is_returned {
                let settled = draft.work.settled_configs.entry(topic.to_owned()).or_default();
                settled.insert(key.clone(), value.clone());
            }
            let what = format!("{key} became {value} on both sides");
            draft.moved(Kind::Config, Code::Returned, finding(what));
            continue;
        }
        let is_source_as_it_was = match then {
            Some(then) => on_source.is_some_and(|it| is_same(it, then)),
            None => before.is_some() && !overrides(original).contains_key(key),
        };
        // The values of another topic of this name could make the source delete what it has.
        let is_safe = origin == Some(Origin::Promoted)
            && is_source_as_it_was
            && (key != MIN_INSYNC_REPLICAS || number(Some(value)) <= replicas[0]);
        let on_source = on_source.filter(|_| original.contains_key(key));
        if let Some(on_source) = on_source.filter(|_| is_safe) {
            let changes = draft.work.configs.entry(topic.to_owned()).or_default();
            changes.insert(key.clone(), (value.clone(), on_source.clone()));
        }
        let there = on_source.map_or("has no such config".into(), |it| format!("has {it}"));
        let what = format!("{key} is now {value} on the destination, but the source {there}");
        draft.open(Kind::Config, Code::ConfigNotReturned, finding(what));
    }
}

/// Whether a topic takes and keeps, with the `new` value, all that it does with the `old`.
pub fn is_lenient(key: &str, new: &str, old: &str) -> bool {
    let numbers = new.parse::<i64>().ok().zip(old.parse::<i64>().ok());
    match key {
        "cleanup.policy" => !new.contains("compact"),
        "compression.type" => new == "producer",
        "message.timestamp.type" => new == "CreateTime",
        "retention.ms" | "retention.bytes" => {
            numbers.is_some_and(|(new, old)| new < 0 || (0..new).contains(&old))
        }
        MIN_INSYNC_REPLICAS => numbers.is_some_and(|(new, old)| new < old),
        _ => numbers.is_some_and(|(new, old)| new > old),
    }
}
