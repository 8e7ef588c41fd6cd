//! Which certificates to believe. `webpki` decides, but for three things that Java accepts and old
//! clusters rely on: a certificate that is itself in the trust store, one of X.509 version 1 that
//! a trusted authority signed directly, and a host name that is only in the common name.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, SignatureVerificationAlgorithm, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, OtherError, RootCertStore,
    SignatureScheme,
};
use x509_parser::prelude::{X509Certificate, X509Version};

use super::names;

#[derive(Debug)]
pub(super) struct Trust {
    trusted: Vec<CertificateDer<'static>>,
    roots: Arc<RootCertStore>,
    /// `None` if no trusted certificate can be an authority.
    for_clients: Option<Arc<dyn ClientCertVerifier>>,
    algorithms: WebPkiSupportedAlgorithms,
    pub checks_host_name: bool,
    pub requires_certificate: bool,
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
    pub fn new(trusted: Vec<CertificateDer<'static>>, provider: &Arc<CryptoProvider>) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted.iter().cloned());
        let roots = Arc::new(roots);
        let for_clients =
            WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone())
                .build()
                .ok();
        let algorithms = provider.signature_verification_algorithms;
        Self {
            trusted,
            roots,
            for_clients,
            algorithms,
            checks_host_name: true,
            requires_certificate: true,
        }
    }

    fn check(
        &self,
        der: &CertificateDer<'_>,
        now: UnixTime,
        check_chain: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let certificate = parse(der)?;
        let (validity, now) = (certificate.validity(), now.as_secs().cast_signed());
        let subject = format!("its certificate {:?}", names::subject(der));
        if now > validity.not_after.timestamp() {
            return Err(refusal(format!("{subject} expired on {}; renew it", validity.not_after)));
        }
        if now < validity.not_before.timestamp() {
            return Err(refusal(format!(
                "{subject} is valid only from {}; check the clocks",
                validity.not_before
            )));
        }
        let is_its_issuer = |issuer: &X509Certificate<'_>| {
            let (signed, signature) =
                (certificate.tbs_certificate.as_ref(), &certificate.signature_value.data);
            issuer.subject().as_raw() == certificate.issuer().as_raw()
                && has_signed(issuer, self.algorithms.all, signed, signature)
                // The limits of such an authority are webpki's to check.
                && matches!(issuer.name_constraints(), Ok(None))
        };
        let chain = match certificate.version() {
            _ if self.trusted.contains(der) => Ok(()),
            X509Version::V1 if self.trusted.iter().flat_map(parse).any(|it| is_its_issuer(&it)) => {
                Ok(())
            }
            X509Version::V1 => Err(CertificateError::UnknownIssuer.into()),
            _ => check_chain(),
        };
        chain.map_err(|error| {
            let is_self_signed = certificate.subject().as_raw() == certificate.issuer().as_raw();
            refusal(match error {
                _ if is_self_signed => format!("{subject} is its own authority, and unknown; add it to ssl.truststore.location"),
                Error::InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature) => format!(
                    "{subject} is from an unknown authority, {:?}; add that one to ssl.truststore.location",
                    certificate.issuer().to_string()
                ),
                error => format!("{subject} cannot be used ({error}); issue a new one"),
            })
        })
    }

    fn check_signature(
        &self,
        message: &[u8],
        der: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let algorithms =
            self.algorithms.mapping.iter().find(|(scheme, _)| *scheme == signed.scheme);
        match has_signed(
            &parse(der)?,
            algorithms.map_or(&[], |it| it.1),
            message,
            signed.signature(),
        ) {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => Err(CertificateError::BadSignature.into()),
        }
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
        self.check(der, now, || {
            let (parsed, algorithms) = (ParsedCertificate::try_from(der)?, self.algorithms.all);
            rustls::client::verify_server_cert_signed_by_trust_anchor(
                &parsed,
                &self.roots,
                intermediates,
                now,
                algorithms,
            )
        })?;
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
        self.for_clients.as_ref().map_or(&[], |verifier| verifier.root_hint_subjects())
    }

    fn verify_client_cert(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(der, now, || {
            let verifier = self.for_clients.as_ref().ok_or(CertificateError::UnknownIssuer)?;
            verifier.verify_client_cert(der, intermediates, now).map(drop)
        })?;
        Ok(ClientCertVerified::assertion())
    }

    signature_checks!();
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, DnType, KeyPair, SigningKey};

    use super::*;

    fn der(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
        crate::der::value(tag, &parts.concat())
    }

    fn self_signed(name: &str, key: &KeyPair) -> CertificateDer<'static> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.self_signed(key).unwrap().der().clone()
    }

    /// What `openssl x509 -req` long made, as Kafka's own guide had people do.
    fn version_1(issuer: &CertificateDer<'_>, signer: &KeyPair) -> CertificateDer<'static> {
        let model = self_signed("broker", &KeyPair::generate().unwrap());
        let (model, issuer) = (parse(&model).unwrap(), parse(issuer).unwrap());
        let algorithm = der(0x30, &[&der(6, &[model.signature_algorithm.algorithm.as_bytes()])]);
        let validity =
            der(0x30, &[&der(0x17, &[b"200101000000Z"]), &der(0x18, &[b"29990101000000Z"])]);
        let (from, to, key) =
            (issuer.subject().as_raw(), model.subject().as_raw(), model.public_key().raw);
        let signed = der(0x30, &[&der(2, &[&[1]]), &algorithm, from, &validity, to, key]);
        der(0x30, &[&signed, &algorithm, &der(3, &[&[0], &signer.sign(&signed).unwrap()])]).into()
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
