//! Values that Ferry takes or ignores, and that Apache Kafka refuses or acts on.

use ferry_metadata::config::{broker_definition, keys, list_items};
use ferry_security::{Settings, shown_key};
use ferry_wire::handover::Consequence::{self, Differs, Fails, Note};

use super::kafka_keys::{self, BOUNDED};
use super::review::Review;
use crate::config::is_listener_key;

const MAX_CONNECTIONS: &str = keys::MAX_CONNECTIONS.name();

/// To Kafka an empty value is a value. For these keys it means what it does to Ferry.
const MAY_BE_EMPTY: [&str; 16] = [
    keys::AUTHORIZER_CLASS_NAME.name(),
    keys::BROKER_RACK.name(),
    "config.providers",
    keys::CONTROLLER_QUORUM_BOOTSTRAP_SERVERS.name(),
    keys::CORDONED_LOG_DIRS.name(),
    "kafka.metrics.reporters",
    "log.cleanup.policy",
    keys::MAX_CONNECTIONS_PER_IP_OVERRIDES.name(),
    "metric.reporters",
    "metrics.jmx.exclude",
    "sasl.oauthbearer.expected.audience",
    "ssl.cipher.suites",
    "ssl.endpoint.identification.algorithm",
    "ssl.principal.mapping.rules",
    "ssl.truststore.password",
    keys::SUPER_USERS.name(),
];

/// Kafka 4.4 refuses an empty item in these.
const LISTS: [&str; 13] = [
    keys::ADVERTISED_LISTENERS.name(),
    keys::CONTROLLER_LISTENER_NAMES.name(),
    keys::CONTROLLER_QUORUM_BOOTSTRAP_SERVERS.name(),
    keys::CONTROLLER_QUORUM_VOTERS.name(),
    keys::GROUP_CONSUMER_ASSIGNORS.name(),
    keys::LISTENERS.name(),
    "log.cleanup.policy",
    keys::LOG_DIRS.name(),
    keys::PROCESS_ROLES.name(),
    "sasl.enabled.mechanisms",
    "sasl.oauthbearer.expected.audience",
    "ssl.cipher.suites",
    "ssl.enabled.protocols",
];

const LATER: &str = "If you mean it for Kafka, add it again after the handover.";

pub(super) fn check(review: &mut Review<'_>) {
    let (mut tuning, mut unread) = (Vec::new(), Vec::new());
    for (key, value) in review.values.clone() {
        let (name, shown) = (kafka_keys::without_prefix(&key), shown_key(&key));
        let is_ignored = broker_definition(&key).is_none()
            && !is_listener_key(name)
            && !["broker.id", "log.dir"].contains(&name)
            && !key.starts_with("config.providers");
        if !kafka_keys::is_read(&key) {
            unread.extend((!is_ignored).then_some(shown));
        } else if value.is_empty() && !MAY_BE_EMPTY.contains(&name) {
            review
                .find(Fails, format!("Ferry takes an empty {shown} for none, and Kafka does not."));
            review.remove(&key);
        } else if LISTS.contains(&name)
            && !value.is_empty()
            && value.split(',').count() > distinct(&value).len()
        {
            review.find(Fails, format!("Kafka refuses an empty or repeated item in {shown}."));
            review.set(&key, &distinct(&value).join(","));
        } else if let Some(wanted) = kafka_keys::refusal(name, &value) {
            review.find(Fails, format!("Kafka wants {shown} to be {wanted}."));
            match kafka_keys::nearest(name, &value).filter(|_| !is_ignored) {
                Some(nearest) => review.set(&key, &nearest),
                None => review.remove(&key),
            };
        } else if let Some((consequence, effect)) = effect(name, &value).filter(|_| is_ignored) {
            review.find(consequence, format!("Ferry ignores {shown}, and Kafka {effect}. {LATER}"));
            review.remove(&key);
        } else if is_ignored {
            tuning.push(shown);
        }
    }
    for conflict in conflicts(&review.values) {
        review.find(Fails, conflict.message);
        for (key, value) in conflict.remedy {
            review.set(key, &value.to_string());
        }
    }
    if !tuning.is_empty() {
        review.find(
            Note,
            format!("Kafka acts on these keys, which Ferry ignores: {}.", tuning.join(", ")),
        );
    }
    if !unread.is_empty() {
        review.find(
            Note,
            format!("Kafka ignores these keys, which Ferry acts on: {}.", unread.join(", ")),
        );
    }
}

fn distinct(list: &str) -> Vec<&str> {
    let mut items = Vec::new();
    for item in list_items(list) {
        if !items.contains(&item) {
            items.push(item);
        }
    }
    items
}

/// Returns what Kafka does with a setting that Ferry ignores, if that is more than tuning.
fn effect(key: &str, value: &str) -> Option<(Consequence, &'static str)> {
    let is_on = value.eq_ignore_ascii_case("true");
    let is_kafkas = |class| kafka_keys::OWN_CLASSES.contains(&class);
    let effect = match key {
        _ if kafka_keys::CLASSES.contains(&key) && !list_items(value).all(is_kafkas) => {
            return Some((Fails, "does not start unless it can load the class"));
        }
        "remote.log.storage.system.enable" if is_on => {
            return Some((Fails, "does not start without a plug-in for tiered storage"));
        }
        "early.start.listeners" => "opens only these listeners before it has read the ACLs",
        "group.coordinator.rebalance.protocols"
            if !["classic", "consumer"]
                .iter()
                .all(|it| list_items(value).any(|given| given == *it)) =>
        {
            "refuses groups of a protocol that Ferry serves"
        }
        "log.preallocate" if is_on => "writes segments that Ferry does not",
        "max.connection.creation.rate" | MAX_CONNECTIONS if value != "2147483647" => {
            "holds connections back"
        }
        "server.max.startup.time.ms" if value != "9223372036854775807" => {
            "exits if its start takes longer"
        }
        "replica.selector.class" => "sends consumers to followers",
        "group.share.enable"
        | "transaction.two.phase.commit.enable"
        | "unstable.api.versions.enable"
        | "unstable.feature.versions.enable"
            if is_on =>
        {
            "offers calls that a Ferry node cannot follow"
        }
        _ => return None,
    };
    Some((Differs, effect))
}

/// Settings that Kafka takes one by one, and refuses together.
#[derive(PartialEq)]
pub(super) struct Conflict {
    pub message: String,
    /// The values that end the conflict. The list is empty if only the operator can choose.
    remedy: Vec<(&'static str, i64)>,
}

pub(super) fn conflicts(values: &Settings) -> Vec<Conflict> {
    let mut values = values.clone();
    let mut found = Vec::new();
    let number = |values: &Settings, key: &str| {
        let default =
            || broker_definition(key).and_then(|it| it.default).or(kafka_keys::default(key));
        values
            .get(key)
            .map(String::as_str)
            .or_else(default)
            .and_then(|it| it.trim().parse::<i64>().ok())
    };
    for (low, key, high) in BOUNDED {
        let Some(value) = number(&values, key) else { continue };
        let is_below = number(&values, low).is_some_and(|low| value < low);
        let is_above = number(&values, high).is_some_and(|high| value > high);
        for (bound, _) in [(low, is_below), (high, is_above)].into_iter().filter(|it| it.1) {
            let message = format!("Kafka refuses {key} beyond {bound}.");
            // Ferry holds only a group's own configs to these bounds.
            let is_loose = bound.starts_with("group.consumer.");
            let is_free = (is_loose || broker_definition(bound).is_none())
                && kafka_keys::refusal(bound, &value.to_string()).is_none();
            values.extend(is_free.then(|| (bound.to_owned(), value.to_string())));
            let message = if is_free { message } else { message + " Change one of them." };
            found.push(Conflict {
                message,
                remedy: Vec::from_iter(is_free.then_some((bound, value))),
            });
        }
    }
    let is_set = |key: &str| values.get(key).is_some_and(|it| !it.is_empty());
    let get = |key: &str| number(&values, key).unwrap_or_default();
    let mut require = |holds: bool, message: &str, remedy: &[(&'static str, i64)]| {
        found.extend((!holds).then(|| Conflict { message: message.into(), remedy: remedy.into() }));
    };
    let retention = ["log.retention.ms", "log.retention.minutes", "log.retention.hours"];
    require(
        retention.into_iter().find(|key| is_set(key)).is_none_or(|key| get(key) != 0),
        "Kafka refuses a retention of 0.",
        &[("log.retention.ms", 1)],
    );
    let given = retention.into_iter().zip([1, 60_000, 3_600_000]).find(|it| is_set(it.0));
    let (key, unit) = given.unwrap_or(("log.retention.hours", 3_600_000));
    for (local, whole) in [
        ("log.local.retention.ms", get(key).saturating_mul(unit)),
        ("log.local.retention.bytes", get("log.retention.bytes")),
    ] {
        require(
            !is_set(local) || whole < 0 || get(local) == -2 || (0..=whole).contains(&get(local)),
            &format!(
                "Kafka applies no dynamic config while {local} is beyond the whole retention."
            ),
            &[(local, -2)],
        );
    }
    let threads = get("log.cleaner.threads").max(1);
    require(
        get(keys::LOG_CLEANER_DEDUPE_BUFFER_SIZE.name()) / threads > 1 << 20,
        "Kafka wants over 1 MiB of log.cleaner.dedupe.buffer.size for each cleaner thread.",
        &[(keys::LOG_CLEANER_DEDUPE_BUFFER_SIZE.name(), threads << 21)],
    );
    let (queued, largest) =
        (get(keys::QUEUED_MAX_REQUEST_BYTES.name()), get(keys::SOCKET_REQUEST_MAX_BYTES.name()));
    require(
        !is_set(keys::QUEUED_MAX_REQUEST_BYTES.name()) || queued <= 0 || queued >= largest,
        "Kafka refuses queued.max.request.bytes below socket.request.max.bytes.",
        &[(keys::QUEUED_MAX_REQUEST_BYTES.name(), largest)],
    );
    require(
        get(keys::MAX_CONNECTIONS_PER_IP.name()) > 0
            || is_set(keys::MAX_CONNECTIONS_PER_IP_OVERRIDES.name()),
        "Kafka refuses max.connections.per.ip=0 without max.connections.per.ip.overrides. Set one of them.",
        &[],
    );
    let idle = get(keys::CONNECTIONS_MAX_IDLE_MS.name());
    require(
        idle < 0 || get(keys::CONNECTION_FAILED_AUTHENTICATION_DELAY_MS.name()) < idle,
        "Kafka wants connection.failed.authentication.delay.ms below connections.max.idle.ms. Change one of them.",
        &[],
    );
    for kind in ["share", "streams"] {
        let [heartbeat, session] =
            ["heartbeat.interval.ms", "session.timeout.ms"].map(|it| format!("group.{kind}.{it}"));
        require(
            get(&heartbeat) < get(&session),
            &format!("Kafka wants {heartbeat} below {session}. Change one of them."),
            &[],
        );
    }
    found
}
