//! SCRAM (RFC 5802) as Kafka speaks it: no channel binding, and passwords taken as they are.

mod exchange;

use std::num::NonZeroU32;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
pub(crate) use exchange::{Client, Server, parse_as_everything};
use ferry_wire::security::{ScramCredential, ScramMechanism};
use ring::{digest, hmac, pbkdf2};

use crate::Identity;

/// Kafka's tools store these counts.
const ITERATIONS: std::ops::RangeInclusive<i32> =
    DEFAULT_ITERATIONS..=ScramCredential::MAX_NEW_ITERATIONS;
/// This is the least that Kafka accepts, and its tools' default.
const DEFAULT_ITERATIONS: i32 = 4096;

/// Whom a client claims to be: a user, or the id of a delegation token.
#[derive(Debug, Clone, Copy)]
pub struct ScramName<'a> {
    pub name: &'a str,
    pub mechanism: ScramMechanism,
    pub is_token: bool,
}

/// What a password is checked against, and who its holder is.
pub struct ScramAccount {
    pub credential: ScramCredential,
    pub identity: Identity,
}

impl From<ScramCredential> for ScramAccount {
    fn from(credential: ScramCredential) -> Self {
        Self { identity: Identity::lasting(credential.user.clone()), credential }
    }
}

fn fresh_salt() -> Bytes {
    rand::random::<[u8; 24]>().to_vec().into()
}

fn hmac_algorithm(mechanism: ScramMechanism) -> hmac::Algorithm {
    if mechanism == ScramMechanism::Sha512 { hmac::HMAC_SHA512 } else { hmac::HMAC_SHA256 }
}

fn hmac(mechanism: ScramMechanism, key: &[u8], message: &[u8]) -> Vec<u8> {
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
    /// Derives it with a fresh salt.
    pub fn new(mechanism: ScramMechanism, password: &str) -> Self {
        Self::derive(mechanism, password, fresh_salt(), DEFAULT_ITERATIONS)
    }

    /// Reads `SCRAM-SHA-256=[name=a,password=b]`, as `format --add-scram` takes it. In place of the
    /// password it may have `salt` and `saltedpassword`, in base64.
    pub fn parse_argument(text: &str) -> Result<ScramCredential, &'static str> {
        const FORM: &str = "write it as SCRAM-SHA-256=[name=NAME,password=PASSWORD]";
        let (mechanism, list) = text.split_once('=').ok_or(FORM)?;
        let mechanism = ScramMechanism::from_name(mechanism).ok_or(FORM)?;
        let list = list.strip_prefix('[').and_then(|list| list.strip_suffix(']')).ok_or(FORM)?;
        let mut fields = std::collections::BTreeMap::new();
        for field in list.split(',') {
            let (name, value) = field.split_once('=').ok_or(FORM)?;
            fields.insert(
                name.trim(),
                value.strip_prefix('"').and_then(|it| it.strip_suffix('"')).unwrap_or(value),
            );
        }
        let iterations =
            fields.remove("iterations").map_or(Some(DEFAULT_ITERATIONS), |it| it.parse().ok());
        let iterations = iterations
            .filter(|it| ITERATIONS.contains(it))
            .ok_or("use 4096 to 16384 iterations")?;
        let mut decoded = |name| {
            let bytes = fields.remove(name).map(|it| BASE64_STANDARD.decode(it).map(Bytes::from));
            bytes.transpose().map_err(|_| "write salt and saltedpassword in base64")
        };
        let (salt, hash) =
            (decoded("salt")?.filter(|salt| !salt.is_empty()), decoded("saltedpassword")?);
        let salted = match (fields.remove("password"), salt, hash) {
            (Some(password), salt, None) if !password.is_empty() => {
                Self::derive(mechanism, password, salt.unwrap_or_else(fresh_salt), iterations)
            }
            (None, Some(salt), Some(hash)) => Self { mechanism, salt, iterations, hash },
            _ => return Err(FORM),
        };
        let name = fields
            .remove("name")
            .filter(|name| (1..=1024).contains(&name.len()) && fields.is_empty());
        Ok(salted.credential(name.ok_or(FORM)?))
    }

    /// Whether a stored credential was made from this password.
    pub fn opens(stored: &ScramCredential, password: &str) -> bool {
        let salted =
            Self::derive(stored.mechanism, password, stored.salt.clone(), stored.iterations);
        salted.credential(&stored.user).stored_key == stored.stored_key
    }

    /// Computes RFC 5802's `Hi`, which is PBKDF2. The caller bounds `iterations`.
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
        hmac(self.mechanism, &self.hash, b"Client Key")
    }

    /// Returns what a server stores: the `StoredKey` and the `ServerKey`.
    pub fn credential(&self, user: &str) -> ScramCredential {
        ScramCredential {
            user: user.into(),
            mechanism: self.mechanism,
            salt: Bytes::copy_from_slice(&self.salt),
            stored_key: hash(self.mechanism, &self.client_key()).into(),
            server_key: hmac(self.mechanism, &self.hash, b"Server Key").into(),
            iterations: self.iterations,
        }
    }
}
