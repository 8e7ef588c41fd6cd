//! Which certificates to believe: none that Java would refuse. `webpki` builds the path, and
//! [`path`] adds Java's further checks. Three things that `webpki` refuses pass, since Java accepts
//! them and old clusters rely on them: a certificate that is itself in the trust store, one of
//! X.509 version 1 that a trusted authority signed directly, and a host name that is only in the
//! common name.

use std::cell::Cell;
use std::sync::Arc;

use pkcs8::der::Decode;
use pkcs8::der::asn1::AnyRef;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::{
    CertificateDer, ServerName, SignatureVerificationAlgorithm, TrustAnchor, UnixTime,
};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, OtherError, SignatureScheme,
};
use webpki::{EndEntityCert, KeyUsage, VerifiedPath};
use x509_parser::prelude::{X509Certificate, X509Version};

use super::names;
use super::path::{self, Role};

/// Java's `jdk.tls.maxCertificateChainLength`.
const MAX_CHAIN: usize = 10;
const OTHER_CHAIN: &str = "it comes with a chain that is not its own";

#[derive(Debug)]
pub(super) struct Trust {
    trusted: Vec<CertificateDer<'static>>,
    /// The subjects of `trusted`, by which a client picks its certificate.
    subjects: Vec<DistinguishedName>,
    /// Those of `trusted` that vouch for others.
    authorities: Vec<(CertificateDer<'static>, TrustAnchor<'static>)>,
    algorithms: WebPkiSupportedAlgorithms,
    /// What certificates may be signed with.
    certificate_algorithms: Vec<&'static dyn SignatureVerificationAlgorithm>,
    pub checks_host_name: bool,
    pub requires_certificate: bool,
}

/// Why no trusted authority vouches for a certificate.
enum Flaw {
    UnknownIssuer,
    Other(String),
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Explained(String);

fn refusal(problem: String) -> Error {
    CertificateError::Other(OtherError(Arc::new(Explained(problem)))).into()
}

fn parse<'a>(der: &'a CertificateDer<'_>) -> Result<X509Certificate<'a>, Error> {
    let parsed = x509_parser::parse_x509_certificate(der);
    parsed.map(|(_, certificate)| certificate).map_err(|_| CertificateError::BadEncoding.into())
}

fn has_signed(
    signer: &X509Certificate<'_>,
    algorithms: &[&dyn SignatureVerificationAlgorithm],
    message: &[u8],
    signature: &[u8],
) -> bool {
    let key = &signer.public_key().subject_public_key.data;
    algorithms.iter().any(|algorithm| algorithm.verify_signature(key, message, signature).is_ok())
}

impl Trust {
    pub fn new(trusted: Vec<CertificateDer<'static>>, provider: &CryptoProvider) -> Self {
        let subjects =
            trusted.iter().flat_map(parse).map(|it| it.subject().as_raw().to_vec().into());
        let authorities = trusted.iter().filter_map(|der| {
            parse(der).ok().filter(path::is_authority)?;
            Some((der.clone(), webpki::anchor_from_trusted_cert(der).ok()?.to_owned()))
        });
        Self {
            subjects: subjects.collect(),
            authorities: authorities.collect(),
            trusted,
            algorithms: provider.signature_verification_algorithms,
            certificate_algorithms: provider.signature_verification_algorithms.all.into(),
            checks_host_name: true,
            requires_certificate: true,
        }
    }

    /// This is for the authorities that a store names, and not for those of the system.
    pub fn allow_sha1(&mut self) {
        self.certificate_algorithms.extend(super::sha1_signatures::ALGORITHMS);
    }

    fn check(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        role: Role,
        now: UnixTime,
    ) -> Result<(), Error> {
        let certificate = parse(der)?;
        let (validity, seconds) = (certificate.validity(), now.as_secs().cast_signed());
        let subject = format!("its certificate {:?}", names::subject(der).unwrap_or_default());
        if seconds > validity.not_after.timestamp() {
            return Err(refusal(format!("{subject} expired on {}; renew it", validity.not_after)));
        }
        if seconds < validity.not_before.timestamp() {
            return Err(refusal(format!(
                "{subject} is valid only from {}; check the clocks",
                validity.not_before
            )));
        }
        if intermediates.len() >= MAX_CHAIN {
            return Err(refusal(format!("{subject} has a chain of over {MAX_CHAIN}; shorten it")));
        }
        let issuer = certificate.issuer();
        let vouched = match certificate.version() {
            _ if self.trusted.contains(der) => Ok(()),
            X509Version::V1 => self.check_version_1(&certificate, role),
            _ => self.check_path(der, intermediates, role, now),
        };
        let is_issuer =
            |it: X509Certificate<'_>| it.subject() == issuer && !path::is_authority(&it);
        vouched.map_err(|flaw| {
            refusal(match flaw {
                _ if certificate.subject() == issuer => format!("{subject} is its own authority, and unknown; add it to ssl.truststore.location"),
                Flaw::UnknownIssuer if self.trusted.iter().flat_map(parse).any(is_issuer) => format!(
                    "{subject} is signed by {:?}, which is trusted but is no authority; issue it from a CA whose key may sign certificates",
                    issuer.to_string()
                ),
                Flaw::UnknownIssuer => format!(
                    "{subject} is from an unknown authority, {:?}; add that one to ssl.truststore.location",
                    issuer.to_string()
                ),
                Flaw::Other(cause) => format!("{subject} cannot be used ({cause}); issue a new one"),
            })
        })
    }

    fn check_version_1(&self, certificate: &X509Certificate<'_>, role: Role) -> Result<(), Flaw> {
        let (signed, signature) =
            (certificate.tbs_certificate.as_ref(), &certificate.signature_value.data);
        let fields = Vec::<AnyRef<'_>>::from_der(certificate.as_raw()).unwrap_or_default();
        let stated = fields.get(1).map(|algorithm| algorithm.value());
        let algorithms = self.certificate_algorithms.iter().copied();
        let algorithms =
            Vec::from_iter(algorithms.filter(|it| Some(it.signature_alg_id().as_ref()) == stated));
        let is_its_issuer = |issuer: X509Certificate<'_>| {
            issuer.subject().as_raw() == certificate.issuer().as_raw()
                && has_signed(&issuer, &algorithms, signed, signature)
                // The limits of such an authority are webpki's to check.
                && matches!(issuer.name_constraints(), Ok(None))
        };
        if !self.authorities.iter().flat_map(|(der, _)| parse(der)).any(is_its_issuer) {
            return Err(Flaw::UnknownIssuer);
        }
        path::check(std::slice::from_ref(certificate), role).map_err(|it| Flaw::Other(it.into()))
    }

    fn check_path(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        role: Role,
        now: UnixTime,
    ) -> Result<(), Flaw> {
        let given = self.path_as_given(der, intermediates);
        let cause = Cell::new(None);
        let check_further = |found: &VerifiedPath<'_>| {
            let checked = self.check_found(found, given, role);
            // The search goes on to other paths, whose flaw says less than that of the given one.
            let note = |flaw: &&'static str| {
                if *flaw != OTHER_CHAIN || cause.get().is_none() {
                    cause.set(Some(*flaw));
                }
            };
            checked.inspect_err(note).map_err(|_| webpki::Error::UnknownIssuer)
        };
        let anchors = Vec::from_iter(self.authorities.iter().map(|(_, anchor)| TrustAnchor {
            subject: anchor.subject.as_ref().into(),
            subject_public_key_info: anchor.subject_public_key_info.as_ref().into(),
            name_constraints: anchor.name_constraints.as_deref().map(Into::into),
        }));
        let usage = match role {
            Role::Server => KeyUsage::server_auth(),
            Role::Client => KeyUsage::client_auth(),
        };
        let verified = EndEntityCert::try_from(der).and_then(|own| {
            let (algorithms, check) = (&self.certificate_algorithms, Some(&check_further as _));
            own.verify_for_usage(algorithms, &anchors, intermediates, now, usage, None, check)
                .map(drop)
        });
        verified.map_err(|error| match (cause.get(), error) {
            (Some(cause), _) => Flaw::Other(cause.into()),
            (_, webpki::Error::UnknownIssuer | webpki::Error::InvalidSignatureForPublicKey) => {
                Flaw::UnknownIssuer
            }
            (_, webpki::Error::RequiredEkuNotFoundContext(_)) => Flaw::Other(match role {
                Role::Server => "its extended key usage lacks serverAuth".into(),
                Role::Client => "its extended key usage lacks clientAuth".into(),
            }),
            (_, webpki::Error::UnsupportedSignatureAlgorithmContext(_)) => Flaw::Other(
                "its chain is signed in a way that Ferry lacks, such as DSA or MD5".into(),
            ),
            (_, error) => Flaw::Other(error.to_string()),
        })
    }

    /// The intermediates of a chain that leads in order to a trusted certificate. Java judges such a
    /// chain as it is, and looks for no other path.
    fn path_as_given<'a>(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &'a [CertificateDer<'a>],
    ) -> Option<&'a [CertificateDer<'a>]> {
        let trusted_as = |name: &[u8]| {
            let same =
                self.trusted.iter().flat_map(parse).filter(|it| it.subject().as_raw() == name);
            Vec::from_iter(same.map(|it| it.public_key().raw.to_vec()))
        };
        let mut issuer = parse(der).ok()?.issuer().as_raw().to_vec();
        for (place, next) in intermediates.iter().enumerate() {
            let next = parse(next).ok().filter(|it| it.subject().as_raw() == issuer)?;
            if trusted_as(&issuer).iter().any(|key| key == next.public_key().raw) {
                return Some(&intermediates[..place]);
            }
            issuer = next.issuer().as_raw().to_vec();
        }
        (!trusted_as(&issuer).is_empty()).then_some(intermediates)
    }

    fn check_found(
        &self,
        found: &VerifiedPath<'_>,
        given: Option<&[CertificateDer<'_>]>,
        role: Role,
    ) -> Result<(), &'static str> {
        let intermediates = found.intermediate_certificates().map(|it| it.der());
        let chain = Vec::from_iter([found.end_entity().der()].into_iter().chain(intermediates));
        if given.is_some_and(|given| *given != chain[1..]) {
            return Err(OTHER_CHAIN);
        }
        let chain = chain.iter().map(parse).collect::<Result<Vec<_>, _>>();
        let chain = chain.map_err(|_| "its chain is malformed")?;
        path::check(&chain, role)?;
        let mut anchors = self.authorities.iter().filter(|(_, anchor)| anchor == found.anchor());
        let is_anchor_meant = anchors.any(|(der, _)| {
            parse(der).is_ok_and(|it| chain.last().is_some_and(|last| path::identifies(last, &it)))
        });
        // Java follows the identifiers below the anchor only when it has to search.
        let are_links_meant =
            given.is_some() || chain.windows(2).all(|link| path::identifies(&link[0], &link[1]));
        if is_anchor_meant && are_links_meant {
            Ok(())
        } else {
            Err("its authority key identifier names another certificate of its issuer")
        }
    }

    fn check_signature(
        &self,
        message: &[u8],
        der: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let algorithms =
            self.algorithms.mapping.iter().find(|(scheme, _)| *scheme == signed.scheme);
        let algorithms = algorithms.map_or(&[][..], |it| it.1);
        if !has_signed(&parse(der)?, algorithms, message, signed.signature()) {
            return Err(CertificateError::BadSignature.into());
        }
        Ok(HandshakeSignatureValid::assertion())
    }
}

/// The two verifiers' traits have these in common. They work from the bare key, as `webpki` would
/// refuse to parse a certificate of version 1.
macro_rules! signature_checks {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            self.check_signature(message, certificate, signed)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let key = parse(certificate)?.public_key().raw.to_vec().into();
            rustls::crypto::verify_tls13_signature_with_raw_key(
                message,
                &key,
                signed,
                &self.algorithms,
            )
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.algorithms.supported_schemes()
        }
    };
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(der, intermediates, Role::Server, now)?;
        let hosts = names::hosts(&parse(der)?);
        if self.checks_host_name && !hosts.iter().any(|it| it.stands_for(host)) {
            let hosts = Vec::from_iter(hosts.iter().take(8).map(ToString::to_string));
            return Err(refusal(format!(
                "its certificate is for {hosts:?}, not for the host name {}; connect by one of those \
                 names, or add this one to the certificate",
                host.to_str()
            )));
        }
        Ok(ServerCertVerified::assertion())
    }

    signature_checks!();
}

impl ClientCertVerifier for Trust {
    fn client_auth_mandatory(&self) -> bool {
        self.requires_certificate
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.subjects
    }

    fn verify_client_cert(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(der, intermediates, Role::Client, now)?;
        Ok(ClientCertVerified::assertion())
    }

    signature_checks!();
}

#[cfg(test)]
mod tests {
    use pkcs8::der::{Encode, Tag};
    use rcgen::{
        BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose,
        SigningKey,
    };

    use super::*;

    fn der(tag: Tag, parts: &[&[u8]]) -> Vec<u8> {
        AnyRef::new(tag, &parts.concat()).unwrap().to_der().unwrap()
    }

    const CA: IsCa = IsCa::Ca(BasicConstraints::Unconstrained);

    fn params(name: &str, is_ca: IsCa, key_usages: &[KeyUsagePurpose]) -> CertificateParams {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = is_ca;
        params.key_usages = key_usages.to_vec();
        params
    }

    fn self_signed(name: &str, key: &KeyPair) -> CertificateDer<'static> {
        params(name, CA, &[]).self_signed(key).unwrap().der().clone()
    }

    /// What `openssl x509 -req` long made, as Kafka's own guide had people do.
    fn version_1(issuer: &CertificateDer<'_>, signer: &KeyPair) -> CertificateDer<'static> {
        let model = self_signed("broker", &KeyPair::generate().unwrap());
        let (model, issuer) = (parse(&model).unwrap(), parse(issuer).unwrap());
        let algorithm = der(
            Tag::Sequence,
            &[&der(Tag::ObjectIdentifier, &[model.signature_algorithm.algorithm.as_bytes()])],
        );
        let validity = der(
            Tag::Sequence,
            &[
                &der(Tag::UtcTime, &[b"200101000000Z"]),
                &der(Tag::GeneralizedTime, &[b"29990101000000Z"]),
            ],
        );
        let (from, to, key) =
            (issuer.subject().as_raw(), model.subject().as_raw(), model.public_key().raw);
        let signed = der(
            Tag::Sequence,
            &[&der(Tag::Integer, &[&[1]]), &algorithm, from, &validity, to, key],
        );
        der(
            Tag::Sequence,
            &[&signed, &algorithm, &der(Tag::BitString, &[&[0], &signer.sign(&signed).unwrap()])],
        )
        .into()
    }

    #[test]
    fn only_an_authority_vouches_for_others() {
        use KeyUsagePurpose::{DigitalSignature, KeyCertSign};
        for (is_ca, usages, vouches) in [
            (CA, &[][..], true),
            (CA, &[KeyCertSign], true),
            (CA, &[DigitalSignature], false),
            (IsCa::NoCa, &[], false),
            (IsCa::ExplicitNoCa, &[KeyCertSign], false),
        ] {
            let (key, signer) = (KeyPair::generate().unwrap(), params("ann", is_ca, usages));
            let trusted = signer.self_signed(&key).unwrap().der().clone();
            let old = version_1(&trusted, &key);
            let admin = params("admin", IsCa::NoCa, &[]);
            let new = admin.signed_by(&KeyPair::generate().unwrap(), &Issuer::new(signer, key));
            let trust =
                Trust::new(vec![trusted.clone()], &crate::tls::provider(&Default::default()));
            for role in [Role::Client, Role::Server] {
                let believes = |der| trust.check(der, &[], role, UnixTime::now()).is_ok();
                let believed = [&trusted, new.as_ref().unwrap().der(), &old].map(believes);
                assert_eq!(believed, [true, vouches, vouches], "{is_ca:?} {usages:?}");
            }
        }
    }

    #[test]
    fn an_old_certificate_is_believed_only_with_a_trusted_signature() {
        let (key, forger) = (KeyPair::generate().unwrap(), KeyPair::generate().unwrap());
        let authority = self_signed("authority", &key);
        let trust = Trust::new(vec![authority.clone()], &crate::tls::provider(&Default::default()));
        let believes = |certificate: &CertificateDer<'_>, host: &str| {
            trust
                .verify_server_cert(
                    certificate,
                    &[],
                    &host.try_into().unwrap(),
                    &[],
                    UnixTime::now(),
                )
                .is_ok()
        };
        assert!(
            believes(&version_1(&authority, &key), "broker") && believes(&authority, "authority")
        );
        assert!(!believes(&version_1(&authority, &key), "other"));
        assert!(!believes(&version_1(&authority, &forger), "broker"));
        assert!(!believes(&self_signed("authority", &forger), "authority"));
    }
}
