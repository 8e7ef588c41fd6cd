//! Turns YAML into a bounded tree of text, with a line number on every node.
//!
//! `serde_yaml` has no positions and would read `1.10` as a number, so the document is walked
//! twice. The first walk learns its shape. The second, knowing where the scalars are, asks for each
//! as a string, and so gets it as it was typed: a slice of the input, whose address gives its line.

use std::cell::Cell;
use std::collections::HashMap;
use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

use super::mistake::{Mistake, shortened};

pub const MAX_FILE_BYTES: usize = 8 << 20;
const MAX_DEPTH: usize = 16;
/// These two count what aliases expand to.
const MAX_NODES: usize = 250_000;
const MAX_TEXT_BYTES: usize = 2 * MAX_FILE_BYTES;
/// The YAML scanner takes quadratic time over open brackets, before any depth limit is reached.
const MAX_OPEN_BRACKETS: usize = 256;

#[derive(Debug, Clone)]
pub struct Node {
    pub line: usize,
    pub value: Value,
}

#[derive(Debug, Clone)]
pub enum Value {
    Empty,
    Text(String),
    List(Vec<Node>),
    Map(Vec<MapEntry>),
}

#[derive(Debug, Clone)]
pub struct MapEntry {
    pub line: usize,
    pub key: String,
    pub node: Node,
}

impl Node {
    /// The content alone, without layout, comments or key order.
    pub fn content(&self) -> serde_json::Value {
        match &self.value {
            Value::Empty => serde_json::Value::Null,
            Value::Text(text) => text.as_str().into(),
            Value::List(items) => items.iter().map(Self::content).collect(),
            Value::Map(entries) => {
                let mut entries: Vec<_> = entries.iter().collect();
                entries.sort_by_key(|entry| &entry.key);
                entries.into_iter().map(|entry| (&entry.key, entry.node.content())).collect()
            }
        }
    }
}

pub fn parse(bytes: &[u8]) -> Result<Node, Mistake> {
    if bytes.len() > MAX_FILE_BYTES {
        let remedy = "Check the path, or use patterns in place of long lists of names.";
        return Err(Mistake::new(1, "the file is larger than 8 MiB", remedy));
    }
    let (text, _, has_bad_bytes) = encoding_rs::UTF_8.decode(bytes);
    if has_bad_bytes {
        let index = text.lines().position(|line| line.contains(char::REPLACEMENT_CHARACTER));
        let line = index.unwrap_or(0) + 1;
        return Err(Mistake::new(line, "this line is not UTF-8 text", "Save the file as UTF-8."));
    }
    // Text pasted from a web page has no-break spaces, which look like spaces and are meant as
    // such.
    let text = text.replace("\r\n", "\n").replace('\r', "\n").replace('\u{a0}', " ");
    refuse_what_the_scanner_handles_badly(&text)?;

    let budget = Budget {
        nodes: Cell::new(MAX_NODES),
        bytes: Cell::new(MAX_TEXT_BYTES),
        exceeded: Cell::new(None),
    };
    let document = || serde_yaml::Deserializer::from_str(&text);
    let shape = ShapeWalk { budget: &budget, depth: 0 }
        .deserialize(document())
        .map_err(|error| syntax_mistake(&error, budget.exceeded.get(), &text))?;
    let root = TextWalk { shape: &shape, lines: &Lines::of(&text) }
        .deserialize(document())
        .map_err(|error| syntax_mistake(&error, budget.exceeded.get(), &text))?;
    refuse_duplicate_keys(&root)?;
    Ok(root)
}

fn refuse_what_the_scanner_handles_badly(text: &str) -> Result<(), Mistake> {
    let mut open = 0_usize;
    for (line, content) in (1..).zip(text.lines()) {
        for character in content.chars() {
            match character {
                '[' | '{' => open += 1,
                ']' | '}' => open = open.saturating_sub(1),
                _ if character.is_control() && character != '\t' => {
                    let problem = format!("control character {}", character.escape_unicode());
                    let remedy = "Remove it, and save the file as plain UTF-8 text.";
                    return Err(Mistake::new(line, problem, remedy));
                }
                _ => {}
            }
            if open > MAX_OPEN_BRACKETS {
                return Err(Mistake::new(line, "the nesting is too deep", "Close the brackets."));
            }
        }
    }
    Ok(())
}

fn refuse_duplicate_keys(node: &Node) -> Result<(), Mistake> {
    match &node.value {
        Value::Empty | Value::Text(_) => Ok(()),
        Value::List(items) => items.iter().try_for_each(refuse_duplicate_keys),
        Value::Map(entries) => {
            let mut seen = HashMap::new();
            entries.iter().try_for_each(|entry| match seen.insert(&entry.key, entry.line) {
                Some(first) => Err(Mistake::new(
                    entry.line,
                    format!("duplicate key `{}`, first on line {first}", shortened(&entry.key)),
                    "Keep one of the two.",
                )),
                None => refuse_duplicate_keys(&entry.node),
            })
        }
    }
}

fn syntax_mistake(error: &serde_yaml::Error, refusal: Option<Limit>, text: &str) -> Mistake {
    let message = error.to_string();
    let line = error.location().map_or(1, |location| location.line());
    let content = text.lines().nth(line.saturating_sub(1)).unwrap_or_default();

    // `serde_yaml` gives its errors no kinds, so their words choose the remedy, and nothing else.
    if let Some(refusal) = refusal.or_else(|| parser_limit(&message)) {
        return refusal.at(line);
    }
    if message.contains("more than one document") {
        let markers = (1..).zip(text.lines()).filter(|(_, line)| line.starts_with("---"));
        let line = markers.last().map_or(1, |(line, _)| line);
        return Mistake::new(line, "more than one YAML document", "Keep one playbook in a file.");
    }
    let remedy = if content.contains('\t') {
        "Indent with plain spaces, not tabs."
    } else if content.starts_with("```") {
        "Remove the ``` lines that came along from a chat or a web page."
    } else if message.contains("flow") && content.contains("${") {
        "Inside [ ] or { }, put \"${VARIABLE}\" in quotes."
    } else if message.contains("alias") || message.contains("anchor") {
        "Put a value that starts with * or & in quotes. The pattern for any name is \".*\"."
    } else if message.contains("unknown escape") {
        "Put a value with backslashes in single quotes."
    } else if message.contains("mapping values are not allowed") {
        "Put a value that contains \": \" in quotes, and check the indentation and the line above."
    } else {
        "Check the indentation, quotes and brackets here and on the line above."
    };
    Mistake::new(line, format!("not valid YAML: {message}"), remedy)
}

fn parser_limit(message: &str) -> Option<Limit> {
    let limits = [("repetition limit", Limit::Size), ("recursion limit", Limit::Depth)];
    limits.into_iter().find(|(words, _)| message.contains(words)).map(|(_, limit)| limit)
}

/// A reason to refuse a document that is valid YAML.
#[derive(Clone, Copy)]
enum Limit {
    Size,
    Depth,
    Tag,
}

impl Limit {
    fn at(self, line: usize) -> Mistake {
        let (problem, remedy) = match self {
            Self::Size => (
                "the playbook expands to more than 250,000 values or 16 MiB",
                "Use fewer aliases, or shorter lists.",
            ),
            Self::Depth => {
                ("the nesting is too deep", "Check the indentation, brackets and aliases here.")
            }
            Self::Tag => {
                ("a value starts with `!`, which YAML takes for a tag", "Put the value in quotes.")
            }
        };
        Mistake::new(line, problem, remedy)
    }
}

enum Shape {
    Empty,
    Scalar,
    List(Vec<Shape>),
    Map(Vec<Shape>),
}

struct Budget {
    nodes: Cell<usize>,
    bytes: Cell<usize>,
    /// The limit that has ended the walk. The parser's error carries only the position.
    exceeded: Cell<Option<Limit>>,
}

impl Budget {
    fn spend<E: de::Error>(&self, left: &Cell<usize>, amount: usize) -> Result<(), E> {
        left.set(left.get().checked_sub(amount).ok_or_else(|| self.refuse(Limit::Size))?);
        Ok(())
    }

    fn refuse<E: de::Error>(&self, limit: Limit) -> E {
        self.exceeded.set(Some(limit));
        E::custom("a limit is exceeded")
    }
}

#[derive(Clone, Copy)]
struct ShapeWalk<'a> {
    budget: &'a Budget,
    depth: usize,
}

impl ShapeWalk<'_> {
    fn deeper<E: de::Error>(self) -> Result<Self, E> {
        if self.depth == MAX_DEPTH {
            return Err(self.budget.refuse(Limit::Depth));
        }
        Ok(Self { depth: self.depth + 1, ..self })
    }
}

impl<'de> DeserializeSeed<'de> for ShapeWalk<'_> {
    type Value = Shape;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<Shape, D::Error> {
        self.budget.spend(&self.budget.nodes, 1)?;
        input.deserialize_any(self)
    }
}

macro_rules! scalars {
    ($($method:ident: $type:ty),*) => {$(
        fn $method<E>(self, _: $type) -> Result<Shape, E> {
            Ok(Shape::Scalar)
        }
    )*};
}

impl<'de> Visitor<'de> for ShapeWalk<'_> {
    type Value = Shape;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value, a list or a map")
    }

    scalars!(visit_bool: bool, visit_f64: f64);
    scalars!(visit_i64: i64, visit_u64: u64, visit_i128: i128, visit_u128: u128);

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Shape, E> {
        self.budget.spend(&self.budget.bytes, text.len())?;
        Ok(Shape::Scalar)
    }

    fn visit_unit<E>(self) -> Result<Shape, E> {
        Ok(Shape::Empty)
    }

    fn visit_none<E>(self) -> Result<Shape, E> {
        Ok(Shape::Empty)
    }

    fn visit_enum<A: de::EnumAccess<'de>>(self, _: A) -> Result<Shape, A::Error> {
        Err(self.budget.refuse(Limit::Tag))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Shape, A::Error> {
        let inner = self.deeper()?;
        let mut items = Vec::new();
        while let Some(item) = list.next_element_seed(inner)? {
            items.push(item);
        }
        Ok(Shape::List(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Shape, A::Error> {
        let inner = self.deeper()?;
        let mut values = Vec::new();
        while let Some((_, value)) = map.next_entry_seed(inner, inner)? {
            values.push(value);
        }
        Ok(Shape::Map(values))
    }
}

/// Finds the line of a slice of the input.
struct Lines<'a> {
    text: &'a str,
    starts: Vec<usize>,
    /// Stands in for a scalar that is no slice: one with escapes, or over several lines.
    latest: Cell<usize>,
}

impl<'a> Lines<'a> {
    fn of(text: &'a str) -> Self {
        let later_starts = text.match_indices('\n').map(|(position, _)| position + 1);
        Self { text, starts: [0].into_iter().chain(later_starts).collect(), latest: Cell::new(1) }
    }

    fn locate(&self, scalar: &str) -> usize {
        if self.text.as_bytes().as_ptr_range().contains(&scalar.as_ptr()) {
            let position = scalar.as_ptr().addr() - self.text.as_ptr().addr();
            self.latest.set(self.starts.partition_point(|start| *start <= position));
        }
        self.latest.get()
    }
}

#[derive(Clone, Copy)]
struct TextWalk<'a> {
    shape: &'a Shape,
    lines: &'a Lines<'a>,
}

impl<'a> TextWalk<'a> {
    fn inner_shapes(self) -> &'a [Shape] {
        match self.shape {
            Shape::List(shapes) | Shape::Map(shapes) => shapes,
            Shape::Empty | Shape::Scalar => &[],
        }
    }
}

impl<'de> DeserializeSeed<'de> for TextWalk<'_> {
    type Value = Node;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<Node, D::Error> {
        match self.shape {
            Shape::Empty => {
                input.deserialize_ignored_any(de::IgnoredAny)?;
                Ok(Node { line: self.lines.latest.get(), value: Value::Empty })
            }
            Shape::Scalar => input.deserialize_str(self),
            Shape::List(_) => input.deserialize_seq(self),
            Shape::Map(_) => input.deserialize_map(self),
        }
    }
}

impl<'de> Visitor<'de> for TextWalk<'_> {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a plain name")
    }

    fn visit_str<E>(self, text: &str) -> Result<Node, E> {
        Ok(Node { line: self.lines.locate(text), value: Value::Text(text.to_owned()) })
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Node, A::Error> {
        let mut items = Vec::new();
        for shape in self.inner_shapes() {
            items.extend(list.next_element_seed(Self { shape, ..self })?);
        }
        let line = items.first().map_or(self.lines.latest.get(), |first| first.line);
        Ok(Node { line, value: Value::List(items) })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Node, A::Error> {
        let key_walk = Self { shape: &Shape::Scalar, ..self };
        let mut entries = Vec::new();
        for shape in self.inner_shapes() {
            if let Some((Node { line, value: Value::Text(key) }, node)) =
                map.next_entry_seed(key_walk, Self { shape, ..self })?
            {
                entries.push(MapEntry { line, key: key.trim().to_owned(), node });
            }
        }
        let line = entries.first().map_or(self.lines.latest.get(), |first| first.line);
        Ok(Node { line, value: Value::Map(entries) })
    }
}
