//! The `topics` and `groups` of a playbook.

use std::fmt;

use ferry_mirror::{FilterError, NameFilter, Patterns};

use super::field::Field;
use super::mistake::Mistake;
use super::step::Names;
use super::yaml::Value;

/// The mirror's own filter, so that both always choose the same names.
#[derive(Debug, Clone)]
pub struct Filter {
    /// Patterns joined by commas, as the mirror takes them.
    pub include: String,
    pub exclude: String,
    pub names: NameFilter,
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

    /// A wave's topics, less what this filter excludes and what the `earlier` waves take.
    pub(super) fn topics_of_wave<'a>(
        &'a self,
        field: Option<Field<'_>>,
        earlier: impl Iterator<Item = &'a Self>,
        line: usize,
    ) -> Result<Self, Mistake> {
        self.less(self.included(field)?, earlier).map_err(|error| bad_pattern(line, &error))
    }

    pub(super) fn less<'a>(
        &'a self,
        include: String,
        earlier: impl Iterator<Item = &'a Self>,
    ) -> Result<Self, FilterError> {
        let taken = earlier.map(|filter| &*filter.include);
        let exclude = [&*self.exclude].into_iter().chain(taken).filter(|it| !it.is_empty());
        let exclude = exclude.collect::<Vec<_>>().join(",");
        Ok(Self { names: NameFilter::topics(&include, &exclude)?, include, exclude })
    }

    pub(super) fn groups_of_wave(
        &self,
        field: Option<Field<'_>>,
        line: usize,
    ) -> Result<Self, Mistake> {
        let (include, exclude) = (self.included(field)?, self.exclude.clone());
        let names = NameFilter::groups(&include, &exclude).map_err(|it| bad_pattern(line, &it))?;
        Ok(Self { include, exclude, names })
    }

    /// A wave's own patterns, or else these.
    fn included(&self, field: Option<Field<'_>>) -> Result<String, Mistake> {
        Ok(match field {
            None => self.include.clone(),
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
        let names = compile(&include, &exclude)
            .map_err(|error| bad_pattern(field.map_or(1, Field::line), &error))?;
        Ok(Self { include, exclude, names })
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

fn bad_pattern(line: usize, error: &FilterError) -> Mistake {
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
