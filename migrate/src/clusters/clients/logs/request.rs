//! A line of `kafka.request.logger`: plain text up to Kafka 2.7, and JSON from 2.8 on.

use ferry_wire::clients::{ClientIdentity, UseKind};
use kafka_protocol::messages::ApiKey;
use serde::Deserialize;
use serde_json::Value;

use super::{LogLine, versions};

/// The message follows this, whatever the pattern puts before it.
pub const START: &str = "Completed request:";

/// Only brokers and controllers send these. Kafka 4 lacks the first few.
const BETWEEN_BROKERS: &[&str] = &[
    "LEADER_AND_ISR",
    "STOP_REPLICA",
    "UPDATE_METADATA",
    "CONTROLLED_SHUTDOWN",
    "ALTER_ISR",
    "ALTER_PARTITION",
    "ALLOCATE_PRODUCER_IDS",
    "ASSIGN_REPLICAS_TO_DIRS",
    "BEGIN_QUORUM_EPOCH",
    "BROKER_HEARTBEAT",
    "BROKER_REGISTRATION",
    "CONTROLLER_REGISTRATION",
    "END_QUORUM_EPOCH",
    "ENVELOPE",
    "FETCH_SNAPSHOT",
    "VOTE",
    "WRITE_TXN_MARKERS",
];
const FIRST_ADD_PARTITIONS_OF_BROKERS: i16 = 4;
/// What Kafka logs for a client that has not named its software.
const UNKNOWN: &str = "unknown";
/// No topic's name has a space.
const BY_ID: &str = "id ";

/// Stands for the name of a topic that a request gives by its id.
pub fn by_id(id: &str) -> String {
    format!("{BY_ID}{id}")
}

pub fn is_id(topic: &str) -> bool {
    topic.starts_with(BY_ID)
}

pub fn begins_as_text(line: &str) -> bool {
    line.split_once(START).is_some_and(|(_, message)| !message.starts_with('{'))
}

pub fn ends_as_text(line: &str) -> bool {
    line.contains(",listener:")
}

/// What both formats have.
#[derive(Default)]
struct Request {
    api: String,
    version: i16,
    client_id: String,
    connection: String,
    principal: String,
    software: (String, String),
    is_follower: bool,
    /// The epoch of a fetch's session. It is -1 outside a session, and 0 in the fetch that opens
    /// one.
    session_epoch: Option<i64>,
    topics: Vec<String>,
    group: Option<String>,
    transactional_id: Option<String>,
}

pub fn read(message: &str) -> Option<LogLine> {
    let request = if message.starts_with('{') { read_json(message) } else { read_text(message) }?;
    let api = versions::api_named(&request.api);
    let told = |text: String| if text == UNKNOWN { String::new() } else { text };
    let identity = ClientIdentity {
        client_id: request.client_id,
        host: remote_host(&request.connection)?.to_owned(),
        principal: request.principal,
        software_name: told(request.software.0),
        software_version: told(request.software.1),
    };
    let mut uses = Vec::new();
    if let Some(kind) = api.and_then(use_of_topics) {
        uses.extend(request.topics.into_iter().map(|topic| (kind, topic)));
    }
    if api.is_some_and(has_uses) {
        uses.extend(request.group.map(|group| (UseKind::Group, group)));
        uses.extend(request.transactional_id.map(|id| (UseKind::Transaction, id)));
    }
    let removed = api.and_then(|api| versions::removed(api, request.version));
    let epoch = request.session_epoch.filter(|it| api == Some(ApiKey::Fetch) && *it >= 0);
    Some(LogLine {
        session: epoch.map(|epoch| (request.connection, epoch == 0)),
        identity,
        uses,
        is_broker: request.is_follower
            || BETWEEN_BROKERS.contains(&&*request.api)
            || (api == Some(ApiKey::AddPartitionsToTxn)
                && request.version >= FIRST_ADD_PARTITIONS_OF_BROKERS),
        is_incidental: matches!(
            api,
            Some(ApiKey::ApiVersions | ApiKey::SaslHandshake | ApiKey::SaslAuthenticate)
        ),
        is_exception: removed.is_some(),
        removed,
    })
}

fn use_of_topics(api: ApiKey) -> Option<UseKind> {
    match api {
        ApiKey::Produce => Some(UseKind::Produce),
        ApiKey::Fetch | ApiKey::ShareFetch | ApiKey::OffsetCommit | ApiKey::TxnOffsetCommit => {
            Some(UseKind::Fetch)
        }
        _ => None,
    }
}

fn has_uses(api: ApiKey) -> bool {
    use ApiKey::{ConsumerGroupHeartbeat, EndTxn, Heartbeat, InitProducerId, JoinGroup};
    use_of_topics(api).is_some()
        || matches!(api, JoinGroup | Heartbeat | ConsumerGroupHeartbeat | InitProducerId | EndTxn)
}

/// A connection's id is `host:port-host:port-number`, with the broker's end first. Kafka 4 adds
/// another number.
fn remote_host(connection: &str) -> Option<&str> {
    let remote = connection.split('-').nth(1)?;
    Some(remote.rsplit_once(':')?.0.trim_matches(['[', ']']))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct JsonLine {
    request_header: JsonHeader,
    connection: String,
    principal: String,
    #[serde(default)]
    client_information: JsonSoftware,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct JsonHeader {
    request_api_key_name: String,
    request_api_version: i16,
    client_id: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct JsonSoftware {
    software_name: String,
    software_version: String,
}

#[derive(Deserialize)]
struct JsonBodies {
    request: Value,
    #[serde(default)]
    response: Value,
}

/// The pattern may put more after the JSON.
fn first_json<'a, T: Deserialize<'a>>(message: &'a str) -> Option<T> {
    serde_json::Deserializer::from_str(message).into_iter().next()?.ok()
}

fn read_json(message: &str) -> Option<Request> {
    let line: JsonLine = first_json(message)?;
    let software = line.client_information;
    let mut request = Request {
        api: line.request_header.request_api_key_name,
        version: line.request_header.request_api_version,
        client_id: line.request_header.client_id.unwrap_or_default(),
        connection: line.connection,
        principal: line.principal,
        software: (software.software_name, software.software_version),
        ..Request::default()
    };
    // Other bodies can be megabytes long, and say nothing of use.
    if !versions::api_named(&request.api).is_some_and(has_uses) {
        return Some(request);
    }
    let JsonBodies { request: body, response } = first_json(message)?;
    let replica_ids = [&body["replicaId"], &body["replicaState"]["replicaId"]];
    request.is_follower = replica_ids.iter().any(|id| id.as_i64().is_some_and(|id| id >= 0));
    request.session_epoch = body["sessionEpoch"].as_i64();
    request.group = body["groupId"].as_str().map(str::to_owned);
    request.transactional_id = body["transactionalId"].as_str().map(str::to_owned);
    // A fetch in a session names its topics only once, but a reply names those that have records.
    let lists = [&body["topicData"], &body["topics"], &response["responses"]];
    for topic in lists.into_iter().filter_map(Value::as_array).flatten() {
        let name = topic["name"].as_str().or(topic["topic"].as_str()).map(str::to_owned);
        request.topics.extend(name.or_else(|| topic["topicId"].as_str().map(by_id)));
    }
    Some(request)
}

fn between<'a>(text: &'a str, start: &str, end: &str) -> Option<&'a str> {
    Some(text.split_once(start)?.1.split_once(end)?.0)
}

/// Nothing in this format is quoted, so each name is taken up to the field that must follow it.
fn read_text(message: &str) -> Option<Request> {
    let (header, rest) = message.strip_prefix("RequestHeader(apiKey=")?.split_once(") -- ")?;
    let (api, header) = header.split_once(", apiVersion=")?;
    let (version, header) = header.split_once(", clientId=")?;
    let client_id = header.rsplit_once(", correlationId=")?.0;
    let (bodies, trailer) = rest.rsplit_once(" from connection ")?;
    let software = |key| {
        let value = trailer.split_once(key).and_then(|it| it.1.split([',', ')']).next());
        value.unwrap_or_default().to_owned()
    };
    let mut request = Request {
        api: api.to_owned(),
        version: version.parse().ok()?,
        client_id: if client_id == "null" { String::new() } else { client_id.to_owned() },
        connection: trailer.split_once(';')?.0.to_owned(),
        principal: between(trailer, ",principal:", ",listener:")?.to_owned(),
        software: (software("softwareName="), software("softwareVersion=")),
        ..Request::default()
    };
    if !versions::api_named(api).is_some_and(has_uses) {
        return Some(request);
    }
    request.is_follower =
        between(bodies, "{replica_id=", ",").is_some_and(|id| !id.starts_with('-'));
    let session =
        between(bodies, ",session_id=", ",topics=[").and_then(|it| it.split_once("epoch="));
    request.session_epoch = session.and_then(|it| it.1.parse().ok());
    let field = |key: &str, followers: &[&str]| {
        let value = bodies.split_once(key)?.1;
        let end = followers.iter().filter_map(|it| value.find(it)).min()?;
        Some(value[..end].to_owned()).filter(|it| it != "null")
    };
    request.group =
        field("group_id=", &[",session_timeout", ",generation_id=", ",producer_id=", ",topics=["]);
    request.transactional_id =
        field("{transactional_id=", &[",transaction_timeout", ",producer_id=", ",group_id="]);
    for key in ["{topic=", "{name="] {
        let names = bodies.split(key).skip(1).filter_map(|rest| rest.split_once(",partition"));
        request.topics.extend(names.map(|it| it.0.to_owned()));
    }
    // A write with `acks=0` has no reply, so only a logger at TRACE names its partitions.
    let sizes = between(bodies, "partitionSizes=[", "]").into_iter().flat_map(|it| it.split(','));
    request.topics.extend(sizes.filter_map(|it| Some(it.rsplit_once('-')?.0.to_owned())));
    Some(request)
}
