//! GSSAPI (RFC 4752), with Kerberos 5 from a keytab. It needs no system library.

mod acceptor;
mod gss;
mod kdc;
mod key;
mod keytab;
mod krb5_conf;
mod messages;
mod replays;
mod short_names;

use std::collections::HashMap;
use std::time::{Duration, Instant};

pub(crate) use acceptor::{AcceptedLogin, Acceptor};
use base64::prelude::{BASE64_STANDARD, Engine};
pub(crate) use gss::SecurityContext;
use kdc::KdcClient;
use key::EncryptionKey;
use messages::{IssuedTicket, Principal};
use tokio::sync::Mutex;

use crate::jaas::{self, Jaas};
use crate::settings::{fault, get, read_file};
use crate::{LoginError, SettingError, Settings};

// These four settings are Ferry's own. Java takes the first three as system properties.
pub(crate) const KRB5_CONF: &str = "sasl.kerberos.krb5.conf";
const KDC: &str = "sasl.kerberos.kdc";
const REALM: &str = "sasl.kerberos.realm";
pub(crate) const EMBEDDED_KEYTAB: &str = "sasl.kerberos.keytab.base64";

/// This is within any usual ticket's life, and so short that a broker's new key is soon picked up.
const TICKET_KEPT_FOR: Duration = Duration::from_secs(60);

pub(crate) struct Initiator {
    kdc: KdcClient,
    service: String,
    /// Each host's ticket, and when it was issued. The lock is held while the KDC is asked, so
    /// that many connections ask once.
    tickets: Mutex<HashMap<String, (IssuedTicket, Instant)>>,
}

impl Initiator {
    pub fn new(settings: &Settings, jaas: &Jaas) -> Result<Self, SettingError> {
        const SERVICE: &str = "sasl.kerberos.service.name";
        let keytab = match (get(settings, EMBEDDED_KEYTAB), get(&jaas.options, "keyTab")) {
            (Some(text), _) => BASE64_STANDARD.decode(text).unwrap_or_default(),
            (None, Some(path)) => read_file(jaas::KEY, path)?,
            (None, None) => {
                let remedy =
                    "add keyTab=\"...\" and principal=\"...\", or set another sasl.mechanism";
                return Err(fault(
                    jaas::KEY,
                    format!("GSSAPI logs in only from a keytab; {remedy}"),
                ));
            }
        };
        let service = get(settings, SERVICE).or(get(&jaas.options, "serviceName"));
        let service =
            service.ok_or_else(|| fault(SERVICE, "GSSAPI needs it; it is usually kafka"))?;
        let (client, addresses) = locate(settings, jaas)?;
        let keys = keytab::keys_of(&keytab, &client)?;
        Ok(Self {
            kdc: KdcClient { addresses, client, keys },
            service: service.into(),
            tickets: Mutex::default(),
        })
    }

    /// Begins a login to the broker on `host`, and returns its first token.
    pub async fn begin(&self, host: &str) -> Result<(SecurityContext, Vec<u8>), LoginError> {
        let ticket = self.ticket_for(&host.to_ascii_lowercase()).await?;
        let context = SecurityContext::new(ticket.session_key.clone());
        let token = context.initial_token(&self.kdc.client, &ticket)?;
        Ok((context, token))
    }

    async fn ticket_for(&self, host: &str) -> Result<IssuedTicket, LoginError> {
        let mut tickets = self.tickets.lock().await;
        tickets.retain(|_, (_, issued)| issued.elapsed() < TICKET_KEPT_FOR);
        if let Some((ticket, _)) = tickets.get(host) {
            return Ok(ticket.clone());
        }
        let ticket = self.kdc.ticket_for(&self.service, host).await?;
        tickets.insert(host.into(), (ticket.clone(), Instant::now()));
        Ok(ticket)
    }
}

/// Without the key, a machine may well have no such file.
fn read_conf(settings: &Settings) -> Result<String, SettingError> {
    let usual = || std::env::var("KRB5_CONFIG").unwrap_or_else(|_| "/etc/krb5.conf".into());
    let conf = match (get(settings, KDC), get(settings, KRB5_CONF)) {
        (Some(_), _) => Vec::new(),
        (None, Some(path)) => read_file(KRB5_CONF, path)?,
        (None, None) if !std::path::Path::new(&usual()).exists() => Vec::new(),
        (None, None) => read_file(KRB5_CONF, &usual())?,
    };
    Ok(encoding_rs::UTF_8.decode(&conf).0.into())
}

fn default_realm(settings: &Settings, conf: &str) -> Option<String> {
    let realm =
        get(settings, REALM).or(krb5_conf::values(conf, "libdefaults", "default_realm").pop());
    realm.map(String::from)
}

fn principal(jaas: &Jaas, default_realm: Option<&str>) -> Result<Principal, SettingError> {
    let principal = jaas.required("principal")?;
    let (name, realm) = (principal.rsplit_once('@').or_else(|| Some((principal, default_realm?))))
        .ok_or_else(|| fault(jaas::KEY, "the principal has no realm; write it as name@REALM"))?;
    Ok(Principal { components: name.split('/').map(String::from).collect(), realm: realm.into() })
}

/// The client's principal, and the addresses of its realm's KDCs.
fn locate(settings: &Settings, jaas: &Jaas) -> Result<(Principal, Vec<String>), SettingError> {
    let conf = read_conf(settings)?;
    let client = principal(jaas, default_realm(settings, &conf).as_deref())?;
    let realm = &client.realm;
    let listed = match crate::settings::list(settings, KDC) {
        none if none.is_empty() => krb5_conf::values(&conf, realm, "kdc"),
        given => given,
    };
    if listed.is_empty() {
        let remedy = "list one for it in krb5.conf, or set this key to host:port";
        return Err(fault(KDC, format!("no KDC is known for the realm {realm}; {remedy}")));
    }
    let addresses = listed.into_iter().map(|kdc| {
        let kdc = kdc.strip_prefix("tcp/").unwrap_or(kdc);
        let has_port = kdc.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        if has_port { kdc.to_owned() } else { format!("{kdc}:88") }
    });
    Ok((client, addresses.collect()))
}

/// See [`crate::embed_files`]. Only the principal's own keys are taken.
pub(crate) fn embed_keytab(settings: &mut Settings) -> Result<(), SettingError> {
    let Ok(jaas) = Jaas::of(settings) else { return Ok(()) };
    if !get(&jaas.options, "keyTab").is_some_and(|path| std::path::Path::new(path).is_file()) {
        return Ok(());
    }
    let KdcClient { addresses, client, keys } = Initiator::new(settings, &jaas)?.kdc;
    let embedded = [
        (EMBEDDED_KEYTAB, BASE64_STANDARD.encode(keytab::write(&client, &keys))),
        (KDC, addresses.join(",")),
        (REALM, client.realm),
        (KRB5_CONF, String::new()),
    ];
    settings.extend(embedded.map(|(key, value)| (key.into(), value)));
    Ok(())
}

pub(crate) fn parse_as_everything(bytes: &[u8]) {
    let client = Principal { components: vec!["a".into()], realm: "R".into() };
    drop(keytab::keys_of(bytes, &client));
    acceptor::parse_as_everything(bytes);
    short_names::parse_as_everything(&String::from_utf8_lossy(bytes));
    drop(krb5_conf::values(&String::from_utf8_lossy(bytes), "R", "kdc"));
    if let Some(key) = EncryptionKey::new(17, &[7; 16]) {
        drop(SecurityContext::new(key).step(bytes));
    }
}
