//! Which topics and groups a mirror takes.

use std::collections::HashSet;
use std::fmt;

use ferry_metadata::records::TopicSelection;
use ferry_wire::ApiError;
use kafka_protocol::ResponseError;
use regex::{RegexSet, RegexSetBuilder};

/// Room to name 10,000 topics of 200 characters one by one.
const MAX_LIST_BYTES: usize = 2 << 20;
/// Plain names do not count: they are looked up, not compiled.
const MAX_EXPRESSIONS: usize = 1_000;
const MAX_COMPILED_BYTES: usize = 8 << 20;

/// Each cluster keeps its own of these; a copy would corrupt the destination's.
const INTERNAL_TOPICS: [&str; 6] = [
    "__cluster_metadata",
    "__consumer_offsets",
    "__mirror_state",
    "__remote_log_metadata",
    "__share_group_state",
    "__transaction_state",
];

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum FilterError {
    #[error("`{pattern}` is not a regular expression ({cause}); to match any text, write `.*`")]
    BadPattern { pattern: String, cause: String },
    #[error(
        "the list of patterns is too large (over {MAX_EXPRESSIONS} expressions or {MAX_LIST_BYTES} \
         bytes, or too complex); use fewer or simpler patterns"
    )]
    TooLarge,
}

impl From<FilterError> for ApiError {
    fn from(error: FilterError) -> Self {
        Self::new(ResponseError::InvalidRegularExpression, format!("{error}."))
    }
}

/// A comma-separated list of regular expressions, each matching whole names.
#[derive(Debug, Clone)]
pub struct Patterns {
    /// The patterns that spell a name out.
    names: HashSet<String>,
    /// Those of them with an unescaped dot, which also stands for any other character.
    dotted: Vec<String>,
    expressions: Vec<String>,
    compiled: RegexSet,
}

impl Patterns {
    pub fn parse(list: &str) -> Result<Self, FilterError> {
        if list.len() > MAX_LIST_BYTES {
            return Err(FilterError::TooLarge);
        }
        let (mut names, mut dotted, mut expressions) = (HashSet::new(), Vec::new(), Vec::new());
        for pattern in Self::split(list) {
            let name = plain_name(pattern);
            let has_wildcard = pattern.replace("\\.", "").contains('.');
            match (&name, has_wildcard) {
                (Some(_), false) => {}
                (Some(name), true) if name == pattern => dotted.push(name.clone()),
                _ => expressions.push(pattern.to_owned()),
            }
            names.extend(name);
        }
        if expressions.len() > MAX_EXPRESSIONS {
            return Err(FilterError::TooLarge);
        }
        // Alone first: `a)|(b` would pass once wrapped, and match more than whole names.
        for expression in &expressions {
            compile([expression]).map_err(|error| refusal(expression, &error))?;
        }
        let compiled = compile(expressions.iter().map(|pattern| format!("^(?:{pattern})$")))
            .map_err(|error| refusal(list, &error))?;
        Ok(Self { names, dotted, expressions, compiled })
    }

    /// The patterns of a list. Commas inside brackets, as in `a{1,3}`, separate nothing.
    pub fn split(list: &str) -> impl Iterator<Item = &str> {
        let (mut depth, mut in_class, mut escaped) = (0usize, false, false);
        let separates = move |character| {
            match character {
                _ if std::mem::take(&mut escaped) => {}
                '\\' => escaped = true,
                '[' => in_class = true,
                ']' => in_class = false,
                _ if in_class => {}
                '(' | '{' => depth += 1,
                ')' | '}' => depth = depth.saturating_sub(1),
                ',' => return depth == 0,
                _ => {}
            }
            false
        };
        list.split(separates).map(str::trim).filter(|pattern| !pattern.is_empty())
    }

    pub fn is_empty(&self) -> bool {
        self.names.is_empty() && self.expressions.is_empty()
    }

    /// The plain names in the list, in no order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.names.iter().map(String::as_str)
    }

    /// The pattern that matches `name`, a plain name before any expression.
    pub fn find(&self, name: &str) -> Option<&str> {
        let expression = || self.expressions.get(self.compiled.matches(name).iter().next()?);
        let fits = |pattern: &&String| {
            let mut characters = name.chars();
            pattern
                .chars()
                .all(|wanted| characters.next().is_some_and(|c| wanted == '.' || wanted == c))
                && characters.next().is_none()
        };
        self.names
            .get(name)
            .or_else(expression)
            .or_else(|| self.dotted.iter().find(fits))
            .map(String::as_str)
    }
}

/// The name that `pattern` spells out, whether or not its dots and dashes are escaped.
fn plain_name(pattern: &str) -> Option<String> {
    let name = pattern.replace("\\.", ".").replace("\\-", "-");
    name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte)).then_some(name)
}

fn compile(patterns: impl IntoIterator<Item: AsRef<str>>) -> Result<RegexSet, regex::Error> {
    // A group's name may hold a line break, and `.*` must not leave it behind.
    RegexSetBuilder::new(patterns).dot_matches_new_line(true).size_limit(MAX_COMPILED_BYTES).build()
}

fn refusal(pattern: &str, error: &regex::Error) -> FilterError {
    let regex::Error::Syntax(report) = error else { return FilterError::TooLarge };
    let cause = report.lines().last().unwrap_or_default().trim_start_matches("error: ");
    FilterError::BadPattern { pattern: pattern.to_owned(), cause: cause.to_owned() }
}

/// Patterns to include and to exclude. Exclusion wins.
#[derive(Debug, Clone)]
pub struct NameFilter {
    include: Patterns,
    exclude: Patterns,
    for_topics: bool,
}

/// Why a name is in or out. Displays as a phrase to follow the name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict<'a> {
    Included {
        pattern: &'a str,
    },
    Excluded {
        pattern: &'a str,
    },
    NotIncluded,
    /// It starts with two underscores and was not named in full.
    ExcludedByDefault,
    Internal,
}

impl NameFilter {
    /// Topics matching `__.*` are left out unless `include` names them in full. Kafka's internal
    /// topics are always left out.
    pub fn topics(include: &str, exclude: &str) -> Result<Self, FilterError> {
        // Spelling the default out must not take away the override that it comes with.
        let exclude: Vec<_> = Patterns::split(exclude).filter(|&each| each != "__.*").collect();
        Ok(Self { for_topics: true, ..Self::groups(include, &exclude.join(","))? })
    }

    pub fn groups(include: &str, exclude: &str) -> Result<Self, FilterError> {
        let (include, exclude) = (Patterns::parse(include)?, Patterns::parse(exclude)?);
        Ok(Self { include, exclude, for_topics: false })
    }

    pub fn include(&self) -> &Patterns {
        &self.include
    }

    pub fn verdict(&self, name: &str) -> Verdict<'_> {
        if self.for_topics && INTERNAL_TOPICS.contains(&name) {
            return Verdict::Internal;
        }
        let hidden = self.for_topics && name.starts_with("__");
        match (self.include.find(name), self.exclude.find(name)) {
            (None, _) => Verdict::NotIncluded,
            (_, Some(pattern)) => Verdict::Excluded { pattern },
            _ if hidden && !self.include.names.contains(name) => Verdict::ExcludedByDefault,
            (Some(pattern), None) => Verdict::Included { pattern },
        }
    }

    pub fn matches(&self, name: &str) -> bool {
        self.verdict(name).is_included()
    }
}

impl Verdict<'_> {
    pub fn is_included(self) -> bool {
        matches!(self, Self::Included { .. })
    }
}

impl fmt::Display for Verdict<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Included { pattern } => write!(f, "is included by `{pattern}`"),
            Self::Excluded { pattern } => write!(f, "is excluded by `{pattern}`"),
            Self::NotIncluded => f.write_str("matches no include pattern"),
            Self::ExcludedByDefault => {
                f.write_str("starts with `__`; name it in full to include it")
            }
            Self::Internal => f.write_str("is one of Kafka's internal topics"),
        }
    }
}

/// Keeps a selection from taking the `stopped` patterns again, with as little added to it as will
/// do. Returns false if nothing is left of it.
pub(crate) fn withdraw(selection: &mut TopicSelection, stopped: &str) -> bool {
    let withdrawn: HashSet<_> = Patterns::split(stopped).collect();
    let kept = Patterns::split(&selection.include).filter(|each| !withdrawn.contains(each));
    selection.include = kept.collect::<Vec<_>>().join(",");
    let Ok(filter) = NameFilter::groups(&selection.include, &selection.exclude) else {
        return true;
    };
    let mut exclude: Vec<_> = Patterns::split(&selection.exclude).collect();
    for pattern in Patterns::split(stopped) {
        let needed = match plain_name(pattern) {
            Some(name) => filter.matches(&name),
            None => !exclude.contains(&pattern),
        };
        exclude.extend(needed.then_some(pattern));
    }
    selection.exclude = exclude.join(",");
    !selection.include.is_empty()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_whole_names_and_exclusion_wins() {
        let filter = NameFilter::topics(" a|b , orders-.*,, x{1,2}", "orders-tmp.*").unwrap();
        assert_eq!(filter.verdict("orders-eu"), Verdict::Included { pattern: "orders-.*" });
        assert_eq!(filter.verdict("orders-tmp1"), Verdict::Excluded { pattern: "orders-tmp.*" });
        assert!(filter.matches("b") && filter.matches("xx"));
        for name in ["ab", "my-orders-eu", "xxx", ""] {
            assert_eq!(filter.verdict(name), Verdict::NotIncluded, "{name}");
        }
    }

    #[test]
    fn dots_in_plain_names_mean_what_they_do_in_expressions() {
        let filter = NameFilter::topics(r"app.events,app\.logs\-eu", "").unwrap();
        assert!(filter.matches("app.events") && filter.matches("app.logs-eu"));
        assert!(filter.matches("app-events"));
        assert!(!filter.matches("app-logs-eu") && !filter.matches("app-events2"));
    }

    #[test]
    fn naming_a_topic_overrides_only_the_default_exclusion() {
        let include = ".*,__connect-offsets,__consumer_offsets,__secret";
        let filter = NameFilter::topics(include, "__.*,__secret").unwrap();
        assert!(filter.matches("__connect-offsets") && filter.matches("_schemas"));
        assert_eq!(filter.verdict("__other"), Verdict::ExcludedByDefault);
        assert_eq!(filter.verdict("__secret"), Verdict::Excluded { pattern: "__secret" });
        assert_eq!(filter.verdict("__consumer_offsets"), Verdict::Internal);
        assert!(NameFilter::groups(".*", "").unwrap().matches("__consumer_offsets"));
    }

    #[test]
    fn a_stop_takes_its_topics_out_of_a_selection_once() {
        let mut selection = TopicSelection { include: "a,b-.*".into(), exclude: "x".into() };
        for _ in 0..2 {
            assert!(withdraw(&mut selection, "a,b-1,c,b-eu.*"));
            assert_eq!((&*selection.include, &*selection.exclude), ("b-.*", "x,b-1,b-eu.*"));
        }
        assert!(!withdraw(&mut selection, "b-.*"));
    }

    #[test]
    fn a_bad_pattern_is_named() {
        for pattern in ["*", "a)|(b", "(open"] {
            let error = Patterns::parse(&format!("good,{pattern}")).unwrap_err();
            assert!(error.to_string().starts_with(&format!("`{pattern}` is not")), "{error}");
        }
    }

    #[test]
    fn size_is_bounded_but_names_are_cheap() {
        let list = |suffix| (0..10_000).map(|n| format!("t{n}{suffix},")).collect::<String>();
        assert_eq!(Patterns::parse(&list("")).unwrap().find("t9999"), Some("t9999"));
        assert_eq!(Patterns::parse(&list(".*")).unwrap_err(), FilterError::TooLarge);
        assert_eq!(Patterns::parse("((a{999}){999}){999}").unwrap_err(), FilterError::TooLarge);
    }
}
