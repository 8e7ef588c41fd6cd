//! The `zookeeper` and `zookeeper_config` of a playbook's source.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use ferry_client::{ClientConfig, Properties};
use ferry_security::{ClientSecurity, ClientTls, Jaas, SettingError, shown_key};

use super::field::{CheckedMap, Field};
use super::mistake::{Mistake, nearest};
use super::properties::{read_named, setting_mistake};

const TLS_PREFIX: &str = "zookeeper.ssl.";
const ENABLE_TLS: &str = "zookeeper.ssl.client.enable";
const LOGIN: &str = "zookeeper.sasl.jaas.config";
const LOGIN_EXAMPLE: &str = "org.apache.zookeeper.server.auth.DigestLoginModule required \
                             username=\"...\" password=\"...\";";
/// Without `zookeeper.` before it, each of these is a Kafka client's key with the same meaning.
const TLS_KEYS: [&str; 10] = [
    "zookeeper.ssl.cipher.suites",
    "zookeeper.ssl.enabled.protocols",
    "zookeeper.ssl.endpoint.identification.algorithm",
    "zookeeper.ssl.keystore.location",
    "zookeeper.ssl.keystore.password",
    "zookeeper.ssl.keystore.type",
    "zookeeper.ssl.protocol",
    "zookeeper.ssl.truststore.location",
    "zookeeper.ssl.truststore.password",
    "zookeeper.ssl.truststore.type",
];
/// These ask whether a certificate has been revoked, which Ferry cannot find out.
const REVOCATION_KEYS: [&str; 2] = ["zookeeper.ssl.crl.enable", "zookeeper.ssl.ocsp.enable"];

/// How to reach ZooKeeper. It has no `Debug`, since it may hold a password.
#[derive(Clone)]
pub struct ZooKeeperEndpoint {
    /// Each is `host:port`. There is at least one.
    pub servers: Vec<String>,
    /// The path that ends `zookeeper.connect`. It is empty for the root.
    pub chroot: String,
    pub tls: Option<Arc<ClientTls>>,
    pub login: Option<DigestLogin>,
}

/// A user of SASL DIGEST-MD5.
#[derive(Clone)]
pub struct DigestLogin {
    pub username: String,
    pub password: String,
}

impl ZooKeeperEndpoint {
    /// It is `None` if the source names no ZooKeeper.
    pub(super) fn read(source: &CheckedMap<'_>, folder: &Path) -> Result<Option<Self>, Mistake> {
        let file = source.get("zookeeper_config");
        if file.is_none() && source.get("zookeeper").is_none() {
            return Ok(None);
        }
        let mut endpoint = Self::at(source.required("zookeeper", "host:2181")?)?;
        if let Some(file) = file {
            let (path, properties) = read_named(file, folder)?;
            endpoint.secure(&properties).map_err(|error| {
                setting_mistake(file, &format!("{}: {}", path.display(), error.key), &error.problem)
            })?;
        }
        Ok(Some(endpoint))
    }

    fn at(field: Field<'_>) -> Result<Self, Mistake> {
        let list: Result<Vec<_>, _> = field.items()?.into_iter().map(Field::text).collect();
        let text = list?.join(",");
        let (servers, chroot) = text.split_at(text.find('/').unwrap_or(text.len()));
        let checked = ClientConfig::new(servers).map_err(|_| {
            field.mistake(
                "`zookeeper` is not a list of host:port",
                "Copy the brokers' zookeeper.connect, like zk-1:2181,zk-2:2181/kafka.",
            )
        })?;
        let chroot = chroot.trim_end_matches('/').to_owned();
        Ok(Self { servers: checked.bootstrap_servers, chroot, tls: None, login: None })
    }

    /// Other keys are left alone, so that the file of Kafka's `--zk-tls-config-file` will do.
    fn secure(&mut self, properties: &Properties) -> Result<(), SettingError> {
        let known = [&TLS_KEYS[..], &REVOCATION_KEYS, &[ENABLE_TLS, LOGIN]].concat();
        let is_ours =
            |key: &&String| key.starts_with(TLS_PREFIX) || key.starts_with("zookeeper.sasl.");
        if let Some(key) =
            properties.keys().filter(is_ours).find(|key| !known.contains(&key.as_str()))
        {
            let remedy = nearest(key, &known)
                .map_or("remove it".to_owned(), |near| format!("write {near}, or remove it"));
            return Err(fault(&shown_key(key), format!("no such key is read; {remedy}")));
        }
        self.tls = tls(properties)?;
        self.login = properties.get(LOGIN).map(|line| login(line)).transpose()?;
        if self.tls.is_none() && self.login.is_none() {
            let problem = format!(
                "the file sets up neither TLS nor a login; set this to true, or add {LOGIN}"
            );
            return Err(fault(ENABLE_TLS, problem));
        }
        Ok(())
    }
}

impl fmt::Display for ZooKeeperEndpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.servers.join(","), self.chroot)
    }
}

fn tls(properties: &Properties) -> Result<Option<Arc<ClientTls>>, SettingError> {
    let given = properties.iter().filter(|(key, _)| TLS_KEYS.contains(&key.as_str()));
    let given = given.map(|(key, value)| (key["zookeeper.".len()..].to_owned(), value.clone()));
    let mut settings: Properties = given.collect();
    let is_enabled = flag(properties, ENABLE_TLS)?;
    if is_enabled.is_none() && !settings.is_empty() {
        return Err(fault(
            ENABLE_TLS,
            "it is missing, though other keys set up TLS; set it to true",
        ));
    }
    if is_enabled != Some(true) {
        return Ok(None);
    }
    for key in REVOCATION_KEYS {
        if flag(properties, key)? == Some(true) {
            return Err(fault(key, "Ferry does not check for revoked certificates; remove it"));
        }
    }
    settings.insert("security.protocol".to_owned(), "SSL".to_owned());
    let security = ClientSecurity::new(&settings).map_err(|error| {
        fault(&in_zookeeper_terms(&error.key), in_zookeeper_terms(&error.problem))
    })?;
    Ok(security.tls)
}

fn login(line: &str) -> Result<DigestLogin, SettingError> {
    let mut jaas = Jaas::parse(line).map_err(|error| fault(LOGIN, error.problem))?;
    if jaas.module.ends_with("Krb5LoginModule") {
        let problem = "migrate cannot use Kerberos with ZooKeeper; give a DIGEST-MD5 user or a client certificate";
        return Err(fault(LOGIN, problem));
    }
    let mut option = |name: &str| {
        let value = jaas.options.remove(name).filter(|value| !value.is_empty());
        let value = value
            .ok_or_else(|| fault(LOGIN, format!("it has no {name}; write {LOGIN_EXAMPLE}")))?;
        // DIGEST-MD5 hashes such text as ISO-8859-1, and `zookeeper-client` only ever as UTF-8.
        if !value.is_ascii() && value.chars().all(|it| u8::try_from(it).is_ok()) {
            let remedy =
                "give this user an ASCII one on the ZooKeeper servers, or use a client certificate";
            return Err(fault(
                LOGIN,
                format!(
                    "migrate cannot log in with a {name} that has a character such as é; {remedy}"
                ),
            ));
        }
        Ok(value)
    };
    Ok(DigestLogin { username: option("username")?, password: option("password")? })
}

fn flag(properties: &Properties, key: &str) -> Result<Option<bool>, SettingError> {
    let parsed = properties.get(key).map(|value| value.to_lowercase().parse()).transpose();
    parsed.map_err(|_| fault(key, "it is not a flag; write true or false"))
}

fn fault(key: &str, problem: impl Into<String>) -> SettingError {
    SettingError { key: key.to_owned(), problem: problem.into() }
}

/// Puts the keys of `zookeeper_config` in place of a Kafka client's, in a message about TLS.
pub fn in_zookeeper_terms(message: &str) -> String {
    let words = message.split(' ').map(|word| match word {
        "security.protocol" => ENABLE_TLS.to_owned(),
        _ if word.starts_with("ssl.") => format!("zookeeper.{word}"),
        _ => word.to_owned(),
    });
    words.collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_that_would_be_hashed_wrongly_is_refused_by_its_cause() {
        let with = |password| login(&format!(r#"M required username="a" password="{password}";"#));
        assert!(with("cafe").is_ok() && with("café€").is_ok());
        let problem = with("café").err().unwrap().problem;
        assert!(problem.contains("password that has") && !problem.contains("caf"), "{problem}");
    }
}
