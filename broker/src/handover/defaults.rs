//! Keys that the file leaves out, and for which Apache Kafka has no default or another one.

use std::time::Duration;

use ferry_metadata::config::{broker_definition, keys, topic_keys};
use ferry_metadata::names::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use ferry_wire::handover::Consequence::{Differs, Fails, Note};

use super::review::Review;

/// Kafka would create each topic with these settings, and its defaults need three brokers.
const NEEDED_BY_ONE_BROKER: [(&str, &str); 3] = [
    (OFFSETS_TOPIC, keys::OFFSETS_TOPIC_REPLICATION_FACTOR.name()),
    (TRANSACTIONS_TOPIC, keys::TRANSACTION_STATE_LOG_REPLICATION_FACTOR.name()),
    (TRANSACTIONS_TOPIC, keys::TRANSACTION_STATE_LOG_MIN_ISR.name()),
];

/// Ferry's defaults are more careful here. No client relies on them.
const MORE_CAREFUL: [(&str, &str); 3] = [
    (
        topic_keys::MAX_DECOMPRESSED_MESSAGE_BYTES.name(),
        "lets a batch grow to 2 GiB, and has this limit only from 4.4 on",
    ),
    (keys::METADATA_LOG_SEGMENT_BYTES.name(), "keeps the metadata log in segments of 1 GiB"),
    (keys::QUEUED_MAX_REQUEST_BYTES.name(), "sets no limit on the memory for waiting requests"),
];

const FLUSH_INTERVAL: &str = "log.flush.interval.ms";
const FLUSH_SCHEDULE: &str = keys::LOG_FLUSH_SCHEDULER_INTERVAL_MS.name();

pub(super) fn check(review: &mut Review<'_>) {
    let (config, image) = (review.config, review.image);
    let ours = |key: &str| {
        let value = broker_definition(key).and_then(|it| config.settings().text_of(it));
        value.unwrap_or_default().into_owned()
    };
    let is_missing = |key: &str| !config.file.contains_key(key);
    for key in
        [keys::NODE_ID.name(), keys::PROCESS_ROLES.name(), keys::CONTROLLER_LISTENER_NAMES.name()]
    {
        if is_missing(key) {
            review.find(Fails, format!("Kafka has no default for {key}.")).set(key, &ours(key));
        }
    }
    if is_missing(keys::LISTENERS.name()) {
        review.find(Differs, "Kafka would listen on every interface, and Ferry only on localhost.");
        review.set(keys::LISTENERS.name(), &ours(keys::LISTENERS.name()));
    }
    let absolute = |dir: &std::path::PathBuf| {
        std::path::absolute(dir).unwrap_or(dir.clone()).display().to_string()
    };
    let dirs = Vec::from_iter(config.storage.log_dirs.iter().map(absolute)).join(",");
    if is_missing(keys::LOG_DIRS.name()) {
        review
            .find(Fails, "Kafka would look for its data in /tmp/kafka-logs.")
            .set(keys::LOG_DIRS.name(), &dirs);
    } else if config
        .storage
        .log_dirs
        .iter()
        .chain([&config.storage.metadata_dir])
        .any(|dir| dir.is_relative())
    {
        review.find(Note, "A data folder's path is relative, so start Kafka in the folder that Ferry was started in.");
    }
    for (topic, key) in NEEDED_BY_ONE_BROKER {
        if image.brokers().count() == 1 && image.topic(topic).is_none() && is_missing(key) {
            let message =
                format!("With its default for {key}, one Kafka broker cannot serve {topic}.");
            review.find(Differs, message).set(key, "1");
        }
    }
    for (key, kafkas_way) in MORE_CAREFUL {
        let exceeds_it = key == keys::QUEUED_MAX_REQUEST_BYTES.name()
            && Some(config.settings().get(keys::SOCKET_REQUEST_MAX_BYTES) as u64)
                > config.settings().get(keys::QUEUED_MAX_REQUEST_BYTES);
        if is_missing(key) && !exceeds_it {
            review.find(Note, format!("Kafka {kafkas_way}. This line keeps Ferry's default."));
            review.set(key, &ours(key));
        }
    }
    check_flushes(review);
}

fn check_flushes(review: &mut Review<'_>) {
    let (settings, image) = (review.config.settings(), review.image);
    let in_force = image.broker_layers(review.config.node_id, &review.config.file);
    let is_timed =
        image.topics().map(|it| &it.configs).chain([&Default::default()]).any(|configs| {
            in_force.for_topic(configs).get(topic_keys::FLUSH_MS)
                < Duration::from_millis(i64::MAX as u64)
        });
    if is_timed && review.get(FLUSH_SCHEDULE).is_none() {
        review.find(
            Differs,
            format!("Without {FLUSH_SCHEDULE}, Kafka does not sync an idle log after flush.ms."),
        );
        review.set(
            FLUSH_SCHEDULE,
            &settings.get(keys::LOG_FLUSH_SCHEDULER_INTERVAL_MS).as_millis().to_string(),
        );
    }
    if review.get(FLUSH_SCHEDULE).is_some() && review.get(FLUSH_INTERVAL).is_none() {
        review.find(
            Differs,
            format!("Without {FLUSH_INTERVAL}, Kafka syncs every log at each {FLUSH_SCHEDULE}."),
        );
        review.set(FLUSH_INTERVAL, &i64::MAX.to_string());
    }
}
