//! Kafka's `ssl.*` and `sasl.*` keys, and how to tell a misspelt one from a key of no concern.

use crate::settings::{fault, get};
use crate::{SettingError, Settings};

/// The keys that Ferry reads, on a listener or in a client.
pub const OBEYED_KEYS: &[&str] = &[
    "sasl.client.callback.handler.class",
    "sasl.enabled.mechanisms",
    "sasl.jaas.config",
    "sasl.kerberos.kdc",
    "sasl.kerberos.krb5.conf",
    "sasl.kerberos.principal.to.local.rules",
    "sasl.kerberos.realm",
    "sasl.kerberos.service.name",
    "sasl.login.callback.handler.class",
    "sasl.login.class",
    "sasl.oauthbearer.allow.unverified.audience",
    "sasl.oauthbearer.allow.unverified.issuer",
    "sasl.oauthbearer.client.credentials.client.id",
    "sasl.oauthbearer.client.credentials.client.secret",
    "sasl.oauthbearer.clock.skew.seconds",
    "sasl.oauthbearer.expected.audience",
    "sasl.oauthbearer.expected.issuer",
    "sasl.oauthbearer.header.urlencode",
    "sasl.oauthbearer.jwks.endpoint.refresh.ms",
    "sasl.oauthbearer.jwks.endpoint.url",
    "sasl.oauthbearer.jwt.retriever.class",
    "sasl.oauthbearer.jwt.validator.class",
    "sasl.oauthbearer.scope",
    "sasl.oauthbearer.sub.claim.name",
    "sasl.oauthbearer.token.endpoint.url",
    "sasl.server.callback.handler.class",
    "security.providers",
    "ssl.cipher.suites",
    "ssl.client.auth",
    "ssl.enabled.protocols",
    "ssl.endpoint.identification.algorithm",
    "ssl.engine.factory.class",
    "ssl.key.password",
    "ssl.keymanager.algorithm",
    "ssl.keystore.certificate.chain",
    "ssl.keystore.key",
    "ssl.keystore.location",
    "ssl.keystore.password",
    "ssl.keystore.type",
    "ssl.principal.mapping.rules",
    "ssl.provider",
    "ssl.trustmanager.algorithm",
    "ssl.truststore.certificates",
    "ssl.truststore.location",
    "ssl.truststore.password",
    "ssl.truststore.type",
];

/// Kafka's other keys. Nobody gets in, or is believed, because Ferry does not read them.
pub const IDLE_KEYS: &[&str] = &[
    "sasl.kerberos.kinit.cmd",
    "sasl.kerberos.min.time.before.relogin",
    "sasl.kerberos.ticket.renew.jitter",
    "sasl.kerberos.ticket.renew.window.factor",
    "sasl.login.connect.timeout.ms",
    "sasl.login.read.timeout.ms",
    "sasl.login.refresh.buffer.seconds",
    "sasl.login.refresh.min.period.seconds",
    "sasl.login.refresh.window.factor",
    "sasl.login.refresh.window.jitter",
    "sasl.login.retry.backoff.max.ms",
    "sasl.login.retry.backoff.ms",
    "sasl.oauthbearer.assertion.algorithm",
    "sasl.oauthbearer.assertion.claim.aud",
    "sasl.oauthbearer.assertion.claim.exp.seconds",
    "sasl.oauthbearer.assertion.claim.iss",
    "sasl.oauthbearer.assertion.claim.jti.include",
    "sasl.oauthbearer.assertion.claim.nbf.seconds",
    "sasl.oauthbearer.assertion.claim.sub",
    "sasl.oauthbearer.assertion.file",
    "sasl.oauthbearer.assertion.private.key.file",
    "sasl.oauthbearer.assertion.private.key.passphrase",
    "sasl.oauthbearer.assertion.template.file",
    "sasl.oauthbearer.jwks.endpoint.retry.backoff.max.ms",
    "sasl.oauthbearer.jwks.endpoint.retry.backoff.ms",
    "sasl.oauthbearer.scope.claim.name",
    "ssl.allow.dn.changes",
    "ssl.allow.san.changes",
    "ssl.protocol",
    "ssl.secure.random.implementation",
];

/// What only a client reads, and the broker's keys that a file for both may hold.
const CLIENT_KEYS: &[&str] = &[
    "sasl.kerberos.keytab.base64",
    "sasl.mechanism",
    "sasl.mechanism.controller.protocol",
    "sasl.mechanism.inter.broker.protocol",
    "sasl.server.max.receive.size",
    "security.inter.broker.protocol",
    "security.protocol",
];

/// A key with one of these set is of no use in plaintext.
const NEED_A_PROTOCOL: [&str; 6] = [
    "sasl.jaas.config",
    "sasl.mechanism",
    "ssl.keystore.key",
    "ssl.keystore.location",
    "ssl.truststore.certificates",
    "ssl.truststore.location",
];

pub(crate) const KAFKA_PACKAGE: &str = "org.apache.kafka.common.security.";

/// Keys that put other code in charge, each with the values whose work Ferry does by itself.
const PLUG_INS: [(&str, &[&str]); 11] = [
    (
        "sasl.client.callback.handler.class",
        &[
            crate::msk_iam::CALLBACK_HANDLER,
            "authenticator.SaslClientCallbackHandler",
            "kerberos.KerberosClientCallbackHandler",
            "oauthbearer.internals.OAuthBearerSaslClientCallbackHandler",
        ],
    ),
    (
        "sasl.login.callback.handler.class",
        &[
            "oauthbearer.OAuthBearerLoginCallbackHandler",
            "oauthbearer.secured.OAuthBearerLoginCallbackHandler",
        ],
    ),
    (
        "sasl.login.class",
        &[
            "authenticator.DefaultLogin",
            "kerberos.KerberosLogin",
            "oauthbearer.internals.OAuthBearerRefreshingLogin",
        ],
    ),
    (
        "sasl.oauthbearer.jwt.retriever.class",
        &[
            "oauthbearer.ClientCredentialsJwtRetriever",
            "oauthbearer.DefaultJwtRetriever",
            "oauthbearer.FileJwtRetriever",
        ],
    ),
    (
        "sasl.oauthbearer.jwt.validator.class",
        &[
            "oauthbearer.BrokerJwtValidator",
            "oauthbearer.ClientJwtValidator",
            "oauthbearer.DefaultJwtValidator",
        ],
    ),
    (
        "sasl.server.callback.handler.class",
        &[
            "oauthbearer.OAuthBearerValidatorCallbackHandler",
            "oauthbearer.secured.OAuthBearerValidatorCallbackHandler",
            "plain.internals.PlainServerCallbackHandler",
            "scram.internals.ScramServerCallbackHandler",
        ],
    ),
    ("security.providers", &[]),
    ("ssl.engine.factory.class", &["ssl.DefaultSslEngineFactory"]),
    ("ssl.keymanager.algorithm", &["NewSunX509", "PKIX", "SunX509"]),
    ("ssl.provider", &["SunJSSE"]),
    ("ssl.trustmanager.algorithm", &["PKIX", "SunPKIX", "SunX509", "X.509", "X509"]),
];

/// Refuses the classes and providers of one `family` of keys, such as `ssl.`, that are not Kafka's.
pub(crate) fn refuse_plug_ins(settings: &Settings, family: &str) -> Result<(), SettingError> {
    for (key, built_in) in PLUG_INS {
        if let Some(value) = get(settings, key)
            && (key.starts_with(family) || key == "security.providers")
        {
            let name = value.strip_prefix(KAFKA_PACKAGE).unwrap_or(value);
            if !built_in.iter().any(|it| it.eq_ignore_ascii_case(name)) {
                return Err(fault(key, "Ferry runs no Java classes or providers; remove it"));
            }
        }
    }
    Ok(())
}

/// The known key that `key` differs from by a slip or two, by its case or by its punctuation.
pub fn misspelling_of<'a>(key: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let letters = |key: &str| {
        String::from_iter(key.chars().filter(char::is_ascii_alphanumeric)).to_ascii_lowercase()
    };
    let key = letters(key);
    let distances = known.into_iter().filter_map(|known| {
        let (letters, slips) = (letters(known), if known.len() > 20 { 3 } else { 2 });
        let distance = (letters.len().abs_diff(key.len()) <= slips)
            .then(|| strsim::osa_distance(&key, &letters))?;
        (distance <= slips).then_some((distance, known))
    });
    distances.min().map(|(_, known)| known)
}

/// A secret's line that lost its backslash turns into a key, so only what looks like a key is shown.
pub fn shown_key(key: &str) -> String {
    let is_word = key.len() < 32 && key.bytes().all(|it| it.is_ascii_lowercase() || it == b'_');
    let is_dotted = key.len() < 128 && key.contains('.') && !key.contains(['"', '\'', ';']);
    if is_word || is_dotted {
        key.escape_debug().to_string()
    } else {
        "a key that may be part of a secret".into()
    }
}

/// Refuses a client's settings if they ask for protection that it would then go without. Keys for
/// other tools pass, since one file often serves several.
pub fn check_client_keys(settings: &Settings) -> Result<(), SettingError> {
    refuse_misspelt(settings)?;
    if get(settings, "security.protocol").is_some() {
        return Ok(());
    }
    let is_secure = |name: &str| {
        crate::SecurityProtocol::from_name(name.trim())
            .is_some_and(|it| it.has_tls() || it.has_sasl())
    };
    let asking = settings.iter().find(|(key, value)| {
        let mut listeners = value.split(',').filter_map(|it| Some(it.split_once("://")?.0));
        NEED_A_PROTOCOL.contains(&key.as_str()) && !value.trim().is_empty()
            || key.contains("protocol") && is_secure(value)
            || *key == "bootstrap.servers" && listeners.any(is_secure)
    });
    asking.map_or(Ok(()), |(key, _)| {
        let cause = format!("it is not set, so {} would be ignored", shown_key(key));
        let remedy = "set it to SSL, SASL_SSL or SASL_PLAINTEXT, or to PLAINTEXT if you mean that";
        Err(fault("security.protocol", format!("{cause}; {remedy}")))
    })
}

pub(crate) fn refuse_misspelt(settings: &Settings) -> Result<(), SettingError> {
    let known = || [OBEYED_KEYS, IDLE_KEYS, CLIENT_KEYS].into_iter().flatten().copied();
    for (key, value) in settings {
        if value.trim().is_empty() || known().any(|it| it == key) {
            continue;
        }
        let lower = key.to_ascii_lowercase();
        let first_word =
            lower.split(|it: char| !it.is_ascii_alphabetic()).find(|it| !it.is_empty());
        let families = ["keystore", "sasl", "security", "ssl", "tls", "truststore"];
        let remedy = match misspelling_of(key, known()) {
            Some(meant) => format!("write {meant}"),
            None if first_word.is_some_and(|it| families.contains(&it)) => {
                "use the keys of Kafka's Java client".into()
            }
            None => continue,
        };
        let problem = format!("not a setting, so its protection would be missing; {remedy}");
        return Err(fault(&shown_key(key), problem));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(lines: &str) -> Result<(), SettingError> {
        let pairs = lines.split(' ').filter_map(|line| line.split_once('='));
        check_client_keys(&pairs.map(|(key, value)| (key.into(), value.into())).collect())
    }

    #[test]
    fn a_client_never_goes_without_the_protection_that_it_asks_for() {
        for (lines, words) in [
            ("security.protcol=SSL", "security.protcol: "),
            ("secruity.protocol=SSL", "write security.protocol"),
            ("SECURITY_PROTOCOL=SSL", "write security.protocol"),
            ("security.protocol=SSL ssl.truststore.locaton=a", "write ssl.truststore.location"),
            ("security.protocol=SSL sll.enabled.protocols=a", "write ssl.enabled.protocols"),
            ("security.protocol=SSL ssl.ca.location=a", "Java client"),
            ("ssl.truststore.location=a", "ssl.truststore.location would be ignored"),
            ("sasl.jaas.config=hunter", "sasl.jaas.config would be ignored"),
            ("consumer.security.protocol=SASL_SSL", "consumer.security.protocol would be"),
            ("bootstrap.servers=SASL_SSL://a:1", "bootstrap.servers would be"),
        ] {
            let error = check(lines).unwrap_err().to_string();
            assert!(error.contains(words) && !error.contains("hunter"), "{lines}: {error}");
        }
    }

    #[test]
    fn the_keys_of_other_tools_pass() {
        check("acks=all group.protocol=consumer basic.auth.user.info=a:b ssl.protocol=TLS")
            .unwrap();
        check("security.protocol=SSL schema.registry.ssl.truststore.location=a").unwrap();
        check("security.protocol=PLAINTEXT ssl.truststore.location=a").unwrap();
    }
}
