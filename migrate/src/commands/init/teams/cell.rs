//! What a cell of topics means: names, wildcards as in a shell, or regular expressions.

use ferry_mirror::Patterns;

use super::super::proposal::pattern;

#[derive(Debug, PartialEq)]
pub enum Entry {
    Name(String),
    /// A regular expression.
    Pattern(String),
}

/// A cell may list several. No topic has a space, a comma or a semicolon in its name.
pub fn entries(cell: &str) -> impl Iterator<Item = (&str, Entry)> {
    let words =
        Patterns::split(cell).flat_map(|it| it.split([' ', ';'])).filter(|it| !it.is_empty());
    words.map(|word| (word, entry(word)))
}

fn entry(word: &str) -> Entry {
    if !word.contains(['*', '?', '+', '|', '(', '[', '{', '\\', '^', '$']) {
        return Entry::Name(word.to_owned());
    }
    let has_bare_star = word.replace(".*", "").contains('*');
    let is_wildcard = is_simple(word) && (has_bare_star || !word.contains('*'));
    Entry::Pattern(if is_wildcard { from_wildcard(word) } else { word.to_owned() })
}

fn is_simple(word: &str) -> bool {
    word.chars().all(|c| c.is_ascii_alphanumeric() || "._-*?".contains(c))
}

fn from_wildcard(word: &str) -> String {
    let each = |c: char| match c {
        '*' => ".*".to_owned(),
        '?' => ".".to_owned(),
        _ => pattern(&c.to_string()),
    };
    word.chars().map(each).collect()
}

/// For `shop.*`, which is read as a regular expression: the `shop.` that a wildcard would need.
/// Nobody means a dot in `shop-.*`.
pub fn start_as_wildcard(word: &str) -> Option<&str> {
    let stem = word.strip_suffix(".*").filter(|it| is_simple(it) && !it.contains(['*', '?']))?;
    stem.ends_with(|c: char| c.is_ascii_alphanumeric()).then(|| &word[..=stem.len()])
}
