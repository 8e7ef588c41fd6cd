//! Whether the playbook's patterns select the topics that they were meant to.

use ferry_mirror::NameFilter;

use super::facts::Topics;
use crate::failure::{Failure, Result};
use crate::finding::Finding;
use crate::playbook::{Filter, Playbook};

/// A pattern may be there for topics to come, but a plain name that is missing is a typo or a
/// missing permission, and would leave a topic behind.
pub fn refuse_missing(filter: &Filter, is_known: impl Fn(&str) -> bool) -> Result<()> {
    let mut missing: Vec<_> = filter.patterns.include().names().collect();
    missing.retain(|name| !is_known(name));
    if !missing.is_empty() {
        missing.sort_unstable();
        let what = "is named in `include`, but the source does not show it";
        return Err(Failure::found("the playbook names topics that the source does not show")
            .findings(missing.into_iter().map(|name| Finding::of_topic(name, what)).collect())
            .remedy("Correct `topics`, or let this client describe them."));
    }
    Ok(())
}

/// A warning for each pattern that matches none of the topics.
pub fn unmatched_patterns(filter: &Filter, topics: &Topics) -> Vec<String> {
    let names = || topics.keys().map(String::as_str);
    let mut unmatched = filter.patterns.include().unmatched(names());
    // An exclusion may well match nothing, but `tmp-*` was surely meant as a wildcard.
    let excluded = filter.patterns.exclude().unmatched(names()).into_iter();
    unmatched.extend(excluded.filter(|it| it.replace(".*", "").contains('*')));
    unmatched.into_iter().map(matches_nothing).collect()
}

pub fn matches_nothing(pattern: &str) -> String {
    format!("the pattern `{pattern}` matches no topic (any text is `.*`)")
}

/// A mirror takes any topic that is named in full, but for Kafka's own.
pub fn is_application_topic(topic: &str) -> bool {
    !topic.starts_with("__") || NameFilter::topics(topic, "").is_ok_and(|it| it.matches(topic))
}

pub fn nothing_selected(playbook: &Playbook) -> Failure {
    let topics = &playbook.topics;
    let message = match &playbook.wave {
        Some(wave) => {
            format!("no topic on the source matches {topics} and is left for wave {wave}")
        }
        None => format!("no topic on the source matches {topics}"),
    };
    Failure::found(message).remedy(
        "Correct `topics`, and check that this client may describe them. A pattern is a \
             regular expression for a whole name, like \"orders-.*\".",
    )
}
