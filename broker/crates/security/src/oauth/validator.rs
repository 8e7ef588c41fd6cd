//! Checks a token against the identity provider's published keys.

use std::time::{Duration, Instant};

use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::jwk::{AlgorithmParameters, Jwk};
use jsonwebtoken::{DecodingKey, Validation};
use serde_json::Value;
use tokio::sync::Mutex;

use super::SEPARATOR;
use super::endpoint::Endpoint;
use crate::jaas::Jaas;
use crate::login::{check_authzid, refused};
use crate::settings::{fault, get, list, number};
use crate::{Identity, LoginError, SettingError, Settings};

const JWKS_URL: &str = "sasl.oauthbearer.jwks.endpoint.url";
/// An unknown key id makes us ask again, and anyone can send one.
const MIN_BETWEEN_FETCHES: Duration = Duration::from_secs(1);

pub(crate) struct Validator {
    endpoint: Endpoint,
    refresh_after: Duration,
    /// These lack the algorithm, which each token names.
    rules: Validation,
    user_claim: String,
    keys: parking_lot::Mutex<KeySet>,
    fetching: Mutex<()>,
}

#[derive(Default)]
struct KeySet {
    by_id: Vec<(Option<String>, DecodingKey)>,
    asked: Option<Instant>,
}

/// The authorization id and the token in a client's first message.
pub(crate) fn bearer_token(message: &[u8]) -> Result<(&str, &str), LoginError> {
    let parsed = str::from_utf8(message).ok().and_then(|message| {
        let mut fields = message.split(SEPARATOR);
        let authzid = fields.next()?.strip_prefix("n,")?.strip_suffix(',')?;
        let (scheme, token) =
            fields.find_map(|field| field.strip_prefix("auth="))?.split_once(' ')?;
        let authzid = authzid.strip_prefix("a=").unwrap_or(authzid);
        scheme.eq_ignore_ascii_case("bearer").then_some((authzid, token.trim()))
    });
    parsed.ok_or_else(|| refused("the message is not one of OAUTHBEARER; check sasl.mechanism"))
}

impl Validator {
    pub fn new(settings: &Settings, jaas: &Jaas) -> Result<Self, SettingError> {
        let endpoint = Endpoint::new(JWKS_URL, settings, jaas)?;
        let mut rules = Validation::default();
        rules.leeway = number(settings, "sasl.oauthbearer.clock.skew.seconds", 30)?.min(86_400);
        rules.validate_nbf = true;
        let audiences = list(settings, "sasl.oauthbearer.expected.audience");
        if !audiences.is_empty() {
            rules.set_audience(&audiences);
            rules.required_spec_claims.insert("aud".into());
        }
        if let Some(issuer) = get(settings, "sasl.oauthbearer.expected.issuer") {
            rules.set_issuer(&[issuer]);
            rules.required_spec_claims.insert("iss".into());
        }
        // A provider signs for many tenants and services with one key.
        for (name, is_checked) in
            [("audience", rules.aud.is_some()), ("issuer", rules.iss.is_some())]
        {
            let waiver = format!("sasl.oauthbearer.allow.unverified.{name}");
            if !is_checked
                && !get(settings, &waiver).is_some_and(|it| it.eq_ignore_ascii_case("true"))
            {
                let problem =
                    format!("without it a token of any {name} would do; set it, or {waiver}=true");
                return Err(fault(&format!("sasl.oauthbearer.expected.{name}"), problem));
            }
        }
        rules.validate_aud = rules.aud.is_some();
        let refresh_after =
            number(settings, "sasl.oauthbearer.jwks.endpoint.refresh.ms", 3_600_000)?;
        Ok(Self {
            endpoint,
            refresh_after: Duration::from_millis(refresh_after),
            rules,
            user_claim: get(settings, "sasl.oauthbearer.sub.claim.name").unwrap_or("sub").into(),
            keys: Default::default(),
            fetching: Mutex::default(),
        })
    }

    pub async fn check(&self, message: &[u8]) -> Result<Identity, LoginError> {
        let (authzid, token) = bearer_token(message)?;
        let header = jsonwebtoken::decode_header(token).map_err(|error| explain(error.kind()))?;
        let mut rules = self.rules.clone();
        // A key refuses an algorithm of another family, and none of ours is a shared secret.
        rules.algorithms = vec![header.alg];
        let key = self.key(header.kid.as_deref()).await?;
        let claims = jsonwebtoken::decode::<Value>(token, &key, &rules)
            .map_err(|error| explain(error.kind()))?
            .claims;
        let is_sound = claims["iat"].is_number()
            && !claims["iss"].is_array()
            && claims.get("nbf").is_none_or(Value::is_number);
        if !is_sound {
            return Err(refused(
                "the token lacks iat, or has a malformed iss or nbf; check its issuer",
            ));
        }
        // Kafka trims the name as Java does.
        let user = claims[&self.user_claim].as_str().map(|it| it.trim_matches(|it| it <= ' '));
        let user = user.filter(|user| !user.is_empty()).ok_or_else(|| {
            refused(format!(
                "the token has no claim {}; check sasl.oauthbearer.sub.claim.name",
                self.user_claim
            ))
        })?;
        check_authzid(authzid, user)?;
        let expiry = (claims["exp"].as_f64().unwrap_or(0.0) as u64).saturating_add(rules.leeway);
        let left =
            expiry.saturating_sub(jsonwebtoken::get_current_timestamp()).clamp(1, u32::MAX.into());
        Ok(Identity {
            is_by_token: false,
            user: user.into(),
            lifetime: Some(Duration::from_secs(left)),
        })
    }

    /// While the provider cannot be reached, the keys that it last gave stay in use.
    async fn key(&self, id: Option<&str>) -> Result<DecodingKey, LoginError> {
        let look = || {
            let keys = self.keys.lock();
            let found = match (&keys.by_id[..], id) {
                ([(_, only)], None) => Some(only),
                (all, _) => {
                    all.iter().find(|(other, _)| other.as_deref() == id).map(|(_, key)| key)
                }
            };
            (found.cloned(), keys.asked.map_or(Duration::MAX, |asked| asked.elapsed()))
        };
        if let (Some(key), age) = look()
            && age < self.refresh_after
        {
            return Ok(key);
        }
        let _turn = self.fetching.lock().await;
        if look().1 >= MIN_BETWEEN_FETCHES {
            let fetched = self.fetch().await;
            let mut keys = self.keys.lock();
            keys.asked = Some(Instant::now());
            match fetched {
                Ok(by_id) => keys.by_id = by_id,
                Err(error) => tracing::warn!("cannot read {JWKS_URL}: {error}"),
            }
        }
        look().0.ok_or_else(|| {
            refused(format!("the token is signed by an unknown key; check the broker's {JWKS_URL}"))
        })
    }

    async fn fetch(&self) -> Result<Vec<(Option<String>, DecodingKey)>, LoginError> {
        let (status, body) = self.endpoint.call(None).await?;
        let set: Value = serde_json::from_slice(&body).unwrap_or_default();
        let listed = set["keys"].as_array().filter(|_| status.is_success());
        let listed = listed
            .ok_or_else(|| refused(format!("it answered {status}, with no keys; check the URL")))?;
        let usable = listed
            .iter()
            .filter(|key| key.get("use").is_none_or(|it| it == "sig"))
            .filter_map(|key| {
                let key: Jwk = serde_json::from_value(key.clone()).ok()?;
                let is_public = !matches!(key.algorithm, AlgorithmParameters::OctetKey(_));
                Some((
                    key.common.key_id.clone(),
                    DecodingKey::from_jwk(&key).ok().filter(|_| is_public)?,
                ))
            });
        Ok(usable.collect())
    }
}

fn explain(kind: &ErrorKind) -> LoginError {
    refused(match kind {
        ErrorKind::ExpiredSignature => "the token has expired; get a new one".into(),
        ErrorKind::ImmatureSignature => "the token is not valid yet; check the clocks".into(),
        ErrorKind::InvalidAudience => {
            "the token is for another audience; check sasl.oauthbearer.expected.audience".into()
        }
        ErrorKind::InvalidIssuer => {
            "the token is from another issuer; check sasl.oauthbearer.expected.issuer".into()
        }
        ErrorKind::MissingRequiredClaim(claim) => {
            format!("the token has no claim {claim}; have its issuer add it")
        }
        _ => String::from(
            "the token is not validly signed; get one from the broker's identity provider",
        ),
    })
}
