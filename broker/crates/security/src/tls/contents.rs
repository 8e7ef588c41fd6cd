//! What a store holds, whatever its format.

use rustls::pki_types::{CertificateDer, PrivateKeyDer};

pub(super) type Certificates = Vec<CertificateDer<'static>>;

#[derive(Default)]
pub(super) struct Contents {
    pub own: Option<OwnIdentity>,
    pub certificates: Certificates,
}

/// A private key, and a chain that begins with the key's own certificate.
pub(super) struct OwnIdentity {
    pub key: PrivateKeyDer<'static>,
    pub chain: Certificates,
}

#[derive(Debug, PartialEq)]
pub(super) enum StoreError {
    Damaged,
    StorePassword,
    KeyPassword,
    /// A PEM key is encrypted in a way that Ferry does not know.
    KeyCipher,
}

impl From<ferry_wire::WireError> for StoreError {
    fn from(_: ferry_wire::WireError) -> Self {
        Self::Damaged
    }
}

impl From<p12_keystore::error::Error> for StoreError {
    fn from(error: p12_keystore::error::Error) -> Self {
        match error {
            p12_keystore::error::Error::MacError(_) => Self::StorePassword,
            _ => Self::Damaged,
        }
    }
}
