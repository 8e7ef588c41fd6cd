//! Waves: parts of one mirror that are cut over one after another.

use super::field::Field;
use super::filter::Filter;
use super::mistake::Mistake;
use super::step::Step;
use super::yaml::Value;

#[derive(Debug, Clone)]
pub struct Wave {
    pub name: String,
    pub topics: Filter,
    pub groups: Filter,
    /// It takes whatever the earlier waves left.
    pub is_rest: bool,
}

/// Reads `steps`, and puts each wave's own steps in its place.
pub(super) fn read_steps(
    list: Field<'_>,
    topics: &Filter,
    groups: &Filter,
) -> Result<(Vec<Step>, Vec<Wave>), Mistake> {
    let (mut steps, mut waves) = (Vec::new(), Vec::new());
    for item in list.items()? {
        let Some(options) = wave_options(item) else {
            steps.push(Step::read(item)?);
            continue;
        };
        let keys = options.keys(&["name", "topics", "groups", "steps"])?;
        let name = super::read_name(keys.required("name", "first")?)?;
        refuse_after(&waves, &name, item)?;
        let earlier = waves.iter().map(|wave| &wave.topics);
        let wave = Wave {
            topics: topics.topics_of_wave(keys.get("topics"), earlier, item.line())?,
            groups: groups.groups_of_wave(keys.get("groups"), item.line())?,
            is_rest: keys.get("topics").is_none(),
            name,
        };
        let own = keys.required("steps", "[wait_for_zero_lag, stop_mirror]")?;
        if own.items()?.is_empty() {
            return Err(own.mistake("a wave has no steps", "List some, or remove the wave."));
        }
        for item in own.items()? {
            let mut step = Step::read(item)?;
            step.depend_on(&format!("{} {} {}", wave.name, wave.topics, wave.groups));
            steps.push(Step { wave: Some(wave.name.clone()), ..step });
        }
        waves.push(wave);
    }
    Ok((steps, waves))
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
