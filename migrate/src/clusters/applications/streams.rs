//! Kafka Streams names its group, its own topics and its transactional ids after `application.id`.

use std::collections::BTreeMap;

use ferry_client::GroupDescription;

use super::Uses;
use crate::judge::Topics;
use crate::judge::preflight::{Application, ApplicationKind};

/// The last two are those of a foreign-key join.
const ENDINGS: [&str; 4] = [
    "-changelog",
    "-repartition",
    "-subscription-registration-topic",
    "-subscription-response-topic",
];

pub(super) fn is_internal(topic: &str) -> bool {
    // A join without a name has a number before `-topic`.
    let join = topic.ends_with("-topic") && topic.contains("-KTABLE-FK-JOIN-SUBSCRIPTION-");
    join || ENDINGS.iter().any(|ending| topic.ends_with(ending))
}

/// Takes each application's group out of `reads`, and its transactional ids out of `writes`.
pub(super) fn take(
    topics: &Topics,
    described: &BTreeMap<String, GroupDescription>,
    reads: &mut Uses,
    writes: &mut Uses,
) -> Vec<Application> {
    let mut own = Uses::new();
    for topic in topics.keys().filter(|topic| is_internal(topic)) {
        // Of the groups `shop` and `shop-eu`, one that reads the topic is the likelier.
        let reader = starts(topic).find(|it| reads.get(*it).is_some_and(|it| it.contains(topic)));
        if let Some(group) = reader.or_else(|| starts(topic).find(|it| reads.contains_key(*it))) {
            own.entry(group.to_owned()).or_default().insert(topic.clone());
        }
    }
    for (group, description) in described {
        let has_threads =
            description.members.iter().any(|it| it.client_id.contains("-StreamThread-"));
        if has_threads || description.protocol_type == "streams" {
            own.entry(group.clone()).or_default();
        }
    }
    writes.retain(|id, written| {
        let Some(group) = application_of(id).filter(|it| reads.contains_key(*it)) else {
            return true;
        };
        own.entry(group.to_owned()).or_default().append(written);
        false
    });
    let applications = own.into_iter().map(|(name, mut topics)| {
        topics.extend(reads.remove(&name).unwrap_or_default());
        Application::new(ApplicationKind::Streams, name, topics)
    });
    applications.collect()
}

/// What stands before each dash, the longest first.
fn starts(name: &str) -> impl Iterator<Item = &str> {
    name.rmatch_indices('-').map(|(end, _)| &name[..end])
}

/// An id ends in a task, as in `-0_3`, or from `exactly_once_v2` on in a UUID and a thread.
fn application_of(id: &str) -> Option<&str> {
    let is_number = |text: &str| text.parse::<u32>().is_ok();
    let (start, last) = id.rsplit_once('-')?;
    if last.split_once('_').is_some_and(|(left, right)| is_number(left) && is_number(right)) {
        return Some(start);
    }
    let mut parts = start.rsplitn(6, '-');
    let is_hex = |part: &str| part.bytes().all(|byte| byte.is_ascii_hexdigit());
    let has_uuid = [12, 4, 4, 4, 8]
        .iter()
        .all(|size| parts.next().is_some_and(|it| it.len() == *size && is_hex(it)));
    parts.next().filter(|_| has_uuid && is_number(last))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_application_has_its_inputs_its_own_topics_and_what_its_transactions_write() {
        let uses = |pairs: &[(&str, &str)]| -> Uses {
            pairs
                .iter()
                .map(|(name, topic)| (name.to_string(), [topic.to_string()].into()))
                .collect()
        };
        let topics = ["my-app-sums-changelog", "my-app-x-repartition", "lone-changelog"];
        let topics = topics.map(|name| (name.to_owned(), 1)).into();
        let mut reads = uses(&[("my-app", "in"), ("my", "other"), ("plain", "p")]);
        let mut writes = uses(&[
            ("my-app-0_1", "out1"),
            ("my-app-0b1c2d3e-aaaa-bbbb-cccc-0123456789ab-2", "out2"),
            ("plain-7", "q"),
        ]);
        let applications = take(&topics, &BTreeMap::new(), &mut reads, &mut writes);
        let [Application { name, topics, .. }] = &applications[..] else {
            panic!("{applications:?}")
        };
        assert_eq!(name, "my-app");
        let expected = ["in", "my-app-sums-changelog", "my-app-x-repartition", "out1", "out2"];
        assert_eq!(Vec::from_iter(topics), expected);
        assert_eq!((reads.len(), writes), (2, uses(&[("plain-7", "q")])));
    }
}
