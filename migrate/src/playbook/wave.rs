//! Waves: parts of one mirror, each of which is cut over by itself.

use std::ops::Range;
use std::sync::Arc;

use ferry_mirror::{FilterError, MAX_PATTERNS, PatternLists};

use super::field::Field;
use super::filter::{Filter, bad_pattern};
use super::mistake::Mistake;
use super::owners::{Lists, Owners};
use super::read_name;
use super::step::Step;
use super::yaml::Value;

/// A command that is about all of them holds a lock, and so an open file, for each.
pub const MAX_WAVES: usize = 500;
pub const MAX_OWNER_LENGTH: usize = 200;

#[derive(Debug, Clone)]
pub struct Wave {
    pub name: String,
    /// The team that it belongs to.
    pub owner: Option<String>,
    pub topics: Filter,
    pub groups: Filter,
    /// It takes whatever the other waves leave.
    pub is_rest: bool,
    /// It has a `groups` of its own.
    pub lists_groups: bool,
    /// Where its steps stand among the playbook's.
    pub steps: Range<usize>,
}

/// Reads `steps`, and puts each wave's own steps in its place.
pub(super) fn read_steps(
    list: Field<'_>,
    topics: &Filter,
    groups: &Filter,
) -> Result<(Vec<Step>, Vec<Wave>), Mistake> {
    let mut steps = Vec::new();
    let mut waves = Vec::new();
    let mut shared = 0..;
    let mut room = MAX_PATTERNS;
    for item in list.items()? {
        let Some(options) = wave_options(item) else {
            let index = shared.next().expect("the range has no end");
            steps.push(Step { number: steps.len() + 1, index, ..Step::read(item)? });
            continue;
        };
        let keys = options.keys(&["name", "owner", "topics", "groups", "steps"])?;
        let name = read_name(keys.required("name", "first")?)?;
        refuse_after(&waves, &name, item)?;
        let own = keys.required("steps", "[wait_for_zero_lag, stop_mirror]")?;
        let items = own.items()?;
        if items.is_empty() {
            return Err(own.mistake("a wave has no steps", "List some, or remove the wave."));
        }
        let wave = Wave {
            owner: keys.get("owner").map(read_owner).transpose()?,
            topics: topics.of_wave(keys.get("topics"), &mut room)?,
            groups: groups.of_wave(keys.get("groups"), &mut room)?,
            is_rest: keys.get("topics").is_none(),
            lists_groups: keys.get("groups").is_some(),
            steps: steps.len()..steps.len() + items.len(),
            name,
        };
        let definition = wave.definition(&wave.topics.exclude);
        for (index, item) in items.into_iter().enumerate() {
            let number = steps.len() + 1;
            let wave = Some(wave.name.clone());
            let mut step = Step { number, index, wave, ..Step::read(item)? };
            step.depend_on(&definition);
            steps.push(step);
        }
        waves.push(wave);
    }
    Ok((steps, waves))
}

/// The owners by the playbook alone: a topic is in the first wave that matches it.
pub(super) fn owners(waves: &[Wave], line: usize) -> Result<Owners, Mistake> {
    Ok(Owners::new(lists(waves).map_err(|error| bad_pattern(line, &error))?))
}

/// Gives each wave the topics that `owners` says.
pub(super) fn share_out(waves: &[Wave], owners: &Arc<Owners>) -> Arc<[Wave]> {
    let shared = waves.iter().enumerate().map(|(index, wave)| Wave {
        topics: wave.topics.shared_out(owners, index),
        ..wave.clone()
    });
    shared.collect()
}

impl Wave {
    /// What its steps' fingerprints depend on, if it takes no topic that `exclude` matches.
    pub fn definition(&self, exclude: &str) -> String {
        let except =
            if exclude.is_empty() { String::new() } else { format!(" except `{exclude}`") };
        format!("{} `{}`{except} {}", self.name, self.topics.include, self.groups)
    }
}

fn read_owner(field: Field<'_>) -> Result<String, Mistake> {
    let owner = field.verbatim()?.replace(char::is_control, " ").trim().to_owned();
    if owner.chars().count() > MAX_OWNER_LENGTH {
        let remedy = format!("Name the team in up to {MAX_OWNER_LENGTH} characters.");
        return Err(field.mistake("`owner` is too long", remedy));
    }
    Ok(owner)
}

fn wave_options(item: Field<'_>) -> Option<Field<'_>> {
    match &item.node.value {
        Value::Map(entries) if entries.len() == 1 && entries[0].key == "wave" => {
            Some(item.child(&entries[0]))
        }
        _ => None,
    }
}

fn refuse_after(earlier: &[Wave], name: &str, item: Field<'_>) -> Result<(), Mistake> {
    if earlier.len() == MAX_WAVES {
        let problem = format!("a playbook has at most {MAX_WAVES} waves");
        return Err(item.mistake(problem, "Join some, or move the rest with a second playbook."));
    }
    if earlier.iter().any(|wave| wave.name == name) {
        return Err(item.mistake(format!("two waves are named `{name}`"), "Rename one."));
    }
    match earlier.iter().find(|wave| wave.is_rest) {
        Some(rest) => Err(item.mistake(
            format!("the wave `{}` leaves no topic for `{name}`", rest.name),
            "Give `topics` to every wave but the last.",
        )),
        None => Ok(()),
    }
}

/// Whether work that is limited to the `chosen` wave includes `wave`. If none is chosen, the work
/// includes every wave, and what is outside all waves.
pub fn covers(chosen: Option<impl AsRef<str>>, wave: Option<impl AsRef<str>>) -> bool {
    chosen.is_none_or(|chosen| wave.is_some_and(|wave| wave.as_ref() == chosen.as_ref()))
}

/// Like [`covers`], but what is outside all waves counts for each of them.
pub fn concerns(chosen: Option<impl AsRef<str>>, wave: Option<impl AsRef<str>>) -> bool {
    wave.is_none() || covers(chosen, wave)
}

fn lists(waves: &[Wave]) -> Result<Lists, FilterError> {
    let all = || waves.iter().enumerate();
    let topics = all().filter(|(_, wave)| !wave.is_rest);
    let groups = all().filter(|(_, wave)| wave.lists_groups);
    Ok(Lists {
        topics: PatternLists::new(topics.map(|(at, it)| (at, it.topics.patterns.include())))?,
        groups: PatternLists::new(groups.map(|(at, it)| (at, it.groups.patterns.include())))?,
        rest: waves.iter().position(|wave| wave.is_rest),
        filters: waves.iter().map(|wave| wave.topics.patterns.clone()).collect(),
    })
}
