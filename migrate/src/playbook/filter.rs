//! The `topics` and `groups` of a playbook.

use std::fmt;
use std::sync::Arc;

use ferry_mirror::{FilterError, MAX_PATTERNS, NameFilter, Patterns};

use super::field::Field;
use super::mistake::Mistake;
use super::owners::Owners;
use super::yaml::Value;

/// It holds the mirror's own filter, so that both always choose the same names.
#[derive(Debug, Clone)]
pub struct Filter {
    /// The patterns are joined by commas, as the mirror takes them.
    pub include: Arc<str>,
    pub exclude: Arc<str>,
    /// These are the patterns alone. A wave gets fewer topics than they match, so ask
    /// [`Self::matches`].
    pub patterns: Arc<NameFilter>,
    /// A wave's filter knows who gets which topic, and this wave's index.
    share: Option<(Arc<Owners>, usize)>,
}

type Compile = fn(&str, &str) -> Result<NameFilter, FilterError>;

impl Filter {
    pub(super) fn topics(field: Option<Field<'_>>) -> Result<Self, Mistake> {
        let filter = Self::read(field, NameFilter::topics)?;
        match field {
            Some(field) if filter.include.is_empty() => Err(field.mistake(
                "`include` is empty, so no topic would be migrated",
                "List some topics, or write `include: [\".*\"]` for all.",
            )),
            _ => Ok(filter),
        }
    }

    pub(super) fn groups(field: Option<Field<'_>>) -> Result<Self, Mistake> {
        let filter = Self::read(field, NameFilter::groups)?;
        match field {
            Some(field) if filter.include.is_empty() => Err(field.mistake(
                "`include` is empty",
                "List some groups, or write `exclude: [\".*\"]` to migrate none.",
            )),
            _ => Ok(filter),
        }
    }

    /// Takes just these topics.
    pub fn of_names<'a>(topics: impl IntoIterator<Item = &'a str>) -> Result<Self, FilterError> {
        Self::compile(&list_of_names(topics), "", NameFilter::topics)
    }

    pub fn matches(&self, name: &str) -> bool {
        match &self.share {
            Some((owners, index)) => owners.of(name) == Some(*index),
            None => self.patterns.matches(name),
        }
    }

    /// A wave's own patterns, or else these. The exclusions stay. `room` is how many more
    /// patterns the waves may have.
    pub(super) fn of_wave(
        &self,
        field: Option<Field<'_>>,
        room: &mut usize,
    ) -> Result<Self, Mistake> {
        let list = match field {
            None => return Ok(self.clone()),
            Some(map) if matches!(map.node.value, Value::Map(_)) => {
                map.keys(&["include"])?.required("include", "[a, b]")?
            }
            Some(list) => list,
        };
        let Names(include, own) = names(list)?;
        *room = room.checked_sub(Patterns::split(&include).count()).ok_or_else(|| {
            let problem = format!("the waves have over {MAX_PATTERNS} names and patterns in all");
            list.mistake(problem, "Use wider patterns, or move the rest with a second playbook.")
        })?;
        let patterns = Arc::new(self.patterns.including(own));
        Ok(Self { include: include.into(), patterns, ..self.clone() })
    }

    pub(super) fn shared_out(&self, owners: &Arc<Owners>, index: usize) -> Self {
        Self { share: Some((owners.clone(), index)), ..self.clone() }
    }

    fn compile(include: &str, exclude: &str, compile: Compile) -> Result<Self, FilterError> {
        let patterns = Arc::new(compile(include, exclude)?);
        Ok(Self { include: include.into(), exclude: exclude.into(), patterns, share: None })
    }

    fn read(field: Option<Field<'_>>, compile: Compile) -> Result<Self, Mistake> {
        let Some(field) = field else {
            return Ok(Self::compile(".*", "", compile).expect("the default is valid"));
        };
        let keys = field.keys(&["include", "exclude"])?;
        let include = keys.or("include", ".*".to_owned(), patterns)?;
        let exclude = keys.or("exclude", String::new(), patterns)?;
        Self::compile(&include, &exclude, compile).map_err(|error| {
            let lists = ["include", "exclude"].into_iter().filter_map(|key| keys.get(key));
            let line = lists.filter_map(|list| line_of(list, &error)).next();
            bad_pattern(line.unwrap_or(field.line()), &error)
        })
    }
}

impl fmt::Display for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}`", self.include)?;
        if self.exclude.is_empty() { Ok(()) } else { write!(f, " except `{}`", self.exclude) }
    }
}

/// Returns patterns that match just these topics.
pub fn list_of_names<'a>(topics: impl IntoIterator<Item = &'a str>) -> String {
    topics.into_iter().map(|topic| topic.replace('.', r"\.")).collect::<Vec<_>>().join(",")
}

/// A list of patterns that must not be empty.
pub(super) fn names(list: Field<'_>) -> Result<Names, Mistake> {
    let text = patterns(list)?;
    if text.is_empty() {
        return Err(list.mistake(format!("`{}` is empty", list.name), "List some, or remove it."));
    }
    let compiled = Patterns::parse(&text)
        .map_err(|error| bad_pattern(line_of(list, &error).unwrap_or(list.line()), &error))?;
    Ok(Names(text, compiled))
}

/// The list as one text, which is yet to be parsed.
fn patterns(list: Field<'_>) -> Result<String, Mistake> {
    let mut patterns = Vec::new();
    for item in list.items()? {
        let text = item.text()?;
        // Such a pattern is valid and matches nothing, so an exclusion would fail in silence.
        if text.contains(['“', '”', '‘', '’']) {
            return Err(item.mistake("a pattern has curly quotes", "Use plain quotes: \" or '."));
        }
        // An open bracket would swallow the items after it.
        if Patterns::split(&format!("{text},next")).last() != Some("next") {
            Patterns::parse(&text).map_err(|error| bad_pattern(item.line(), &error))?;
        }
        patterns.extend(Patterns::split(&text).map(str::to_owned));
    }
    Ok(patterns.join(","))
}

/// The line of the pattern that the error is about, if this list has it.
fn line_of(list: Field<'_>, error: &FilterError) -> Option<usize> {
    let pattern = match error {
        FilterError::BadPattern { pattern, .. }
        | FilterError::TooComplex { pattern }
        | FilterError::TooAlike { pattern } => pattern,
        FilterError::TooLarge | FilterError::TooHeavy => return None,
    };
    let has_it = |text: String| Patterns::split(&text).any(|it| it == pattern);
    Some(list.items().ok()?.into_iter().find(|item| item.text().is_ok_and(has_it))?.line())
}

pub(super) fn bad_pattern(line: usize, error: &FilterError) -> Mistake {
    let remedy = match error {
        FilterError::BadPattern { pattern, cause } => {
            return Mistake::new(
                line,
                format!("`{pattern}` is not a regular expression: {cause}"),
                "A pattern matches a whole name, and `.*` stands for any text, as in \"orders-.*\".",
            );
        }
        FilterError::TooLarge => "Use patterns in place of long lists of names.",
        FilterError::TooComplex { .. } | FilterError::TooHeavy => {
            "Write `+` or `*` in place of large counts."
        }
        FilterError::TooAlike { .. } => "Join them, or spell out the text that tells them apart.",
    };
    Mistake::new(line, error.to_string(), remedy)
}

/// Patterns, with the text that they were made from.
#[derive(Debug, Clone)]
pub struct Names(pub String, pub Patterns);

impl PartialEq for Names {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl Names {
    pub fn matches(&self, name: &str) -> bool {
        self.1.find(name).is_some()
    }
}
