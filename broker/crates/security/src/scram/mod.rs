//! SCRAM (RFC 5802) as Kafka speaks it: no channel binding, and passwords taken as they are.

use std::num::NonZeroU32;

use bytes::Bytes;
use ferry_wire::security::{ScramCredential, ScramMechanism};
use ring::{digest, hmac, pbkdf2};

/// Kafka's least, and its tools' default.
const DEFAULT_ITERATIONS: i32 = 4096;

fn hmac_algorithm(mechanism: ScramMechanism) -> hmac::Algorithm {
    if mechanism == ScramMechanism::Sha512 { hmac::HMAC_SHA512 } else { hmac::HMAC_SHA256 }
}

fn sign(mechanism: ScramMechanism, key: &[u8], message: &[u8]) -> Vec<u8> {
    hmac::sign(&hmac::Key::new(hmac_algorithm(mechanism), key), message).as_ref().to_vec()
}

fn hash(mechanism: ScramMechanism, bytes: &[u8]) -> Vec<u8> {
    digest::digest(hmac_algorithm(mechanism).digest_algorithm(), bytes).as_ref().to_vec()
}

/// What Kafka's admin call sends in place of a password. It is enough to log in with.
#[derive(Clone)]
pub struct SaltedPassword {
    pub mechanism: ScramMechanism,
    pub salt: Bytes,
    pub iterations: i32,
    pub hash: Bytes,
}

impl SaltedPassword {
    /// With a fresh salt.
    pub fn new(mechanism: ScramMechanism, password: &str) -> Self {
        Self::derive(
            mechanism,
            password,
            rand::random::<[u8; 24]>().to_vec().into(),
            DEFAULT_ITERATIONS,
        )
    }

    /// The caller bounds `iterations`.
    fn derive(mechanism: ScramMechanism, password: &str, salt: Bytes, iterations: i32) -> Self {
        let (algorithm, length) = match mechanism {
            ScramMechanism::Sha512 => (pbkdf2::PBKDF2_HMAC_SHA512, 64),
            _ => (pbkdf2::PBKDF2_HMAC_SHA256, 32),
        };
        let rounds = NonZeroU32::new(iterations.unsigned_abs()).unwrap_or(NonZeroU32::MIN);
        let mut hash = vec![0; length];
        pbkdf2::derive(algorithm, rounds, &salt, password.as_bytes(), &mut hash);
        Self { mechanism, salt, iterations, hash: hash.into() }
    }

    fn client_key(&self) -> Vec<u8> {
        sign(self.mechanism, &self.hash, b"Client Key")
    }

    /// What a server stores.
    pub fn credential(&self, user: &str) -> ScramCredential {
        ScramCredential {
            user: user.into(),
            mechanism: self.mechanism,
            salt: Bytes::copy_from_slice(&self.salt),
            stored_key: hash(self.mechanism, &self.client_key()).into(),
            server_key: sign(self.mechanism, &self.hash, b"Server Key").into(),
            iterations: self.iterations,
        }
    }
}
