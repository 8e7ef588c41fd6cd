//! One regular expression, checked and outlined, but not compiled.
//!
//! An outline is the fixed text that a matching name must hold, in order, with gaps for the rest.
//! `team3-.*-(eu|us)` has two: `^team3-…-eu$` and `^team3-…-us$`.

use std::collections::BTreeSet;

use regex_syntax::ParserBuilder;
use regex_syntax::hir::{Class, ClassUnicode, Hir, HirKind, Look, Repetition};

use super::FilterError;

/// These three bytes can be markers, since UTF-8 has none of them.
const START: u8 = 0xfd;
const END: u8 = 0xfe;
const GAP: u8 = 0xff;

/// The outlines of an expression take at most this many times its own length.
const MAX_GROWTH: usize = 16;
/// A class of more characters than this is a gap.
const MAX_CLASS_SIZE: usize = 4;
pub(super) const MAX_WEIGHT: usize = 500_000;

type Outline = Vec<u8>;

#[derive(Debug)]
pub(super) struct Expression {
    pub text: String,
    /// Each name that it matches fits one of these.
    pub outlines: Vec<Outline>,
    /// Its size once every counted repetition is written out.
    pub weight: usize,
}

impl Expression {
    pub fn parse(text: &str) -> Result<Self, FilterError> {
        let tree = parse(text)?;
        let weight = weight(&tree);
        if weight > MAX_WEIGHT {
            return Err(FilterError::TooComplex { pattern: text.to_owned() });
        }
        let inner = outlines(&tree, MAX_GROWTH * text.len());
        let framed = inner.iter().map(|outline| [&[START], &outline[..], &[END]].concat());
        Ok(Self { text: text.to_owned(), outlines: framed.collect(), weight })
    }

    /// Returns the syntax tree for whole names that have only these characters. All of Unicode's
    /// `\w` would take 50 kB.
    pub fn tree(&self, alphabet: &ClassUnicode) -> Hir {
        let tree = parse(&self.text).expect("it has been parsed before");
        Hir::concat(vec![Hir::look(Look::Start), narrowed(&tree, alphabet), Hir::look(Look::End)])
    }
}

/// The runs of fixed text in an outline.
pub(super) fn pieces(outline: &[u8]) -> impl Iterator<Item = &[u8]> {
    outline.split(|byte| *byte == GAP).filter(|piece| !matches!(piece, [] | [START] | [END]))
}

/// A name, as outlines spell it.
pub(super) fn spelled(name: &str) -> Vec<u8> {
    [&[START], name.replace('\u{17f}', "s").replace('\u{212a}', "k").as_bytes(), &[END]]
        .concat()
        .to_ascii_lowercase()
}

/// Outlines ignore case, so that `(?i)` leaves no gaps. Two letters have a third form in Unicode.
fn folded(text: &str) -> Outline {
    let framed = spelled(text);
    framed[1..framed.len() - 1].to_vec()
}

fn parse(text: &str) -> Result<Hir, FilterError> {
    // A group's name may hold a line break, and `.*` must not leave it behind.
    ParserBuilder::new().dot_matches_new_line(true).build().parse(text).map_err(|error| {
        let cause = match error {
            regex_syntax::Error::Parse(error) => error.kind().to_string(),
            regex_syntax::Error::Translate(error) => error.kind().to_string(),
            error => error.to_string(),
        };
        FilterError::BadPattern { pattern: text.to_owned(), cause }
    })
}

fn weight(tree: &Hir) -> usize {
    match tree.kind() {
        HirKind::Empty | HirKind::Look(_) => 1,
        HirKind::Literal(literal) => literal.0.len(),
        HirKind::Class(Class::Bytes(class)) => 1 + class.ranges().len(),
        HirKind::Class(Class::Unicode(class)) => {
            1 + class.iter().take_while(|range| range.start().is_ascii()).count()
        }
        HirKind::Capture(group) => weight(&group.sub),
        HirKind::Repetition(Repetition { min, max, sub, .. }) => {
            weight(sub).saturating_add(1).saturating_mul(max.unwrap_or(*min).max(1) as usize)
        }
        HirKind::Concat(parts) | HirKind::Alternation(parts) => {
            parts.iter().map(weight).fold(0, usize::saturating_add)
        }
    }
}

/// A part that would take more than `room` bytes becomes a gap, which is always true of it.
fn outlines(tree: &Hir, room: usize) -> Vec<Outline> {
    let found = match tree.kind() {
        HirKind::Empty | HirKind::Look(_) => vec![Vec::new()],
        HirKind::Literal(literal) => {
            str::from_utf8(&literal.0).map_or(gap(), |it| vec![folded(it)])
        }
        HirKind::Class(Class::Bytes(_)) => gap(),
        HirKind::Class(Class::Unicode(class)) => {
            let members = || class.iter().flat_map(|range| range.start()..=range.end());
            if members().nth(MAX_CLASS_SIZE).is_some() {
                return gap();
            }
            Vec::from_iter(BTreeSet::from_iter(members().map(|it| folded(&it.to_string()))))
        }
        HirKind::Capture(group) => outlines(&group.sub, room),
        HirKind::Repetition(Repetition { min: 0, .. }) => gap(),
        HirKind::Repetition(repetition) => joined(outlines(&repetition.sub, room), &gap()),
        HirKind::Alternation(parts) => {
            let mut found = Vec::new();
            let mut taken = 0;
            for part in parts {
                let more = outlines(part, room);
                taken += size(&more);
                if taken > room {
                    return gap();
                }
                found.extend(more);
            }
            found
        }
        HirKind::Concat(parts) => {
            let mut found = vec![Vec::new()];
            for part in parts {
                let next = outlines(part, room);
                let taken = size(&found) * next.len() + size(&next) * found.len();
                found = joined(found, &if taken > room { gap() } else { next });
            }
            found
        }
    };
    if found.is_empty() { gap() } else { found }
}

fn gap() -> Vec<Outline> {
    vec![vec![GAP]]
}

fn size(outlines: &[Outline]) -> usize {
    outlines.iter().map(|outline| outline.len() + 1).sum()
}

/// Returns the cross product: each head, followed by each tail.
fn joined(mut heads: Vec<Outline>, tails: &[Outline]) -> Vec<Outline> {
    let [tail] = tails else {
        let each = |head: &Outline| Vec::from_iter(tails.iter().map(|it| [&head[..], it].concat()));
        return heads.iter().flat_map(each).collect();
    };
    for head in heads.iter_mut().filter(|head| *tail != [GAP] || head.last() != Some(&GAP)) {
        head.extend(tail);
    }
    heads
}

fn narrowed(tree: &Hir, alphabet: &ClassUnicode) -> Hir {
    let each = |parts: &[Hir]| parts.iter().map(|part| narrowed(part, alphabet)).collect();
    match tree.kind() {
        HirKind::Class(Class::Unicode(class)) => {
            let mut shared = alphabet.clone();
            shared.intersect(class);
            Hir::class(Class::Unicode(shared))
        }
        HirKind::Capture(group) => narrowed(&group.sub, alphabet),
        HirKind::Repetition(it) => Hir::repetition(it.with(narrowed(&it.sub, alphabet))),
        HirKind::Concat(parts) => Hir::concat(each(parts)),
        HirKind::Alternation(parts) => Hir::alternation(each(parts)),
        _ => tree.clone(),
    }
}
