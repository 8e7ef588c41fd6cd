//! What Apache Kafka would not get from the file as Ferry does: settings from outside it, text that
//! Java reads otherwise, and config providers.

use std::path::Path;

use ferry_client::Providers;
use ferry_metadata::config::list_items;
use ferry_security::shown_key;
use ferry_wire::handover::Consequence::{Differs, Fails, Note};

use super::kafka_keys;
use super::review::{PROVIDER_PACKAGE, PROVIDERS, Review};
use crate::config::may_show;

/// Ferry needs no class for a provider of one of these names.
const PROVIDER_CLASSES: [(&str, &str); 3] = [
    ("env", "EnvVarConfigProvider"),
    ("file", "FileConfigProvider"),
    ("dir", "DirectoryConfigProvider"),
];

pub(super) fn check(review: &mut Review<'_>) {
    check_text(review);
    check_outside(review);
    check_providers(review);
}

fn check_text(review: &mut Review<'_>) {
    let origin = &review.config.origin;
    let Some(path) = &origin.path else { return };
    let Ok(theirs) = ferry_client::read_properties_as_java(path) else {
        review.find(
            Fails,
            "Java cannot read the config file. Save it as ASCII or Latin-1, with no byte order mark.",
        );
        return;
    };
    for (key, value) in &origin.file {
        let is_same = theirs.get(key) == Some(value);
        if is_same || !kafka_keys::is_read(key) || origin.outside.contains_key(key) {
            continue;
        }
        let message = format!(
            "Java reads {} otherwise. It knows no byte order mark, and takes the file for Latin-1.",
            shown_key(key)
        );
        if may_show(key, value) {
            review.find(Differs, message).write(key, value);
        } else {
            let remedy = r"Write the value in ASCII, with \uXXXX for any other character.";
            review.find(Differs, format!("{message} {remedy}"));
        }
    }
}

fn check_outside(review: &mut Review<'_>) {
    let origin = &review.config.origin;
    let providers = Providers::declared_in(&origin.file).unwrap_or_default();
    // The list of providers comes first, since the lines for secrets add to it.
    let (lists, others): (Vec<_>, Vec<_>) = origin.outside.iter().partition(|it| it.0 == PROVIDERS);
    for (key, outside) in lists.into_iter().chain(others).filter(|it| kafka_keys::is_read(it.0)) {
        // The file may refer to the very variable that overrides it.
        if let Some(written) = origin.file.get(key).filter(|it| origin.merged.get(key) != Some(it))
            && providers.resolve_text(written).is_ok_and(|it| review.get(key) == Some(it.trim()))
        {
            review.written.insert(key.clone(), written.clone());
            continue;
        }
        let place = outside
            .variable
            .as_ref()
            .map_or("--override".into(), |it| format!("the variable {it}"));
        let message = format!("Ferry takes {key} from {place}, and Kafka reads only the file.");
        match (outside.value.as_deref(), &outside.variable) {
            (Some(""), _) => _ = review.find(Differs, message).remove(key),
            (Some(value), _) => _ = review.find(Differs, message).write(key, value),
            (None, Some(variable)) if outside.is_indirect && key.ends_with("sasl.jaas.config") => {
                let consequence = if origin.merged.contains_key(key) { Note } else { Differs };
                review.find(consequence, format!("Ferry takes {key} from the JAAS file that {variable} names. Set that variable for this check and for Kafka."));
            }
            (None, _) if outside.is_indirect => {
                _ = review.find(Differs, format!("{message} Put the secret into the file."))
            }
            (None, Some(variable)) => {
                let remedy = "These lines have it read the secret from that variable, which must then be set for this check and for Kafka. Or put the value into the file.";
                review.find(Differs, format!("{message} {remedy}"));
                review.provide("variables", "EnvVarConfigProvider");
                review.write(key, &format!("${{variables:{variable}}}"));
            }
            // The two secrets cannot be compared, since the node's is stored nowhere.
            (None, None) if origin.file.contains_key(key) => {
                review
                    .find(Note, format!("{message} Make sure that the file has the right value."));
            }
            (None, None) => _ = review.find(Differs, format!("{message} Put it into the file.")),
        }
    }
}

fn check_providers(review: &mut Review<'_>) {
    let list = review.get(PROVIDERS).unwrap_or_default().to_owned();
    if list.contains(char::is_whitespace) {
        let tidy = Vec::from_iter(list_items(&list)).join(",");
        review.find(Fails, format!("Kafka takes a space in {PROVIDERS} for part of a name."));
        review.set(PROVIDERS, &tidy);
    }
    for name in list_items(&list) {
        let key = format!("{PROVIDERS}.{name}.class");
        let implied = PROVIDER_CLASSES.iter().find(|(usual, _)| *usual == name);
        if let (None, Some((_, class))) = (review.get(&key), implied) {
            review.find(
                Fails,
                format!("Kafka ignores the config provider {name}, which has no class."),
            );
            review.set(&key, &format!("{PROVIDER_PACKAGE}.{class}"));
        }
        if review.get(&key).is_some_and(|class| class.ends_with(".DirectoryConfigProvider")) {
            check_directory_provider(review, name);
        }
    }
}

/// Kafka trims a whole value, but not a file's text inside one.
fn check_directory_provider(review: &mut Review<'_>, name: &str) {
    let opening = format!("${{{name}:");
    for (key, value) in review.written.clone() {
        for (before, rest) in value.match_indices(&opening).map(|(at, _)| value.split_at(at)) {
            let Some((reference, after)) = rest[opening.len()..].split_once('}') else { continue };
            let Some((folder, file)) = reference.split_once(':') else { continue };
            let path = Path::new(folder).join(file);
            let text = std::fs::read_to_string(&path).unwrap_or_default();
            if text.ends_with(['\r', '\n']) && !(before.is_empty() && after.is_empty()) {
                let (path, key) = (path.display(), shown_key(&key));
                let message = format!(
                    "Kafka puts {path} into {key} with the line end after its text. Remove that from the file."
                );
                review.find(Differs, message);
            }
        }
    }
}
