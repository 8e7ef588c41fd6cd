//! Certificates written byte by byte, since libraries decline to make most of the odd ones.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{KeyPair, PublicKeyData, SigningKey};

pub const UTF8: u8 = 0x0c;
pub const SEQUENCE: u8 = 0x30;
pub const COMMON_NAME: &[u8] = &[0x55, 4, 3];
pub const DIGITAL_SIGNATURE: u8 = 0x80;
pub const KEY_ENCIPHERMENT: u8 = 0x20;
pub const KEY_CERT_SIGN: u8 = 0x04;
/// Tags of a general name.
pub const EMAIL: u8 = 0x81;
pub const DNS: u8 = 0x82;
pub const IP: u8 = 0x87;
const ECDSA_WITH_SHA256: &[u8] = &[0x2a, 0x86, 0x48, 0xce, 0x3d, 4, 3, 2];

pub fn der(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    let content = parts.concat();
    let length = match u8::try_from(content.len()) {
        Ok(short @ ..0x80) => vec![short],
        Ok(long) => vec![0x81, long],
        Err(_) => [&[0x82], &(content.len() as u16).to_be_bytes()[..]].concat(),
    };
    [&[tag][..], &length, &content].concat()
}

pub fn attribute(oid: &[u8], tag: u8, value: &[u8]) -> Vec<u8> {
    der(SEQUENCE, &[&der(6, &[oid]), &der(tag, &[value])])
}

#[derive(Clone)]
pub struct Draft {
    subject: Vec<u8>,
    /// With none, it is of version 1.
    extensions: Vec<Vec<u8>>,
    until: &'static [u8],
    serial: u8,
    key: Arc<KeyPair>,
}

#[derive(Clone)]
pub struct Certificate {
    pub draft: Draft,
    /// Its own, and then those that it is shown with.
    pub chain: Vec<Vec<u8>>,
}

impl Draft {
    /// Each part is one or more attributes, from the least specific on.
    pub fn with_subject(parts: &[Vec<u8>]) -> Self {
        let parts = Vec::from_iter(parts.iter().flat_map(|part| der(0x31, &[part])));
        let key = Arc::new(
            KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).expect("a key can be made"),
        );
        let subject = der(SEQUENCE, &[&parts]);
        Self { subject, extensions: Vec::new(), until: b"491231000000Z", serial: 1, key }
    }

    pub fn version_1(name: &str) -> Self {
        Self::with_subject(&[attribute(COMMON_NAME, UTF8, name.as_bytes())])
    }

    pub fn leaf(name: &str) -> Self {
        Self::version_1(name).no_authority()
    }

    pub fn authority(name: &str) -> Self {
        Self::version_1(name).standard(19, true, &der(SEQUENCE, &[&[1, 1, 0xff]]))
    }

    pub fn no_authority(self) -> Self {
        self.standard(19, false, &der(SEQUENCE, &[]))
    }

    pub fn extension(mut self, oid: &[u8], is_critical: bool, value: &[u8]) -> Self {
        let critical: &[u8] = if is_critical { &[1, 1, 0xff] } else { &[] };
        self.extensions.push(der(SEQUENCE, &[&der(6, &[oid]), critical, &der(4, &[value])]));
        self
    }

    /// The extension 2.5.29.`number`.
    pub fn standard(self, number: u8, is_critical: bool, value: &[u8]) -> Self {
        self.extension(&[0x55, 0x1d, number], is_critical, value)
    }

    pub fn usage(self, bits: u8) -> Self {
        self.standard(15, true, &der(3, &[&[bits.trailing_zeros() as u8, bits]]))
    }

    /// 1 is for servers, and 2 for clients.
    pub fn purpose(self, number: u8) -> Self {
        self.standard(37, false, &der(SEQUENCE, &[&der(6, &[&[0x2b, 6, 1, 5, 5, 7, 3, number]])]))
    }

    pub fn also_named(self, tag: u8, name: &[u8]) -> Self {
        self.standard(17, true, &der(SEQUENCE, &[&der(tag, &[name])]))
    }

    /// A name constraint that `permits` this subtree, or else excludes it.
    pub fn limited(self, permits: bool, tag: u8, name: &[u8]) -> Self {
        let subtree = der(SEQUENCE, &[&der(tag, &[name])]);
        let list = der(if permits { 0xa0 } else { 0xa1 }, &[&subtree]);
        self.standard(30, true, &der(SEQUENCE, &[&list]))
    }

    /// An authority key identifier, which names a certificate of this issuer by its serial number.
    pub fn pointing_at(self, issuer: &Certificate, serial: u8) -> Self {
        let name = der(0xa1, &[&der(0xa4, &[&issuer.draft.subject])]);
        self.standard(35, false, &der(SEQUENCE, &[&name, &[0x82, 1, serial]]))
    }

    pub fn expired(self) -> Self {
        Self { until: b"210101000000Z", serial: 2, ..self }
    }

    pub fn self_signed(self) -> Certificate {
        Certificate { chain: vec![self.signed(&self)], draft: self }
    }

    /// It is shown with its issuer's chain.
    pub fn issued_by(self, issuer: &Certificate) -> Certificate {
        let chain = [vec![self.signed(&issuer.draft)], issuer.chain.clone()].concat();
        Certificate { chain, draft: self }
    }

    fn signed(&self, issuer: &Self) -> Vec<u8> {
        let algorithm = der(SEQUENCE, &[&der(6, &[ECDSA_WITH_SHA256])]);
        let validity = der(SEQUENCE, &[&der(0x17, &[b"200101000000Z"]), &der(0x17, &[self.until])]);
        let key = self.key.subject_public_key_info();
        let mut fields =
            [&[2, 1, self.serial][..], &algorithm, &issuer.subject, &validity, &self.subject, &key]
                .concat();
        if !self.extensions.is_empty() {
            let extensions = der(0xa3, &[&der(SEQUENCE, &[&self.extensions.concat()])]);
            fields = [der(0xa0, &[&[2, 1, 2]]), fields, extensions].concat();
        }
        let signed = der(SEQUENCE, &[&fields]);
        let signature = issuer.key.sign(&signed).expect("a key can sign");
        der(SEQUENCE, &[&signed, &algorithm, &der(3, &[&[0], &signature])])
    }
}

impl Certificate {
    /// Shown without its issuers.
    pub fn alone(&self) -> Self {
        self.shown_with(&[])
    }

    pub fn shown_with(&self, others: &[&Self]) -> Self {
        let chain = [self].into_iter().chain(others.iter().copied()).map(|it| it.chain[0].clone());
        Self { draft: self.draft.clone(), chain: chain.collect() }
    }

    pub fn pem(&self) -> String {
        let block = |der| {
            format!(
                "-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n",
                BASE64_STANDARD.encode(der)
            )
        };
        self.chain.iter().map(block).collect()
    }

    /// A PEM key store's content.
    pub fn key_store(&self) -> String {
        self.draft.key.serialize_pem() + &self.pem()
    }

    pub fn key_base64(&self) -> String {
        BASE64_STANDARD.encode(self.draft.key.serialize_der())
    }
}
