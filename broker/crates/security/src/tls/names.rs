//! The names in a certificate: the hosts that it is for, and the user that it stands for.

use std::fmt;
use std::net::IpAddr;

use regex::{Regex, RegexBuilder};
use rustls::pki_types::ServerName;
use x509_parser::asn1_rs::ToDer;
use x509_parser::prelude::{AttributeTypeAndValue, GeneralName, X509Certificate};

use crate::SettingError;
use crate::settings::fault;

pub(super) const RULES: &str = "ssl.principal.mapping.rules";

/// Java spells these out in a name, and gives every other by its number.
const KEYWORDS: [(&str, &str); 9] = [
    ("2.5.4.3", "CN"),
    ("2.5.4.6", "C"),
    ("2.5.4.7", "L"),
    ("2.5.4.8", "ST"),
    ("2.5.4.9", "STREET"),
    ("2.5.4.10", "O"),
    ("2.5.4.11", "OU"),
    ("0.9.2342.19200300.100.1.1", "UID"),
    ("0.9.2342.19200300.100.1.25", "DC"),
];

pub(super) enum Host {
    Name(String),
    Address(IpAddr),
}

impl Host {
    pub fn stands_for(&self, host: &ServerName<'_>) -> bool {
        match (self, host) {
            (Self::Address(address), ServerName::IpAddress(host)) => {
                *address == IpAddr::from(*host)
            }
            (Self::Name(name), ServerName::DnsName(host)) => {
                let host = host.as_ref().trim_end_matches('.');
                match name.strip_prefix("*.") {
                    Some(domain) => {
                        host.split_once('.').is_some_and(|(_, it)| it.eq_ignore_ascii_case(domain))
                    }
                    None => name.eq_ignore_ascii_case(host),
                }
            }
            _ => false,
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Address(address) => address.fmt(f),
        }
    }
}

/// As in Java, the common name counts only if no other DNS name is listed.
pub(super) fn hosts(certificate: &X509Certificate<'_>) -> Vec<Host> {
    let Ok(listed) = certificate.subject_alternative_name() else { return Vec::new() };
    let listed =
        listed.iter().flat_map(|it| &it.value.general_names).filter_map(|name| match name {
            GeneralName::DNSName(name) => Some(Host::Name((*name).into())),
            GeneralName::IPAddress(bytes) => {
                let v4 = <[u8; 4]>::try_from(*bytes).map(IpAddr::from);
                v4.or(<[u8; 16]>::try_from(*bytes).map(IpAddr::from)).ok().map(Host::Address)
            }
            _ => None,
        });
    let mut hosts: Vec<_> = listed.collect();
    if !hosts.iter().any(|host| matches!(host, Host::Name(_))) {
        let common = certificate.subject().iter_common_name().last();
        hosts.extend(common.and_then(|it| it.as_str().ok()).map(|name| Host::Name(name.into())));
    }
    hosts
}

/// In the form of RFC 2253, exactly as Kafka has it in ACLs.
pub(super) fn subject(der: &[u8]) -> String {
    let Ok((_, certificate)) = x509_parser::parse_x509_certificate(der) else {
        return String::new();
    };
    let parts = certificate
        .subject()
        .iter()
        .map(|part| Vec::from_iter(part.iter().map(attribute)).join("+"));
    let mut parts: Vec<_> = parts.collect();
    parts.reverse();
    parts.join(",")
}

fn attribute(attribute: &AttributeTypeAndValue<'_>) -> String {
    let number = attribute.attr_type().to_id_string();
    let keyword = KEYWORDS.iter().find(|(known, _)| *known == number).map(|(_, keyword)| *keyword);
    if let (Some(keyword), Ok(text)) = (keyword, attribute.as_str()) {
        let inner =
            text.len() - text.trim_start_matches(' ').len()..text.trim_end_matches(' ').len();
        let escaped = text.char_indices().flat_map(|(place, character)| {
            let is_special = ",=+<>#;\"\\".contains(character) || !inner.contains(&place);
            is_special.then_some('\\').into_iter().chain([character])
        });
        return format!("{keyword}={}", String::from_iter(escaped));
    }
    let der = attribute.attr_value().to_der_vec().unwrap_or_default();
    let hex: String = der.iter().map(|byte| format!("{byte:02x}")).collect();
    format!("{}=#{hex}", keyword.unwrap_or(&number))
}

/// Turns a certificate's subject into a user's name. The first rule that matches decides.
pub(super) struct PrincipalRules(Vec<Rule>);

enum Rule {
    Default,
    Rewrite { pattern: Regex, replacement: String, case: Option<char> },
}

impl PrincipalRules {
    pub fn parse(mut text: &str) -> Result<Self, SettingError> {
        let malformed =
            || fault(RULES, "a rule is malformed; write RULE:pattern/replacement/[L|U] or DEFAULT");
        let mut rules = Vec::new();
        loop {
            text = text.trim_start_matches(|it: char| it == ',' || it.is_whitespace());
            if text.is_empty() {
                return Ok(Self(rules));
            }
            if let Some(rest) = text.strip_prefix("DEFAULT") {
                rules.push(Rule::Default);
                text = rest;
                continue;
            }
            let (pattern, rest) =
                text.strip_prefix("RULE:").and_then(up_to_slash).ok_or_else(malformed)?;
            let (replacement, rest) = up_to_slash(rest).ok_or_else(malformed)?;
            let case = rest.chars().next().filter(|it| matches!(it, 'L' | 'U'));
            text = &rest[usize::from(case.is_some())..];
            let pattern = RegexBuilder::new(&format!("^(?:{pattern})$")).size_limit(1 << 20).build().map_err(|_| {
                fault(RULES, "a pattern is not a regular expression; write it without look-around or back-references")
            })?;
            rules.push(Rule::Rewrite { pattern, replacement: replacement.into(), case });
        }
    }

    pub fn apply(&self, subject: &str) -> Result<String, String> {
        let user = self.0.iter().find_map(|rule| {
            let Rule::Rewrite { pattern, replacement, case } = rule else {
                return Some(subject.into());
            };
            let user = expand(replacement, &pattern.captures(subject)?);
            Some(match case {
                Some('L') => user.to_lowercase(),
                Some(_) => user.to_uppercase(),
                None => user,
            })
        });
        user.ok_or_else(|| {
            format!("no rule matches the certificate {subject:?}; add one to {RULES}")
        })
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

/// Java's syntax, in which `$1a` is group 1 and then a letter.
fn expand(replacement: &str, groups: &regex::Captures<'_>) -> String {
    let (mut expanded, mut characters) = (String::new(), replacement.chars().peekable());
    while let Some(character) = characters.next() {
        let group = characters.peek().and_then(|it| it.to_digit(10)).map(|it| it as usize);
        match (character, group) {
            ('\\', _) => expanded.extend(characters.next()),
            ('$', Some(group)) if group < groups.len() => {
                characters.next();
                expanded.push_str(groups.get(group).map_or("", |it| it.as_str()));
            }
            _ => expanded.push(character),
        }
    }
    expanded
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};

    use super::*;

    fn certificate(listed: &[&str], subject: &[(DnType, &str)]) -> Vec<u8> {
        let mut params =
            CertificateParams::new(Vec::from_iter(listed.iter().map(|it| it.to_string()))).unwrap();
        params.distinguished_name = DistinguishedName::new();
        for (kind, value) in subject {
            params.distinguished_name.push(kind.clone(), *value);
        }
        params.self_signed(&KeyPair::generate().unwrap()).unwrap().der().to_vec()
    }

    #[test]
    fn a_subject_is_spelt_as_java_spells_it() {
        let title = DnType::CustomDnType(vec![2, 5, 4, 12]);
        let parts = [(DnType::OrganizationName, "A, B"), (title, "x"), (DnType::CommonName, " c")];
        assert_eq!(subject(&certificate(&[], &parts)), r"CN=\ c,2.5.4.12=#0c0178,O=A\, B");
    }

    #[test]
    fn the_common_name_counts_only_without_other_names() {
        let is_for = |listed: &[&str], host: &str| {
            let der = certificate(listed, &[(DnType::CommonName, "common")]);
            let hosts = hosts(&x509_parser::parse_x509_certificate(&der).unwrap().1);
            hosts.iter().any(|it| it.stands_for(&host.try_into().unwrap()))
        };
        assert!(
            is_for(&[], "COMMON")
                && is_for(&["127.0.0.1"], "127.0.0.1")
                && is_for(&["*.a.test"], "b.a.test")
        );
        assert!(!is_for(&["other"], "common") && !is_for(&["127.0.0.1"], "127.0.0.2"));
        assert!(!is_for(&["*.a.test"], "c.b.a.test") && !is_for(&["*.a.test"], "a.test"));
    }

    #[test]
    fn the_first_matching_rule_names_the_user() {
        let text = r"RULE:^CN=(.*?),OU=a\/b$/$1_x/U, RULE:CN=([^,]*),O=(.*)/$1@$2/L,";
        let rules = PrincipalRules::parse(text).unwrap();
        assert_eq!(rules.apply("CN=ann,OU=a/b").unwrap(), "ANN_X");
        assert_eq!(rules.apply("CN=Bob,O=Shop").unwrap(), "bob@shop");
        assert!(rules.apply("OU=x,CN=Bob,O=Shop").unwrap_err().contains(RULES));
        assert_eq!(
            PrincipalRules::parse(&format!("{text}DEFAULT")).unwrap().apply("O=x").unwrap(),
            "O=x"
        );
        assert!(
            PrincipalRules::parse("RULE:a/b").is_err()
                && PrincipalRules::parse("RULE:(/b/").is_err()
        );
    }
}
