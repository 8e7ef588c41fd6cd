//! What a cell of topics means: names, wildcards as in a shell, or regular expressions.

use ferry_mirror::Patterns;

use crate::commands::init::proposal::pattern;

#[derive(Debug, PartialEq)]
pub enum Selector {
    Name(String),
    /// A regular expression.
    Pattern(String),
}

/// A cell may list several. No topic has a space, a comma or a semicolon in its name.
pub fn entries(cell: &str) -> impl Iterator<Item = (&str, Selector)> {
    let words =
        Patterns::split(cell).flat_map(|it| it.split([' ', ';'])).filter(|it| !it.is_empty());
    words.map(|word| (word, entry(word)))
}

fn entry(word: &str) -> Selector {
    if !word.contains(['*', '?', '+', '|', '(', '[', '{', '\\', '^', '$']) {
        return Selector::Name(word.to_owned());
    }
    let has_bare_star = word.replace(".*", "").contains('*');
    let is_wildcard = is_simple(word) && (has_bare_star || !word.contains('*'));
    Selector::Pattern(if is_wildcard { from_wildcard(word) } else { word.to_owned() })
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

/// Returns the `shop.` of `shop.*`. That is read as a regular expression, but as a wildcard it
/// would need the dot. Nobody means a dot in `shop-.*`.
pub fn start_as_wildcard(word: &str) -> Option<&str> {
    let stem = word.strip_suffix(".*").filter(|it| is_simple(it) && !it.contains(['*', '?']))?;
    stem.ends_with(|c: char| c.is_ascii_alphanumeric()).then(|| &word[..=stem.len()])
}
