//! A mirror's settings.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use ferry_metadata::records::TopicSelection;
use ferry_wire::ApiError;
use ferry_wire::mirror::MirrorSetting;
use ferry_wire::security::Acl;
use kafka_protocol::ResponseError;

use super::acl_rules::AclRules;
use super::client_keys::is_application_key;
use super::filter::{NameFilter, Patterns};

const MAX_SETTINGS: usize = 200;
/// This bounds all keys and values together, since one metadata record holds them.
const MAX_SETTINGS_BYTES: usize = 2 << 20;
const MAX_FETCH_BYTES: i32 = 64 << 20;

pub(crate) const EXCLUDED_TOPIC_CONFIGS: &str = "follower.replication.throttled.replicas,\
    leader.replication.throttled.replicas,unclean.leader.election.enable,min.insync.replicas";

/// The mirror's own keys, with their defaults. An empty value means "not set".
const DEFAULTS: &[(&str, &str)] = &[
    ("acls.exclude", ""),
    ("acls.include", ".*"),
    ("bootstrap.servers", ""),
    ("client.rack", ""),
    ("fetch.backoff.ms", "200"),
    ("fetch.max.bytes", "4194304"),
    ("fetch.min.bytes", "1"),
    ("fetch.response.max.bytes", "8388608"),
    ("fetch.wait.max.ms", "500"),
    ("forward.anonymous.clients", "false"),
    ("frozen.topics", ""),
    ("groups.exclude", ""),
    ("groups.include", ".*"),
    ("mode", "async"),
    ("on.source.trim", "fail"),
    ("replication.factor", ""),
    ("socket.timeout.ms", "30000"),
    ("source.allows.everyone", "false"),
    ("source.cluster.id", ""),
    ("topic.properties.exclude", EXCLUDED_TOPIC_CONFIGS),
    ("topics.exclude", ""),
    ("topics.include", ""),
    ("unclean.leader.election.enable", "false"),
];

/// A Java client's keys that the connections to the source take, besides `sasl.*` and `ssl.*`.
const CLIENT_KEYS: &[&str] = &[
    "bootstrap.servers",
    "client.id",
    "receive.buffer.bytes",
    "request.timeout.ms",
    "retry.backoff.max.ms",
    "retry.backoff.ms",
    "security.protocol",
    "socket.connection.setup.timeout.ms",
    "socket.receive.buffer.bytes",
];

/// Keys that a client's properties file often has, and that change nothing here.
const IDLE_KEYS: &[&str] = &[
    "client.dns.lookup",
    "config.providers",
    "connections.max.idle.ms",
    "default.api.timeout.ms",
    "metadata.max.age.ms",
    "reconnect.backoff.max.ms",
    "reconnect.backoff.ms",
];

/// What to do when the source has deleted records that are not copied yet.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OnTrim {
    Fail,
    Follow,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FetchConfig {
    pub max_wait: Duration,
    pub min_bytes: i32,
    pub partition_max_bytes: i32,
    pub response_max_bytes: i32,
    /// The pause between two searches for a partition's leader.
    pub backoff: Duration,
    /// How long a fetch may take beyond `max_wait`.
    pub timeout: Duration,
}

/// Checked settings. It has no `Debug`, since it may hold secrets.
#[derive(Clone)]
pub struct MirrorConfig {
    settings: BTreeMap<String, String>,
    pub groups: NameFilter,
    pub acls_include: AclRules,
    pub acls_exclude: AclRules,
    pub excluded_topic_configs: Patterns,
    /// The number of replicas of a new topic. With `None` it follows the source.
    pub replication_factor: Option<i16>,
    /// With `mode=sync`, the source commits nothing that this cluster lacks.
    pub is_sync: bool,
    pub on_trim: OnTrim,
    /// Whether to cut from the copy what the source has lost, unless the topic says otherwise.
    pub follow_unclean: bool,
    /// A fence on the source may be raised on these, and is not copied.
    pub frozen_topics: Patterns,
    /// Whether a client that has not logged in is forwarded, although the mirror logs in.
    pub forwards_anonymous: bool,
    /// The source's `allow.everyone.if.no.acl.found`, for when it cannot be found out.
    pub source_allows_everyone: bool,
    pub fetch: FetchConfig,
}

impl MirrorConfig {
    /// Every key that a mirror takes besides `sasl.*` and `ssl.*`, with its default if the mirror
    /// itself has one. A test holds the manual to this list.
    pub fn keys() -> impl Iterator<Item = (&'static str, Option<&'static str>)> {
        let default = |key| DEFAULTS.iter().find(|(name, _)| *name == key).map(|(_, value)| *value);
        known_keys().map(move |key| (key, default(key)))
    }

    /// Parses stored settings. It lets pass what [`Self::flaws`] tells, so that their mirror opens.
    pub fn parse(settings: &[MirrorSetting]) -> Result<Self, ApiError> {
        Self::from_map(normalise(settings)?)
    }

    /// Parses settings that a user gives.
    pub fn parse_new(settings: &[MirrorSetting]) -> Result<Self, ApiError> {
        Self::parse(settings)?.refuse_flaws(|_| true)
    }

    /// Returns these settings with `changes` on top.
    pub fn altered(&self, changes: &[MirrorSetting]) -> Result<Self, ApiError> {
        let changes = normalise(changes)?;
        let altered =
            Self::from_map(self.settings.clone().into_iter().chain(changes.clone()).collect());
        altered?.refuse_flaws(|key| changes.contains_key(key))
    }

    pub(crate) fn names_mode(changes: &[MirrorSetting]) -> bool {
        normalise(changes).is_ok_and(|changes| changes.contains_key("mode"))
    }

    fn refuse_flaws(self, is_new: impl Fn(&str) -> bool) -> Result<Self, ApiError> {
        let flaw = self.flaws().find(|(key, _)| is_new(key));
        flaw.map_or(Ok(self), |(_, message)| Err(invalid(message)))
    }

    /// Each key that has a rule which can never match, and a sentence that says so.
    pub(crate) fn flaws(&self) -> impl Iterator<Item = (&'static str, String)> {
        let rules = [("acls.include", &self.acls_include), ("acls.exclude", &self.acls_exclude)];
        rules
            .into_iter()
            .filter_map(|(key, rules)| Some((key, format!("{key}: {}.", rules.flaw()?))))
    }

    /// Returns whether `acls.include` takes it and `acls.exclude` does not.
    pub(crate) fn copies_acl(&self, acl: &Acl) -> bool {
        self.acls_include.matches(acl) && !self.acls_exclude.matches(acl)
    }

    fn from_map(settings: BTreeMap<String, String>) -> Result<Self, ApiError> {
        let size: usize = settings.iter().map(|(key, value)| key.len() + value.len()).sum();
        if settings.len() > MAX_SETTINGS || size > MAX_SETTINGS_BYTES {
            return Err(invalid(format!(
                "A mirror takes up to {MAX_SETTINGS} settings of {MAX_SETTINGS_BYTES} bytes in all."
            )));
        }
        let get = |key| value(&settings, key);
        if get("bootstrap.servers").is_empty() {
            return Err(invalid("Set bootstrap.servers to the source cluster's host:port."));
        }
        let flag = |key| {
            let value = get(key).to_ascii_lowercase();
            value
                .parse()
                .map_err(|_| invalid(format!("{key} must be true or false, not {value:?}.")))
        };
        let patterns = |key| Patterns::parse(get(key)).map_err(|e| invalid(format!("{key}: {e}.")));
        for key in ["topics.include", "topics.exclude", "groups.include", "groups.exclude"] {
            patterns(key)?;
        }
        let rules = |key| AclRules::parse(get(key)).map_err(|e| invalid(format!("{key}: {e}.")));
        let millis = |key, min| number(key, get(key), min..=600_000).map(Duration::from_millis);
        let bytes = |key| number(key, get(key), 1..=MAX_FETCH_BYTES);
        Ok(Self {
            groups: NameFilter::groups(get("groups.include"), get("groups.exclude"))?,
            excluded_topic_configs: patterns("topic.properties.exclude")?,
            acls_include: rules("acls.include")?,
            acls_exclude: rules("acls.exclude")?,
            follow_unclean: flag("unclean.leader.election.enable")?,
            forwards_anonymous: flag("forward.anonymous.clients")?,
            source_allows_everyone: flag("source.allows.everyone")?,
            frozen_topics: patterns("frozen.topics")?,
            replication_factor: match get("replication.factor") {
                "" | "-1" => None,
                text => Some(number("replication.factor", text, 1..=i16::MAX)?),
            },
            is_sync: match get("mode") {
                "async" => false,
                "sync" => true,
                other => {
                    return Err(invalid(format!("mode must be async or sync, not {other:?}.")));
                }
            },
            on_trim: match get("on.source.trim") {
                "fail" => OnTrim::Fail,
                "follow" => OnTrim::Follow,
                other => {
                    return Err(invalid(format!(
                        "on.source.trim must be fail or follow, not {other:?}."
                    )));
                }
            },
            fetch: FetchConfig {
                max_wait: millis("fetch.wait.max.ms", 1)?,
                min_bytes: bytes("fetch.min.bytes")?,
                partition_max_bytes: bytes("fetch.max.bytes")?,
                response_max_bytes: bytes("fetch.response.max.bytes")?,
                backoff: millis("fetch.backoff.ms", 1)?,
                timeout: millis("socket.timeout.ms", 100)?,
            },
            settings,
        })
    }

    /// The settings in the one form that is stored and compared.
    pub fn settings(&self) -> Vec<MirrorSetting> {
        let pairs = self.settings.clone().into_iter();
        pairs.map(|(key, value)| MirrorSetting { key, value }).collect()
    }

    /// The settings for connections to the source, under a Java client's names.
    pub(crate) fn client_settings(&self) -> impl Iterator<Item = (&str, &str)> {
        let pairs = self.settings.iter().map(|(key, value)| (key.as_str(), value.as_str()));
        pairs.filter(|(key, _)| is_client_key(key)).map(|(key, value)| match key {
            "socket.receive.buffer.bytes" => ("receive.buffer.bytes", value),
            _ => (key, value),
        })
    }

    /// Returns whether the mirror proves to the source who it is.
    pub(crate) fn logs_in(&self) -> bool {
        let protocol = value(&self.settings, "security.protocol").to_ascii_uppercase();
        let has_certificate = self.settings.keys().any(|key| key.starts_with("ssl.keystore."));
        protocol.starts_with("SASL") || protocol == "SSL" && has_certificate
    }

    pub fn bootstrap_servers(&self) -> &str {
        value(&self.settings, "bootstrap.servers")
    }

    pub(crate) fn client_rack(&self) -> Option<&str> {
        Some(value(&self.settings, "client.rack")).filter(|rack| !rack.is_empty())
    }

    pub fn source_cluster_id(&self) -> Option<&str> {
        Some(value(&self.settings, "source.cluster.id")).filter(|id| !id.is_empty())
    }

    pub(crate) fn topics_include(&self) -> &str {
        value(&self.settings, "topics.include")
    }

    /// The topics that `include` takes, less those that `exclude` or the mirror leaves out.
    pub(crate) fn topic_filter(
        &self,
        include: &str,
        exclude: &str,
    ) -> Result<NameFilter, ApiError> {
        let exclude = format!("{},{exclude}", value(&self.settings, "topics.exclude"));
        Ok(NameFilter::topics(include, &exclude)?)
    }

    /// Returns whether one of the selections takes the topic.
    pub(crate) fn selects(&self, selections: &[TopicSelection], topic: &str) -> bool {
        let filters = selections.iter().map(|it| self.topic_filter(&it.include, &it.exclude));
        filters.flatten().any(|filter| filter.matches(topic))
    }

    /// One sentence for each setting that is accepted and does nothing.
    pub fn warnings(&self) -> Vec<String> {
        let idle = self.settings.keys().filter(|key| is_idle_key(key));
        let flaws = self.flaws().map(|(_, message)| message);
        idle.map(|key| format!("{key} has no effect.")).chain(flaws).collect()
    }
}

/// Trims keys and values, takes off the `mirror.` prefix, and refuses unknown keys: a mistyped
/// exclusion would copy what it was meant to leave out.
fn normalise(settings: &[MirrorSetting]) -> Result<BTreeMap<String, String>, ApiError> {
    let mut normal = BTreeMap::new();
    for MirrorSetting { key, value } in settings {
        let (key, value) = (key.trim(), value.trim_ascii());
        let key = key.strip_prefix("mirror.").unwrap_or(key);
        // These may hold another service's secrets, so they are not even stored.
        if is_application_key(key) && !known_keys().any(|known| known == key) {
            continue;
        }
        if !is_client_key(key) && !is_idle_key(key) && !known_keys().any(|known| known == key) {
            return Err(unknown_key(key));
        }
        if normal.insert(key.to_owned(), value.to_owned()).is_some_and(|other| other != value) {
            return Err(invalid(format!(
                "{key} is set twice, with and without `mirror.`, to different values; keep one."
            )));
        }
    }
    Ok(normal)
}

fn known_keys() -> impl Iterator<Item = &'static str> {
    DEFAULTS.iter().map(|(key, _)| key).chain(CLIENT_KEYS).chain(IDLE_KEYS).copied()
}

fn is_client_key(key: &str) -> bool {
    CLIENT_KEYS.contains(&key) || key.starts_with("sasl.") || key.starts_with("ssl.")
}

/// Only the broker's own config declares providers.
fn is_idle_key(key: &str) -> bool {
    IDLE_KEYS.contains(&key) || key.starts_with("config.providers.")
}

fn unknown_key(key: &str) -> ApiError {
    // A secret's line that lost its trailing backslash turns into a key, so only what looks like a
    // key is repeated.
    let plain = |byte: u8| byte.is_ascii_lowercase() || byte == b'.';
    let longest = if key.contains('.') { 64 } else { 12 };
    if key.len() > longest || !key.bytes().all(plain) {
        return invalid(
            "A key is not a mirror setting. Check for a value that runs over several lines \
             without a backslash at the end of each.",
        );
    }
    let distance = |known: &&str| strsim::levenshtein(known, key);
    match known_keys().min_by_key(distance).filter(|known| distance(known) <= 3) {
        Some(nearest) => invalid(format!("{key} is not a mirror setting. Did you mean {nearest}?")),
        None => invalid(format!("{key} is not a mirror setting; remove it.")),
    }
}

fn value<'a>(settings: &'a BTreeMap<String, String>, key: &str) -> &'a str {
    let default = || DEFAULTS.iter().find(|(name, _)| *name == key).map(|(_, value)| *value);
    settings.get(key).map(String::as_str).or_else(default).unwrap_or_default()
}

fn number<T>(key: &str, text: &str, range: RangeInclusive<T>) -> Result<T, ApiError>
where
    T: FromStr + PartialOrd + Display,
{
    text.parse().ok().filter(|number| range.contains(number)).ok_or_else(|| {
        let (min, max) = range.into_inner();
        invalid(format!("{key} must be a whole number from {min} to {max}, not {text:?}."))
    })
}

fn invalid(message: impl Into<String>) -> ApiError {
    ApiError::new(ResponseError::InvalidConfig, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(pairs: &[(&str, &str)]) -> Vec<MirrorSetting> {
        pairs.iter().map(|&(k, v)| MirrorSetting { key: k.into(), value: v.into() }).collect()
    }

    fn parse(pairs: &[(&str, &str)]) -> Result<MirrorConfig, ApiError> {
        MirrorConfig::parse(&settings(&[&[("bootstrap.servers", "a:1")], pairs].concat()))
    }

    #[test]
    fn the_prefix_and_stray_spaces_change_nothing() {
        let plain = parse(&[("on.source.trim", "follow")]).unwrap();
        let prefixed = parse(&[(" mirror.on.source.trim", "follow ")]).unwrap();
        assert_eq!(prefixed.on_trim, OnTrim::Follow);
        assert_eq!(plain.settings(), prefixed.settings());
    }

    #[test]
    fn a_bad_setting_names_its_remedy() {
        let cases = [
            (("topics.exlude", "a"), "Did you mean topics.exclude?"),
            (("mirror.bootstrap.servers", "b:1"), "set twice"),
            (("on.source.trim", "skip"), "fail or follow"),
            (("mode", "synchronous"), "async or sync"),
            (("groups.exclude", "*"), "groups.exclude: `*` is not a regular expression"),
            (("fetch.max.bytes", "0"), "from 1 to 67108864"),
            (("replication.factor", "40000"), "from 1 to 32767"),
            (("mirror.unclean.leader.election.enable", "yes"), "must be true or false"),
        ];
        for (pair, expected) in cases {
            let message = parse(&[pair]).err().unwrap().message;
            assert!(message.contains(expected), "{message}");
        }
        assert!(MirrorConfig::parse(&[]).err().unwrap().message.contains("bootstrap.servers"));
    }

    #[test]
    fn a_rule_that_cannot_match_is_refused_but_a_stored_one_opens() {
        let bad = [("mirror.acls.exclude", "User:old-broker")];
        let given = settings(&[("bootstrap.servers", "a:1"), bad[0]]);
        let refusal = MirrorConfig::parse_new(&given).err().unwrap().message;
        assert!(refusal.starts_with("acls.exclude: in `User:old-broker`"), "{refusal}");
        assert_eq!(parse(&[]).unwrap().altered(&settings(&bad)).err().unwrap().message, refusal);

        let stored = parse(&bad).unwrap();
        let frozen = stored.altered(&settings(&[("frozen.topics", "t")])).unwrap();
        assert_eq!(frozen.warnings(), [refusal]);
        let mended = stored.altered(&settings(&[("acls.exclude", ";;;;User:old-broker")])).unwrap();
        assert_eq!(mended.flaws().count(), 0);
    }

    #[test]
    fn an_applications_file_serves_as_it_is() {
        let login = ("security.protocol", "SSL");
        let others = [
            ("acks", "all"),
            ("session.timeout.ms", "45000"),
            ("basic.auth.user.info", "a:b"),
            login,
        ];
        assert_eq!(parse(&others).unwrap().settings(), parse(&[login]).unwrap().settings());
        assert!(parse(&[("akcs", "all")]).err().unwrap().message.starts_with("akcs is not"));
    }

    #[test]
    fn a_stray_line_of_a_secret_is_not_repeated() {
        let message = parse(&[("MIIEvQIBADANBg", "")]).err().unwrap().message;
        assert!(!message.contains("MIIE"), "{message}");
    }

    #[test]
    fn an_alteration_keeps_the_other_settings() {
        let config = parse(&[("topics.exclude", "tmp-.*"), ("ssl.protocol", "TLS")]).unwrap();
        let altered = config.altered(&settings(&[("mirror.bootstrap.servers", "b:2")])).unwrap();
        let client: Vec<_> = altered.client_settings().collect();
        assert_eq!(client, [("bootstrap.servers", "b:2"), ("ssl.protocol", "TLS")]);
        assert!(!altered.topic_filter(".*", "").unwrap().matches("tmp-1"));
    }
}
