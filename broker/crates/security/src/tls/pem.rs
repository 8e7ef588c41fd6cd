//! Keys and certificates in PEM (RFC 7468).

use ::pem::{EncodeConfig, LineEnding, Pem};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::contents::{Certificates, Contents, OwnIdentity, StoreError};
use super::encrypted_key;

/// Keys are skipped without `key_password`.
pub(super) fn read(text: &str, key_password: Option<&str>) -> Result<Contents, StoreError> {
    // Line ends mean nothing to Kafka, while to the library an empty line ends a block's headers.
    let blocks = ::pem::parse_many(text.replace('\n', " ")).map_err(|_| StoreError::Damaged)?;
    let mut key = None;
    let mut certificates = Certificates::new();
    for block in blocks {
        let der = block.contents().to_vec();
        match (block.tag(), key_password) {
            ("CERTIFICATE", _) => certificates.push(der.into()),
            ("PRIVATE KEY", Some(_)) => key = Some(PrivateKeyDer::Pkcs8(der.into())),
            ("RSA PRIVATE KEY", Some(_)) => key = Some(PrivateKeyDer::Pkcs1(der.into())),
            ("EC PRIVATE KEY", Some(_)) => key = Some(PrivateKeyDer::Sec1(der.into())),
            ("ENCRYPTED PRIVATE KEY", Some(password)) => {
                key = Some(PrivateKeyDer::Pkcs8(encrypted_key::decrypt(&der, password)?.into()));
            }
            _ => {}
        }
    }
    if key.is_none() && certificates.is_empty() {
        return Err(StoreError::Damaged);
    }
    let own = key.map(|key| OwnIdentity { key, chain: certificates.clone() });
    Ok(Contents { own, certificates })
}

pub(super) fn write_certificates(certificates: &[CertificateDer<'_>]) -> String {
    certificates.iter().map(|certificate| write("CERTIFICATE", certificate)).collect()
}

pub(super) fn write_key(key: &PrivateKeyDer<'_>) -> String {
    let label = match key {
        PrivateKeyDer::Pkcs1(_) => "RSA PRIVATE KEY",
        PrivateKeyDer::Sec1(_) => "EC PRIVATE KEY",
        _ => "PRIVATE KEY",
    };
    write(label, key.secret_der())
}

fn write(label: &str, der: &[u8]) -> String {
    ::pem::encode_config(&Pem::new(label, der), EncodeConfig::new().set_line_ending(LineEnding::LF))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn line_ends_do_not_matter() {
        let certificates = [CertificateDer::from(vec![1; 100]), vec![2; 100].into()];
        let text = write_certificates(&certificates);
        for line_end in ["\n", "\r\n", "\n\n", " ", ""] {
            let contents = read(&text.replace('\n', line_end), None).unwrap();
            assert_eq!(contents.certificates, certificates, "{line_end:?}");
        }
    }
}
