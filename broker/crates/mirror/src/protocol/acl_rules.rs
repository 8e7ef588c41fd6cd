//! `acls.include` and `acls.exclude`.

use ferry_wire::security::{Acl, CLUSTER_NAME, Operation, Permission, ResourceType};
use regex::{Regex, RegexBuilder};

const MAX_RULES: usize = 200;
const MAX_COMPILED_BYTES: usize = 1 << 18;
const FORM: &str = "type;name;operation;permission;principal;host";
/// In Kafka's filters it stands for every type, operation or permission.
const ANY: &str = "ANY";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum AclField {
    Type,
    Name,
    Operation,
    Permission,
    Principal,
    Host,
}

const FIELDS: [AclField; 6] = [
    AclField::Type,
    AclField::Name,
    AclField::Operation,
    AclField::Permission,
    AclField::Principal,
    AclField::Host,
];

impl AclField {
    fn of(self, acl: &Acl) -> &str {
        match self {
            Self::Type => acl.resource_type.name(),
            Self::Name => &acl.resource_name,
            Self::Operation => acl.operation.name(),
            Self::Permission => acl.permission.name(),
            Self::Principal => &acl.principal,
            Self::Host => &acl.host,
        }
    }

    /// Returns what the field is called and the words that it may hold, if it holds one of Kafka's
    /// words.
    fn words(self) -> Option<(&'static str, Vec<&'static str>)> {
        let (what, name): (_, fn(i8) -> &'static str) = match self {
            Self::Type => ("type of resource", |code| ResourceType::from_code(code).name()),
            Self::Operation => ("operation", |code| Operation::from_code(code).name()),
            Self::Permission => ("permission", |code| Permission::from_code(code).name()),
            _ => return None,
        };
        // Codes 0 and 1 are UNKNOWN and ANY, which no ACL has.
        Some((what, (2..).map(name).take_while(|word| *word != name(0)).collect()))
    }
}

/// Rules of the form `type;name;operation;permission;principal;host`, joined by `||`. Each field is
/// a regular expression for the whole value. One that is empty, missing or `*` takes every value,
/// as does `ANY` for a type, an operation or a permission.
#[derive(Debug, Clone)]
pub struct AclRules {
    rules: Vec<Vec<(AclField, Regex)>>,
    flaw: Option<String>,
}

impl AclRules {
    /// Takes a rule that can never match too, since a stored mirror may have one: see [`Self::flaw`].
    pub fn parse(text: &str) -> Result<Self, String> {
        let texts: Vec<_> =
            text.split("||").map(str::trim).filter(|rule| !rule.is_empty()).collect();
        if texts.len() > MAX_RULES {
            return Err(format!("there are over {MAX_RULES} rules; use wider ones"));
        }
        let rules = texts.iter().map(|rule| parse_rule(rule)).collect::<Result<Vec<_>, _>>()?;
        let flaw = texts.iter().zip(&rules).find_map(|(text, rule)| {
            Some(format!("in `{text}`, {}. A rule is {FORM}", flaw(text, rule)?))
        });
        Ok(Self { rules, flaw })
    }

    /// Returns why a rule, or one of its alternatives, can never match.
    pub fn flaw(&self) -> Option<&str> {
        self.flaw.as_deref()
    }

    pub fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    pub fn matches(&self, acl: &Acl) -> bool {
        self.rules
            .iter()
            .any(|rule| rule.iter().all(|(field, regex)| regex.is_match(field.of(acl))))
    }
}

/// Leaves out the fields that take every value.
fn patterns(rule: &str) -> impl Iterator<Item = (AclField, &str)> {
    let patterns = FIELDS.into_iter().zip(rule.split(';').map(str::trim));
    patterns.filter(|(field, pattern)| {
        let says_any = || alternatives(pattern).iter().any(|it| it.eq_ignore_ascii_case(ANY));
        !(["", "*", ".*"].contains(pattern) || field.words().is_some() && says_any())
    })
}

fn parse_rule(rule: &str) -> Result<Vec<(AclField, Regex)>, String> {
    if rule.split(';').count() > FIELDS.len() {
        return Err(format!("`{rule}` has too many fields; write {FORM}"));
    }
    patterns(rule).map(|(field, pattern)| Ok((field, compile(field, pattern)?))).collect()
}

fn compile(field: AclField, pattern: &str) -> Result<Regex, String> {
    let build = |it: &str| {
        let ignores_case = field.words().is_some();
        RegexBuilder::new(it).case_insensitive(ignores_case).size_limit(MAX_COMPILED_BYTES).build()
    };
    // The pattern is compiled alone first, since `a)|(b` would pass once wrapped.
    let whole = build(pattern).and_then(|_| build(&format!("^(?:{pattern})$")));
    whole.map_err(|_| {
        format!("`{pattern}` is not a regular expression; to match any text, write `.*`")
    })
}

/// The parts of `a|b` or `(a|b)`. Any other pattern is its own only alternative.
fn alternatives(pattern: &str) -> Vec<&str> {
    let inner = pattern.strip_prefix('(').and_then(|it| it.strip_suffix(')')).unwrap_or(pattern);
    if inner.contains(['(', ')', '[']) || inner.contains("\\|") || inner.starts_with('?') {
        return vec![pattern];
    }
    inner.split('|').filter(|part| !part.is_empty()).collect()
}

fn flaw(text: &str, rule: &[(AclField, Regex)]) -> Option<String> {
    for (field, pattern) in patterns(text) {
        for part in alternatives(pattern) {
            if let Some((what, words)) = field.words()
                && compile(field, part).is_ok_and(|it| !words.iter().any(|word| it.is_match(word)))
            {
                return Some(format!(
                    "`{part}` matches no {what}; write {ANY}, {}",
                    words.join(", ")
                ));
            }
            if field == AclField::Principal && !may_be_a_principal(part) {
                return Some(format!(
                    "`{part}` matches no principal; write it with its type, as in `User:alice`, \
                     `User:app-.*` or, for the wildcard, `User:\\*`"
                ));
            }
        }
    }
    let takes =
        |wanted, value| rule.iter().all(|(field, it)| *field != wanted || it.is_match(value));
    let mut types = AclField::Type.words()?.1;
    types.retain(|kind| takes(AclField::Type, kind));
    (types == [ResourceType::Cluster.name()] && !takes(AclField::Name, CLUSTER_NAME))
        .then(|| format!("the name can never match, since the cluster's is {CLUSTER_NAME}"))
}

/// A principal is a type, a colon and a name.
fn may_be_a_principal(pattern: &str) -> bool {
    let pattern = pattern.trim_start_matches('^').trim_end_matches('$');
    match pattern.split_once(':') {
        // As an expression, `User:*` is any number of colons.
        Some((_, "" | "*")) => false,
        Some((kind, _)) => kind == "User" || !kind.eq_ignore_ascii_case("User"),
        // Only a wildcard can then stand for the colon, and nothing but a type may come before it.
        None => {
            let start = pattern.split(['.', '[', '\\', '(']).next().unwrap_or_default();
            pattern.contains(['.', '[', '\\'])
                && ["User", "Group"].iter().any(|it| it.starts_with(start))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_field_of_a_rule_matches_a_whole_value() {
        let acl = Acl::allow("User:CN=a,O=b", Operation::Read, ResourceType::Topic, "orders");
        let takes = |rules| {
            let parsed = AclRules::parse(rules).unwrap();
            assert_eq!(parsed.flaw(), None);
            parsed.matches(&acl)
        };
        let taking = [
            ".*",
            "topic",
            "GROUP || *;ord.*;read|write",
            r";;;ALLOW;User:CN=a,O=b;\*",
            "ANY;orders;any;Any",
            ";;(WRITE|ANY)",
            ";;;;.*O=b",
            ";;;;User.*",
            ";;;;User:(x|CN=.*)",
        ];
        assert!(taking.into_iter().all(takes));
        let others = [
            "",
            "GROUP",
            "TOPIC;ord",
            "TOPIC;ORDERS",
            ";;;DENY",
            ";ANY",
            ";;A.*",
            ";;ALL",
            "CLUSTER;kafka-.*",
        ];
        assert!(!others.into_iter().any(takes));
        assert!(AclRules::parse("a;b;c;d;e;f;g").is_err() && AclRules::parse(";a)|(b").is_err());
    }

    #[test]
    fn a_rule_that_can_never_match_is_told() {
        let cases = [
            ("TOPICS;orders", "`TOPICS` matches no type of resource; write ANY, TOPIC, GROUP"),
            ("GROUP || TOPIC;.*;REED", "in `TOPIC;.*;REED`, `REED` matches no operation"),
            ("User:old-broker", "matches no type of resource"),
            ("UNKNOWN", "matches no type of resource"),
            (";;READ|WRTE", "`WRTE` matches no operation"),
            (";;DescribeConfigs", "DESCRIBE_CONFIGS"),
            (";;ALLOW", "matches no operation"),
            (";;;User:a", "matches no permission; write ANY, DENY, ALLOW"),
            (";;;;alice", "matches no principal"),
            (";;;;old-broker-.*", "matches no principal"),
            (";;;;(User:a|bob)", "`bob` matches no principal"),
            (";;;;user:alice", "matches no principal"),
            (";;;;User:*", r"`User:\*`"),
            ("CLUSTER;production", "kafka-cluster"),
        ];
        for (rules, expected) in cases {
            let parsed = AclRules::parse(rules).unwrap();
            assert!(parsed.flaw().is_some_and(|it| it.contains(expected)), "{rules}: {parsed:?}");
        }
    }
}
