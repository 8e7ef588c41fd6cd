//! What Java's `Matcher` puts in the place of a match.

use regex::Regex;

pub(crate) struct Replacement(Vec<Piece>);

enum Piece {
    Literal(char),
    Group(usize),
}

impl Replacement {
    /// Reads the syntax of Java's `Matcher.appendReplacement`. Returns `None` where that would throw.
    pub fn parse(text: impl IntoIterator<Item = char>, pattern: &Regex) -> Option<Self> {
        let (groups, mut characters) = (pattern.captures_len() - 1, text.into_iter().peekable());
        let digit = |character: &char| character.to_digit(10).map(|it| it as usize);
        let mut pieces = Vec::new();
        while let Some(character) = characters.next() {
            pieces.push(match character {
                '\\' => Piece::Literal(characters.next()?),
                '$' if characters.next_if_eq(&'{').is_some() => {
                    let name =
                        std::iter::from_fn(|| characters.next_if(char::is_ascii_alphanumeric));
                    let name = String::from_iter(name);
                    characters.next_if_eq(&'}')?;
                    Piece::Group(pattern.capture_names().position(|it| it == Some(&name))?)
                }
                '$' => {
                    // A further digit belongs to the number only if there is such a group.
                    let mut group = digit(&characters.next()?).filter(|group| *group <= groups)?;
                    while let Some(longer) =
                        characters.peek().and_then(digit).map(|it| group * 10 + it)
                        && longer <= groups
                    {
                        group = longer;
                        characters.next();
                    }
                    Piece::Group(group)
                }
                _ => Piece::Literal(character),
            });
        }
        Some(Self(pieces))
    }

    /// Java's `replaceAll`, or without `all` its `replaceFirst`. It searches anew, so a lazy pattern that matched the whole
    /// subject may now match less of it, and an empty match may follow another match. Returns `None` where
    /// Java would go on from the middle of a character.
    pub fn apply(&self, pattern: &Regex, subject: &str, all: bool) -> Option<String> {
        let (mut replaced, mut copied, mut from) = (String::new(), 0, 0);
        while let Some(groups) = pattern.captures_at(subject, from) {
            let found = groups.get(0)?;
            replaced += &subject[copied..found.start()];
            for piece in &self.0 {
                match piece {
                    Piece::Literal(character) => replaced.push(*character),
                    Piece::Group(group) => {
                        replaced += groups.get(*group).map_or("", |it| it.as_str())
                    }
                }
            }
            copied = found.end();
            from = match subject[copied..].chars().next() {
                _ if !all => break,
                _ if !found.is_empty() => copied,
                Some(next) if next.len_utf16() == 1 => copied + next.len_utf8(),
                Some(_) => return None,
                None => break,
            };
        }
        Some(replaced + &subject[copied..])
    }
}
