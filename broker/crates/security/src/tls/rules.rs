//! `ssl.principal.mapping.rules`, as Kafka's `SslPrincipalMapper` reads and applies them.

use crate::SettingError;
use crate::java_regex::{Pattern, Replacement, is_line_terminator};
use crate::settings::fault;

pub(super) const RULES: &str = "ssl.principal.mapping.rules";

/// Turns a certificate's subject into a user's name. The first rule that matches decides.
pub struct PrincipalRules(Vec<Rule>);

enum Rule {
    Default,
    Rewrite { pattern: Pattern, replacement: Replacement, case: Option<char> },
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
                let user = replacement.apply(&pattern.anywhere, subject, true).ok_or_else(unfit)?;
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
        let replacement = escape_missing_groups(replacement, pattern.anywhere.captures_len() - 1)
            .and_then(|text| Replacement::parse(text, &pattern.anywhere))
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
            (r"RULE:CN=([\w-.]+)/$1/", "CN=a-b.c", Some("a-b.c")),
            (r"RULE:CN=([\w-.]+)/$1/", "CN=a,b", None),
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
