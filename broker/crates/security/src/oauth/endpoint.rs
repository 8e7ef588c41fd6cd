//! An `http:`, `https:` or `file:` URL of an identity provider.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HOST};
use hyper::{Request, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

use crate::jaas::Jaas;
use crate::settings::{fault, get, read_file};
use crate::{ClientTls, LoginError, SettingError, Settings, explain_tls_failure};

const PATIENCE: Duration = Duration::from_secs(8);
const MAX_REPLY_BYTES: usize = 1 << 20;

type Failure = Box<dyn std::error::Error + Send + Sync>;

pub(super) struct Endpoint {
    key: &'static str,
    place: Place,
}

enum Place {
    File(String),
    Web { uri: Uri, host: String, tls: Option<ClientTls> },
}

/// The parts of a POST.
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
            return Ok(Self {
                key,
                place: Place::File(path.strip_prefix("//").unwrap_or(path).into()),
            });
        }
        let uri: Uri = url.parse().map_err(|_| malformed())?;
        let tls = match uri.scheme_str() {
            Some("https") => {
                crate::keys::refuse_misspelt(&jaas.options)?;
                Some(ClientTls::new(&jaas.options)?)
            }
            Some("http") => None,
            _ => return Err(malformed()),
        };
        let host = uri.host().ok_or_else(malformed)?.to_owned();
        Ok(Self { key, place: Place::Web { uri, host, tls } })
    }

    pub fn is_file(&self) -> bool {
        matches!(self.place, Place::File(_))
    }

    pub async fn call(&self, form: Option<Form<'_>>) -> Result<(StatusCode, Bytes), LoginError> {
        let key = self.key;
        let (uri, host, tls) = match &self.place {
            Place::Web { uri, host, tls } => (uri, host, tls),
            Place::File(path) => {
                let read = read_file(key, path).map(|bytes| (StatusCode::OK, bytes.into()));
                return read.map_err(|error| LoginError::Unavailable(error.to_string()));
            }
        };
        let call = async {
            let authority = uri.port().map_or(host.clone(), |port| format!("{host}:{port}"));
            let target = uri.path_and_query().map_or("/", |it| it.as_str());
            let request =
                Request::get(target).header(HOST, authority).header(ACCEPT, "application/json");
            let request = match form {
                None => request.body(Full::default()),
                Some(Form { authorization, body }) => (request.method("POST"))
                    .header(AUTHORIZATION, authorization)
                    .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
                    .body(Full::from(body.to_owned())),
            }?;
            let (host, usual) =
                (host.trim_matches(['[', ']']), if tls.is_some() { 443 } else { 80 });
            let socket = TcpStream::connect((host, uri.port_u16().unwrap_or(usual))).await?;
            match tls {
                Some(tls) => exchange(tls.connect(host, socket).await?, request).await,
                None => exchange(socket, request).await,
            }
        };
        let outcome =
            tokio::time::timeout(PATIENCE, call).await.unwrap_or_else(|late| Err(late.into()));
        outcome.map_err(|error: Failure| {
            let cause = error.downcast_ref().and_then(explain_tls_failure);
            let cause = cause.unwrap_or_else(|| format!("{error}; check {key}"));
            LoginError::Unavailable(format!("cannot reach the identity provider {host}: {cause}"))
        })
    }
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    request: Request<Full<Bytes>>,
) -> Result<(StatusCode, Bytes), Failure> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let reply = async move {
        let response = sender.send_request(request).await?;
        let status = response.status();
        Ok((
            status,
            Limited::new(response.into_body(), MAX_REPLY_BYTES).collect().await?.to_bytes(),
        ))
    };
    // The connection ends once the sender is dropped, and its failure shows in the reply.
    tokio::join!(reply, connection).0
}
