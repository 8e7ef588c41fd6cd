//! What the metadata log holds that Apache Kafka would not know, or would refuse.

use ferry_metadata::config::{Resource, idle_definition, keys, topic_keys};
use ferry_wire::handover::Consequence::{Differs, Fails, Note};

use super::review::Review;
use super::{kafka_keys, values};

/// Kafka has these topic configs from 4.4 on.
const NEWER_TOPIC_CONFIGS: [&str; 4] = [
    topic_keys::ERRORS_DEADLETTERQUEUE_GROUP_ENABLE.name(),
    topic_keys::MAX_DECOMPRESSED_MESSAGE_BYTES.name(),
    topic_keys::REMOTE_COPY_LAG_BYTES.name(),
    topic_keys::REMOTE_COPY_LAG_MS.name(),
];
/// Dynamic configs that Kafka takes, and what it then does otherwise than Ferry.
const KAFKA_DIFFERS: [(&str, &str); 2] = [
    (keys::LISTENERS.name(), "would not advertise the listeners that it adds"),
    (keys::CORDONED_LOG_DIRS.name(), "would still assign replicas, and refuse to change it"),
];
/// How many topics one finding names.
const MAX_NAMED: usize = 10;

pub(super) fn check(review: &mut Review<'_>) {
    let image = review.image;
    for mirror in image.mirrors() {
        let name = &mirror.name;
        review.find(Differs, format!("The mirror '{name}' exists, and Kafka would not know of it. While Ferry runs, use kafka-cluster-mirrors --stop and then --delete with --mirror {name}."));
        review.of_cluster();
    }
    if let Some(awaited) = image.sync_mirror().filter(|it| it.is_attached) {
        let (name, cluster) = (&awaited.mirror, &awaited.cluster_id);
        review.find(Differs, format!("This cluster waits for the synchronous mirror '{name}' of cluster {cluster}, and Kafka would not. While Ferry runs, give that mirror mode=async."));
        review.of_cluster();
    }
    let keys =
        std::collections::BTreeSet::from_iter(image.topics().flat_map(|it| it.configs.keys()));
    for key in keys {
        let is_newer = NEWER_TOPIC_CONFIGS.contains(&&**key) && review.may_be_older();
        if !key.starts_with("mirror.") && !is_newer {
            continue;
        }
        let topics = Vec::from_iter(
            image.topics().filter(|it| it.configs.contains_key(key)).map(|it| &*it.name),
        );
        let (count, named) = (topics.len(), topics[..topics.len().min(MAX_NAMED)].join(", "));
        let kafka = if is_newer { "Kafka before 4.4" } else { "Kafka" };
        review.find(Differs, format!("{kafka} does not know the config {key} of {count} topic(s) ({named}), and would refuse to alter them. While Ferry runs, remove it with kafka-configs."));
        review.of_cluster();
        if is_newer {
            review.only_older();
        }
    }
    let ranges = image.acls().filter(|acl| acl.host.contains('/')).count();
    if ranges > 0 && review.may_be_older() && review.config.authorizer.is_some() {
        review.find(Differs, format!("{ranges} ACL(s) name a range of hosts, which allows and denies nobody in Kafka before 4.4. Replace them by ACLs for single addresses."));
        review.of_cluster().only_older();
    }
    check_dynamic_configs(review);
}

/// Kafka drops a set of dynamic configs as a whole if it refuses the result.
fn check_dynamic_configs(review: &mut Review<'_>) {
    let (image, id) = (review.image, review.config.node_id);
    let mut in_force = review.values.clone();
    let entities = [
        (Resource::AllBrokers, "--entity-default".into()),
        (Resource::Broker(id), format!("--entity-name {id}")),
    ];
    for (resource, entity) in entities {
        let remedy = format!(
            "While Ferry runs, change that with kafka-configs --entity-type brokers {entity}."
        );
        let before = values::conflicts(&in_force);
        for (key, value) in image.configs(&resource) {
            if let Some(wanted) = kafka_keys::refusal(key, value.trim()) {
                review.find(Fails, format!("Kafka wants the dynamic config {key} of {resource} to be {wanted}. {remedy}"));
            } else if let Some((_, effect)) = KAFKA_DIFFERS.iter().find(|it| it.0 == key) {
                review.find(Differs, format!("With the dynamic config {key} of {resource}, Kafka {effect}. While Ferry runs, delete it with kafka-configs, and put it in the file."));
            } else if !kafka_keys::is_read(key)
                && !key.ends_with("er.replication.throttled.rate")
                && idle_definition(key).is_none()
            {
                review.find(Note, format!("Kafka ignores the dynamic config {key} of {resource}."));
            }
            in_force.insert(key.clone(), value.clone());
        }
        for conflict in values::conflicts(&in_force).into_iter().filter(|it| !before.contains(it)) {
            review.find(
                Fails,
                format!(
                    "{} That comes from a dynamic config of {resource}. {remedy}",
                    conflict.message
                ),
            );
        }
    }
}
