//! Apache Kafka needs a JAAS entry for each listener and mechanism, under a key that names both.

use ferry_security::{Jaas, Mechanism};
use ferry_wire::handover::Consequence::{Differs, Fails, Note};

use super::listeners::{self, Used};
use super::mechanisms::{JAAS, PACKAGE, enabled, login, mechanism_key, mechanism_toward};
use super::review::{Review, own_key};
use crate::config::view;

const ALLOWED_URLS: &str = "-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls=";

pub(super) fn check(review: &mut Review<'_>) {
    check_class_names(review);
    let mut urls = Vec::new();
    for Used { name, is_own, .. } in
        listeners::used(review).into_iter().filter(|it| it.protocol.has_sasl())
    {
        let own_login = mechanism_toward(review, &name);
        let served = if is_own { enabled(review, &name) } else { Vec::new() };
        let only_used = own_login.filter(|it| !served.contains(it));
        for mechanism in served.iter().copied().chain(only_used) {
            let logs_in = own_login == Some(mechanism);
            check_entry(review, &name, mechanism, logs_in);
            if mechanism == Mechanism::Gssapi {
                check_kerberos(review, &name);
            } else if mechanism == Mechanism::OAuthBearer {
                urls.extend(check_tokens(review, &name, served.contains(&mechanism), logs_in));
            }
        }
    }
    check_urls(review, urls);
}

/// Ferry knows Kafka's classes without their package too, and by the names that Kafka 3 had.
fn check_class_names(review: &mut Review<'_>) {
    for (key, value) in review.values.clone() {
        let is_class = key.ends_with(".class")
            && (key.contains("sasl.") || key.ends_with("ssl.engine.factory.class"));
        let short = value.strip_prefix(PACKAGE).unwrap_or(&value).trim_start_matches('.');
        let class = format!("{PACKAGE}.{}", short.replace("oauthbearer.secured.", "oauthbearer."));
        if is_class
            && class != value
            && !key.starts_with("config.providers")
            && super::kafka_keys::is_read(&key)
        {
            review
                .find(Fails, format!("Kafka 4 has the class in {key} under another name."))
                .set(&key, &class);
        }
    }
}

fn check_entry(review: &mut Review<'_>, listener: &str, mechanism: Mechanism, logs_in: bool) {
    let (key, module) = (mechanism_key(listener, mechanism, JAAS), mechanism.login_module());
    let from = [key.clone(), own_key(listener, JAAS), JAAS.into()]
        .into_iter()
        .find(|it| review.get(it).is_some());
    let line = from.as_ref().and_then(|it| review.get(it)).unwrap_or_default().to_owned();
    let jaas = Jaas::parse(&line).unwrap_or_default();
    let has_trust = jaas.options.keys().any(|option| option.starts_with("ssl."));
    let needs_options = logs_in && !jaas.options.is_empty()
        || matches!(mechanism, Mechanism::Plain | Mechanism::Gssapi)
        || mechanism == Mechanism::OAuthBearer && has_trust;
    let subject = format!("{} on the listener {listener}", mechanism.name());
    let missing = format!("Kafka needs a JAAS entry for {subject}, under a key that names both.");
    let is_sound = jaas.module == module && Jaas::is_read_by_java(&line);
    match from.filter(|_| !line.is_empty()) {
        Some(from) if from == key && is_sound => {}
        Some(from) if needs_options && !is_sound => {
            review.find(Fails, format!("Kafka cannot use {from} for {subject}. Set {key} to an entry that begins with {module}, and put each value in double quotes."));
        }
        Some(from) if needs_options => _ = review.find(Fails, missing).copy(&from, &key),
        _ => _ = review.find(Fails, missing).set(&key, &format!("{module} required;")),
    }
}

fn check_kerberos(review: &mut Review<'_>, listener: &str) {
    const SERVICE: &str = "sasl.kerberos.service.name";
    let options = login(review, listener, Mechanism::Gssapi).options;
    let is_on =
        |option: &&str| options.get(*option).is_some_and(|it| it.eq_ignore_ascii_case("true"));
    if !["useKeyTab", "storeKey"].iter().all(is_on) {
        review.find(Fails, format!("Kafka needs useKeyTab=true and storeKey=true in the entry for GSSAPI on {listener}. Add them."));
    }
    if review.get(&review.key_for(listener, SERVICE)).is_none()
        && !options.contains_key("serviceName")
    {
        let principal = options.get("principal").map_or("", String::as_str);
        review.find(
            Fails,
            format!("Kafka needs {SERVICE} for GSSAPI, even on a node that is alone."),
        );
        review.set(SERVICE, principal.split(['/', '@']).next().unwrap_or_default());
    }
    review.find(Note, "Kafka finds its KDC in /etc/krb5.conf, or through -Djava.security.krb5.conf in KAFKA_OPTS. That was not checked.");
}

/// Returns the identity provider's URLs that Kafka would open.
fn check_tokens(
    review: &mut Review<'_>,
    listener: &str,
    serves: bool,
    logs_in: bool,
) -> Vec<String> {
    let key = |key| mechanism_key(listener, Mechanism::OAuthBearer, key);
    let class = |name| format!("{PACKAGE}.oauthbearer.{name}");
    let (server, login) =
        (key("sasl.server.callback.handler.class"), key("sasl.login.callback.handler.class"));
    let settings = view(&review.values, listener, "OAUTHBEARER");
    if serves && review.get(&server).is_none() {
        review.find(
            Differs,
            format!(
                "Without this handler, Kafka lets anyone with an unsigned token in on {listener}."
            ),
        );
        review.set(&server, &class("OAuthBearerValidatorCallbackHandler"));
    }
    let validator = "sasl.oauthbearer.jwt.validator.class";
    if serves
        && review.get(&review.key_for(listener, validator)) != Some(&class("BrokerJwtValidator"))
    {
        review.find(Differs, format!("Without this validator, Kafka 4.1 does not check a token's signature on {listener}."));
        review.set(&own_key(listener, validator), &class("BrokerJwtValidator"));
    }
    if serves {
        review.find(
            Note,
            "Kafka also refuses a token that has no iat claim, and needs jose4j on its class path.",
        );
    }
    let options =
        Jaas::parse(settings.get(JAAS).map_or("", String::as_str)).unwrap_or_default().options;
    if logs_in && review.get(&login).is_none() {
        review.find(
            Fails,
            format!(
                "Without this handler, Kafka fetches no token for its own login on {listener}."
            ),
        );
        review.set(&login, &class("OAuthBearerLoginCallbackHandler"));
    } else if review.get(&login).is_none()
        && !options.is_empty()
        && !options.contains_key("unsecuredLoginStringClaim_sub")
    {
        review.find(Fails, format!("Kafka takes the options in {} for a login of its own. Add the option unsecuredLoginStringClaim_sub=\"unused\" to them.", key(JAAS)));
    }
    let urls = [
        ("sasl.oauthbearer.jwks.endpoint.url", serves),
        ("sasl.oauthbearer.token.endpoint.url", review.get(&login).is_some()),
    ];
    urls.into_iter().filter(|it| it.1).filter_map(|it| settings.get(it.0).cloned()).collect()
}

/// No key allows a URL. Kafka's start script passes `KAFKA_OPTS` on to Java.
fn check_urls(review: &mut Review<'_>, mut urls: Vec<String>) {
    let options = std::env::var_os("KAFKA_OPTS").unwrap_or_default();
    let options = options.to_string_lossy();
    let allowed =
        options.split_whitespace().filter_map(|it| it.strip_prefix(ALLOWED_URLS)).next_back();
    if urls.iter().all(|url| allowed.is_some_and(|list| list.split(',').any(|it| it == url))) {
        return;
    }
    urls.sort();
    urls.dedup();
    for url in urls.iter_mut().filter(|url| !crate::config::may_show(".url", url)) {
        *url = "THE_URL_IN_THE_FILE".into();
    }
    let option = format!("{ALLOWED_URLS}{}", urls.join(","));
    review.find(Fails, format!("Kafka opens only the identity provider's URLs that a Java option allows. For this check and for Kafka, put this into the variable KAFKA_OPTS: {option}"));
    review.conditional();
}
