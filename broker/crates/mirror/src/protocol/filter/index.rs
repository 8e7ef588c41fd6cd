//! Finds the expressions that match a name, without trying each.
//!
//! Aho-Corasick finds the pieces of all outlines in the name. They lead through a trie to the few
//! expressions that the name could match, and only those are compiled and run.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use regex_automata::meta::Regex;
use regex_automata::nfa::thompson::WhichCaptures;
use regex_automata::{Input, MatchKind, PatternSet};
use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};

use super::FilterError;
use super::expression::{Expression, pieces, spelled};

/// So many expressions may share an outline. A name that fits it is tried against all of them.
pub(super) const MAX_ALIKE: usize = 1_000;
pub(super) const MAX_TOTAL_WEIGHT: usize = 8_000_000;
/// For fewer expressions, a lazy DFA is not worth its memory.
const MIN_FOR_DFA: usize = 4;
const ROOT: usize = 0;

#[derive(Debug)]
pub(super) struct ExpressionIndex {
    pub expressions: Vec<Arc<Expression>>,
    /// Each piece, with its number.
    pieces: HashMap<Vec<u8>, usize>,
    finder: OnceLock<AhoCorasick>,
    /// The trie's edges. Each leads from a node, by a piece, to the next node.
    edges: HashMap<(usize, usize), usize>,
    nodes: Vec<Node>,
}

#[derive(Debug, Default)]
struct Node {
    /// The expressions that have an outline which ends here.
    members: Vec<usize>,
    for_ascii: OnceLock<Regex>,
}

impl ExpressionIndex {
    pub fn new(expressions: Vec<Arc<Expression>>) -> Result<Self, FilterError> {
        if expressions.iter().map(|it| it.weight).sum::<usize>() > MAX_TOTAL_WEIGHT {
            return Err(FilterError::TooHeavy);
        }
        let (mut numbers, mut edges) = (HashMap::new(), HashMap::new());
        let mut nodes = vec![Node::default()];
        for (place, expression) in expressions.iter().enumerate() {
            for outline in &expression.outlines {
                let mut node = ROOT;
                for piece in pieces(outline) {
                    let next_number = numbers.len();
                    let number = *numbers.entry(piece.to_vec()).or_insert(next_number);
                    node = *edges.entry((node, number)).or_insert(nodes.len());
                    if node == nodes.len() {
                        nodes.push(Node::default());
                    }
                }
                let members = &mut nodes[node].members;
                if members.last() != Some(&place) {
                    members.push(place);
                }
                if members.len() > MAX_ALIKE {
                    return Err(FilterError::TooAlike { pattern: expression.text.clone() });
                }
            }
        }
        Ok(Self { expressions, pieces: numbers, finder: OnceLock::new(), edges, nodes })
    }

    /// The places of the expressions that match the whole name, in order.
    pub fn matching(&self, name: &str) -> Vec<usize> {
        let mut found = Vec::new();
        for node in self.candidates(name) {
            let mut matched = PatternSet::new(node.members.len());
            let input = Input::new(name);
            if name.is_ascii() {
                let compiled = node.for_ascii.get_or_init(|| self.compile(node, ""));
                compiled.which_overlapping_matches(&input, &mut matched);
            } else {
                self.compile(node, name).which_overlapping_matches(&input, &mut matched);
            }
            found.extend(matched.iter().map(|member| node.members[member.as_usize()]));
        }
        found.sort_unstable();
        found.dedup();
        found
    }

    /// The nodes whose outline the name fits.
    fn candidates(&self, name: &str) -> impl Iterator<Item = &Node> {
        // Each node, with the earliest place in the name at which it is reached.
        let mut reached = vec![(ROOT, 0)];
        if !self.pieces.is_empty() {
            let mut seen = HashSet::new();
            for piece in self.finder().find_overlapping_iter(&spelled(name)) {
                for at in 0..reached.partition_point(|(_, end)| *end <= piece.start()) {
                    let next = self.edges.get(&(reached[at].0, piece.pattern().as_usize()));
                    reached
                        .extend(next.filter(|it| seen.insert(**it)).map(|it| (*it, piece.end())));
                }
            }
        }
        reached.into_iter().map(|(node, _)| &self.nodes[node]).filter(|it| !it.members.is_empty())
    }

    fn finder(&self) -> &AhoCorasick {
        self.finder.get_or_init(|| {
            let mut pieces: Vec<_> = self.pieces.iter().collect();
            pieces.sort_unstable_by_key(|(_, number)| **number);
            AhoCorasick::builder()
                .kind(Some(AhoCorasickKind::NoncontiguousNFA))
                .prefilter(false)
                .build(pieces.into_iter().map(|(piece, _)| piece))
                .expect("the limits on a list keep this small")
        })
    }

    /// Compiles the node's expressions for names of ASCII and the characters of `more`.
    fn compile(&self, node: &Node, more: &str) -> Regex {
        let more = more.chars().map(|it| ClassUnicodeRange::new(it, it));
        let alphabet = ClassUnicode::new(more.chain([ClassUnicodeRange::new('\0', '\x7f')]));
        let trees: Vec<_> =
            node.members.iter().map(|place| self.expressions[*place].tree(&alphabet)).collect();
        let config = Regex::config()
            .match_kind(MatchKind::All)
            .which_captures(WhichCaptures::None)
            .nfa_size_limit(None)
            .auto_prefilter(false)
            .hybrid(trees.len() >= MIN_FOR_DFA)
            .dfa(false)
            .onepass(false)
            .backtrack(false);
        let compiled = Regex::builder().configure(config).build_many_from_hir(&trees);
        compiled.expect("the limits on weight keep this small")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_tried_against_few_of_many_expressions() {
        for (pattern, name) in [
            ("team<-> -.*", "team7-3 -x"),
            (".*-team<->", "x-team7-3"),
            (".*x<y>z.*", "-x7y3z-"),
            ("team<.orders.>", "team7.orders.3"),
            (r"t<-[a-z]+-\d*-v>", "t7-eu-12-v3"),
            ("(eu|us)-(a<-b>|c<-d>)(-.*)?", "us-c7-d3-x"),
            ("(?i)stock<->-.*", "STOCK7-3-x"),
        ] {
            let fill = |n: usize| {
                pattern.replace('<', &(n / 40).to_string()).replace('>', &(n % 40).to_string())
            };
            let all = (0..1_200).map(|n| Arc::new(Expression::parse(&fill(n)).unwrap()));
            let index = ExpressionIndex::new(all.collect()).unwrap();
            assert_eq!(index.matching(name), [7 * 40 + 3], "{pattern}");
            let tried: usize = index.candidates(name).map(|node| node.members.len()).sum();
            assert!(tried <= 2, "{pattern}: {tried}");
        }
    }
}
