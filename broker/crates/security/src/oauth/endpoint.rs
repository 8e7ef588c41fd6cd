//! An `http:`, `https:` or `file:` URL of an identity provider.

use std::error::Error;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, LOCATION};
use hyper::{Method, Request, Response, StatusCode, Uri};
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;

use crate::jaas::Jaas;
use crate::settings::{fault, get, read_file};
use crate::{ClientTls, LoginError, SettingError, Settings, explain_tls_failure};

const TIMEOUT: Duration = Duration::from_secs(8);
const MAX_REPLY_BYTES: usize = 1 << 20;
/// Java follows as many.
const MAX_REDIRECTS: usize = 20;

type Failure = Box<dyn Error + Send + Sync>;

pub(super) struct Endpoint {
    key: &'static str,
    location: Location,
}

enum Location {
    File(String),
    Web { uri: Uri, tls: ClientTls },
}

/// What a POST carries. The body is URL-encoded.
#[derive(Clone, Copy)]
pub(super) struct Form<'a> {
    pub authorization: &'a str,
    pub body: &'a str,
}

impl Endpoint {
    /// As in Kafka, the JAAS line's own `ssl.*` options say whom to trust.
    pub fn new(key: &'static str, settings: &Settings, jaas: &Jaas) -> Result<Self, SettingError> {
        let malformed = || fault(key, "OAUTHBEARER needs it; give an https:, http: or file: URL");
        let url = get(settings, key).ok_or_else(malformed)?;
        if let Some(path) = url.strip_prefix("file:") {
            let path = path.strip_prefix("//").unwrap_or(path);
            return Ok(Self { key, location: Location::File(path.into()) });
        }
        let uri: Uri = url.parse().map_err(|_| malformed())?;
        let tls_settings = match uri.scheme_str() {
            Some("https") => &jaas.options,
            Some("http") => &Settings::new(),
            _ => return Err(malformed()),
        };
        crate::keys::refuse_misspelt(tls_settings)?;
        Ok(Self { key, location: Location::Web { uri, tls: ClientTls::new(tls_settings)? } })
    }

    pub fn is_file(&self) -> bool {
        matches!(self.location, Location::File(_))
    }

    /// Posts `form`, or gets the URL if there is none.
    pub async fn call(&self, form: Option<Form<'_>>) -> Result<(StatusCode, Bytes), LoginError> {
        let key = self.key;
        let (uri, tls) = match &self.location {
            Location::Web { uri, tls } => (uri, tls),
            Location::File(path) => {
                let read = read_file(key, path).map(|bytes| (StatusCode::OK, bytes.into()));
                return read.map_err(|error| LoginError::Unavailable(error.to_string()));
            }
        };
        let outcome = tokio::time::timeout(TIMEOUT, follow(uri.clone(), tls, form)).await;
        outcome.unwrap_or_else(|late| Err(late.into())).map_err(|error| {
            let mut root: &(dyn Error + 'static) = &*error;
            while let Some(source) = root.source() {
                root = source;
            }
            let cause = root.downcast_ref().and_then(explain_tls_failure);
            let cause = cause.unwrap_or_else(|| format!("{root}; check {key}"));
            let host = uri.host().unwrap_or_default();
            LoginError::Unavailable(format!("cannot reach the identity provider {host}: {cause}"))
        })
    }
}

/// Follows redirects as Java does: only within one scheme, with the form only after 307 and 308, and
/// with the secret only to the same server.
async fn follow(
    mut uri: Uri,
    tls: &ClientTls,
    mut form: Option<Form<'_>>,
) -> Result<(StatusCode, Bytes), Failure> {
    let mut authorization = form.map(|it| it.authorization);
    let has_secret = authorization.is_some();
    for _ in 0..=MAX_REDIRECTS {
        let response = send(&uri, tls, authorization, form.map(|it| it.body)).await?;
        let status = response.status();
        if status == StatusCode::UNAUTHORIZED && has_secret && authorization.is_none() {
            let server = uri.authority().map_or("", |it| it.as_str());
            return Err(format!("it redirects to {server}, which is not sent the secret").into());
        }
        let Some(location) = response.headers().get(LOCATION).filter(|_| status.is_redirection())
        else {
            return Ok((
                status,
                Limited::new(response.into_body(), MAX_REPLY_BYTES).collect().await?.to_bytes(),
            ));
        };
        let base = fluent_uri::Uri::parse(uri.to_string()).or(Err("its URL is malformed"))?;
        let next = fluent_uri::UriRef::parse(location.to_str()?)?.resolve_against(&base)?;
        let next: Uri = next.as_str().parse()?;
        if next.scheme() != uri.scheme() {
            return Err("it redirects to another scheme".into());
        }
        authorization = authorization.filter(|_| next.authority() == uri.authority());
        form = form.filter(|_| matches!(status.as_u16(), 307 | 308));
        uri = next;
    }
    Err("it keeps redirecting".into())
}

/// Each call has a client of its own, since calls are rare and the trust store may have changed.
async fn send(
    uri: &Uri,
    tls: &ClientTls,
    authorization: Option<&str>,
    body: Option<&str>,
) -> Result<Response<Incoming>, Failure> {
    let mut request = Request::get(uri).header(ACCEPT, "application/json");
    if let Some(authorization) = authorization {
        request = request.header(AUTHORIZATION, authorization);
    }
    let request = match body {
        None => request.body(Full::<Bytes>::default()),
        Some(body) => request
            .method(Method::POST)
            .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
            .body(Full::from(body.to_owned())),
    }?;
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    let connector = HttpsConnector::from((tcp, tls.config().await));
    Ok(Client::builder(TokioExecutor::new()).build(connector).request(request).await?)
}
