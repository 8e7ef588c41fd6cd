//! Signatures with SHA-1, in certificates only. Java takes them from an authority that a store names,
//! and many a private authority is that old.

use p256::ecdsa::signature::hazmat::PrehashVerifier;
use ring::signature::{RSA_PKCS1_2048_8192_SHA1_FOR_LEGACY_USE_ONLY, UnparsedPublicKey};
use rustls::pki_types::{
    AlgorithmIdentifier, InvalidSignature, SignatureVerificationAlgorithm, alg_id,
};
use sha1::{Digest, Sha1};

/// The OID `sha1WithRSAEncryption`, with NULL for its parameters.
const SHA1_WITH_RSA: &[u8] = &[6, 9, 0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 1, 1, 5, 5, 0];
/// The OID `ecdsa-with-SHA1`, which has no parameters.
const ECDSA_WITH_SHA1: &[u8] = &[6, 7, 0x2a, 0x86, 0x48, 0xce, 0x3d, 4, 1];

pub(super) const ALGORITHMS: [&dyn SignatureVerificationAlgorithm; 3] =
    [&WithSha1::Rsa, &WithSha1::P256, &WithSha1::P384];

#[derive(Debug)]
enum WithSha1 {
    Rsa,
    P256,
    P384,
}

impl SignatureVerificationAlgorithm for WithSha1 {
    fn verify_signature(
        &self,
        key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        // ECDSA reads a hash as a number, so zeros in front bring it to the curve's size.
        let hash = |size: usize| [&vec![0; size - 20][..], &Sha1::digest(message)].concat();
        let is_valid = match self {
            Self::Rsa => UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA1_FOR_LEGACY_USE_ONLY, key)
                .verify(message, signature)
                .is_ok(),
            Self::P256 => p256::ecdsa::Signature::from_der(signature)
                .and_then(|it| {
                    p256::ecdsa::VerifyingKey::from_sec1_bytes(key)?.verify_prehash(&hash(32), &it)
                })
                .is_ok(),
            Self::P384 => p384::ecdsa::Signature::from_der(signature)
                .and_then(|it| {
                    p384::ecdsa::VerifyingKey::from_sec1_bytes(key)?.verify_prehash(&hash(48), &it)
                })
                .is_ok(),
        };
        is_valid.then_some(()).ok_or(InvalidSignature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        match self {
            Self::Rsa => alg_id::RSA_ENCRYPTION,
            Self::P256 => alg_id::ECDSA_P256,
            Self::P384 => alg_id::ECDSA_P384,
        }
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        AlgorithmIdentifier::from_slice(match self {
            Self::Rsa => SHA1_WITH_RSA,
            Self::P256 | Self::P384 => ECDSA_WITH_SHA1,
        })
    }
}
