//! One step of a playbook, with its position and its fingerprint.

use twox_hash::XxHash3_64;

use super::action::Action;
use super::field::Field;
use super::filter::Filter;
use super::mistake::{Mistake, shortened};
use super::options::STEPS;
use super::yaml::{Node, Value};

#[derive(Debug, Clone)]
pub struct Step {
    pub name: &'static str,
    pub line: usize,
    /// Its number among all the playbook's steps. It counts from 1.
    pub number: usize,
    /// Its index among the steps of its wave, or among those outside all waves. It counts from 0.
    pub index: usize,
    /// Changes when what the step says changes, but not with its layout or its variables' values.
    pub fingerprint: String,
    /// The fingerprint of its name and its options alone.
    pub(super) own_fingerprint: String,
    pub action: Action,
    pub wave: Option<String>,
}

impl Step {
    /// Reads `- name` or `- name: options`.
    pub(super) fn read(item: Field<'_>) -> Result<Self, Mistake> {
        let line = item.line();
        let no_options = Node { line, value: Value::Empty };
        let (name, options) = match &item.node.value {
            Value::Text(name) => (name.trim(), &no_options),
            Value::Map(entries) if entries.len() == 1 => (&*entries[0].key, &entries[0].node),
            Value::Map(entries) if entries.len() > 1 => {
                let first = shortened(&entries[0].key);
                let second = shortened(&entries[1].key);
                return Err(Mistake::new(
                    entries[1].line,
                    format!("`{second}` stands beside the step `{first}`"),
                    "Indent an option further than its step's name; start a new step with `- `.",
                ));
            }
            _ => {
                let remedy = "Write `- name` or `- name: { option: value }`.";
                return Err(item.mistake("a step has no name", remedy));
            }
        };
        let &(name, read) =
            STEPS.iter().find(|(known, _)| *known == name).ok_or_else(|| unknown(line, name))?;
        let action = read(Field { name, node: options, ..item })?;
        let fingerprint = hash(name, &options.content().to_string());
        let own_fingerprint = fingerprint.clone();
        Ok(Self {
            name,
            line,
            number: 0,
            index: 0,
            fingerprint,
            own_fingerprint,
            action,
            wave: None,
        })
    }

    pub(super) fn depend_on(&mut self, text: &str) {
        self.fingerprint = hash(&self.fingerprint, text);
    }

    /// The fingerprint that it would have in a wave of this definition.
    pub fn fingerprint_in(&self, wave: &str, topics: &Filter) -> String {
        let fingerprint = hash(&self.own_fingerprint, wave);
        match self.action {
            Action::DiscoverTopics { .. } => hash(&fingerprint, &topics.to_string()),
            _ => fingerprint,
        }
    }
}

fn hash(earlier: &str, text: &str) -> String {
    format!("{:016x}", XxHash3_64::oneshot(format!("{earlier} {text}").as_bytes()))
}

fn unknown(line: usize, name: &str) -> Mistake {
    let known: Vec<_> = STEPS.iter().map(|(name, _)| *name).chain(["wave"]).collect();
    if let Some((step, _)) = name.split_once([':', ' ']).filter(|(step, _)| known.contains(step)) {
        return Mistake::new(
            line,
            format!("unexpected text after the step `{step}`"),
            format!(
                "Write `- {step}: ...` with a space after the colon; start each step with `- `."
            ),
        );
    }
    match name {
        "wave" => Mistake::new(
            line,
            "a `wave` needs options, and cannot be inside another",
            "Write `- wave: { name: first, topics: [a, b], steps: [...] }` among the top steps.",
        ),
        _ => Mistake::unknown(line, "step", name, "", &known),
    }
}
