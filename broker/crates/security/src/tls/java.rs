//! What Apache Kafka would make of stores that Ferry reads. It is stricter about their form.

use rustls::pki_types::ServerName;
use rustls::{ClientConnection, Connection, ServerConnection};

use super::stores::{self, KEY_STORE, TRUST_STORE};
use super::{ServerTls, client_config, explain_tls_failure, jks, names, server_config};
use crate::Settings;
use crate::settings::{get, read_file};

/// The DER of RFC 8410's id-Ed25519.
const ED25519: [u8; 5] = [6, 3, 0x2b, 0x65, 0x70];
/// A handshake takes two flights from each side.
const MAX_FLIGHTS: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StoreForm {
    Jks,
    Pkcs12,
    Pem {
        /// Why Kafka cannot read it, worded as "cause; remedy".
        flaw: Option<&'static str>,
    },
}

impl StoreForm {
    /// Returns `None` if the settings name no key.
    pub fn of_key_store(settings: &Settings) -> Option<Self> {
        let chain = get(settings, "ssl.keystore.certificate.chain").unwrap_or_default();
        let inline = get(settings, "ssl.keystore.key").map(|key| format!("{key}\n{chain}"));
        let form = Self::of(inline, KEY_STORE, settings)?;
        let own = stores::own_identity(settings).ok().flatten();
        let is_ed25519 = own.is_some_and(|own| {
            own.key.secret_der().windows(ED25519.len()).take(16).any(|it| it == ED25519)
        });
        match form {
            Self::Pem { flaw: None } if is_ed25519 => {
                let flaw = "Kafka reads no Ed25519 key from PEM; put it into a PKCS12 store";
                Some(Self::Pem { flaw: Some(flaw) })
            }
            form => Some(form),
        }
    }

    /// Returns `None` if the settings name no authorities.
    pub fn of_trust_store(settings: &Settings) -> Option<Self> {
        let inline = get(settings, "ssl.truststore.certificates").map(String::from);
        Self::of(inline, TRUST_STORE, settings)
    }

    fn of(inline: Option<String>, key: &'static str, settings: &Settings) -> Option<Self> {
        let bytes = match inline {
            Some(text) => text.into_bytes(),
            None => read_file(key, get(settings, key)?).ok()?,
        };
        if bytes.starts_with(&jks::MAGIC) {
            return Some(Self::Jks);
        }
        if stores::is_pkcs12(&bytes) {
            return Some(Self::Pkcs12);
        }
        let text = String::from_utf8_lossy(&bytes);
        let has = |label: &str| key == KEY_STORE && text.contains(&format!("-----BEGIN {label}-"));
        let mut marks =
            ["-----BEGIN ", "-----END "].into_iter().flat_map(|it| text.split(it).skip(1));
        let runs_on = |mark: &str| {
            mark.split_once("-----")
                .is_some_and(|(_, rest)| !rest.starts_with(char::is_whitespace) && !rest.is_empty())
        };
        let flaw = if has("RSA PRIVATE KEY") || has("EC PRIVATE KEY") {
            Some("Kafka reads only a PKCS#8 key; convert it with openssl pkcs8 -topk8 -nocrypt")
        } else if has("ENCRYPTED PRIVATE KEY") {
            Some(
                "Kafka on Java 17 cannot open a PEM key with this encryption; put it into a PKCS12 \
                 store with openssl pkcs12 -export",
            )
        } else if marks.any(runs_on) {
            Some("Kafka needs a space or \\n after each BEGIN and END line of PEM; add them")
        } else {
            None
        };
        Some(Self::Pem { flaw })
    }
}

impl ServerTls {
    /// Connects to this listener, in memory and with its own stores, as a Kafka node does to itself.
    /// Returns the user that its certificate stands for, if the listener asks for one.
    pub fn user_of_itself(&self, host: &str) -> Result<Option<String>, String> {
        let settings = &*self.config.settings;
        let client = client_config(settings).map_err(|error| error.to_string())?;
        let server = server_config(settings).map_err(|error| error.to_string())?;
        let explain = |error: rustls::Error| {
            let error = std::io::Error::other(error);
            explain_tls_failure(&error).unwrap_or_else(|| error.to_string())
        };
        let name = ServerName::try_from(host.to_owned()).map_err(|error| error.to_string())?;
        let mut client = ClientConnection::new(client.into(), name).map_err(explain)?.into();
        let mut server = ServerConnection::new(server.into()).map_err(explain)?.into();
        for _ in 0..MAX_FLIGHTS {
            deliver(&mut client, &mut server).map_err(explain)?;
            deliver(&mut server, &mut client).map_err(explain)?;
        }
        let certificate = server.peer_certificates().and_then(<[_]>::first);
        let malformed = "its certificate's subject is malformed; issue a new one";
        certificate.map(|it| self.rules.apply(&names::subject(it).ok_or(malformed)?)).transpose()
    }
}

fn deliver(from: &mut Connection, to: &mut Connection) -> Result<(), rustls::Error> {
    let failed = |error: std::io::Error| rustls::Error::General(error.to_string());
    let mut bytes = Vec::new();
    while from.wants_write() {
        from.write_tls(&mut bytes).map_err(failed)?;
    }
    let mut rest = &bytes[..];
    while !rest.is_empty() && to.read_tls(&mut rest).map_err(failed)? > 0 {
        to.process_new_packets()?;
    }
    Ok(())
}
