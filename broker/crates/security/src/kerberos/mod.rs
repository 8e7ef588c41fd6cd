//! GSSAPI as a client (RFC 4752), with Kerberos 5 from a keytab. It needs no system library.

mod cipher;
mod files;
mod kdc;
mod messages;

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use cipher::{Key, Usage};
use kdc::Realm;
use messages::{Principal, Ticket};
use tokio::sync::Mutex;

use crate::jaas::{self, Jaas};
use crate::sasl::refused;
use crate::settings::{fault, get, read_file};
use crate::{LoginError, SettingError, Settings, der};

/// Ferry's own keys. Java takes the first as a system property.
pub(crate) const KRB5_CONF: &str = "sasl.kerberos.krb5.conf";
const KDC: &str = "sasl.kerberos.kdc";
const REALM: &str = "sasl.kerberos.realm";
pub(crate) const EMBEDDED_KEYTAB: &str = "sasl.kerberos.keytab.base64";

const KERBEROS_OID: [u8; 9] = [0x2a, 0x86, 0x48, 0x86, 0xf7, 0x12, 0x01, 0x02, 0x02];
const AP_REQUEST_TOKEN: [u8; 2] = [1, 0];
const WRAP_TOKEN: [u8; 2] = [5, 4];
const WRAP_HEADER_BYTES: usize = 16;
const SENT_BY_ACCEPTOR: u8 = 1;
/// The choice of no protection after the login, which is all that Kafka offers.
const NO_SECURITY_LAYER: u8 = 1;

pub(crate) struct Initiator {
    realm: Realm,
    service: String,
    /// By host. Held while the KDC is asked, so that many connections ask once.
    tickets: Mutex<HashMap<String, Ticket>>,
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
        let keys =
            files::keys_of(&keytab, &client).filter(|keys| !keys.is_empty()).ok_or_else(|| {
                let remedy =
                    "check the principal, and that klist -ke shows aes256-cts-hmac-sha1-96 for it";
                fault(jaas::KEY, format!("the keytab has no AES key of {client}; {remedy}"))
            })?;
        Ok(Self {
            realm: Realm { addresses, client, keys },
            service: service.into(),
            tickets: Mutex::default(),
        })
    }

    pub async fn begin(&self, host: &str) -> Result<(Context, Vec<u8>), LoginError> {
        let mut tickets = self.tickets.lock().await;
        tickets.retain(|_, ticket| ticket.is_fresh());
        let ticket = match tickets.get(host) {
            Some(ticket) => ticket.clone(),
            None => self.realm.ticket_for(&self.service, &host.to_ascii_lowercase()).await?,
        };
        tickets.insert(host.into(), ticket.clone());
        let sequence = rand::random::<u32>() >> 2;
        let request = messages::login_request(&self.realm.client, &ticket, sequence);
        let token =
            [&der::value(der::OID, &KERBEROS_OID)[..], &AP_REQUEST_TOKEN, &request].concat();
        Ok((
            Context { key: ticket.key, sequence, is_complete: false },
            der::value(der::application(0), &token),
        ))
    }
}

/// The client's principal, and the addresses of its realm's KDCs.
fn locate(settings: &Settings, jaas: &Jaas) -> Result<(Principal, Vec<String>), SettingError> {
    let conf = match (get(settings, KDC), get(settings, KRB5_CONF)) {
        (Some(_), _) => Vec::new(),
        (None, Some(path)) => read_file(KRB5_CONF, path)?,
        (None, None) => {
            let path = std::env::var("KRB5_CONFIG").unwrap_or_else(|_| "/etc/krb5.conf".into());
            read_file(KRB5_CONF, &path)?
        }
    };
    let conf = String::from_utf8_lossy(&conf);
    let principal = jaas.required("principal")?;
    let usual_realm =
        || get(settings, REALM).or(files::values(&conf, "libdefaults", "default_realm").pop());
    let (name, realm) = (principal.rsplit_once('@').or_else(|| Some((principal, usual_realm()?))))
        .ok_or_else(|| fault(jaas::KEY, "the principal has no realm; write it as name@REALM"))?;
    let listed = match crate::settings::list(settings, KDC) {
        none if none.is_empty() => files::values(&conf, realm, "kdc"),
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
    Ok((
        Principal { parts: name.split('/').map(String::from).collect(), realm: realm.into() },
        addresses.collect(),
    ))
}

/// See [`crate::embed_files`]. Only the principal's own keys are taken.
pub(crate) fn embed_keytab(settings: &mut Settings) -> Result<(), SettingError> {
    let Ok(jaas) = Jaas::of(settings) else { return Ok(()) };
    if !get(&jaas.options, "keyTab").is_some_and(|path| std::path::Path::new(path).is_file()) {
        return Ok(());
    }
    let Realm { addresses, client, keys } = Initiator::new(settings, &jaas)?.realm;
    let embedded = [
        (EMBEDDED_KEYTAB, BASE64_STANDARD.encode(files::keytab(&client, &keys))),
        (KDC, addresses.join(",")),
        (REALM, client.realm),
        (KRB5_CONF, String::new()),
    ];
    settings.extend(embedded.map(|(key, value)| (key.into(), value)));
    Ok(())
}

/// A login whose ticket is sent. What remains is to agree on a security layer, in messages that
/// are signed with the session's key (RFC 4121). That also proves who the broker is.
pub(crate) struct Context {
    key: Key,
    sequence: u32,
    is_complete: bool,
}

impl Context {
    pub fn step(&mut self, challenge: &[u8]) -> Result<Option<Vec<u8>>, LoginError> {
        if std::mem::replace(&mut self.is_complete, true) {
            return Ok(None);
        }
        match self.unwrap(challenge).as_deref() {
            Some([offered, _, _, _]) if offered & NO_SECURITY_LAYER != 0 => {
                Ok(Some(self.wrap(&[NO_SECURITY_LAYER, 0, 0, 0])))
            }
            _ => {
                Err(refused("the broker did not prove who it is; check its address and its keytab"))
            }
        }
    }

    fn unwrap(&self, token: &[u8]) -> Option<Vec<u8>> {
        let (header, body) = token.split_first_chunk::<WRAP_HEADER_BYTES>()?;
        let (mut header, mut body) = (*header, body.to_vec());
        let rotation =
            usize::from(u16::from_be_bytes([header[6], header[7]])).checked_rem(body.len())?;
        body.rotate_left(rotation);
        let (payload, checksum) = body.split_last_chunk::<{ cipher::CHECKSUM_BYTES }>()?;
        header[4..8].fill(0);
        let is_signed =
            self.key.verifies(Usage::AcceptorSeal, &[payload, &header].concat(), checksum);
        (is_signed && header[..2] == WRAP_TOKEN && header[2] == SENT_BY_ACCEPTOR)
            .then(|| payload.to_vec())
    }

    fn wrap(&self, payload: &[u8]) -> Vec<u8> {
        let mut header =
            [&WRAP_TOKEN[..], &[0, 0xff, 0, 0, 0, 0], &u64::from(self.sequence).to_be_bytes()]
                .concat();
        let checksum = self.key.checksum(Usage::InitiatorSeal, &[payload, &header].concat());
        header[5] = cipher::CHECKSUM_BYTES as u8;
        [&header, payload, &checksum].concat()
    }
}

pub(crate) fn parse_as_everything(bytes: &[u8]) {
    let client = Principal { parts: vec!["a".into()], realm: "R".into() };
    drop(files::keys_of(bytes, &client));
    drop(files::values(&String::from_utf8_lossy(bytes), "R", "kdc"));
    if let Some(key) = Key::new(cipher::AES_128, &[7; 16]) {
        let _ = messages::error_code(bytes);
        drop(messages::read_reply(bytes, std::slice::from_ref(&key), Usage::AsReply, 0));
        drop(key.decrypt(Usage::AsReply, bytes));
        drop(Context { key, sequence: 0, is_complete: false }.step(bytes));
    }
}
