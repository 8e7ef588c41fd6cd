//! Ferry tells a store's type by its content, and passes over keys that it does not need. Apache
//! Kafka does neither.

use ferry_metadata::config::list_items;
use ferry_security::{Settings, StoreForm};
use ferry_wire::handover::Consequence::{Differs, Fails};

use super::listeners::{self, Used};
use super::review::{Review, own_key};
use crate::config::view;

const KEY_PASSWORD: &str = "ssl.key.password";
const CHAIN: &str = "ssl.keystore.certificate.chain";
const PROTOCOLS: [&str; 6] = ["SSLv2Hello", "SSLv3", "TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3"];

type FormOf = fn(&Settings) -> Option<StoreForm>;

pub(super) fn check(review: &mut Review<'_>) {
    let mut secured = listeners::used(review);
    secured.retain(|it| it.protocol.has_tls());
    for Used { name, .. } in &secured {
        check_store(review, name, &secured, "keystore", StoreForm::of_key_store);
        check_store(review, name, &secured, "truststore", StoreForm::of_trust_store);
        check_key(review, name, &secured);
        check_choices(review, name);
    }
}

fn check_store(
    review: &mut Review<'_>,
    listener: &str,
    all: &[Used],
    store: &str,
    form_of: FormOf,
) {
    let (type_key, password) = (format!("ssl.{store}.type"), format!("ssl.{store}.password"));
    let settings = view(&review.values, listener, "");
    let stated = settings.get(&type_key).map_or("JKS", String::as_str);
    let form = form_of(&settings);
    let wanted = match form {
        Some(StoreForm::Pem { .. }) if stated != "PEM" => Some("PEM"),
        Some(StoreForm::Jks | StoreForm::Pkcs12)
            if !["JKS", "PKCS12"].contains(&&*stated.to_uppercase()) =>
        {
            Some("PKCS12")
        }
        _ => None,
    };
    if let Some(wanted) = wanted {
        review.find(Fails, format!("Kafka must be told the type of the {store} of {listener}."));
        review.set(&own_key(listener, &type_key), wanted);
    }
    if let Some(StoreForm::Pem { flaw: Some(flaw) }) = form {
        review.find(Fails, format!("The {store} of {listener}: {flaw}."));
    }
    let is_binary = |form| matches!(form, Some(StoreForm::Jks | StoreForm::Pkcs12));
    if !is_binary(form) && settings.contains_key(&password) {
        let cause = format!(
            "Kafka refuses {password} for {listener}, whose {store} is no JKS or PKCS12 file."
        );
        withhold(review, listener, all, &password, &cause, |it| is_binary(form_of(it)));
    } else if is_binary(form) && store == "keystore" && !settings.contains_key(&password) {
        review.find(
            Fails,
            format!(
                "Kafka needs the password of the keystore of {listener}. Add {}.",
                own_key(listener, &password)
            ),
        );
    }
}

fn check_key(review: &mut Review<'_>, listener: &str, all: &[Used]) {
    let settings = view(&review.values, listener, "");
    let differs = settings
        .get(KEY_PASSWORD)
        .is_some_and(|it| Some(it) != settings.get("ssl.keystore.password"));
    let is_refused = match StoreForm::of_key_store(&settings) {
        Some(StoreForm::Pem { flaw: None } | StoreForm::Pkcs12) => differs,
        _ => false,
    };
    if is_refused {
        let cause = format!(
            "Kafka would open the key of {listener} with {KEY_PASSWORD}, which it is not encrypted with."
        );
        withhold(review, listener, all, KEY_PASSWORD, &cause, |it| {
            StoreForm::of_key_store(it) == Some(StoreForm::Jks)
        });
    }
    let has_inline_key = |settings: &Settings| settings.contains_key("ssl.keystore.key");
    if has_inline_key(&settings) && !settings.contains_key(CHAIN) {
        review
            .find(Fails, format!("Kafka takes the certificates of {listener} only from {CHAIN}."));
        let from = review.key_for(listener, "ssl.keystore.key");
        review.copy(&from, &own_key(listener, CHAIN));
    } else if !has_inline_key(&settings) && settings.contains_key(CHAIN) {
        let cause = format!("Kafka refuses {CHAIN} for {listener}, which has no ssl.keystore.key.");
        withhold(review, listener, all, CHAIN, &cause, has_inline_key);
    }
}

/// Takes a setting from a listener, unless another that `needs` it has it by the same key.
fn withhold(
    review: &mut Review<'_>,
    listener: &str,
    all: &[Used],
    setting: &str,
    cause: &str,
    needs: impl Fn(&Settings) -> bool,
) {
    let key = review.key_for(listener, setting);
    let sharing = all.iter().filter(|it| review.key_for(&it.name, setting) == key);
    let needing = Vec::from_iter(
        sharing
            .filter(|it| needs(&view(&review.values, &it.name, "")))
            .map(|it| own_key(&it.name, setting)),
    );
    if needing.is_empty() {
        review.find(Fails, cause).remove(&key);
    } else {
        review.find(Fails, format!("{cause} Replace {key} by {}.", needing.join(" and ")));
    }
}

/// Ferry passes over a name that it does not know.
fn check_choices(review: &mut Review<'_>, listener: &str) {
    let is_protocol: fn(&str) -> bool = |name| PROTOCOLS.contains(&name);
    let is_suite: fn(&str) -> bool = |name| name.starts_with("TLS_") || name.starts_with("SSL_");
    for (setting, is_known) in
        [("ssl.enabled.protocols", is_protocol), ("ssl.cipher.suites", is_suite)]
    {
        let key = review.key_for(listener, setting);
        let list = review.get(&key).unwrap_or_default().to_owned();
        if !list_items(&list).all(is_known) {
            review.find(Fails, format!("Java refuses a name in {key} that it does not know."));
            review
                .set(&key, &Vec::from_iter(list_items(&list).filter(|it| is_known(it))).join(","));
        }
    }
    let key = review.key_for(listener, "ssl.endpoint.identification.algorithm");
    if review.get(&key).is_some_and(|it| it.eq_ignore_ascii_case("none")) {
        review.find(
            Differs,
            format!("Java knows no {key} named none, and fails each connection that it opens."),
        );
        review.set(&key, "");
    }
}
