//! Reads typed values out of the YAML tree, expanding `${VARIABLE}` on the way.

use std::time::Duration;

use bytesize::ByteSize;

use super::mistake::{Mistake, shortened};
use super::yaml::{MapEntry, Node, Value};

/// This is above any real wait, and far below what would overflow a deadline.
const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// Looks a variable up.
pub type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

/// The codes of findings that a playbook may name.
#[derive(Default)]
pub struct KnownCodes {
    pub in_accept: Vec<&'static str>,
    pub in_ignore: Vec<&'static str>,
}

/// A node, and the name by which messages call it.
#[derive(Clone, Copy)]
pub struct Field<'a> {
    pub name: &'a str,
    pub node: &'a Node,
    pub environment: Environment<'a>,
    pub codes: &'a KnownCodes,
}

impl<'a> Field<'a> {
    pub fn line(self) -> usize {
        self.node.line
    }

    pub fn mistake(self, problem: impl Into<String>, remedy: impl Into<String>) -> Mistake {
        Mistake::new(self.line(), problem, remedy)
    }

    pub fn child(self, entry: &'a MapEntry) -> Self {
        Self { name: &entry.key, node: &entry.node, ..self }
    }

    /// The text as it was typed, with no variable expanded.
    pub fn verbatim(self) -> Result<&'a str, Mistake> {
        match &self.node.value {
            Value::Text(text) if !text.trim().is_empty() => Ok(text),
            Value::Text(_) | Value::Empty => {
                Err(self.mistake(format!("`{}` has no value", self.name), "Give it one."))
            }
            Value::List(_) | Value::Map(_) => Err(self.mistake(
                format!("`{}` takes one value, not a list or a map", self.name),
                "Put a value that contains \": \" or starts with a bracket in quotes.",
            )),
        }
    }

    pub fn text(self) -> Result<String, Mistake> {
        self.expand(self.verbatim()?)
    }

    /// Reads a setting, for which an empty text is a value too.
    pub fn text_or_nothing(self) -> Result<String, Mistake> {
        match &self.node.value {
            Value::Text(text) => self.expand(text),
            _ => self.text(),
        }
    }

    pub fn flag(self) -> Result<bool, Mistake> {
        let text = self.text()?;
        match text.to_lowercase().as_str() {
            "true" | "yes" | "on" => Ok(true),
            "false" | "no" | "off" => Ok(false),
            _ => Err(self.not_a(&text, "true or false", "Write `true` or `false`.")),
        }
    }

    pub fn count(self) -> Result<i64, Mistake> {
        let text = self.text()?;
        let number = text.replace('_', "").parse().ok().filter(|number| *number >= 0);
        number.ok_or_else(|| self.not_a(&text, "a whole number", "Write digits alone, like 10000."))
    }

    pub fn duration(self) -> Result<Duration, Mistake> {
        const REMEDY: &str = "Write a number and a unit, like 500ms, 30s, 5m or 6h.";
        let text = self.text()?;
        // The text is made lower case, since `5M` means five minutes to everyone but the parser.
        match humantime::parse_duration(&text.to_lowercase()) {
            Ok(duration) if duration <= MAX_DURATION => Ok(duration),
            Ok(_) => Err(self.not_a(&text, "a duration of at most a year", REMEDY)),
            Err(_) => Err(self.not_a(&text, "a duration", REMEDY)),
        }
    }

    /// Returns a list's items. One value alone is a list of one.
    pub fn items(self) -> Result<Vec<Self>, Mistake> {
        match &self.node.value {
            Value::Empty => Ok(Vec::new()),
            Value::Text(_) => Ok(vec![self]),
            Value::List(items) => Ok(items.iter().map(|node| Self { node, ..self }).collect()),
            Value::Map(_) => Err(self.mistake(
                format!("`{}` takes a list, not a map", self.name),
                "Start each item with `- `.",
            )),
        }
    }

    /// A map's entries, whatever their keys.
    pub fn entries(self, example: &str) -> Result<&'a [MapEntry], Mistake> {
        match &self.node.value {
            Value::Empty => Ok(&[]),
            Value::Map(entries) => Ok(entries),
            Value::Text(_) | Value::List(_) => Err(self.mistake(
                format!("`{}` takes keys with values", self.name),
                format!("Write `{example}: ...` inside it, with a space after the colon."),
            )),
        }
    }

    /// A map whose keys must be among `known`.
    pub fn keys(self, known: &[&str]) -> Result<CheckedMap<'a>, Mistake> {
        let entries = self.entries(known.first().unwrap_or(&"key"))?;
        let Some(unknown) = entries.iter().find(|entry| !known.contains(&entry.key.as_str()))
        else {
            return Ok(CheckedMap { map: self, entries });
        };
        let within = format!(" in `{}`", self.name);
        Err(Mistake::unknown(unknown.line, "key", &unknown.key, &within, known))
    }

    fn not_a(self, text: &str, kind: &str, remedy: &str) -> Mistake {
        self.mistake(format!("`{}` must be {kind}, not `{}`", self.name, shortened(text)), remedy)
    }

    /// Expanding after parsing means that a variable's value is never read as YAML.
    fn expand(self, text: &str) -> Result<String, Mistake> {
        let mut expanded = String::new();
        let mut rest = text;
        while let Some((before, after)) = rest.split_once("${") {
            let (name, after) = after.split_once('}').ok_or_else(|| {
                self.mistake("`${` has no closing `}`", "Write a variable as ${NAME}.")
            })?;
            expanded.push_str(before);
            expanded.push_str(&self.variable(name)?);
            rest = after;
        }
        expanded.push_str(rest);
        Ok(expanded.trim().to_owned())
    }

    fn variable(self, name: &str) -> Result<String, Mistake> {
        // These belong to the broker, which resolves them in a mirror's settings.
        if ["env:", "file:", "dir:"].iter().any(|provider| name.starts_with(provider)) {
            return Ok(format!("${{{name}}}"));
        }
        if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
            return Err(self.mistake(
                format!("`${{{}}}` is not a variable", shortened(name)),
                "A name has only letters, digits and `_`, and takes no default value.",
            ));
        }
        let state = match (self.environment)(name) {
            Some(value) if !value.trim().is_empty() => return Ok(value),
            Some(_) => "empty",
            None => "not set",
        };
        Err(self.mistake(
            format!("the variable {name} is {state}"),
            format!("Run `export {name}=...` first, or write the value here."),
        ))
    }

    /// Reads a finding's code, which must be one of `known`.
    pub fn code(self, known: &[&'static str]) -> Result<&'static str, Mistake> {
        let name = self.text()?;
        let code = known.iter().copied().find(|code| *code == name);
        code.ok_or_else(|| Mistake::unknown(self.line(), "finding", &name, "", known))
    }
}

/// A map whose keys have been checked.
pub struct CheckedMap<'a> {
    map: Field<'a>,
    entries: &'a [MapEntry],
}

impl<'a> CheckedMap<'a> {
    pub fn get(&self, key: &str) -> Option<Field<'a>> {
        self.entries.iter().find(|entry| entry.key == key).map(|entry| self.map.child(entry))
    }

    pub fn required(&self, key: &str, example: &str) -> Result<Field<'a>, Mistake> {
        self.get(key).ok_or_else(|| {
            let problem = format!("`{}` has no `{key}`", self.map.name);
            self.map.mistake(problem, format!("Add `{key}: {example}`."))
        })
    }

    pub fn or<T>(
        &self,
        key: &str,
        default: T,
        read: impl FnOnce(Field<'a>) -> Result<T, Mistake>,
    ) -> Result<T, Mistake> {
        self.get(key).map_or(Ok(default), read)
    }
}

/// Reads a size like `500kB`, `1.5 GiB` or `1000`. Zero is refused.
pub fn parse_bytes(text: &str) -> Option<u64> {
    let size: ByteSize = text.trim().replace('_', "").parse().ok()?;
    Some(size.as_u64()).filter(|size| (1..ByteSize::eb(1).as_u64()).contains(size))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_in_bytes_and_above_zero() {
        let sizes = ["1.5 KiB", "50MB", "9", "1_000 kb"].map(parse_bytes);
        assert_eq!(sizes, [1_536, 50_000_000, 9, 1_000_000].map(Some));
        for text in ["0", "-1", "5Mbps", "5Mbit", "1,5MB", "inf", "", "99999999999999999999GB"] {
            assert_eq!(parse_bytes(text), None, "{text}");
        }
    }
}
