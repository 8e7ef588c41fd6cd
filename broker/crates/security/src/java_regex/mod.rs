//! Java's regular expressions, rewritten for the `regex` crate.
//!
//! The two dialects give some of the same text different meanings, and a pattern decides who a
//! client is. So every construct is spelt out anew here, and one that is not known to mean the same
//! is refused. The result equals Java's on text without line terminators.

mod replacement;

use std::ops::RangeInclusive;

use regex::{Regex, RegexBuilder};

pub(crate) use replacement::Replacement;

const MAX_DEPTH: usize = 32;
const POSIX_CLASSES: [&str; 13] = [
    "ASCII", "Alnum", "Alpha", "Blank", "Cntrl", "Digit", "Graph", "Lower", "Print", "Punct",
    "Space", "Upper", "XDigit",
];
const CATEGORIES: [&str; 9] = ["L", "Ll", "Lu", "M", "N", "Nd", "P", "S", "Z"];

/// An error names what is wrong with the pattern.
type Translated<T = String> = Result<T, &'static str>;

pub(crate) struct Pattern {
    /// It matches as `Matcher.matches` does.
    pub whole: Regex,
    /// It searches as `Matcher.find` does.
    pub anywhere: Regex,
}

impl Pattern {
    pub fn compile(pattern: &str) -> Translated<Self> {
        let mut parser = Parser { rest: pattern, ignores_case: false, captures: 0 };
        let translated = parser.alternatives(0)?;
        if !parser.rest.is_empty() {
            return Err("a ) that closes nothing");
        }
        let anywhere = build(&translated)?;
        // The crate drops such a group, and the count of groups decides what $10 means.
        if anywhere.captures_len() != parser.captures + 1 {
            return Err("a group that is repeated no times");
        }
        Ok(Self { whole: build(&format!("^(?:{translated})$"))?, anywhere })
    }
}

/// It is false too for some rare constructs that Java takes.
pub fn is_java_pattern(pattern: &str) -> bool {
    Pattern::compile(pattern).is_ok()
}

/// Java's `.` stops at these, and its `$` matches before a last one.
pub(crate) fn is_line_terminator(character: char) -> bool {
    matches!(character, '\n' | '\r' | '\u{85}' | '\u{2028}' | '\u{2029}')
}

fn build(pattern: &str) -> Translated<Regex> {
    let built = RegexBuilder::new(pattern).size_limit(1 << 20).build();
    built.map_err(|_| "a malformed or very large part")
}

enum Escape {
    Literal(char),
    Class(String),
}

struct Parser<'a> {
    rest: &'a str,
    ignores_case: bool,
    captures: usize,
}

impl<'a> Parser<'a> {
    fn next(&mut self) -> Translated<char> {
        let mut characters = self.rest.chars();
        let next = characters.next().ok_or("an unfinished group, class or escape")?;
        self.rest = characters.as_str();
        Ok(next)
    }

    fn eat(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn until(&mut self, end: char) -> Translated<&'a str> {
        let (inside, rest) = self.rest.split_once(end).ok_or("an unclosed { or <")?;
        self.rest = rest;
        Ok(inside)
    }

    /// Reads up to the end of the pattern or of its group.
    fn alternatives(&mut self, depth: usize) -> Translated {
        let mut translated = String::new();
        while !self.rest.is_empty() && !self.rest.starts_with(')') {
            if self.eat("(?i)") {
                self.ignores_case = true;
            } else if self.eat("(?-i)") {
                self.ignores_case = false;
            } else if self.eat("|") {
                translated.push('|');
            } else if self.eat("^") || self.eat(r"\A") {
                translated.push('^');
            } else if self.eat("$") || self.eat(r"\z") || self.eat(r"\Z") {
                translated.push('$');
            } else if !self.eat("(?s)") {
                translated += &self.repeated(depth)?;
            }
        }
        Ok(translated)
    }

    fn repeated(&mut self, depth: usize) -> Translated {
        let mut has_inner_captures = false;
        let mut may_be_empty = false;
        let atom = match self.next()? {
            '(' => {
                let (group, has_captures) = self.group(depth)?;
                has_inner_captures = has_captures;
                may_be_empty = build(&group)?.is_match("");
                group
            }
            '[' => self.class()?,
            '.' => ".".into(),
            '*' | '+' | '?' | '{' => return Err("a possessive or misplaced quantifier"),
            '\\' if self.eat("Q") => {
                let (quoted, rest) = self.rest.split_once(r"\E").unwrap_or((self.rest, ""));
                self.rest = rest;
                if quoted.is_empty() {
                    return Err(r"an empty \Q");
                }
                quoted.chars().map(|it| self.literal(it)).collect()
            }
            '\\' => match self.escape()? {
                Escape::Literal(character) => self.literal(character),
                Escape::Class(class) => class,
            },
            character => self.literal(character),
        };
        let quantifier = self.quantifier()?;
        // Java leaves in such groups what an empty or an abandoned round put there.
        if (may_be_empty || has_inner_captures) && quantifier.starts_with(['*', '+', '{']) {
            return Err("a repeated group that can be empty or has groups in it");
        }
        Ok(atom + &quantifier)
    }

    fn quantifier(&mut self) -> Translated {
        let quantifier = if self.eat("{") {
            let bounds = self.until('}')?;
            if bounds.starts_with(',')
                || bounds.bytes().any(|it| !it.is_ascii_digit() && it != b',')
            {
                return Err("a malformed {}");
            }
            format!("{{{bounds}}}")
        } else if let Some(sign) = ["*", "+", "?"].into_iter().find(|sign| self.eat(sign)) {
            sign.into()
        } else {
            return Ok(String::new());
        };
        Ok(quantifier + if self.eat("?") { "?" } else { "" })
    }

    /// Also tells whether there are capturing groups inside it.
    fn group(&mut self, depth: usize) -> Translated<(String, bool)> {
        if depth == MAX_DEPTH {
            return Err("too many groups in each other");
        }
        let outer_ignores_case = self.ignores_case;
        let opening = if self.eat("?:") {
            "(?:".into()
        } else if self.eat("?i:") {
            self.ignores_case = true;
            "(?:".into()
        } else if self.rest.strip_prefix("?<").is_some_and(|it| it.starts_with(char::is_alphabetic))
        {
            let name = &self.until('>')?[2..];
            if !name.bytes().all(|it| it.is_ascii_alphanumeric()) {
                return Err("a group whose name is not of letters and digits");
            }
            self.captures += 1;
            format!("(?<{name}>")
        } else if self.rest.starts_with('?') {
            return Err("look-around, an atomic group or a flag other than (?i)");
        } else {
            self.captures += 1;
            "(".into()
        };
        let captures = self.captures;
        let inside = self.alternatives(depth + 1)?;
        self.next()?;
        self.ignores_case = outer_ignores_case;
        Ok((format!("{opening}{inside})"), self.captures > captures))
    }

    fn class(&mut self) -> Translated {
        let negation = if self.eat("^") { "^" } else { "" };
        let mut items = String::new();
        // A ] that comes first stands for itself.
        while items.is_empty() || !self.eat("]") {
            items += &match self.class_item()? {
                Escape::Class(class) => class,
                Escape::Literal(first) if !self.rest.starts_with("-]") && self.eat("-") => {
                    match self.class_item()? {
                        Escape::Literal(last) if first <= last => self.range(first..=last),
                        _ => return Err("a malformed range"),
                    }
                }
                Escape::Literal(only) => self.range(only..=only),
            };
        }
        Ok(format!("[{negation}{items}]"))
    }

    fn class_item(&mut self) -> Translated<Escape> {
        if self.rest.starts_with('[') || self.rest.starts_with("&&") {
            return Err("a class within a class");
        }
        match self.next()? {
            '\\' => self.escape(),
            character => Ok(Escape::Literal(character)),
        }
    }

    fn escape(&mut self) -> Translated<Escape> {
        // Java's are ASCII, where the crate's would take in all of Unicode.
        let ascii = |name: &str, letter: char| {
            let negation = if letter.is_ascii_uppercase() { "^" } else { "" };
            Escape::Class(format!("[[:{negation}{name}:]]"))
        };
        Ok(match self.next()? {
            letter @ ('d' | 'D') => ascii("digit", letter),
            letter @ ('s' | 'S') => ascii("space", letter),
            letter @ ('w' | 'W') => ascii("word", letter),
            letter @ ('p' | 'P') if self.eat("{") => match self.until('}')? {
                "Lower" | "Upper" | "Ll" | "Lu" if self.ignores_case => {
                    return Err("a class of one case under (?i)");
                }
                name if POSIX_CLASSES.contains(&name) => ascii(&name.to_lowercase(), letter),
                name if CATEGORIES.contains(&name) => {
                    Escape::Class(format!(r"\{letter}{{{name}}}"))
                }
                _ => return Err(r"a \p class other than POSIX's and the general categories"),
            },
            'f' => Escape::Literal('\x0c'),
            'n' => Escape::Literal('\n'),
            'r' => Escape::Literal('\r'),
            't' => Escape::Literal('\t'),
            'x' => self.code_point(2)?,
            'u' => self.code_point(4)?,
            other if other.is_ascii_alphanumeric() => {
                return Err(r"a back-reference, a \b or another rare escape");
            }
            other => Escape::Literal(other),
        })
    }

    fn code_point(&mut self, digits: usize) -> Translated<Escape> {
        let mut digits = (0..digits).map(|_| self.next().ok()?.to_digit(16));
        let number = digits.try_fold(0, |number, digit| Some(number * 16 + digit?));
        number.and_then(char::from_u32).map(Escape::Literal).ok_or(r"a malformed \x or \u")
    }

    fn literal(&self, character: char) -> String {
        format!("[{}]", self.range(character..=character))
    }

    /// Java ignores the case of ASCII letters only. The crate would take the Kelvin sign for a k.
    fn range(&self, range: RangeInclusive<char>) -> String {
        let (first, last) = (u32::from(*range.start()), u32::from(*range.end()));
        let other_cases = ('a'..='z')
            .flat_map(|it| [(it, it.to_ascii_uppercase()), (it.to_ascii_uppercase(), it)])
            .filter(|(letter, _)| self.ignores_case && range.contains(letter));
        let other_cases = String::from_iter(other_cases.map(|(_, other)| other));
        format!(r"\x{{{first:x}}}-\x{{{last:x}}}{other_cases}")
    }
}
