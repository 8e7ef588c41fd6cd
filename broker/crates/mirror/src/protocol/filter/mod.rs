//! Which topics and groups a mirror takes.

mod expression;
mod index;
mod patterns;

use std::collections::HashSet;
use std::fmt;

use ferry_metadata::records::TopicSelection;
use ferry_wire::ApiError;
use kafka_protocol::ResponseError;

use expression::MAX_WEIGHT;
use index::{MAX_ALIKE, MAX_TOTAL_WEIGHT};
use patterns::{MAX_LIST_BYTES, plain_name};
pub use patterns::{MAX_PATTERNS, PatternLists, Patterns};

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
        "the list is too large: it may have {MAX_PATTERNS} names and patterns, in {MAX_LIST_BYTES} \
         bytes"
    )]
    TooLarge,
    #[error("`{pattern}` is too complex: its repetitions come to over {MAX_WEIGHT} characters")]
    TooComplex { pattern: String },
    #[error(
        "the patterns are too complex: their repetitions come to over {MAX_TOTAL_WEIGHT} characters"
    )]
    TooHeavy,
    #[error("over {MAX_ALIKE} patterns have the same fixed text as `{pattern}`")]
    TooAlike { pattern: String },
}

impl From<FilterError> for ApiError {
    fn from(error: FilterError) -> Self {
        Self::new(ResponseError::InvalidRegularExpression, format!("{error}."))
    }
}

/// Patterns to include and to exclude. Exclusion wins.
#[derive(Debug, Clone)]
pub struct NameFilter {
    include: Patterns,
    exclude: Patterns,
    for_topics: bool,
}

/// Why a name is in or out. It displays as a phrase to follow the name.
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

    pub fn exclude(&self) -> &Patterns {
        &self.exclude
    }

    /// The same exclusions, with other patterns to include.
    pub fn including(&self, include: Patterns) -> Self {
        Self { include, ..self.clone() }
    }

    pub fn verdict(&self, name: &str) -> Verdict<'_> {
        if self.for_topics && INTERNAL_TOPICS.contains(&name) {
            return Verdict::Internal;
        }
        let hidden = self.for_topics && name.starts_with("__");
        match (self.include.find(name), self.exclude.find(name)) {
            (None, _) => Verdict::NotIncluded,
            (_, Some(pattern)) => Verdict::Excluded { pattern },
            _ if hidden && !self.include.has_name(name) => Verdict::ExcludedByDefault,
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
    let mut excluded: HashSet<_> = exclude.iter().copied().collect();
    for pattern in Patterns::split(stopped) {
        let needed = match plain_name(pattern) {
            Some(name) => filter.matches(&name),
            None => excluded.insert(pattern),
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
    fn size_and_complexity_are_bounded() {
        let list = |size, pattern: &str| {
            let all = (0..size).map(|n: usize| pattern.replace('N', &n.to_string()) + ",");
            Patterns::parse(&all.collect::<String>())
        };
        assert_eq!(list(20_000, "tN").unwrap().find("t9999"), Some("t9999"));
        assert_eq!(list(20_000, "tN-.*").unwrap().find("t19999-x"), Some("t19999-.*"));
        assert_eq!(list(100_001, "tN.*").unwrap_err(), FilterError::TooLarge);
        assert_eq!(list(100, "N(a{400}){400}").unwrap_err(), FilterError::TooHeavy);
        assert!(matches!(list(1_002, ".{1,N}"), Err(FilterError::BadPattern { .. })));
        assert!(matches!(list(1_002, ".{0,N}x"), Err(FilterError::TooAlike { .. })));
        assert!(matches!(list(1, "((a{999}){999}){999}"), Err(FilterError::TooComplex { .. })));
        let doubling = "(a|bc)".repeat(200);
        assert!(list(1, &doubling).unwrap().find(&"abc".repeat(100)).is_some());
    }
}
