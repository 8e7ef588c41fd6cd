//! The value of `sasl.jaas.config`: `module required name="value" ...;`.

mod file;

use std::iter::Peekable;
use std::str::Chars;

pub use file::JaasFile;

use crate::settings::{fault, get};
use crate::{SettingError, Settings};

pub(crate) const KEY: &str = "sasl.jaas.config";

const FLAGS: [&str; 4] = ["required", "requisite", "sufficient", "optional"];

/// Options may be secrets: do not print them.
#[derive(Clone, Default)]
pub struct Jaas {
    pub module: String,
    pub options: Settings,
}

#[derive(PartialEq)]
enum Token {
    /// The flag tells whether Java reads it as one word too.
    Text(String, bool),
    Equals,
    End,
    /// Only a file has braces around its entries.
    Brace(char),
}

impl Jaas {
    /// A missing line has no options.
    pub fn of(settings: &Settings) -> Result<Self, SettingError> {
        get(settings, KEY).map_or(Ok(Self::default()), Self::parse)
    }

    /// Errors quote nothing, since any word may be part of a password.
    pub fn parse(line: &str) -> Result<Self, SettingError> {
        let tokens = tokens(line, "").ok_or("a quote or a comment is not closed");
        tokens.and_then(|tokens| Self::from_tokens(&tokens)).map_err(|cause| {
            fault(KEY, format!("{cause}; write it as: LoginModule required name=\"value\" ...;"))
        })
    }

    fn from_tokens(tokens: &[Token]) -> Result<Self, &'static str> {
        let [Token::Text(module, _), Token::Text(flag, _), rest @ ..] = tokens else {
            return Err("it does not begin with a login module and its flag");
        };
        if !FLAGS.contains(&flag.to_ascii_lowercase().as_str()) {
            return Err("the login module is not followed by `required`");
        }
        let (mut rest, mut options) = (rest, Settings::new());
        while let [Token::Text(name, _), Token::Equals, Token::Text(value, _), later @ ..] = rest {
            options.insert(name.clone(), value.clone());
            rest = later;
        }
        match rest {
            [Token::End] => Ok(Self { module: module.clone(), options }),
            [] => Err("it does not end in a semicolon, as when a space follows a line's backslash"),
            [Token::End, ..] => Err("it has more than one login module"),
            _ => Err("an option is not a name and a quoted value"),
        }
    }

    /// Java's tokenizer takes a number, or a mark such as `@` or `/`, only within quotes.
    pub fn is_read_by_java(line: &str) -> bool {
        tokens(line, "")
            .is_some_and(|all| !all.iter().any(|it| matches!(it, Token::Text(_, false))))
    }

    /// Writes it as `sasl.jaas.config` takes it. The text may hold secrets.
    pub fn to_line(&self) -> String {
        let quoted = |text: &String| {
            let text = text.replace('\\', r"\\").replace('"', "\\\"");
            format!("\"{}\"", text.replace('\n', r"\n").replace('\r', r"\r"))
        };
        let options =
            self.options.iter().map(|(name, value)| format!(" {}={}", quoted(name), quoted(value)));
        format!("{} required{};", self.module, String::from_iter(options))
    }

    pub(crate) fn required(&self, name: &str) -> Result<&str, SettingError> {
        let value = self.options.get(name).filter(|value| !value.is_empty());
        value
            .map(String::as_str)
            .ok_or_else(|| fault(KEY, format!("it has no {name}; add {name}=\"...\"")))
    }
}

fn tokens(line: &str, braces: &str) -> Option<Vec<Token>> {
    let (mut characters, mut tokens) = (line.chars().peekable(), Vec::new());
    while let Some(first) = characters.next() {
        tokens.push(match first {
            _ if first.is_whitespace() => continue,
            // Java has comments here, and a user in one must not get in.
            '/' if tokens.last() != Some(&Token::Equals) => {
                if characters.next_if_eq(&'*').is_some() {
                    while characters.next()? != '*' || characters.next_if_eq(&'/').is_none() {}
                } else {
                    while characters.next_if(|it| !matches!(it, '\n' | '\r')).is_some() {}
                }
                continue;
            }
            '=' => Token::Equals,
            ';' => Token::End,
            _ if braces.contains(first) => Token::Brace(first),
            '"' | '\'' => {
                let is_on_one_line =
                    characters.clone().take_while(|it| *it != first).all(|it| it != '\n');
                Token::Text(quoted(&mut characters, first)?, is_on_one_line)
            }
            _ => {
                let is_in_word = |next: &char| {
                    !next.is_whitespace() && !"=;\"'".contains(*next) && !braces.contains(*next)
                };
                let rest = std::iter::from_fn(|| characters.next_if(is_in_word));
                let word: String = [first].into_iter().chain(rest).collect();
                let begins =
                    |it: char| it.is_ascii_alphabetic() || "_$".contains(it) || !it.is_ascii();
                let goes_on = |it: char| begins(it) || it.is_ascii_digit() || ".-".contains(it);
                let is_javas = begins(first) && word.chars().all(goes_on);
                Token::Text(word, is_javas)
            }
        });
    }
    Some(tokens)
}

fn quoted(characters: &mut Peekable<Chars<'_>>, quote: char) -> Option<String> {
    let mut text = String::new();
    loop {
        text.push(match characters.next()? {
            end if end == quote => return Some(text),
            '\\' => match characters.next()? {
                first @ '0'..='7' => {
                    let more = std::iter::from_fn(|| characters.next_if(|it| it.is_digit(8)));
                    let digits =
                        [first].into_iter().chain(more.take(if first < '4' { 2 } else { 1 }));
                    u8::from_str_radix(&String::from_iter(digits), 8).ok()?.into()
                }
                'a' => '\x07',
                'b' => '\x08',
                'f' => '\x0c',
                'v' => '\x0b',
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                other => other,
            },
            other => other,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_are_read_as_java_reads_them() {
        let line = r#"a.B REQUIRED useKeyTab=true  username = 'x y' password="p\"=;\\" ;"#;
        let options = Jaas::parse(line).unwrap().options;
        assert_eq!(Vec::from_iter(options.values()), [r#"p"=;\"#, "true", "x y"]);
    }

    #[test]
    fn a_user_in_a_comment_is_none() {
        let line =
            "a.B required /*user_a='1' user_b='2'**/ //user_c='3' user_d='4'\n user_e='\\101';";
        assert_eq!(Jaas::parse(line).unwrap().options, [("user_e".into(), "A".into())].into());
    }

    #[test]
    fn a_mistake_is_named_without_quoting_the_line() {
        for (line, cause) in [
            ("a.B required password=\"hunter", "quote"),
            ("a.B required password=\"hunter\"", "semicolon"),
            ("a.B hunter;", "`required`"),
            ("a.B required password hunter;", "an option"),
            ("a.B required; hunter required;", "more than one"),
        ] {
            let error = Jaas::parse(line).err().unwrap().to_string();
            assert!(error.contains(cause) && !error.contains("hunter"), "{error}");
        }
    }
}
