//! Turns the `server.properties` of a ZooKeeper-era broker into one for KRaft.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use ferry_client::property_line;
use ferry_metadata::config::{Definition, broker_definition, keys, list_items};
use ferry_security::{SecurityProtocol, Settings, shown_key};

use super::origin::is_obeyed;
use super::security::{LISTENER_PREFIX, STANDARD_AUTHORIZER};
use super::sources::read_file;
use super::{Address, ConfigError, parse_voter, unread};

const CONTROLLER: &str = "CONTROLLER";
const CONTROLLER_PORT: u16 = 9093;
const LISTENERS: &str = keys::LISTENERS.name();
const ADVERTISED: &str = keys::ADVERTISED_LISTENERS.name();
const PROTOCOL_MAP: &str = keys::LISTENER_SECURITY_PROTOCOL_MAP.name();
const OLD_AUTHORIZERS: [&str; 2] =
    ["kafka.security.auth.SimpleAclAuthorizer", "kafka.security.authorizer.AclAuthorizer"];

const NO_ZOOKEEPER: &str = "KRaft has no ZooKeeper";
const NO_FORMATS: &str = "KRaft has one message format, and keeps its version in the metadata";
const GONE: &str = "Kafka 4 no longer has it";

/// The beginnings of keys that are left out, each with the reason.
const DROPPED: [(&str, &str); 15] = [
    ("authorizer.zookeeper.", NO_ZOOKEEPER),
    ("auto.include.jmx.reporter", GONE),
    ("broker.id.generation.enable", "each node states its node.id"),
    ("controlled.shutdown.max.retries", GONE),
    ("controlled.shutdown.retry.backoff.ms", GONE),
    ("inter.broker.protocol.version", NO_FORMATS),
    ("leader.imbalance.per.broker.percentage", GONE),
    ("log.message.downconversion.enable", NO_FORMATS),
    ("log.message.format.version", NO_FORMATS),
    ("offsets.commit.required.acks", "commits always wait for all in-sync replicas"),
    ("password.encoder.", NO_ZOOKEEPER),
    (
        "quota.consumer.default",
        "set a default consumer_byte_rate for clients with kafka-configs.sh",
    ),
    (
        "quota.producer.default",
        "set a default producer_byte_rate for clients with kafka-configs.sh",
    ),
    ("reserved.broker.max.id", "each node states its node.id"),
    ("zookeeper.", NO_ZOOKEEPER),
];

const RENAMED: [(&str, &[&str]); 3] = [
    ("broker.id", &[keys::NODE_ID.name()]),
    ("delegation.token.master.key", &[ferry_security::TokenSecret::KEY]),
    (
        "log.message.timestamp.difference.max.ms",
        &["log.message.timestamp.before.max.ms", "log.message.timestamp.after.max.ms"],
    ),
];

const COUNTS_OF_REPLICAS: [&str; 5] = [
    "default.replication.factor",
    "min.insync.replicas",
    "offsets.topic.replication.factor",
    "transaction.state.log.min.isr",
    "transaction.state.log.replication.factor",
];

/// A config for KRaft, and how it came about.
pub struct Conversion {
    settings: Settings,
    /// What became of each old key, and why each new one is there. None of it is secret.
    fates: BTreeMap<String, String>,
}

/// `controllers` are those of the new cluster, as `controller.quorum.voters` lists them. Without them, the
/// node is a cluster by itself.
pub fn convert_config(old: &Path, controllers: Option<&str>) -> Result<Conversion, ConfigError> {
    let settings = read_file(Some(old))?;
    if settings.contains_key(keys::PROCESS_ROLES.name()) {
        return Err(ConfigError(format!(
            "{} has process.roles, so it is for KRaft already; start Ferry with it",
            old.display()
        )));
    }
    Conversion::of(settings, controllers)
}

impl Conversion {
    /// The new file. It has the old one's secrets.
    pub fn file(&self) -> String {
        self.settings.iter().map(|(key, value)| property_line(key, value) + "\n").collect()
    }

    /// A line for each key.
    pub fn report(&self) -> String {
        self.fates.iter().map(|(key, fate)| format!("{}: {fate}\n", shown_key(key))).collect()
    }

    fn of(settings: Settings, controllers: Option<&str>) -> Result<Self, ConfigError> {
        let fates = settings.iter().map(|(key, value)| (key.clone(), fate_if_kept(key, value)));
        let mut conversion = Self { fates: fates.collect(), settings };
        conversion.drop_and_rename();
        conversion.move_folders();
        conversion.state_listeners();
        conversion.drop_control_plane();
        conversion.add_quorum(controllers)?;
        if controllers.is_none() {
            conversion.fit_one_broker();
        }
        Ok(conversion)
    }

    fn get(&self, key: &str) -> Option<String> {
        self.settings.get(key).map(|it| it.trim().to_owned()).filter(|it| !it.is_empty())
    }

    fn list(&self, key: &str) -> Vec<String> {
        list_items(&self.get(key).unwrap_or_default()).map(String::from).collect()
    }

    fn set(&mut self, key: &str, value: &str, why: &str) {
        let is_old = self.fates.get(key).is_some_and(|it| !it.starts_with("added"));
        self.settings.insert(key.into(), value.into());
        let shown =
            if super::may_show(key, value) { format!(" as {value}") } else { String::new() };
        self.fates.insert(
            key.into(),
            format!("{}{shown}; {why}", if is_old { "rewritten" } else { "added" }),
        );
    }

    fn remove(&mut self, key: &str, fate: String) -> Option<String> {
        let value = self.settings.remove(key)?;
        self.fates.insert(key.into(), fate);
        Some(value.trim().to_owned()).filter(|it| !it.is_empty())
    }

    fn drop_and_rename(&mut self) {
        for key in Vec::from_iter(self.settings.keys().cloned()) {
            if let Some((_, why)) = DROPPED.iter().find(|it| key.starts_with(it.0)) {
                self.remove(&key, format!("dropped; {why}"));
            }
        }
        for (old, new) in RENAMED {
            if let Some(value) = self.remove(old, format!("renamed to {}", new.join(" and "))) {
                new.iter().for_each(|key| {
                    _ = self.settings.entry(key.to_string()).or_insert(value.clone())
                });
            }
        }
        let authorizer = keys::AUTHORIZER_CLASS_NAME.name();
        if self.get(authorizer).is_some_and(|it| OLD_AUTHORIZERS.contains(&&*it)) {
            self.set(authorizer, STANDARD_AUTHORIZER, "KRaft keeps ACLs in its metadata");
        }
    }

    fn move_folders(&mut self) {
        let single = self.remove("log.dir", "renamed to log.dirs".into());
        let old = self.get(keys::LOG_DIRS.name()).or(single).unwrap_or("/tmp/kafka-logs".into());
        let new = Vec::from_iter(list_items(&old).map(|it| {
            format!("{}-kraft", PathBuf::from_iter(Path::new(it).components()).display())
        }));
        let why =
            "the node needs empty folders, so check that these are on the disks that you mean";
        self.set(keys::LOG_DIRS.name(), &new.join(","), why);
    }

    fn fit_one_broker(&mut self) {
        for key in COUNTS_OF_REPLICAS {
            if self.get(key).is_some_and(|count| count != "1") {
                self.set(
                    key,
                    "1",
                    "a cluster of one node has one replica; give --controllers for more",
                );
            }
        }
    }

    fn state_listeners(&mut self) {
        let mut take = |key, list| {
            let fate = match self.get(list) {
                Some(_) => format!("dropped; {list} was in force in its place"),
                None => format!("now part of {list}"),
            };
            self.remove(key, fate)
        };
        let (host, port) = (take("host.name", LISTENERS), take("port", LISTENERS));
        let advertised =
            (take("advertised.host.name", ADVERTISED), take("advertised.port", ADVERTISED));
        let (host, port) = (host.unwrap_or_default(), port.unwrap_or("9092".into()));
        if self.get(ADVERTISED).is_none() && advertised != (None, None) {
            let listener = format!(
                "PLAINTEXT://{}:{}",
                advertised.0.unwrap_or(host.clone()),
                advertised.1.unwrap_or(port.clone())
            );
            self.set(ADVERTISED, &listener, "it takes the place of the keys for host and port");
        }
        if self.get(LISTENERS).is_none() {
            self.set(
                LISTENERS,
                &format!("PLAINTEXT://{host}:{port}"),
                "it is where the old broker listened",
            );
        }
    }

    fn drop_control_plane(&mut self) {
        let why = "KRaft has no control plane listener";
        let Some(name) = self.remove("control.plane.listener.name", format!("dropped; {why}"))
        else {
            return;
        };
        for key in [LISTENERS, ADVERTISED, PROTOCOL_MAP] {
            let (all, is_its) =
                (self.list(key), |it: &&String| name_in(it).eq_ignore_ascii_case(&name));
            if all.iter().any(|it| is_its(&it)) {
                let rest = Vec::from_iter(all.iter().filter(|it| !is_its(it)).cloned());
                self.set(key, &rest.join(","), why);
            }
        }
        for (key, _) in self.keys_of(&name) {
            self.remove(&key, format!("dropped; {why}"));
        }
    }

    /// Returns each key of the listener, with what follows its name.
    fn keys_of(&self, listener: &str) -> Vec<(String, String)> {
        let prefix = format!("{LISTENER_PREFIX}{}.", listener.to_lowercase());
        self.settings
            .keys()
            .filter_map(|key| Some((key.clone(), key.strip_prefix(&prefix)?.into())))
            .collect()
    }

    /// The controller's listener is secured as the one between brokers is.
    fn add_quorum(&mut self, controllers: Option<&str>) -> Result<(), ConfigError> {
        let id = match self.get(keys::NODE_ID.name()).filter(|it| it != "-1") {
            Some(id) => id,
            None if controllers.is_some() => {
                return Err(ConfigError(
                    "the file has no broker.id; give it one of its own".into(),
                ));
            }
            None => {
                self.set(keys::NODE_ID.name(), "1", "KRaft does not make ids up");
                "1".into()
            }
        };
        let between = self
            .get(keys::INTER_BROKER_LISTENER_NAME.name())
            .or(self.get(keys::SECURITY_INTER_BROKER_PROTOCOL.name()));
        let between = between.unwrap_or("PLAINTEXT".into());
        let mut listeners = self.list(LISTENERS);
        let mut names =
            (0..).map(|n| if n == 0 { CONTROLLER.into() } else { format!("{CONTROLLER}{n}") });
        let name = names
            .find(|name| listeners.iter().all(|it| !name_in(it).eq_ignore_ascii_case(name)))
            .unwrap_or_default();
        let address_in = |list: &[String]| {
            let found = list.iter().find(|it| name_in(it).eq_ignore_ascii_case(&between))?;
            Address::parse(LISTENERS, found.split_once("://")?.1).ok()
        };
        let bound = address_in(&listeners).ok_or_else(|| {
            ConfigError(format!("listeners has no {between}, on which the brokers talk; name theirs in inter.broker.listener.name"))
        })?;
        let is_free = |port: &u16| listeners.iter().all(|it| !it.ends_with(&format!(":{port}")));
        let port = match controllers {
            Some(list) => {
                let voters =
                    list_items(list).map(|it| parse_voter(it, &name)).collect::<Option<Vec<_>>>();
                let voters = voters
                    .filter(|it| !it.is_empty())
                    .ok_or_else(|| ConfigError("write --controllers as ID@HOST:PORT,...".into()))?;
                self.set(
                    keys::CONTROLLER_QUORUM_VOTERS.name(),
                    list,
                    "these nodes take ZooKeeper's place",
                );
                voters.iter().find(|it| it.key.id.to_string() == id).map(|it| it.endpoints[0].port)
            }
            None => {
                let port = (CONTROLLER_PORT..).find(is_free).unwrap_or(CONTROLLER_PORT);
                let host = address_in(&self.list(ADVERTISED)).unwrap_or(bound.clone()).host;
                let own =
                    Address { host: if host.is_empty() { "localhost".into() } else { host }, port };
                let why =
                    "this node is a cluster by itself, so for several nodes give --controllers";
                self.set(keys::CONTROLLER_QUORUM_VOTERS.name(), &format!("{id}@{own}"), why);
                Some(port)
            }
        };
        if let Some(taken) = port.filter(|port| !is_free(port)) {
            return Err(ConfigError(format!(
                "a listener has port {taken} already; give this node another in --controllers"
            )));
        }
        let mut map = self.list(PROTOCOL_MAP);
        if map.is_empty() {
            map.extend(listeners.iter().map(|it| format!("{0}:{0}", name_in(it).to_uppercase())));
        }
        let mapped = map
            .iter()
            .filter_map(|it| it.split_once(':'))
            .find(|it| it.0.trim().eq_ignore_ascii_case(&between));
        let protocol = mapped.and_then(|it| SecurityProtocol::from_name(it.1.trim()));
        let protocol = protocol.ok_or_else(|| {
            ConfigError(format!("{PROTOCOL_MAP} has no protocol for {between}; add one"))
        })?;
        map.push(format!("{name}:{protocol}"));
        let why = format!("the controller's listener is secured like {between}");
        self.set(PROTOCOL_MAP, &map.join(","), &why);
        for (key, rest) in self.keys_of(&between) {
            let value = self.settings[&key].clone();
            self.set(&format!("{LISTENER_PREFIX}{}.{rest}", name.to_lowercase()), &value, &why);
        }
        if let Some(mechanism) = self
            .get(keys::SASL_MECHANISM_INTER_BROKER_PROTOCOL.name())
            .filter(|_| protocol.has_sasl())
        {
            let why = if mechanism.starts_with("SCRAM") {
                format!(
                    "{why}. No quorum forms unless you format each controller with --add-scram for the nodes' user"
                )
            } else {
                why.clone()
            };
            self.set(keys::SASL_MECHANISM_CONTROLLER_PROTOCOL.name(), &mechanism, &why);
        }
        let why = "controllers take ZooKeeper's place";
        self.set(keys::CONTROLLER_LISTENER_NAMES.name(), &name, why);
        self.set(
            keys::PROCESS_ROLES.name(),
            if port.is_some() { "broker,controller" } else { "broker" },
            why,
        );
        if let Some(port) = port {
            listeners.push(format!("{name}://{}", Address { port, ..bound }));
            self.set(LISTENERS, &listeners.join(","), "the controller needs a listener of its own");
        }
        Ok(())
    }
}

/// The listener's name in an item of `listeners` or of the protocol map.
fn name_in(item: &str) -> &str {
    item.split(':').next().unwrap_or_default().trim()
}

fn fate_if_kept(key: &str, value: &str) -> String {
    // A provider's reference is checked once it is resolved.
    let definition = broker_definition(key).filter(|_| !value.contains("${"));
    if let Some(wanted) = definition.and_then(|it| Definition::wanted(it.kind, value.trim())) {
        return format!("kept, but Ferry refuses it; make it {wanted}");
    }
    if is_obeyed(key) {
        return "kept".into();
    }
    match unread::remedy(key, value.trim()) {
        Some(remedy) => format!("kept, but Ferry refuses it; {remedy}"),
        None => "kept; it has no effect in Ferry".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::BrokerConfig;

    fn convert(lines: &str, controllers: Option<&str>) -> (Conversion, BrokerConfig) {
        let pairs = lines.lines().filter_map(|line| line.trim().split_once('='));
        let old = Settings::from_iter(pairs.map(|(key, value)| (key.into(), value.into())));
        let conversion = Conversion::of(old.clone(), controllers).unwrap();
        assert!(old.keys().all(|key| conversion.report().contains(&format!("{key}: "))));
        assert!(!conversion.report().contains("hunter"), "{}", conversion.report());
        let config = BrokerConfig::from_settings(conversion.settings.clone()).unwrap();
        (conversion, config)
    }

    #[test]
    fn a_file_of_kafka_2_starts_on_the_same_address_and_in_other_folders() {
        let old = "broker.id=0
            zookeeper.connect=zk:2181
            host.name=10.0.0.1
            port=9093
            advertised.host.name=kafka-0
            log.dir=/data/kafka/.
            offsets.topic.replication.factor=3
            log.message.format.version=2.1
            log.message.timestamp.difference.max.ms=5
            delegation.token.master.key=hunter
            num.io.threads=8";
        let (conversion, config) = convert(old, None);
        let addresses = config.listeners.iter().map(|it| format!("{} {}", it.bind, it.advertised));
        assert_eq!(
            Vec::from_iter(addresses),
            ["10.0.0.1:9093 kafka-0:9093", "10.0.0.1:9094 10.0.0.1:9094"]
        );
        assert_eq!(config.storage.log_dirs, [Path::new("/data/kafka-kraft")]);
        assert!(config.node_id.0 == 0 && config.security.token_secret.is_some());
        assert_eq!(config.file["log.message.timestamp.after.max.ms"], "5");
        assert_eq!(config.file["offsets.topic.replication.factor"], "1");
        assert!(fate_if_kept("log.segment.bytes", "500000").contains("refuses it"));
        assert_eq!(conversion.fates["num.io.threads"], "kept; it has no effect in Ferry");
    }

    #[test]
    fn the_controller_is_as_secure_as_the_brokers_were_among_themselves() {
        let old = "broker.id=2
            listeners=IN://:1,PLANE://:2,OUT://:3
            listener.security.protocol.map=IN:SASL_PLAINTEXT,PLANE:SASL_PLAINTEXT,OUT:PLAINTEXT
            inter.broker.listener.name=IN
            control.plane.listener.name=PLANE
            sasl.enabled.mechanisms=PLAIN
            sasl.mechanism.inter.broker.protocol=PLAIN
            listener.name.in.plain.sasl.jaas.config=Plain required username=a password=hunter user_a=hunter;
            listener.name.plane.plain.sasl.jaas.config=Plain required user_a=hunter;
            authorizer.class.name=kafka.security.auth.SimpleAclAuthorizer
            super.users=User:a";
        let (_, config) = convert(old, Some("1@a:9093,2@b:9095"));
        assert_eq!(
            Vec::from_iter(config.security.in_force().gates.keys()),
            ["CONTROLLER", "IN", "OUT"]
        );
        assert_eq!(config.security.in_force().gates["CONTROLLER"].mechanisms.len(), 1);
        assert!(config.authorizer.is_some() && config.listeners[2].bind.port == 9095);
        assert!(!convert(old, Some("1@a:9093")).1.roles.controller);
        let with_scram = old
            .replace("=PLAIN\n", "=SCRAM-SHA-256\n")
            .replace(".plain.", ".scram-sha-256.")
            .replace("Plain ", "Scram ");
        assert!(convert(&with_scram, Some("1@a:9093,2@b:9095")).0.report().contains("--add-scram"));
    }
}
