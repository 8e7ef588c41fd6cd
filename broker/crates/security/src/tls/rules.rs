//! `ssl.principal.mapping.rules`, as Kafka's `SslPrincipalMapper` reads and applies them.

use regex::Regex;

use super::java_regex::{Pattern, is_line_terminator};
use crate::SettingError;
use crate::settings::fault;

pub(super) const RULES: &str = "ssl.principal.mapping.rules";

/// Turns a certificate's subject into a user's name. The first rule that matches decides.
pub struct PrincipalRules(Vec<Rule>);

enum Rule {
    Default,
    Rewrite { pattern: Pattern, replacement: Vec<Piece>, case: Option<char> },
}

enum Piece {
    Literal(char),
    Group(usize),
}

impl PrincipalRules {
    pub fn parse(mut text: &str) -> Result<Self, SettingError> {
        let mut rules = Vec::new();
        loop {
            text = text.trim_start_matches(|it: char| it == ',' || it.is_ascii_whitespace());
            if text.is_empty() {
                return Ok(Self(rules));
            }
            let (rule, rest) = Rule::parse(text)
                .map_err(|problem| fault(RULES, format!("rule {} {problem}", rules.len() + 1)))?;
            rules.push(rule);
            text = rest;
        }
    }

    pub fn apply(&self, subject: &str) -> Result<String, String> {
        for rule in &self.0 {
            let Rule::Rewrite { pattern, replacement, case } = rule else {
                return Ok(subject.into());
            };
            let unfit = || format!("no rule can be applied to {subject:?}; issue a plainer name");
            if subject.contains(is_line_terminator) {
                return Err(unfit());
            }
            if pattern.whole.is_match(subject) {
                let user =
                    replace_all(&pattern.anywhere, subject, replacement).ok_or_else(unfit)?;
                return Ok(match case {
                    Some('L') => user.to_lowercase(),
                    Some(_) => user.to_uppercase(),
                    None => user,
                });
            }
        }
        Err(format!("no rule matches the certificate {subject:?}; add one to {RULES}"))
    }
}

impl Rule {
    /// Returns the first rule, and the text after it.
    fn parse(text: &str) -> Result<(Self, &str), String> {
        let malformed =
            "is malformed; write RULE:pattern/replacement/[L|U] or DEFAULT, with commas between";
        let is_at_end = |rest: &str| rest.trim_ascii().chars().next().is_none_or(|it| it == ',');
        if let Some(rest) = text.strip_prefix("DEFAULT").filter(|rest| is_at_end(rest)) {
            return Ok((Self::Default, rest));
        }
        let (pattern, rest) = text.strip_prefix("RULE:").and_then(up_to_slash).ok_or(malformed)?;
        let (replacement, rest) = up_to_slash(rest).ok_or(malformed)?;
        let case = rest.chars().next().filter(|it| matches!(it, 'L' | 'U'));
        let rest = Some(&rest[usize::from(case.is_some())..]).filter(|rest| is_at_end(rest));
        let pattern = Pattern::compile(pattern).map_err(|part| {
            format!("has {part}, which Ferry cannot match as Java does; write the pattern without")
        })?;
        let replacement = parse_replacement(replacement, &pattern.anywhere)
            .ok_or(r"has a $ that names no group of its pattern; write $1, ${name} or \$")?;
        Ok((Self::Rewrite { pattern, replacement, case }, rest.ok_or(malformed)?))
    }
}

fn up_to_slash(text: &str) -> Option<(&str, &str)> {
    let mut escaped = false;
    text.split_once(|character| {
        let ends = character == '/' && !escaped;
        escaped = character == '\\' && !escaped;
        ends
    })
}

/// Reads the syntax of Java's `Matcher.appendReplacement`. Returns `None` where that would throw.
fn parse_replacement(text: &str, pattern: &Regex) -> Option<Vec<Piece>> {
    let groups = pattern.captures_len() - 1;
    let mut characters = escape_missing_groups(text, groups)?.into_iter().peekable();
    let digit = |character: &char| character.to_digit(10).map(|it| it as usize);
    let mut pieces = Vec::new();
    while let Some(character) = characters.next() {
        pieces.push(match character {
            '\\' => Piece::Literal(characters.next()?),
            '$' if characters.next_if_eq(&'{').is_some() => {
                let name = std::iter::from_fn(|| characters.next_if(char::is_ascii_alphanumeric));
                let name = String::from_iter(name);
                characters.next_if_eq(&'}')?;
                Piece::Group(pattern.capture_names().position(|it| it == Some(&name))?)
            }
            '$' => {
                // A further digit belongs to the number only if there is such a group.
                let mut group = digit(&characters.next()?).filter(|group| *group <= groups)?;
                while let Some(longer) = characters.peek().and_then(digit).map(|it| group * 10 + it)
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
    Some(pieces)
}

/// Kafka's `escapeLiteralBackReferences`: `$7` stands for itself if there are groups, but fewer.
/// Kafka puts each backslash at its place in the original text, whatever it has put in before.
fn escape_missing_groups(text: &str, groups: usize) -> Option<Vec<char>> {
    let original = Vec::from_iter(text.chars());
    let mut escaped = original.clone();
    for place in (0..original.len()).filter(|place| groups > 0 && original[*place] == '$') {
        let digits = original[place + 1..].iter().take_while(|it| it.is_ascii_digit());
        let digits = String::from_iter(digits);
        if digits.is_empty() || digits.starts_with('0') {
            continue;
        }
        digits.parse::<i32>().ok()?;
        if digits[..1].parse::<usize>().ok()? > groups {
            escaped.insert(place, '\\');
        }
    }
    Some(escaped)
}

/// Java's `replaceAll`. It searches anew, so a lazy pattern that matched the whole subject may now
/// match less of it, and an empty match may follow another match. `None` where Java would go on
/// from the middle of a character.
fn replace_all(pattern: &Regex, subject: &str, replacement: &[Piece]) -> Option<String> {
    let (mut replaced, mut copied, mut from) = (String::new(), 0, 0);
    while let Some(groups) = pattern.captures_at(subject, from) {
        let found = groups.get(0)?;
        replaced += &subject[copied..found.start()];
        for piece in replacement {
            match piece {
                Piece::Literal(character) => replaced.push(*character),
                Piece::Group(group) => replaced += groups.get(*group).map_or("", |it| it.as_str()),
            }
        }
        copied = found.end();
        from = match subject[copied..].chars().next() {
            _ if !found.is_empty() => copied,
            Some(next) if next.len_utf16() == 1 => copied + next.len_utf8(),
            Some(_) => return None,
            None => break,
        };
    }
    Some(replaced + &subject[copied..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_gets_the_name_that_kafka_gives() {
        let ten = "RULE:CN=(.)(.)(.)(.)(.)(.)(.)(.)(.)(.)/$10$11/";
        for (rules, subject, user) in [
            (r"RULE:^CN=(.*?),OU=a\/b$/$1_x/U, DEFAULT", "CN=ann,OU=a/b", Some("ANN_X")),
            (r"RULE:^CN=(.*?),OU=a\/b$/$1_x/U, DEFAULT", "O=x", Some("O=x")),
            ("RULE:CN=([^,]*),O=(.*)/$1@$2/L,", "CN=Bob,O=Shop", Some("bob@shop")),
            ("RULE:CN=([^,]*),O=(.*)/$1@$2/L,", "OU=x,CN=Bob,O=Shop", None),
            ("RULE:^CN=(?<cn>[^,]+)$/${cn}/", "CN=ann", Some("ann")),
            (ten, "CN=abcdefghij", Some("ja1")),
            (r"RULE:CN=(a)(b)?/$2\$1$3/", "CN=a", Some("$1$3")),
            ("RULE:(.*)/$1x/", "CN=a", Some("CN=axx")),
            ("RULE:CN=(.*?)/<$1>/", "CN=a", Some("<>a")),
            (r"RULE:CN=(\w+)/$1/", "CN=é", None),
            ("RULE:(?i)cn=kafka/admin/", "CN=KAFKA", Some("admin")),
            ("RULE:(?i)cn=kafka/admin/", "CN=\u{212a}afka", None),
            ("RULE:CN=(.*)/$1/", "CN=a\rb", None),
            ("", "CN=a", None),
        ] {
            let mapped = PrincipalRules::parse(rules).unwrap().apply(subject);
            assert_eq!(mapped.ok().as_deref(), user, "{rules} on {subject}");
        }
    }

    #[test]
    fn a_rule_that_cannot_have_javas_meaning_is_refused() {
        for rules in [
            "RULE:a/b",
            "RULE:a/b/l",
            "RULE:a/b/ DEFAULT",
            "RULE:(/b/",
            "RULE:a)|(b/c/",
            "RULE:a++a/b/",
            "RULE:(?=a)a/b/",
            "RULE:[[:alpha:]]/b/",
            "RULE:(a*)*/$1/",
            "RULE:(a)(b){0}/$2/",
            "RULE:(a)/${b}/",
            "RULE:a/$1/",
            "RULE:a/b$/",
        ] {
            let error = PrincipalRules::parse(rules).err().expect(rules);
            assert!(error.key == RULES && error.problem.starts_with("rule 1 "), "{error}");
        }
    }
}
