//! The `topics` and `groups` of a playbook.

use std::fmt;
use std::sync::Arc;

use ferry_mirror::{FilterError, NameFilter, Patterns};

use super::field::Field;
use super::mistake::Mistake;
use super::owners::Owners;
use super::step::Names;
use super::yaml::Value;

/// It holds the mirror's own filter, so that both always choose the same names.
#[derive(Debug, Clone)]
pub struct Filter {
    /// Patterns joined by commas, as the mirror takes them.
    pub include: Arc<str>,
    pub exclude: Arc<str>,
    /// These patterns alone. A wave gets fewer topics than they match, so ask [`Self::matches`].
    pub patterns: Arc<NameFilter>,
    /// For a wave's topics: who gets which topic, and this wave's place.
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

    /// Takes every name, internal topics' too.
    pub fn everything() -> Self {
        Self::groups(None).expect("the default is valid")
    }

    /// Takes just these topics.
    pub fn of_names<'a>(topics: impl IntoIterator<Item = &'a str>) -> Result<Self, FilterError> {
        Self::compile(&list_of_names(topics), "", NameFilter::topics)
    }

    pub fn matches(&self, name: &str) -> bool {
        match &self.share {
            Some((owners, place)) => owners.of(name) == Some(*place),
            None => self.patterns.matches(name),
        }
    }

    /// The patterns of a wave's `topics`, or else these.
    pub(super) fn topics_of_wave(
        &self,
        field: Option<Field<'_>>,
        line: usize,
    ) -> Result<Self, Mistake> {
        let own = Self::compile(&self.included(field)?, "", NameFilter::topics);
        Ok(Self { exclude: self.exclude.clone(), ..own.map_err(|it| bad_pattern(line, &it))? })
    }

    pub(super) fn shared_out(&self, owners: &Arc<Owners>, place: usize) -> Self {
        Self { share: Some((owners.clone(), place)), ..self.clone() }
    }

    pub(super) fn groups_of_wave(
        &self,
        field: Option<Field<'_>>,
        line: usize,
    ) -> Result<Self, Mistake> {
        if field.is_none() {
            return Ok(self.clone());
        }
        Self::compile(&self.included(field)?, &self.exclude, NameFilter::groups)
            .map_err(|it| bad_pattern(line, &it))
    }

    fn compile(include: &str, exclude: &str, compile: Compile) -> Result<Self, FilterError> {
        let patterns = Arc::new(compile(include, exclude)?);
        Ok(Self { include: include.into(), exclude: exclude.into(), patterns, share: None })
    }

    /// A wave's own patterns, or else these.
    fn included(&self, field: Option<Field<'_>>) -> Result<String, Mistake> {
        Ok(match field {
            None => self.include.to_string(),
            Some(map) if matches!(map.node.value, Value::Map(_)) => {
                names(map.keys(&["include"])?.required("include", "[a, b]")?)?.0
            }
            Some(list) => names(list)?.0,
        })
    }

    fn read(field: Option<Field<'_>>, compile: Compile) -> Result<Self, Mistake> {
        let (mut include, mut exclude) = (".*".to_owned(), String::new());
        if let Some(field) = field {
            let keys = field.keys(&["include", "exclude"])?;
            include = keys.or("include", include, patterns)?;
            exclude = keys.or("exclude", exclude, patterns)?;
        }
        Self::compile(&include, &exclude, compile)
            .map_err(|error| bad_pattern(field.map_or(1, Field::line), &error))
    }
}

impl fmt::Display for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}`", self.include)?;
        if self.exclude.is_empty() { Ok(()) } else { write!(f, " except `{}`", self.exclude) }
    }
}

/// Patterns that match just these topics.
pub fn list_of_names<'a>(topics: impl IntoIterator<Item = &'a str>) -> String {
    topics.into_iter().map(|topic| topic.replace('.', r"\.")).collect::<Vec<_>>().join(",")
}

/// A list of patterns that must not be empty.
pub(super) fn names(list: Field<'_>) -> Result<Names, Mistake> {
    let text = patterns(list)?;
    if text.is_empty() {
        return Err(list.mistake(format!("`{}` is empty", list.name), "List some, or remove it."));
    }
    let compiled = Patterns::parse(&text).map_err(|error| bad_pattern(list.line(), &error))?;
    Ok(Names(text, compiled))
}

fn patterns(list: Field<'_>) -> Result<String, Mistake> {
    let mut patterns = Vec::new();
    for item in list.items()? {
        let text = item.text()?;
        // Such a pattern is valid and matches nothing, so an exclusion would fail in silence.
        if text.contains(['“', '”', '‘', '’']) {
            return Err(item.mistake("a pattern has curly quotes", "Use plain quotes: \" or '."));
        }
        Patterns::parse(&text).map_err(|error| bad_pattern(item.line(), &error))?;
        patterns.extend(Patterns::split(&text).map(str::to_owned));
    }
    Ok(patterns.join(","))
}

pub(super) fn bad_pattern(line: usize, error: &FilterError) -> Mistake {
    match error {
        FilterError::BadPattern { pattern, cause } => Mistake::new(
            line,
            format!("`{pattern}` is not a regular expression: {cause}"),
            "A pattern matches a whole name, and `.*` stands for any text, as in \"orders-.*\".",
        ),
        FilterError::TooLarge => Mistake::new(
            line,
            "the patterns are too many or too complex",
            "Use fewer or simpler patterns.",
        ),
    }
}
