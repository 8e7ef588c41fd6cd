//! What each cluster must hold once `migrate` has exited 0, judged from the model alone.

mod tests;

use std::collections::BTreeSet;
use std::fmt;

use ferry_wire::TopicPartition;
use ferry_wire::security::{ANY_USER, Operation, Permission};

use crate::contents::{Contents, Key};
use crate::model::{Model, is_selected};

#[derive(Debug, PartialEq)]
pub struct Difference {
    pub key: Key,
    wanted: Option<String>,
    found: Option<String>,
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} should be {:?}, but is {:?}", self.key, self.wanted, self.found)
    }
}

/// After a run, the destination has all that the source has, and all that its new owners made.
pub fn of_destination(model: &Model, found: &Contents) -> Vec<Difference> {
    let Model { source, at_cut, destination, .. } = model;
    let mut wanted = destination.clone();
    for (key, value) in source.0.iter().filter(|(key, _)| is_selected(key)) {
        let is_new = match key {
            // Trimming the source after the cut is part of retiring it.
            Key::Partition(_) => !at_cut.has(key) && !destination.has(key),
            _ => at_cut.0.get(key) != Some(value),
        };
        let is_replaced = destination.has(key) && !matches!(key, Key::Record(..));
        if is_new || (model.destroyed.contains(key) && !is_replaced) {
            wanted.set(key.clone(), value);
        }
    }
    wanted.0.retain(|key, _| !is_withdrawn(key, at_cut, source));

    // Something that only the destination ever had takes nothing from anyone.
    let may_stay = |key: &Key| match key {
        Key::Position(group, _) => !source.has_group(group),
        _ => key.topic().is_none_or(|topic| !source.has_topic(topic)),
    };
    let mut differences = compare(&wanted, found);
    differences
        .retain(|it| it.wanted.is_some() || !model.strays.has(&it.key) || !may_stay(&it.key));
    differences
}

/// After a run, the source has only what the test gave it, and a fence.
pub fn of_source(model: &Model, found: &Contents) -> Vec<Difference> {
    let mut differences = compare(&model.source, found);
    differences.retain(|it| fenced_topic(it).is_none());
    differences
}

/// After a rollback, the source has no fence, and all that was made on the destination.
pub fn of_rollback(model: &Model, wave: Option<usize>, found: &Contents) -> Vec<Difference> {
    let Some(wave) = wave else { return compare(&returned(model, |_| true), found) };
    let is_ours = |topic: &str| model.waves.get(topic) == Some(&wave);
    let is_theirs = |topic: &str| model.is_cut(topic) && !is_ours(topic);
    // What belongs to no wave may go back with any of them, or stay.
    let most = returned(model, |key| !key.topic().is_some_and(is_theirs));
    let mut differences = compare(&returned(model, |key| key.topic().is_some_and(is_ours)), found);
    differences.retain(|it| most.0.get(&it.key) != it.found.as_ref());
    differences.retain(|it| fenced_topic(it).is_none_or(is_ours));
    differences
}

/// The source, with the chosen part of what has been done on the destination since the cut.
fn returned(model: &Model, is_chosen: impl Fn(&Key) -> bool) -> Contents {
    let Model { source, destination, .. } = model;
    // A topic or a group that has been retired from the source must go back whole.
    let mut at_cut = model.at_cut.clone();
    at_cut.0.retain(|key, _| key.topic().is_none_or(|topic| source.has_topic(topic)));
    at_cut.0.retain(|key, _| key.group().is_none() || source.has(key));
    let mut wanted = source.clone();
    wanted.0.retain(|key, _| !is_chosen(key) || !is_withdrawn(key, &at_cut, destination));
    for (key, value) in destination.0.iter().filter(|(key, _)| is_chosen(key)) {
        if at_cut.0.get(key) == Some(value) {
            continue;
        }
        match key {
            Key::Partition(_) if source.has(key) => {}
            Key::Partition(_) => wanted.set(key.clone(), 0),
            Key::Record(place, _) => {
                wanted.set(Key::Record(place.clone(), wanted.offsets(place).end), value);
            }
            Key::Position(_, place) => wanted.set(key.clone(), shifted(model, &at_cut, key, place)),
            _ => wanted.set(key.clone(), value),
        }
    }
    wanted
}

/// Where a group goes on in the source, so that it neither skips nor repeats a record.
fn shifted(model: &Model, at_cut: &Contents, key: &Key, place: &TopicPartition) -> String {
    let Model { source, destination, .. } = model;
    let position = destination.number(key).unwrap();
    let before = (0..position).map(|offset| Key::Record(place.clone(), offset));
    let read = before.filter(|it| destination.has(it) && destination.0.get(it) != at_cut.0.get(it));
    let (read, cut, end) = (read.count(), at_cut.offsets(place).end, source.offsets(place).end);
    if read == 0 {
        position.min(cut).to_string()
    } else if end > cut && source.number(key) != Some(end) {
        "before the source's late records, and after the destination's".to_owned()
    } else {
        (end + read as i64).to_string()
    }
}

/// Whether someone has taken a setting away since the cut. Deleting data retires it instead.
fn is_withdrawn(key: &Key, at_cut: &Contents, now: &Contents) -> bool {
    let is_setting = match key {
        Key::Config(topic, _) => now.has_topic(topic),
        _ => key.topic().is_none(),
    };
    is_setting && at_cut.has(key) && !now.has(key)
}

/// The topic, if the difference is a fence on it.
fn fenced_topic(difference: &Difference) -> Option<&str> {
    match (&difference.key, difference.found.as_deref()?) {
        (Key::Config(topic, key), "78") if key == "max.message.bytes" => Some(topic),
        (Key::Acl(acl), _) if acl.principal == ANY_USER => {
            let parts = [(Permission::Deny, Operation::Write), (Permission::Allow, Operation::All)];
            parts.contains(&(acl.permission, acl.operation)).then_some(&*acl.resource_name)
        }
        _ => None,
    }
}

fn compare(wanted: &Contents, found: &Contents) -> Vec<Difference> {
    let value = |contents: &Contents, key: &Key| {
        let value = contents.0.get(key)?;
        Some(match (key, value.parse::<i64>()) {
            // All positions up to the log's start have the same records ahead of them.
            (Key::Position(_, place), Ok(it)) => it.max(wanted.offsets(place).start).to_string(),
            _ => value.clone(),
        })
    };
    let keys: BTreeSet<_> = wanted.0.keys().chain(found.0.keys()).collect();
    let pairs = keys.into_iter().map(|key| Difference {
        key: key.clone(),
        wanted: value(wanted, key),
        found: value(found, key),
    });
    pairs.filter(|it| it.wanted != it.found).collect()
}
