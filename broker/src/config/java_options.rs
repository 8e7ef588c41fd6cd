//! The system properties that Kafka's start script would pass on to Java. Those that ask for
//! protection become settings, or are refused.

use std::collections::BTreeMap;
use std::ffi::OsString;

use ferry_metadata::config::{keys, list_items};
use ferry_security::{JaasFile, Mechanism, SecurityProtocol, Settings};

use super::ConfigError;
use super::security::{LISTENER_PREFIX, view};

/// Every Java program on the machine reads these, so only logins in them are meant for a broker.
const JVM_VARIABLES: [&str; 5] =
    ["EXTRA_ARGS", "JAVA_OPTS", "JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS"];
const JAAS_FILE: &str = "java.security.auth.login.config";

/// Properties for which Ferry has a key.
const KEYS: [(&str, &str); 3] = [
    ("java.security.krb5.conf", "sasl.kerberos.krb5.conf"),
    ("java.security.krb5.kdc", "sasl.kerberos.kdc"),
    ("java.security.krb5.realm", "sasl.kerberos.realm"),
];

/// The beginnings of properties that Ferry would ignore, each with what to do instead.
const REFUSED: [(&str, &str); 9] = [
    ("com.sun.net.ssl.checkRevocation", "trust only the certificates that are still good"),
    ("java.security.properties", "use ssl.enabled.protocols and ssl.cipher.suites"),
    ("javax.net.ssl.", "use ssl.keystore.location and ssl.truststore.location"),
    ("jdk.certpath.", "trust only the authorities that you want"),
    ("jdk.tls.client.", "use ssl.enabled.protocols and ssl.cipher.suites"),
    ("jdk.tls.disabledAlgorithms", "use ssl.enabled.protocols and ssl.cipher.suites"),
    ("jdk.tls.namedGroups", "use ssl.enabled.protocols and ssl.cipher.suites"),
    ("jdk.tls.server.", "use ssl.enabled.protocols and ssl.cipher.suites"),
    ("org.apache.kafka.automatic.config.providers", "use config.providers"),
];

/// By key or by property, the variable that it comes from and its value.
type FromVariables = BTreeMap<String, (String, String)>;

/// Returns the settings that the options stand for. As in Kafka, those that are `stated` go first.
pub(super) fn settings(
    environment: &BTreeMap<OsString, OsString>,
    stated: &Settings,
) -> Result<FromVariables, ConfigError> {
    let properties = properties(environment)?;
    let keyed = KEYS
        .iter()
        .filter_map(|(property, key)| Some((key.to_string(), properties.get(*property)?.clone())));
    let mut settings = FromVariables::from_iter(keyed);
    let Some((variable, path)) = properties.get(JAAS_FILE) else { return Ok(settings) };
    let path = path.trim_start_matches('=');
    let path = path.strip_prefix("file://").or(path.strip_prefix("file:")).unwrap_or(path);
    let fault =
        |problem: &str| ConfigError(format!("{variable} names the JAAS file {path}: {problem}"));
    let values = properties.iter().map(|(name, (_, value))| (name.clone(), value.clone()));
    let file = JaasFile::read(path, &values.collect()).map_err(|problem| fault(&problem))?;
    let listeners = sasl_listeners(stated);
    // Controllers often share the brokers' options, and the users in the file are not theirs.
    let is_broker = stated.get(keys::PROCESS_ROLES.name()).is_none_or(|it| it.contains("broker"));
    if is_broker && listeners.is_empty() && file.has_server_section() {
        return Err(fault(
            "no listener is SASL_SSL or SASL_PLAINTEXT, so it protects nothing; make one so, or remove the option",
        ));
    }
    for listener in &listeners {
        for mechanism in mechanisms(stated, listener) {
            let key = format!("{LISTENER_PREFIX}{listener}.{}.sasl.jaas.config", mechanism.name())
                .to_lowercase();
            settings.extend(
                file.entry(listener, mechanism).map(|it| (key, (variable.clone(), it.to_line()))),
            );
        }
    }
    Ok(settings)
}

fn properties(environment: &BTreeMap<OsString, OsString>) -> Result<FromVariables, ConfigError> {
    let mut properties = FromVariables::new();
    for (name, options) in environment {
        let (name, options) = (name.to_string_lossy(), options.to_string_lossy());
        if name == "KAFKA_OPTS_FILE" {
            return Err(ConfigError(format!(
                "{name}: Ferry reads no such file; put the options into KAFKA_OPTS"
            )));
        }
        // Those for JMX guard a port that Ferry does not open.
        let is_for_broker =
            name.starts_with("KAFKA_") && name.ends_with("OPTS") && name != "KAFKA_JMX_OPTS";
        if !is_for_broker && !JVM_VARIABLES.contains(&&*name) {
            continue;
        }
        // A Compose file's quotes often end up in the value.
        let words = options.split_whitespace().map(|word| word.trim_matches(['"', '\'']));
        for (property, value) in words.filter_map(|word| word.strip_prefix("-D")?.split_once('=')) {
            if let Some((_, remedy)) =
                REFUSED.iter().find(|it| is_for_broker && property.starts_with(it.0))
            {
                return Err(ConfigError(format!(
                    "{name} sets {property}, which Ferry would ignore; {remedy}, and remove the option"
                )));
            }
            let value = value.trim_start_matches(['"', '\'']);
            let before = properties.insert(property.into(), (name.to_string(), value.into()));
            if let Some((other, _)) =
                before.filter(|it| property == JAAS_FILE && it.0 != name && it.1 != value)
            {
                return Err(ConfigError(format!(
                    "{other} and {name} name different JAAS files; keep one"
                )));
            }
        }
    }
    Ok(properties)
}

/// The listeners that the node has or connects to, and that take a login.
fn sasl_listeners(stated: &Settings) -> Vec<String> {
    let items =
        |key: &str| list_items(stated.get(key).map_or("", String::as_str)).map(str::to_uppercase);
    let bound =
        items(keys::LISTENERS.name()).filter_map(|it| Some(it.split_once("://")?.0.to_owned()));
    let mut names = Vec::from_iter(bound.chain(items(keys::CONTROLLER_LISTENER_NAMES.name())));
    names.retain(|name| {
        let mut map = items(keys::LISTENER_SECURITY_PROTOCOL_MAP.name());
        let mapped = map.find_map(|it| {
            Some(it.split_once(':').filter(|it| it.0.trim() == name)?.1.trim().to_owned())
        });
        SecurityProtocol::from_name(mapped.as_ref().unwrap_or(name))
            .is_some_and(SecurityProtocol::has_sasl)
    });
    names
}

/// Those that the listener serves, and those that the node may log in with.
fn mechanisms(stated: &Settings, listener: &str) -> Vec<Mechanism> {
    let settings = view(stated, listener, "");
    let lists = ["sasl.enabled.mechanisms", keys::SASL_MECHANISM_CONTROLLER_PROTOCOL.name()];
    let lists = lists.map(|key| settings.get(key).map_or("GSSAPI", String::as_str));
    lists.into_iter().flat_map(list_items).filter_map(Mechanism::from_name).collect()
}
