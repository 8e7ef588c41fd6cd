//! The names in a certificate: the hosts that it is for, and the user that it stands for.

use std::fmt;
use std::net::IpAddr;

use rustls::pki_types::ServerName;
use x509_parser::asn1_rs::{Any, Class, Oid, Tag, ToDer};
use x509_parser::oid_registry::OID_X509_COMMON_NAME;
use x509_parser::prelude::{AttributeTypeAndValue, GeneralName, X509Certificate};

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
        hosts.extend(common_name(certificate).map(Host::Name));
    }
    hosts
}

/// Returns the most specific common name.
pub(super) fn common_name(certificate: &X509Certificate<'_>) -> Option<String> {
    let is_it = |it: &&AttributeTypeAndValue<'_>| *it.attr_type() == OID_X509_COMMON_NAME;
    let common = certificate.subject().iter().filter_map(|part| part.iter().find(is_it)).last();
    text(common?.attr_value())
}

/// Returns the subject in RFC 2253's form, as Kafka has it in ACLs, or `None` if it is malformed.
pub(super) fn subject(der: &[u8]) -> Option<String> {
    let (_, certificate) = x509_parser::parse_x509_certificate(der).ok()?;
    let parts = certificate
        .subject()
        .iter()
        .map(|part| Some(part.iter().map(attribute).collect::<Option<Vec<_>>>()?.join("+")));
    let mut parts: Vec<_> = parts.collect::<Option<_>>()?;
    parts.reverse();
    Some(parts.join(","))
}

/// Java's `AVA.toRFC2253String`.
fn attribute(attribute: &AttributeTypeAndValue<'_>) -> Option<String> {
    let number = dotted(attribute.attr_type())?;
    let keyword = KEYWORDS.iter().find(|(known, _)| *known == number).map(|(_, keyword)| *keyword);
    let (Some(keyword), Some(text)) = (keyword, text(attribute.attr_value())) else {
        let der = attribute.attr_value().to_der_vec().ok()?;
        let hex: String = der.iter().map(|byte| format!("{byte:02x}")).collect();
        return Some(format!("{}=#{hex}", keyword.unwrap_or(&number)));
    };
    let blanks = [' ', '\r'];
    let inner =
        text.len() - text.trim_start_matches(blanks).len()..text.trim_end_matches(blanks).len();
    let escaped = text.char_indices().map(|(place, character)| match character {
        '\0' => r"\00".into(),
        _ if ",=+<>#;\"\\".contains(character) || !inner.contains(&place) => {
            format!(r"\{character}")
        }
        _ => character.to_string(),
    });
    Some(format!("{keyword}={}", String::from_iter(escaped)))
}

/// Returns `None` for the types that Java does not read as text, a UniversalString among them.
fn text(value: &Any<'_>) -> Option<String> {
    if value.class() != Class::Universal || value.header.is_constructed() {
        return None;
    }
    match value.tag() {
        Tag::Utf8String => Some(String::from_utf8_lossy(value.data).into()),
        Tag::PrintableString | Tag::T61String | Tag::Ia5String | Tag::GeneralString => {
            Some(value.data.iter().copied().map(char::from).collect())
        }
        Tag::BmpString => {
            let units =
                value.data.chunks(2).map(|it| it.try_into().map_or(0xfffd, u16::from_be_bytes));
            Some(String::from_utf16_lossy(&Vec::from_iter(units)))
        }
        _ => None,
    }
}

/// The parser's own text is wrong for large arcs, such as a UUID's, and for those after 2.39.
fn dotted(oid: &Oid<'_>) -> Option<String> {
    let mut arcs = oid.as_bytes().split_inclusive(|byte| byte & 0x80 == 0).map(|bytes| {
        bytes
            .iter()
            .try_fold(0u128, |arc, byte| Some(arc.checked_mul(128)? | u128::from(byte & 0x7f)))
    });
    let first_two = arcs.next()??;
    let first = (first_two / 40).min(2);
    let start = format!("{first}.{}", first_two - first * 40);
    arcs.try_fold(start, |text, arc| Some(format!("{text}.{}", arc?)))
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
        let spelt = subject(&certificate(&[], &parts)).unwrap();
        assert_eq!(spelt, r"CN=\ c,2.5.4.12=#0c0178,O=A\, B");
    }

    #[test]
    fn each_string_type_is_read_as_java_reads_it() {
        for (tag, data, spelt) in [
            (Tag::T61String, &b"svc_\xe9"[..], "CN=svc_\u{e9}"),
            (Tag::PrintableString, b"a@b", "CN=a@b"),
            (Tag::BmpString, b"\0a\x04\x16", "CN=a\u{416}"),
            (Tag::Utf8String, b"\ra\0", r"CN=\<CR>a\00"),
            (Tag::NumericString, b"1", "CN=#120131"),
            (Tag::UniversalString, b"\0\0\0a", "CN=#1c0400000061"),
        ] {
            let value = Any::from_tag_and_data(tag, data);
            let name = attribute(&AttributeTypeAndValue::new(OID_X509_COMMON_NAME, value));
            assert_eq!(name.unwrap().replace('\r', "<CR>"), spelt);
        }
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
}
