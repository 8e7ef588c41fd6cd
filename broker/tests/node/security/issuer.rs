//! Signs tokens, as an identity provider does. The tests against real clients use it too.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use serde_json::{Value, json};

pub struct Issuer {
    key: rcgen::KeyPair,
    key_id: &'static str,
}

impl Issuer {
    pub const AUDIENCE: &str = "ferry";

    pub fn new(key_id: &'static str) -> Self {
        Self {
            key: rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
                .expect("a key can be made"),
            key_id,
        }
    }

    pub fn key_set(&self) -> String {
        let (x, y) = self.key.public_key_raw()[1..].split_at(32);
        let [x, y] = [x, y].map(|half| BASE64_URL_SAFE_NO_PAD.encode(half));
        json!({ "keys": [{ "kty": "EC", "crv": "P-256", "kid": self.key_id, "x": x, "y": y }] })
            .to_string()
    }

    /// A good token for `user`, but for `changes` to its claims.
    pub fn token(&self, user: &str, changes: &[(&str, Value)]) -> String {
        let now = jsonwebtoken::get_current_timestamp();
        let mut claims = json!({ "sub": user, "aud": Self::AUDIENCE, "iss": "us", "iat": now, "exp": now + 3600 });
        for (name, value) in changes {
            claims[*name] = value.clone();
        }
        let header = Header { kid: Some(self.key_id.into()), ..Header::new(Algorithm::ES256) };
        let key = EncodingKey::from_ec_der(&self.key.serialize_der());
        jsonwebtoken::encode(&header, &claims, &key).expect("a token can be signed")
    }
}
