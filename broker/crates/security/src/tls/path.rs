//! What Java's PKIX validator asks of a certification path, beyond what `webpki` does.

use std::net::IpAddr;

use x509_parser::oid_registry::OID_PKCS9_EMAIL_ADDRESS;
use x509_parser::prelude::{
    GeneralName, GeneralSubtree, NameConstraints, ParsedExtension, X509Certificate, X509Version,
};

use super::names;

/// Which end of a connection a certificate stands for.
#[derive(Debug, Clone, Copy)]
pub(super) enum Role {
    Server,
    Client,
}

/// Whether a trusted certificate vouches for others, and not only for its own holder. Version 1
/// has no way to say so, and there a root counts.
pub(super) fn is_authority(certificate: &X509Certificate<'_>) -> bool {
    if certificate.version() == X509Version::V1 {
        return certificate.subject().as_raw() == certificate.issuer().as_raw();
    }
    certificate.is_ca()
        && certificate.key_usage().is_ok_and(|it| it.is_none_or(|it| it.value.key_cert_sign()))
}

/// Whether `issuer` is the one that the certificate's authority key identifier means, if it has one.
pub(super) fn identifies(certificate: &X509Certificate<'_>, issuer: &X509Certificate<'_>) -> bool {
    extensions(certificate).all(|extension| {
        let ParsedExtension::AuthorityKeyIdentifier(wanted) = extension else { return true };
        let has_key = extensions(issuer).all(|its| match (its, &wanted.key_identifier) {
            (ParsedExtension::SubjectKeyIdentifier(its), Some(wanted)) => its == wanted,
            _ => true,
        });
        let has_serial = wanted.authority_cert_serial.is_none_or(|it| it == issuer.raw_serial());
        has_key && (has_serial || issuer.version() == X509Version::V1)
    })
}

/// `path` runs from the peer's own certificate up to, but without, the trusted one. An error says
/// what is wrong with it.
pub(super) fn check(path: &[X509Certificate<'_>], role: Role) -> Result<(), &'static str> {
    for (place, certificate) in path.iter().enumerate() {
        check_extensions(certificate)?;
        if place == 0 {
            check_usage(certificate, role)?;
        } else if !is_authority(certificate) {
            return Err("one of its issuers may not sign certificates");
        }
        if let Ok(Some(limits)) = certificate.name_constraints()
            && !path[..place].iter().all(|issued| subject_is_within(issued, limits.value))
        {
            return Err("its subject is outside its issuer's name constraints");
        }
    }
    Ok(())
}

fn extensions<'a>(of: &'a X509Certificate<'a>) -> impl Iterator<Item = &'a ParsedExtension<'a>> {
    of.extensions().iter().map(|extension| extension.parsed_extension())
}

fn check_extensions(certificate: &X509Certificate<'_>) -> Result<(), &'static str> {
    use ParsedExtension::*;
    if certificate.version() == X509Version::V1 && !certificate.extensions().is_empty() {
        return Err("it is of version 1, and has extensions");
    }
    for extension in certificate.extensions() {
        match extension.parsed_extension() {
            BasicConstraints(_) | ExtendedKeyUsage(_) | KeyUsage(_) | NameConstraints(_) => {}
            SubjectAlternativeName(_) => {}
            PolicyConstraints(policy) if policy.require_explicit_policy.is_some() => {
                return Err("its chain requires certificate policies, which Ferry does not check");
            }
            _ if extension.critical => return Err("its chain has an unknown critical extension"),
            _ => {}
        }
    }
    Ok(())
}

fn check_usage(certificate: &X509Certificate<'_>, role: Role) -> Result<(), &'static str> {
    if !certificate.key_usage().is_ok_and(|it| it.is_none_or(|it| it.value.digital_signature())) {
        return Err("its key usage lacks digitalSignature");
    }
    let is_for_role = extensions(certificate).all(|extension| match (extension, role) {
        (ParsedExtension::NSCertType(kind), Role::Server) => kind.ssl_server(),
        (ParsedExtension::NSCertType(kind), Role::Client) => kind.ssl_client(),
        _ => true,
    });
    if !is_for_role {
        return Err("its Netscape certificate type is for another use");
    }
    let is_named_otherwise =
        certificate.subject_alternative_name().is_ok_and(|it| it.is_some_and(|it| it.critical));
    if certificate.subject().iter().next().is_none() && !is_named_otherwise {
        return Err("it has neither a subject nor a critical alternative name");
    }
    Ok(())
}

/// `webpki` checks the alternative names. Where there is none of a kind, Java takes the subject's
/// common name and e-mail address instead. Of those, only a host name can be within limits here.
fn subject_is_within(certificate: &X509Certificate<'_>, limits: &NameConstraints<'_>) -> bool {
    let listed = certificate.subject_alternative_name().ok().flatten();
    let listed = listed.map_or(&[][..], |it| &it.value.general_names);
    let (permitted, excluded) =
        (bases(&limits.permitted_subtrees), bases(&limits.excluded_subtrees));
    let only_subject_has = |is_of_kind: fn(&GeneralName<'_>) -> bool| {
        permitted.iter().chain(&excluded).any(|it| is_of_kind(it)) && !listed.iter().any(is_of_kind)
    };
    if certificate.subject().iter_by_oid(&OID_PKCS9_EMAIL_ADDRESS).next().is_some()
        && only_subject_has(|it| matches!(it, GeneralName::RFC822Name(_)))
    {
        return false;
    }
    let Some(name) = names::common_name(certificate).map(|it| it.to_ascii_lowercase()) else {
        return true;
    };
    if name.parse::<IpAddr>().is_ok() {
        return !only_subject_has(|it| matches!(it, GeneralName::IPAddress(_)));
    }
    let is_host = name.bytes().all(|it| it.is_ascii_alphanumeric() || b"-.*".contains(&it));
    if !is_host || !only_subject_has(|it| matches!(it, GeneralName::DNSName(_))) {
        return true;
    }
    let is_under = |base: &&GeneralName<'_>| {
        let GeneralName::DNSName(base) = base else { return None };
        let before = name.strip_suffix(&base.to_ascii_lowercase());
        Some(before.is_some_and(|it| it.is_empty() || it.ends_with('.') || base.starts_with('.')))
    };
    let permits = Vec::from_iter(permitted.iter().filter_map(is_under));
    (permits.is_empty() || permits.contains(&true))
        && !excluded.iter().any(|base| is_under(base) == Some(true))
}

fn bases<'a>(subtrees: &'a Option<Vec<GeneralSubtree<'a>>>) -> Vec<&'a GeneralName<'a>> {
    subtrees.iter().flatten().map(|subtree| &subtree.base).collect()
}
