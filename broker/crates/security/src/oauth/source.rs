//! A client's token: by its client credentials, or from a file.

use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use tokio::sync::Mutex;

use super::SEPARATOR;
use super::endpoint::{Endpoint, Form};
use crate::jaas::Jaas;
use crate::login::refused;
use crate::settings::get;
use crate::{LoginError, SettingError, Settings};

pub(crate) const TOKEN_URL: &str = "sasl.oauthbearer.token.endpoint.url";
/// A token is used for this share of its life, or for [`MAX_KEPT`] if that is shorter.
const USED_SHARE: f64 = 0.5;
const MAX_KEPT: Duration = Duration::from_secs(3600);

pub(crate) struct TokenSource {
    endpoint: Endpoint,
    authorization: String,
    body: String,
    extensions: String,
    /// The lock is held while a token is fetched, so that many connections ask once.
    kept: Mutex<Option<(String, Instant)>>,
}

impl TokenSource {
    pub fn new(settings: &Settings, jaas: &Jaas) -> Result<Self, SettingError> {
        let endpoint = Endpoint::new(TOKEN_URL, settings, jaas)?;
        let encoded = |text| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
        let credential = |key, option| match get(settings, key) {
            _ if endpoint.is_file() => Ok(String::new()),
            value => value.map_or_else(|| jaas.required(option), Ok).map(|text| {
                match get(settings, "sasl.oauthbearer.header.urlencode") {
                    Some("true") => encoded(text),
                    _ => text.to_owned(),
                }
            }),
        };
        let id = credential("sasl.oauthbearer.client.credentials.client.id", "clientId")?;
        let secret =
            credential("sasl.oauthbearer.client.credentials.client.secret", "clientSecret")?;
        let scope = get(settings, "sasl.oauthbearer.scope").or(get(&jaas.options, "scope"));
        let scope = scope.map(|scope| format!("&scope={}", encoded(scope))).unwrap_or_default();
        let extensions = jaas.options.iter().filter_map(|(name, value)| {
            Some(format!("{}={value}{SEPARATOR}", name.strip_prefix("extension_")?))
        });
        Ok(Self {
            authorization: format!("Basic {}", BASE64_STANDARD.encode(format!("{id}:{secret}"))),
            body: format!("grant_type=client_credentials{scope}"),
            extensions: extensions.collect(),
            kept: Mutex::default(),
            endpoint,
        })
    }

    pub async fn first_message(&self) -> Result<Vec<u8>, LoginError> {
        let mut kept = self.kept.lock().await;
        let (token, _) = match kept.take().filter(|(_, until)| Instant::now() < *until) {
            Some(fresh) => kept.insert(fresh),
            None => kept.insert(self.fetch().await?),
        };
        Ok(format!("n,,{SEPARATOR}auth=Bearer {token}{SEPARATOR}{}{SEPARATOR}", self.extensions)
            .into())
    }

    async fn fetch(&self) -> Result<(String, Instant), LoginError> {
        let (asked, form) =
            (Instant::now(), Form { authorization: &self.authorization, body: &self.body });
        let (status, body) = self.endpoint.call(Some(form)).await?;
        if self.endpoint.is_file() {
            return Ok((encoding_rs::UTF_8.decode(&body).0.trim().into(), asked));
        }
        // The body is never quoted, since some providers repeat the request in it.
        let reply: Value = serde_json::from_slice(&body).unwrap_or_default();
        let answered = format!("the token endpoint answered {status}");
        match reply["access_token"].as_str() {
            Some(token) if status.is_success() => {
                let life = Duration::from_secs(
                    reply["expires_in"].as_u64().unwrap_or(0).min(u32::MAX.into()),
                );
                Ok((token.into(), asked + life.mul_f64(USED_SHARE).min(MAX_KEPT)))
            }
            _ if status.is_server_error() || status.as_u16() == 429 => {
                Err(LoginError::Unavailable(format!("{answered}; check its health")))
            }
            _ => Err(refused(format!(
                "{answered}, with no token; check the client's id, secret and scope"
            ))),
        }
    }
}
