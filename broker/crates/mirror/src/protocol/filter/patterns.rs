//! Lists of names and regular expressions.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::FilterError;
use super::expression::Expression;
use super::index::{ExpressionIndex, MAX_TOTAL_WEIGHT};

/// Room to name 20,000 topics of 100 characters one by one.
pub(super) const MAX_LIST_BYTES: usize = 2 << 20;
pub const MAX_PATTERNS: usize = 100_000;

/// A comma-separated list of regular expressions, each matching whole names.
#[derive(Debug, Clone)]
pub struct Patterns {
    /// The patterns that spell a name out.
    names: Arc<HashSet<String>>,
    /// The other patterns, and then the names with an unescaped dot, which stands for any
    /// character.
    index: Arc<ExpressionIndex>,
}

impl Patterns {
    pub fn parse(list: &str) -> Result<Self, FilterError> {
        if list.len() > MAX_LIST_BYTES || Self::split(list).count() > MAX_PATTERNS {
            return Err(FilterError::TooLarge);
        }
        let (mut names, mut dotted, mut expressions) = (HashSet::new(), Vec::new(), Vec::new());
        let (mut seen, mut weight) = (HashSet::new(), 0);
        for pattern in Self::split(list).filter(|pattern| seen.insert(*pattern)) {
            let name = plain_name(pattern);
            if name.is_none() || pattern.replace("\\.", "").contains('.') {
                let expression = Arc::new(Expression::parse(pattern)?);
                weight += expression.weight;
                if weight > MAX_TOTAL_WEIGHT {
                    return Err(FilterError::TooHeavy);
                }
                let is_dotted = name.as_deref() == Some(pattern);
                if is_dotted { dotted.push(expression) } else { expressions.push(expression) }
            }
            names.extend(name);
        }
        expressions.append(&mut dotted);
        Ok(Self { names: Arc::new(names), index: Arc::new(ExpressionIndex::new(expressions)?) })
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
        self.names.is_empty() && self.index.expressions.is_empty()
    }

    /// The plain names in the list, in no order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.names.iter().map(String::as_str)
    }

    pub(crate) fn has_name(&self, name: &str) -> bool {
        self.names.contains(name)
    }

    /// The pattern that matches `name`, a plain name before any expression.
    pub fn find(&self, name: &str) -> Option<&str> {
        let expression = || Some(&self.index.expressions[*self.index.matching(name).first()?].text);
        self.names.get(name).or_else(expression).map(String::as_str)
    }

    /// The expressions that match none of these names.
    pub fn unmatched<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Vec<&str> {
        unmatched(&self.index, names).map(|place| &*self.index.expressions[place].text).collect()
    }
}

/// Several lists, searched as one. They are known by their places.
#[derive(Debug)]
pub struct PatternLists {
    names: HashMap<String, Vec<usize>>,
    index: ExpressionIndex,
    /// The list of each expression.
    lists: Vec<usize>,
}

impl PatternLists {
    pub fn new<'a>(
        all: impl IntoIterator<Item = (usize, &'a Patterns)>,
    ) -> Result<Self, FilterError> {
        let mut names = HashMap::<_, Vec<_>>::new();
        let (mut expressions, mut lists) = (Vec::new(), Vec::new());
        for (list, patterns) in all {
            patterns.names().for_each(|name| names.entry(name.to_owned()).or_default().push(list));
            expressions.extend_from_slice(&patterns.index.expressions);
            lists.resize(expressions.len(), list);
        }
        Ok(Self { names, index: ExpressionIndex::new(expressions)?, lists })
    }

    /// The lists that match `name`, in order.
    pub fn matching(&self, name: &str) -> Vec<usize> {
        let mut found = self.names.get(name).cloned().unwrap_or_default();
        found.extend(self.index.matching(name).into_iter().map(|place| self.lists[place]));
        found.sort_unstable();
        found.dedup();
        found
    }

    /// The expressions that match none of these names, each with its list.
    pub fn unmatched<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Vec<(usize, &str)> {
        let places = unmatched(&self.index, names);
        places.map(|place| (self.lists[place], &*self.index.expressions[place].text)).collect()
    }
}

fn unmatched<'a>(
    index: &ExpressionIndex,
    names: impl IntoIterator<Item = &'a str>,
) -> impl Iterator<Item = usize> {
    let used: HashSet<_> = names.into_iter().flat_map(|name| index.matching(name)).collect();
    (0..index.expressions.len()).filter(move |place| !used.contains(place))
}

/// The name that `pattern` spells out, whether or not its dots and dashes are escaped.
pub(super) fn plain_name(pattern: &str) -> Option<String> {
    let name = pattern.replace("\\.", ".").replace("\\-", "-");
    name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte)).then_some(name)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;
    use regex::{Regex, RegexBuilder};

    use super::*;

    fn pattern() -> impl Strategy<Value = String> {
        let atoms = r"a b ab ba k K - 1 é . . .* .* .+ \. \- [ab] [a-k] [^a] [é.] \d \b \B ^ $ \n (?i) (?m) (?-s) (?-u:\w) \p{Lu} [a&&b] () ) *";
        let atom = select(Vec::from_iter(atoms.split(' '))).prop_map(str::to_owned);
        atom.prop_recursive(3, 10, 4, |inner| {
            let repeats = select(&["?", "*", "+", "{2}", "{0}", "{1,2}", "+?"][..]);
            prop_oneof![
                4 => prop::collection::vec(inner.clone(), 2..5).prop_map(|it| it.concat()),
                1 => prop::collection::vec(inner.clone(), 2..4).prop_map(|it| it.join("|")),
                1 => (inner.clone(), inner.clone()).prop_map(|(a, b)| format!("({a}|{b})")),
                1 => (inner, repeats).prop_map(|(it, repeat)| format!("({it}){repeat}")),
            ]
        })
    }

    fn name() -> impl Strategy<Value = String> {
        let parts = ["a", "a", "b", "ab", "A", "k", "K", "\u{212a}", "-", ".", "1", "é", "É", "\n"];
        prop::collection::vec(select(parts.to_vec()), 0..5).prop_map(|it| it.concat())
    }

    fn plain_regex(pattern: &str) -> Option<Regex> {
        regex_syntax::parse(pattern).ok()?;
        RegexBuilder::new(&format!("^(?:{pattern})$")).dot_matches_new_line(true).build().ok()
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_list_matches_what_plain_regular_expressions_do(
            patterns in prop::collection::vec(pattern(), 1..12),
            names in prop::collection::vec(name(), 40),
        ) {
            let (mut texts, mut regexes, mut alone) = (Vec::new(), Vec::new(), Vec::new());
            for text in &patterns {
                let (ours, theirs) = (Patterns::parse(text).ok(), plain_regex(text));
                prop_assert_eq!(ours.is_some(), theirs.is_some(), "{}", text);
                texts.extend(ours.is_some().then_some(text.as_str()));
                regexes.extend(theirs);
                alone.extend(ours);
            }
            let joined = Patterns::parse(&texts.join(",")).unwrap();
            let lists = PatternLists::new(alone.iter().enumerate()).unwrap();
            for name in &names {
                let matching = Vec::from_iter((0..texts.len()).filter(|at| regexes[*at].is_match(name)));
                prop_assert_eq!(&lists.matching(name), &matching, "{:?}", name);

                let named = texts.iter().any(|it| plain_name(it).as_ref() == Some(name));
                let is_dotted = |text: &&str| plain_name(text).as_deref() == Some(*text);
                let first = matching.iter().map(|at| texts[*at]).min_by_key(is_dotted);
                prop_assert_eq!(joined.find(name), if named { Some(&**name) } else { first });
            }
        }
    }
}
