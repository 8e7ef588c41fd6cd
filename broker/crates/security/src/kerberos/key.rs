//! A key of `aes128-cts-hmac-sha1-96` or `aes256-cts-hmac-sha1-96` (RFC 3962).

use picky_krb::crypto::{CipherSuite, KerberosCryptoError};

use crate::login::{LoginError, refused};

/// The encryption types that Ferry asks for, the strongest first.
pub(super) const ETYPES: [CipherSuite; 2] =
    [CipherSuite::Aes256CtsHmacSha196, CipherSuite::Aes128CtsHmacSha196];

/// Every `usage` here is one of RFC 4120's key usage numbers.
#[derive(Clone)]
pub(super) struct EncryptionKey {
    suite: CipherSuite,
    value: Vec<u8>,
}

impl EncryptionKey {
    /// Returns `None` unless it is a whole key of one of [`ETYPES`].
    pub fn new(etype: u32, value: &[u8]) -> Option<Self> {
        let suite = ETYPES.into_iter().find(|suite| u32::from(suite) == etype)?;
        (suite.cipher().key_size() == value.len()).then(|| Self { suite, value: value.into() })
    }

    pub fn etype(&self) -> u32 {
        u32::from(&self.suite)
    }

    pub fn checksum_type(&self) -> u32 {
        self.suite.cipher().checksum_type().into()
    }

    pub fn value(&self) -> &[u8] {
        &self.value
    }

    pub fn checksum(&self, usage: i32, message: &[u8]) -> Result<Vec<u8>, LoginError> {
        let hasher = self.suite.cipher().checksum_type().hasher();
        hasher.checksum(&self.value, usage, message).map_err(unusable)
    }

    pub fn encrypt(&self, usage: i32, message: &[u8]) -> Result<Vec<u8>, LoginError> {
        self.suite.cipher().encrypt(&self.value, usage, message).map_err(unusable)
    }

    /// Returns `None` if it was not encrypted with this key, or was changed since.
    pub fn decrypt(&self, usage: i32, ciphertext: &[u8]) -> Option<Vec<u8>> {
        self.suite.cipher().decrypt(&self.value, usage, ciphertext).ok()
    }
}

fn unusable(error: KerberosCryptoError) -> LoginError {
    refused(format!("a Kerberos key cannot be used ({error}); export a new keytab"))
}
