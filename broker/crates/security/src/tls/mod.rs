//! TLS for both ends, from Kafka's `ssl.*` keys. Stores are read again when their files change.

mod ber;
mod contents;
mod encrypted_key;
mod java;
mod jks;
mod names;
mod path;
mod pem;
mod rules;
mod sha1_signatures;
mod stores;
mod trust;

use std::io;
use std::sync::Arc;
use std::time::SystemTime;

pub use java::StoreForm;
use parking_lot::Mutex;
pub use rules::PrincipalRules;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::ServerName;
use rustls::sign::SingleCertAndKey;
use rustls::{
    AlertDescription, CertificateError, ClientConfig, ServerConfig, SupportedProtocolVersion,
};
pub(crate) use stores::{KEY_STORE, TRUST_STORE, embed_stores};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};
use trust::Trust;

use crate::keys::refuse_plug_ins;
use crate::settings::{fault, get, list};
use crate::{SettingError, Settings};

/// What was built from the stores, and when their files were last changed.
struct Reloading<T> {
    settings: Arc<Settings>,
    build: fn(&Settings) -> Result<T, SettingError>,
    current: Mutex<(Stamps, Arc<T>)>,
}

type Stamps = [Option<(SystemTime, u64)>; 2];

fn stamps(settings: &Settings) -> Stamps {
    [KEY_STORE, TRUST_STORE].map(|key| {
        let file = std::fs::metadata(get(settings, key)?).ok()?;
        Some((file.modified().ok()?, file.len()))
    })
}

impl<T: Send + Sync + 'static> Reloading<T> {
    fn new(
        settings: &Settings,
        build: fn(&Settings) -> Result<T, SettingError>,
    ) -> Result<Self, SettingError> {
        let current = Mutex::new((stamps(settings), Arc::new(build(settings)?)));
        Ok(Self { settings: Arc::new(settings.clone()), build, current })
    }

    /// A store that cannot be read, as when it is half written, leaves the last good one in use.
    async fn get(&self) -> Arc<T> {
        let (now, (then, built)) = (stamps(&self.settings), self.current.lock().clone());
        if now == then {
            return built;
        }
        let (settings, build) = (self.settings.clone(), self.build);
        let built = match tokio::task::spawn_blocking(move || build(&settings)).await {
            Ok(Ok(new)) => {
                tracing::info!("read the changed TLS stores");
                Arc::new(new)
            }
            Ok(Err(error)) => {
                tracing::warn!("keeping the TLS stores as they were: {error}");
                built
            }
            Err(_) => return built,
        };
        *self.current.lock() = (now, built.clone());
        built
    }
}

pub struct ClientTls(Reloading<ClientConfig>);

impl ClientTls {
    pub(crate) fn new(settings: &Settings) -> Result<Self, SettingError> {
        refuse_plug_ins(settings, "ssl.")?;
        Reloading::new(settings, client_config).map(Self)
    }

    pub async fn connect(
        &self,
        host: &str,
        socket: TcpStream,
    ) -> io::Result<client::TlsStream<TcpStream>> {
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        TlsConnector::from(self.config().await).connect(name, socket).await
    }

    pub(crate) async fn config(&self) -> Arc<ClientConfig> {
        self.0.get().await
    }
}

pub struct ServerTls {
    config: Reloading<ServerConfig>,
    rules: PrincipalRules,
}

impl ServerTls {
    pub fn new(settings: &Settings) -> Result<Self, SettingError> {
        refuse_plug_ins(settings, "ssl.")?;
        // As in Kafka, an empty list has no rule, and so names nobody.
        let rules = PrincipalRules::parse(settings.get(rules::RULES).map_or("DEFAULT", |it| it))?;
        Ok(Self { config: Reloading::new(settings, server_config)?, rules })
    }

    /// The caller sets a deadline.
    pub async fn accept(&self, socket: TcpStream) -> io::Result<server::TlsStream<TcpStream>> {
        let accepted = TlsAcceptor::from(self.config.get().await).accept(socket).into_fallible();
        let (error, mut socket) = match accepted.await {
            Ok(stream) => return Ok(stream),
            Err(failed) => failed,
        };
        // Closing over unread bytes sends a reset, which could overtake the alert that says why.
        let drain = async {
            socket.shutdown().await?;
            tokio::io::copy(&mut (&mut socket).take(1 << 16), &mut tokio::io::sink()).await
        };
        drop(tokio::time::timeout(std::time::Duration::from_secs(1), drain).await);
        Err(error)
    }

    /// The user that the peer's certificate stands for, if it showed one.
    pub fn user_of(&self, stream: &server::TlsStream<TcpStream>) -> Result<Option<String>, String> {
        let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let malformed = "its certificate's subject is malformed; issue a new one";
        certificate.map(|it| self.rules.apply(&names::subject(it).ok_or(malformed)?)).transpose()
    }
}

fn checks_host_name(settings: &Settings) -> Result<bool, SettingError> {
    const KEY: &str = "ssl.endpoint.identification.algorithm";
    match settings.get(KEY).map(|value| value.trim().to_ascii_lowercase()).as_deref() {
        None | Some("https") => Ok(true),
        Some("" | "none") => Ok(false),
        Some(_) => Err(fault(KEY, "not a known check; use https, or leave the value empty")),
    }
}

#[allow(deprecated, reason = "the other provider needs a C++ build, for post-quantum key exchange")]
fn provider(settings: &Settings) -> Arc<CryptoProvider> {
    let (mut provider, wanted) =
        (rustls::crypto::ring::default_provider(), list(settings, "ssl.cipher.suites"));
    provider.cipher_suites.retain(|suite| {
        let java_name = format!("{:?}", suite.suite()).replace("TLS13_", "TLS_");
        wanted.is_empty() || wanted.contains(&java_name.as_str())
    });
    Arc::new(provider)
}

fn versions(settings: &Settings) -> Vec<&'static SupportedProtocolVersion> {
    let wanted = list(settings, "ssl.enabled.protocols");
    let known = [("TLSv1.3", &rustls::version::TLS13), ("TLSv1.2", &rustls::version::TLS12)];
    let enabled = known.into_iter().filter(|(name, _)| wanted.is_empty() || wanted.contains(name));
    enabled.map(|(_, version)| version).collect()
}

fn nothing_to_speak(_: rustls::Error) -> SettingError {
    let remedy = "allow TLSv1.2 or TLSv1.3, and in ssl.cipher.suites one with GCM or CHACHA20";
    fault(
        "ssl.enabled.protocols",
        format!("no protocol and cipher that Ferry has is left; {remedy}"),
    )
}

fn client_config(settings: &Settings) -> Result<ClientConfig, SettingError> {
    let provider = provider(settings);
    let mut trust = Trust::new(stores::authorities(settings)?, &provider);
    if stores::named_authorities(settings)?.is_some() {
        trust.allow_sha1();
    }
    trust.checks_host_name = checks_host_name(settings)?;
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&versions(settings))
        .map_err(nothing_to_speak)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(trust));
    Ok(match stores::own_identity(settings)? {
        Some(own) => builder
            .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(own.signer(&provider)?))),
        None => builder.with_no_client_auth(),
    })
}

fn server_config(settings: &Settings) -> Result<ServerConfig, SettingError> {
    const CLIENT_AUTH: &str = "ssl.client.auth";
    stores::check_types(settings)?;
    let provider = provider(settings);
    let own = stores::own_identity(settings)?.ok_or_else(|| {
        fault(KEY_STORE, "a TLS listener needs a key; name a JKS, PKCS12 or PEM file")
    })?;
    let builder = ServerConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&versions(settings))
        .map_err(nothing_to_speak)?;
    let builder = match get(settings, CLIENT_AUTH).unwrap_or("none").to_ascii_lowercase().as_str() {
        "none" => builder.with_no_client_auth(),
        wish @ ("required" | "requested") => {
            // With the system's authorities, anyone could buy a way in.
            let authorities = stores::named_authorities(settings)?.ok_or_else(|| {
                fault(
                    TRUST_STORE,
                    "ssl.client.auth needs it; name a store with the clients' authority",
                )
            })?;
            let mut trust = Trust::new(authorities, &provider);
            trust.allow_sha1();
            trust.requires_certificate = wish == "required";
            builder.with_client_cert_verifier(Arc::new(trust))
        }
        _ => return Err(fault(CLIENT_AUTH, "not a known choice; use required, requested or none")),
    };
    Ok(builder.with_cert_resolver(Arc::new(SingleCertAndKey::from(own.signer(&provider)?))))
}

/// Returns "cause; remedy" for a failure of TLS itself, which another try would meet again.
pub fn explain_tls_failure(error: &io::Error) -> Option<String> {
    use AlertDescription::*;
    use rustls::Error::*;
    let cause = error.get_ref()?;
    if let Some(wrapped) = cause.downcast_ref::<io::Error>() {
        return explain_tls_failure(wrapped);
    }
    Some(match cause.downcast_ref::<rustls::Error>()? {
        InvalidCertificate(CertificateError::Other(explained)) => explained.0.to_string(),
        InvalidMessage(_) => {
            "it does not speak TLS; make security.protocol match the listener's".into()
        }
        NoCertificatesPresented => "it showed no certificate; give it ssl.keystore.location".into(),
        AlertReceived(CertificateRequired) => {
            "it requires a client certificate; set ssl.keystore.location".into()
        }
        AlertReceived(
            alert @ (BadCertificate | CertificateUnknown | UnknownCA | CertificateExpired),
        ) => format!(
            "it refused our certificate ({alert:?}); check that ssl.keystore.location has one that \
             is valid, from an authority in its trust store"
        ),
        error @ (AlertReceived(HandshakeFailure | ProtocolVersion) | PeerIncompatible(_)) => {
            format!(
                "no handshake was agreed ({error}); check ssl.enabled.protocols and ssl.cipher.suites, \
             and whether it requires a client certificate"
            )
        }
        _ => return None,
    })
}

pub(crate) fn parse_as_everything(bytes: &[u8]) {
    drop(jks::read(bytes, None, Some("password")));
    drop(names::subject(bytes));
    let text = String::from_utf8_lossy(bytes);
    drop(PrincipalRules::parse(&text).map(|rules| rules.apply("CN=a,O=b")));
}
