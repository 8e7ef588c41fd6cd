//! `sasl.kerberos.principal.to.local.rules`, as Kafka's `KerberosShortNamer` reads and applies them.

use super::messages::Principal;
use crate::java_regex::{Pattern, Replacement, is_line_terminator};
use crate::login::{LoginError, refused};
use crate::settings::{fault, list};
use crate::{SettingError, Settings};

const RULES: &str = "sasl.kerberos.principal.to.local.rules";
const MALFORMED: &str = "is malformed; write RULE:[n:format](pattern)s/from/to/[g][L|U] or DEFAULT, with commas between";

/// Turns a principal into a user's name. The first rule that applies decides.
pub(super) struct ShortNamer {
    rules: Vec<Rule>,
    default_realm: String,
}

enum Rule {
    /// It takes the first component of any principal in the default realm.
    Default,
    Rewrite(Box<Rewrite>),
}

struct Rewrite {
    components: usize,
    /// Each piece of text, with the number of the component that follows it. The realm is 0.
    format: Vec<(String, Option<usize>)>,
    filter: Option<Pattern>,
    substitution: Option<(Pattern, Replacement)>,
    repeats: bool,
    case: Option<char>,
}

impl ShortNamer {
    pub fn new(settings: &Settings, default_realm: &str) -> Result<Self, SettingError> {
        let texts =
            Some(list(settings, RULES)).filter(|it| !it.is_empty()).unwrap_or(vec!["DEFAULT"]);
        let rules = (1..).zip(texts).map(|(place, text)| {
            Rule::parse(text).map_err(|problem| fault(RULES, format!("rule {place} {problem}")))
        });
        Ok(Self { rules: rules.collect::<Result<_, _>>()?, default_realm: default_realm.into() })
    }

    pub fn apply(&self, principal: &Principal) -> Result<String, LoginError> {
        let unfit = || {
            let name = principal.to_string();
            refused(format!("no rule makes a user's name of {name:?}; add one to {RULES}"))
        };
        let is_simple =
            |name: &str| !name.contains(['/', '@']) && !name.contains(is_line_terminator);
        let parts = Vec::from_iter([&principal.realm].into_iter().chain(&principal.components));
        if !(2..=3).contains(&parts.len()) || !parts.iter().all(|part| is_simple(part)) {
            return Err(unfit());
        }
        let name = self.rules.iter().find_map(|rule| match rule {
            Rule::Default => {
                (principal.realm == self.default_realm).then(|| Some(parts[1].clone()))
            }
            Rule::Rewrite(rewrite) => rewrite.formatted(&parts).map(|it| rewrite.substitute(it)),
        });
        name.flatten().filter(|name| is_simple(name)).ok_or_else(unfit)
    }
}

impl Rule {
    fn parse(text: &str) -> Result<Self, String> {
        if text == "DEFAULT" {
            return Ok(Self::Default);
        }
        let (head, mut rest) =
            text.strip_prefix("RULE:[").and_then(|it| it.split_once(']')).ok_or(MALFORMED)?;
        let (components, format) = head.split_once(':').ok_or(MALFORMED)?;
        let components = components.parse().or(Err(MALFORMED))?;
        let compile = |pattern| {
            Pattern::compile(pattern).map_err(|part| {
                format!(
                    "has {part}, which Ferry cannot match as Java does; write the pattern without"
                )
            })
        };
        let (mut filter, mut substitution, mut repeats) = (None, None, false);
        if let Some((pattern, later)) = rest.strip_prefix('(').and_then(|it| it.split_once(')')) {
            filter = Some(compile(pattern)?);
            rest = later;
        }
        if let Some(later) = rest.strip_prefix("s/") {
            let (from, later) = later.split_once('/').ok_or(MALFORMED)?;
            let (to, later) = later.split_once('/').ok_or(MALFORMED)?;
            let from = compile(from)?;
            let to = Replacement::parse(to.chars(), &from.anywhere)
                .ok_or(r"has a $ that names no group of its pattern; write $1, ${name} or \$")?;
            substitution = Some((from, to));
            repeats = later.starts_with('g');
            rest = &later[usize::from(repeats)..];
        }
        let case = match rest.strip_prefix('/').unwrap_or(rest) {
            case @ ("" | "L" | "U") => case.chars().next(),
            _ => return Err(MALFORMED.into()),
        };
        let format = parse_format(format, components)
            .ok_or("has a $ that names no component; write $0 for the realm, and $1 or $2")?;
        Ok(Self::Rewrite(Box::new(Rewrite {
            components,
            format,
            filter,
            substitution,
            repeats,
            case,
        })))
    }
}

fn parse_format(mut text: &str, components: usize) -> Option<Vec<(String, Option<usize>)>> {
    let mut pieces = Vec::new();
    while let Some((literal, rest)) = text.split_once('$') {
        text = rest.trim_start_matches(|it: char| it.is_ascii_digit());
        let number = rest[..rest.len() - text.len()].parse().ok().filter(|it| *it <= components)?;
        pieces.push((literal.into(), Some(number)));
    }
    pieces.push((text.into(), None));
    Some(pieces)
}

impl Rewrite {
    /// Returns `None` unless the rule applies.
    fn formatted(&self, parts: &[&String]) -> Option<String> {
        if parts.len() - 1 != self.components {
            return None;
        }
        let pieces = self
            .format
            .iter()
            .flat_map(|(text, part)| [text.as_str(), part.map_or("", |it| parts[it])]);
        Some(String::from_iter(pieces))
            .filter(|name| self.filter.as_ref().is_none_or(|it| it.whole.is_match(name)))
    }

    fn substitute(&self, mut name: String) -> Option<String> {
        if let Some((from, to)) = &self.substitution {
            name = to.apply(&from.anywhere, &name, self.repeats)?;
        }
        Some(match self.case {
            Some('L') => name.to_lowercase(),
            Some(_) => name.to_uppercase(),
            None => name,
        })
    }
}

pub(super) fn parse_as_everything(text: &str) {
    let principal = Principal { components: vec!["a".into()], realm: "R".into() };
    drop(
        ShortNamer::new(&[(RULES.into(), text.into())].into(), "R").map(|it| it.apply(&principal)),
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    fn namer(rules: &str) -> Result<ShortNamer, SettingError> {
        ShortNamer::new(&[(RULES.into(), rules.into())].into(), "SHOP")
    }

    #[test]
    fn a_principal_gets_the_name_that_kafka_gives() {
        let partner =
            r"RULE:[1:$1@$0](.*@PARTNER)s/@.*//L, RULE:[2:$1.$2](etl\..*)s/\./-/g/U,DEFAULT";
        for (rules, principal, user) in [
            ("", "ann@SHOP", Some("ann")),
            ("", "kafka/host@SHOP", Some("kafka")),
            ("", "ann@PARTNER", None),
            ("", "a/b/c@SHOP", None),
            (partner, "Bob@PARTNER", Some("bob")),
            (partner, "bob/host@PARTNER", None),
            (partner, "etl/a.b@SHOP", Some("ETL-A-B")),
            (partner, "Ann@SHOP", Some("Ann")),
            ("RULE:[1:$1]s/a/o/", "banana@X", Some("bonana")),
            ("RULE:[1:$1]s/(.)(.*)/$2$1/", "ann@X", Some("nna")),
            ("RULE:[1:$1@$0],DEFAULT", "ann@SHOP", None),
        ] {
            let (name, realm) = principal.split_once('@').unwrap();
            let components = name.split('/').map(String::from).collect();
            let found = namer(rules).unwrap().apply(&Principal { components, realm: realm.into() });
            assert_eq!(found.ok().as_deref(), user, "{rules} on {principal}");
        }
    }

    #[test]
    fn a_rule_that_kafka_could_not_apply_is_refused() {
        for rules in [
            "RULE:[1:$2]",
            "RULE:[:$1]",
            "RULE:[1:$1]s/a/b",
            "RULE:[1:$1](a(b))",
            "RULE:[1:$1]s/a/$1/",
            "default",
        ] {
            assert!(namer(rules).err().expect(rules).problem.starts_with("rule 1 "));
        }
    }
}
