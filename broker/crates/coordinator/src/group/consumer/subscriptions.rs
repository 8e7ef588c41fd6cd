//! From what members subscribe to, by name or by pattern, to a target for each.

use std::collections::BTreeSet;
use std::sync::Arc;

use ferry_wire::fields::Writer;
use regex::{Regex, RegexBuilder};
use twox_hash::XxHash3_64;

use super::assignors::{Subscriber, assign};
use super::{ConsumerGroup, Member, Resolved};
use crate::group::operation::GroupOperation;
use crate::group::{Assignor, GroupConfig};

/// This bounds the memory, and with it the time, that one pattern may take.
const MAX_COMPILED_REGEX_BYTES: usize = 4 << 20;

/// Compiles an RE2 pattern so that it matches whole names only.
pub fn compile(pattern: &str) -> Result<Regex, regex::Error> {
    let build = |it: &str| RegexBuilder::new(it).size_limit(MAX_COMPILED_REGEX_BYTES).build();
    let pattern = expand_quotes(pattern);
    // The pattern is compiled on its own first, or "a)(b" would pass inside the brackets below.
    build(&pattern)?;
    build(&format!("^(?:{pattern})$"))
}

/// RE2 knows `\Q…\E`, which Java's `Pattern.quote` writes. The `regex` crate does not.
fn expand_quotes(pattern: &str) -> String {
    let mut expanded = String::new();
    let mut rest = pattern;
    while let Some((plain, escaped)) = rest.split_once('\\') {
        expanded.push_str(plain);
        if let Some(quoted) = escaped.strip_prefix('Q') {
            let (literal, after) = quoted.split_once("\\E").unwrap_or((quoted, ""));
            expanded.push_str(&regex::escape(literal));
            rest = after;
        } else {
            let (character, after) = escaped.split_at(escaped.ceil_char_boundary(1));
            expanded.extend(["\\", character]);
            rest = after;
        }
    }
    expanded + rest
}

impl ConsumerGroup {
    pub fn subscribed_topics(&self) -> BTreeSet<&str> {
        let named = self.members.values().flat_map(|member| &member.topics);
        let matched = self.regexes.values().flat_map(|resolved| &resolved.topics);
        named.chain(matched).map(String::as_str).collect()
    }

    fn topics_of<'a>(&'a self, member: &'a Member) -> impl Iterator<Item = &'a String> {
        let matched = self.regexes.get(&member.regex).into_iter().flat_map(|it| &it.topics);
        member.topics.iter().chain(matched)
    }

    /// Matches new patterns, or all if the topics changed, and drops unused ones. Returns whether
    /// there is now something else to assign.
    pub(super) fn refresh_subscriptions(
        &mut self,
        topics_changed: bool,
        operation: &GroupOperation<'_>,
    ) -> bool {
        let patterns = self.members.values().map(|member| &member.regex);
        let patterns: BTreeSet<_> = patterns.filter(|pattern| !pattern.is_empty()).collect();
        let resolved = patterns.into_iter().map(|pattern| {
            let resolved = match self.regexes.get(pattern) {
                Some(known) if !topics_changed => known.clone(),
                known => resolve(pattern, known, operation),
            };
            (pattern.clone(), resolved)
        });
        let regexes = resolved.collect();
        let other_matches = std::mem::replace(&mut self.regexes, regexes) != self.regexes;

        let mut digest = Writer::new(true);
        for topic in
            self.subscribed_topics().into_iter().filter_map(|name| operation.topics.get(name))
        {
            digest.put(&topic.id).put(&topic.partitions);
        }
        let hash = XxHash3_64::oneshot(&digest.take()).cast_signed();
        std::mem::replace(&mut self.metadata_hash, hash) != hash || other_matches
    }

    /// Returns the assignor that most members ask for. Among equals, the earliest configured wins.
    pub(super) fn assignor(&self, config: &GroupConfig) -> Assignor {
        let votes = |assignor: &Assignor| {
            let members = self.members.values();
            members.filter(|it| it.assignor.as_deref() == Some(assignor.name())).count()
        };
        config.assignors.iter().copied().rev().max_by_key(votes).unwrap_or(Assignor::Uniform)
    }

    pub(super) fn assign_targets(&mut self, operation: &GroupOperation<'_>) {
        // Static members come in the order of their lasting ids, so that a restart moves no range.
        let mut members: Vec<_> = self.members.iter().collect();
        members.sort_by_key(|(_, member)| (member.instance_id.is_none(), &member.instance_id));
        let subscribers = members.iter().map(|(member_id, member)| Subscriber {
            topics: (self.topics_of(member).filter_map(|name| operation.topics.get(name)))
                .map(|topic| (topic.id, topic.partitions))
                .collect(),
            previous: self.target_of(member_id),
        });
        let assignor = self.assignor(operation.config);
        let targets = assign(assignor, &subscribers.collect::<Vec<_>>());
        let member_ids = members.into_iter().map(|(member_id, _)| member_id.clone());
        self.targets = member_ids.zip(targets.into_iter().map(Arc::new)).collect();
        self.target_epoch = self.epoch;
        let (epoch, members) = (self.epoch, self.members.len());
        tracing::info!(
            group = operation.group_id,
            epoch,
            members,
            "assigned by {}",
            assignor.name()
        );
    }
}

fn resolve(
    pattern: &str,
    known: Option<&Arc<Resolved>>,
    operation: &GroupOperation<'_>,
) -> Arc<Resolved> {
    // Only a pattern that Kafka stored can fail here. It matches nothing.
    let regex = compile(pattern).ok();
    let matches =
        operation.topics.names().filter(|name| regex.as_ref().is_some_and(|it| it.is_match(name)));
    let mut topics: Vec<_> = matches.map(str::to_owned).collect();
    topics.sort_unstable();
    match known {
        Some(known) if known.topics == topics => known.clone(),
        _ => {
            let metadata_offset = operation.topics.metadata_offset;
            Arc::new(Resolved { topics, metadata_offset, resolved_at: operation.now.wall })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_whole_names() {
        let regex = compile("a|orders-.*").unwrap();
        assert!(regex.is_match("a") && regex.is_match("orders-eu"));
        assert!(!regex.is_match("ab") && !regex.is_match("my-orders-eu"));
    }

    #[test]
    fn quoted_text_is_literal() {
        let regex = compile(r"\Qa.b\E\d+\Q.").unwrap();
        assert!(regex.is_match("a.b12.") && !regex.is_match("axb12.") && !regex.is_match("a.b12x"));
        assert!(compile(r"\\Q").unwrap().is_match(r"\Q"));
    }

    #[test]
    fn broken_and_huge_patterns_are_refused() {
        for pattern in ["a)(b", "[", "a\\", "(?=a)", "((a{999}){999}){999}"] {
            assert!(compile(pattern).is_err(), "{pattern}");
        }
    }
}
